//! The examples in the documentation of SeaTunnel's Redis source. The cluster example is in `delivery::cluster`.

use super::{JobFile, collect_sorted, extract_rows, run_console_job, start_redis_with_commands};
use crate::support::Redis;

const CREATE_PEOPLE_COMMAND: &str =
    r#"HSET people 001 {"name":"tyrantlucifer","age":26} 002 {"name":"Zongwen","age":26}"#;
const REPLY_SCHEMA: &str = "schema { fields { code = int, data = string, success = boolean } }";
const REPLY_ROW: &str = r#"{"code":200,"data":"get success","success":true}"#;

#[test]
fn a_hash_read_as_all_fills_nested_columns_named_001_and_002() {
    let schema = "schema { fields {\n 001 { name = string, age = int }\n 002 { name = string, age = int }\n} }";

    let outcome = run_console_job(
        &start_redis_with_commands(&[CREATE_PEOPLE_COMMAND]),
        &format!("keys = people, data_type = hash, hash_key_parse_mode = all, {schema}"),
    );

    assert_eq!(
        extract_rows(&outcome),
        [r#"{"001":{"name":"tyrantlucifer","age":26},"002":{"name":"Zongwen","age":26}}"#]
    );
}

#[test]
fn a_hash_read_as_kv_produces_a_row_per_field_with_the_field_name_in_the_first_column() {
    let schema = "schema { fields { hash_key = string, name = string, age = int } }";

    let outcome = run_console_job(
        &start_redis_with_commands(&[CREATE_PEOPLE_COMMAND]),
        &format!("keys = people, data_type = hash, hash_key_parse_mode = kv, {schema}"),
    );

    assert_eq!(
        extract_rows(&outcome),
        [r#"{"hash_key":"001","name":"tyrantlucifer","age":26}"#, r#"{"hash_key":"002","name":"Zongwen","age":26}"#]
    );
}

#[test]
fn without_a_schema_each_data_type_puts_its_values_in_the_content_column() {
    let redis = start_redis_with_commands(&[
        "HSET hash name ann age 26",
        "RPUSH list ann bo",
        "SADD set ann bo",
        "ZADD zset 1 ann 2 bo",
    ]);
    redis.run_args(&["SET", "key", "SeaTunnel test message"]);
    let run_for_type =
        |data_type: &str| run_console_job(&redis, &format!("keys = {data_type}, data_type = {data_type}"));

    assert_eq!(extract_rows(&run_for_type("key")), [r#"{"content":"SeaTunnel test message"}"#]);
    assert_eq!(extract_rows(&run_for_type("hash")), [r#"{"content":"{\"age\":\"26\",\"name\":\"ann\"}"}"#]);
    for data_type in ["list", "set", "zset"] {
        assert_eq!(
            extract_rows(&run_for_type(data_type)),
            [r#"{"content":"ann"}"#, r#"{"content":"bo"}"#],
            "{data_type}"
        );
    }
}

#[test]
fn json_and_delimited_text_fill_a_schema_and_text_without_a_schema_is_not_split() {
    let redis = Redis::start();
    redis.run_args(&["SET", "json", r#"{"code":  200, "data":  "get success", "success":  true}"#]);
    redis.run_args(&["SET", "text", "200#get success#true"]);
    let run_for_format = |format: &str, extra_options: &str| {
        run_console_job(&redis, &format!("keys = {format}, data_type = key, format = {format}\n{extra_options}"))
    };

    assert_eq!(extract_rows(&run_for_format("json", REPLY_SCHEMA)), [REPLY_ROW]);
    assert_eq!(extract_rows(&run_for_format("text", &format!("field_delimiter = \"#\"\n{REPLY_SCHEMA}"))), [REPLY_ROW]);
    assert_eq!(extract_rows(&run_for_format("text", "")), [r#"{"content":"200#get success#true"}"#]);
}

#[test]
fn both_standalone_source_examples_print_their_rows() {
    let redis = start_redis_with_commands(&[r#"SET key_test1 {"name":"ann","age":26}"#, "SET other 1"]);
    let common_options = "host = localhost\n port = 6379\n keys = \"key_test*\"\n data_type = key\n";

    let text_outcome = run_console_job(&redis, &format!("{common_options} format = text"));
    let json_outcome = run_console_job(
        &redis,
        &format!("{common_options} format = json\n schema {{\n fields {{\n name = string\n age = int\n}}\n}}"),
    );

    assert_eq!(extract_rows(&text_outcome), [r#"{"content":"{\"name\":\"ann\",\"age\":26}"}"#]);
    assert_eq!(extract_rows(&json_outcome), [r#"{"name":"ann","age":26}"#]);
}

#[test]
fn strings_are_appended_to_a_list_whose_key_matches_the_source_pattern() {
    let redis = Redis::with_args(&["--requirepass", "U2VhVHVubmVs"]);
    for index in 0..100 {
        redis.run_command(&format!("SET string_test{index} value{index}"));
    }
    let job = JobFile::new(
        r#"
        source {
          Redis {
            host = "redis-e2e", port = 6379, auth = "U2VhVHVubmVs"
            keys = "string_test*", data_type = string, batch_size = 33
          }
        }
        sink {
          Redis {
            host = "redis-e2e", port = 6379, auth = "U2VhVHVubmVs"
            key = "string_test_list", data_type = list, batch_size = 33
          }
        }"#,
    );

    // In the second run, the list already exists when the scan starts.
    for run_count in 1..=2 {
        job.run_on(&redis, &["source", "sink"], &[]).assert_exit_code(0);

        let expected = (0..100 * run_count).map(|index| format!(r#"{{"content":"value{}"}}"#, index % 100));
        assert_eq!(
            collect_sorted(redis.query::<Vec<String>>("LRANGE string_test_list 0 -1")),
            collect_sorted(expected)
        );
    }
}

#[test]
fn three_tables_of_different_types_are_printed_by_one_job() {
    let redis = Redis::with_args(&["--requirepass", "password"]);
    redis.run_args(&[
        "SET",
        "user:active:1",
        r#"{"id":1,"name":"Ann","email":"a@example.org","created_at":"2024-03-05 07:08:09"}"#,
    ]);
    redis.run_command("HSET session:x user_id 1 ip_address 192.0.2.1 last_active 2024-03-05T08:00:00");
    redis.run_command("RPUSH queue:task:mail 1|send 2|retry");
    let job = JobFile::new(
        r#"
        env { job.mode = "BATCH" }
        source {
          Redis {
            host = "localhost", port = 6379, auth = "password", db_num = 0
            tables_configs = [
              {
                keys = "user:active:*", data_type = STRING, format = JSON, batch_size = 50
                schema { fields { id = int, name = string, email = string, created_at = timestamp } }
              },
              {
                keys = "session:*", data_type = HASH, hash_key_parse_mode = KV
                read_key_enabled = true, key_field_name = "session_id"
                schema { fields { session_id = string, user_id = int, ip_address = string, last_active = timestamp } }
              },
              { keys = "queue:task:*", data_type = LIST, format = TEXT, field_delimiter = "|" }
            ]
          }
        }
        sink { Console { parallelism = 1 } }"#,
    );

    let outcome = job.run_on(&redis, &["source"], &[]);

    assert_eq!(
        collect_sorted(outcome.assert_exit_code(0).stdout.lines()),
        [
            r#"{"table":"queue_task","row":{"content":"1|send"}}"#,
            r#"{"table":"queue_task","row":{"content":"2|retry"}}"#,
            concat!(
                r#"{"table":"session","row":{"session_id":"session:x","user_id":1,"ip_address":"192.0.2.1","#,
                r#""last_active":"2024-03-05T08:00:00"}}"#
            ),
            concat!(
                r#"{"table":"user_active","row":{"id":1,"name":"Ann","email":"a@example.org","#,
                r#""created_at":"2024-03-05T07:08:09"}}"#
            ),
        ]
    );
}
