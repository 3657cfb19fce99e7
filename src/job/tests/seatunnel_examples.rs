//! The example jobs from SeaTunnel's documentation of its Redis source.

use std::assert_matches;

use super::support::*;
use crate::format::{HashMode, InputFormat, KeySpec, RedisType};
use crate::job::{Mode, RedisWriteMode, Sink};
use crate::row::ColumnType;

#[test]
fn top_level_redis_block_defaults_to_the_console_sink() {
    let common_options = "Redis {\n  host = localhost\n  port = 6379\n  keys = \"key_test*\"\n  data_type = key\n";
    let text_job = parse_valid_job(&format!("{common_options}  format = text\n}}"));
    assert_matches!(text_job.pipelines[0].sink, Sink::Console(console) if console.print_rows);
    assert_eq!(text_job.pipelines[0].source.redis.seeds[0].to_string(), "localhost:6379");
    assert_eq!(get_first_table(&text_job).name(), "key_test");
    assert_eq!(text_job.env.mode, Mode::Full);
    assert_eq!(get_column_names(&text_job), ["content"]);

    let json_job = parse_valid_job(&format!(
        "{common_options}  format = json\n  schema {{\n fields {{\n name = string\n age = int\n }}\n }}\n}}"
    ));
    assert_eq!(get_column_names(&json_job), ["name", "age"]);
}

#[test]
fn row_column_can_have_a_numeric_name() {
    let rows = "001 {\n name = string\n age = int\n }\n 002 {\n name = string\n age = int\n }";
    let job = parse_valid_job(&format_source_only_job(&format!(
        "data_type = hash, hash_key_parse_mode = all\nschema {{ fields {{\n{rows}\n}} }}"
    )));
    assert_eq!(get_column_names(&job), ["001", "002"]);
    let column_type = &get_first_table(&job).row.schema.as_ref().unwrap()[1].column_type;
    let ColumnType::Row(fields) = column_type else { panic!("not a row: {column_type:?}") };
    assert_eq!(fields[1].name, "age");
    assert_eq!(fields[1].column_type, ColumnType::Int);
}

#[test]
fn kv_mode_is_unresolved_without_a_key_column() {
    let schema = "schema { fields { hash_key = string, name = string, age = int } }";
    let parse_redis_type = |extra_options| {
        let options = format!("data_type = hash, hash_key_parse_mode = kv, {schema}, {extra_options}");
        get_first_table(&parse_valid_job(&format_source_only_job(&options))).row.redis_type
    };
    assert_eq!(parse_redis_type(""), RedisType::Hash(HashMode::Unresolved));
    assert_eq!(parse_redis_type("key_field_name = hash_key"), RedisType::Hash(HashMode::All));
    assert_eq!(parse_redis_type("read_key_enabled = true"), RedisType::Hash(HashMode::All));
}

#[test]
fn text_format_with_a_schema_uses_the_delimiter() {
    let schema = "schema { fields { code = int, data = string, success = boolean } }";
    let job = parse_valid_job(&format_source_only_job(&format!("format = text\nfield_delimiter = \"#\"\n{schema}")));
    assert_eq!(get_first_table(&job).row.input_format, InputFormat::Text { delimiter: "#".into() });
    assert_eq!(get_column_names(&job), ["code", "data", "success"]);
}

#[test]
fn list_sink_key_may_match_the_pattern_of_a_string_table() {
    let server = "host = \"redis-e2e\"\n port = 6379\n auth = \"U2VhVHVubmVs\"\n batch_size = 33";
    let job = parse_valid_job(&format!(
        "source {{\n Redis {{\n {server}\n keys = \"string_test*\"\n data_type = string\n }}\n}}\n\
         sink {{\n Redis {{\n {server}\n key = \"string_test_list\"\n data_type = list\n }}\n}}"
    ));
    assert_matches!(&job.pipelines[0].sink, Sink::Redis(sink) if sink.write_mode == RedisWriteMode::List);
    assert_eq!(get_first_table(&job).record.key, KeySpec::Text(build_template(&["string_test_list"])));
    assert_eq!(get_password(&job), Some("U2VhVHVubmVs"));
    assert_eq!(get_first_source(&job).batch_size, Some(33));
}

#[test]
fn tables_of_several_types_share_a_source() {
    let job = parse_valid_job(
        r#"
        env { job.mode = "BATCH" }
        source {
          Redis {
            host = "localhost", port = 6379, auth = "password", db_num = 0
            tables_configs = [
              { keys = "user:active:*", data_type = STRING, format = JSON, batch_size = 50
                schema { fields { id = int, name = string, email = string, created_at = timestamp } } },
              { keys = "session:*", data_type = HASH, hash_key_parse_mode = KV
                read_key_enabled = true, key_field_name = "session_id"
                schema { fields { session_id = string, user_id = int, ip_address = string, last_active = timestamp } } },
              { keys = "queue:task:*", data_type = LIST, format = TEXT, field_delimiter = "|" }
            ]
          }
        }
        sink { Console { parallelism = 1 } }"#,
    );
    let tables: Vec<_> = job.pipelines[0].tables.iter().map(|table| (table.name(), table.row.redis_type)).collect();
    let session = ("session", RedisType::Hash(HashMode::All));
    assert_eq!(tables, [("user_active", RedisType::String), session, ("queue_task", RedisType::List)]);
    assert_eq!(get_first_source(&job).batch_size, Some(50));
}

#[test]
fn cluster_with_nodes_needs_no_host() {
    let job = parse_valid_job(
        r#"
        source {
          Redis {
            mode = CLUSTER, nodes = ["node1:6379", "node2:6379", "node3:6379"], auth = "cluster_password"
            tables_configs = [
              { keys = "metric:cpu:*", data_type = STRING, format = JSON, batch_size = 10
                schema { fields { host = string, timestamp = timestamp, usage = double } } },
              { keys = "metric:memory:*", data_type = STRING, format = JSON, batch_size = 10
                schema { fields { host = string, timestamp = timestamp, used = long, total = long } } }
            ]
          }
        }
        sink { Console {} }"#,
    );
    let pipeline = &job.pipelines[0];
    assert_eq!(
        pipeline.source.redis.seeds.iter().map(|seed| &seed.host).collect::<Vec<_>>(),
        ["node1", "node2", "node3"]
    );
    assert_eq!(pipeline.tables[1].row.schema.as_ref().unwrap()[3].column_type, ColumnType::BigInt);
}
