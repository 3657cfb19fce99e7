//! The options of the Redis source, and keys of every size.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use keyferry::job::Glob;
use serde_json::{Value, json};

use super::{
    JobFile, build_table_config, collect_sorted, describe_records, extract_rows, read_records, run_console_job,
    start_redis_with_commands,
};
use crate::support::{Deployment, Job, Redis, Table};

#[test]
fn a_url_sets_the_server_the_credentials_and_the_database_and_db_num_overrides_it() {
    let redis = start_redis_with_commands(&["ACL SETUSER ann on >p@ss/word ~* +@all"]);
    redis.run_commands(&["SET k three", "MOVE k 3", "SET k four", "MOVE k 4", "SET k zero"].map(String::from));
    let url = format!("redis://ann:p%40ss%2Fword@{}/3", redis.get_address());
    let job = JobFile::new(&format!("Redis {{ url = \"{url}\", keys = k, data_type = key }}"));

    assert_eq!(extract_rows(&job.run(&[])), [r#"{"content":"three"}"#]);
    assert_eq!(extract_rows(&job.run(&["--set", "source.db_num=4"])), [r#"{"content":"four"}"#]);
    job.run(&["--set", "source.db_num=99"]).assert_exit_code(1).assert_stderr_contains("out of range");
}

#[test]
fn the_key_its_parts_a_single_value_and_a_score_fill_their_columns() {
    let redis = start_redis_with_commands(&["SET user:007:visits 42", "ZADD board 1.5 ann -inf bo"]);
    let run_visits_job =
        |options: &str| run_console_job(&redis, &format!("keys = \"user:*\", data_type = string\n{options}"));
    let run_board_job = |options: &str| run_console_job(&redis, &format!("keys = board, data_type = zset\n{options}"));

    assert_eq!(
        extract_rows(&run_visits_job("read_key_enabled = true")),
        [r#"{"key":"user:007:visits","content":"42"}"#]
    );
    assert_eq!(
        extract_rows(&run_visits_job(
            "read_key_enabled = true, key_field_name = at, single_field_name = n
             schema { fields { n = int, note = string, at = string } }"
        )),
        [r#"{"n":42,"note":null,"at":"user:007:visits"}"#]
    );
    assert_eq!(
        extract_rows(&run_visits_job("key_template = \"user:{id}:visits\", schema { fields { id = int, n = int } }")),
        [r#"{"id":7,"n":42}"#]
    );
    run_visits_job("key_template = \"user:{id}:orders\"")
        .assert_exit_code(1)
        .assert_stderr_contains("user:007:visits")
        .assert_stderr_contains("key_template");
    assert_eq!(
        extract_rows(&run_board_job("score_field_name = points")),
        [r#"{"content":"ann","points":1.5}"#, r#"{"content":"bo","points":"-Infinity"}"#]
    );
    run_board_job("schema { fields { name = string, score = int } }")
        .assert_exit_code(1)
        .assert_stderr_contains("bad row");
}

#[test]
fn scores_keep_their_value_regardless_of_how_the_server_formats_them() {
    let redis = start_redis_with_commands(&[
        "ZADD prices 0.1 a 19.99 b 1234567.89 c",
        "ZADD times 1709622489120 a 9007199254740991 b",
    ]);
    let run_score_job = |key: &str, column_type: &str| {
        run_console_job(
            &redis,
            &format!("keys = {key}, data_type = zset, schema {{ fields {{ m = string, score = {column_type:?} }} }}"),
        )
    };
    let expected_prices = [r#"{"m":"a","score":0.1}"#, r#"{"m":"b","score":19.99}"#, r#"{"m":"c","score":1234567.89}"#];

    assert_eq!(extract_rows(&run_score_job("prices", "double")), expected_prices);
    assert_eq!(extract_rows(&run_score_job("prices", "decimal(10,2)")), expected_prices);
    assert_eq!(
        extract_rows(&run_score_job("times", "bigint")),
        [r#"{"m":"a","score":1709622489120}"#, r#"{"m":"b","score":9007199254740991}"#]
    );
}

#[test]
fn an_expiry_fills_its_column_and_is_resent_only_when_it_changes() {
    let redis = Redis::start();
    for table in Table::UPSERT {
        redis.populate_table(table, 2);
        redis.run_command(&format!("PEXPIREAT {} 4102444800250", table.format_key(0)));
    }
    // Before Redis 7, only the remaining TTL is available, so the expiry has a precision of one second.
    let has_pexpiretime = redis.try_query::<i64>("PEXPIRETIME string:0").is_ok();
    let expires_at = if has_pexpiretime { "2100-01-01T00:00:00.25" } else { "2100-01-01T00:00:00" };
    let job = Job::new_incremental(&redis, &Table::UPSERT).with_table_option("expires_at_field_name", "until");
    let run_and_count_sent = || {
        let outcome = job.run(&[]);
        Table::UPSERT.map(|table| outcome.assert_exit_code(0).get_summary(table.get_name()).sent_count)
    };

    assert_eq!(run_and_count_sent(), [2, 2, 6, 6, 6, 6]);
    for table in Table::UPSERT {
        for record in job.read_history(table) {
            let expected = record.key_as_str().contains(":0").then_some(expires_at);
            assert_eq!(record.parse_json()["until"], json!(expected), "{}", record.key_as_str());
        }
    }
    assert_eq!(run_and_count_sent(), [0; 6]);
    redis.run_command("PERSIST string:0");
    redis.run_command("EXPIRE set:1 1000");
    assert_eq!(run_and_count_sent(), [1, 0, 0, 0, 3, 0]);
}

#[test]
fn a_time_zone_converts_instants_and_does_not_change_local_times() {
    let redis = start_redis_with_commands(&["RPUSH times 2024-03-05T00:00:00Z 1709600400 2024-03-05T03:00:00"]);

    let outcome = run_console_job(
        &redis,
        "keys = times, data_type = list, time_zone = \"+08:00\", schema { fields { at = timestamp } }",
    );

    assert_eq!(extract_rows(&outcome), ["03", "08", "09"].map(|hour| format!(r#"{{"at":"2024-03-05T{hour}:00:00"}}"#)));
}

#[test]
fn read_limits_apply_to_the_total_of_all_sources() {
    let redis = Redis::start();
    let commands: Vec<_> =
        (0..200).map(|index| format!("SET {}:{index} {}", ["a", "b"][index % 2], "x".repeat(1_000))).collect();
    redis.run_commands(&commands);
    for limit in ["rows_per_second = 150", "bytes_per_second = 150000"] {
        let job = JobFile::new(&format!(
            r#"env {{ read_limit.{limit} }}
               source {{
                 Redis {{ keys = "a:*", data_type = string, plugin_output = a }}
                 Redis {{ keys = "b:*", data_type = string, plugin_output = b }}
               }}
               sink {{ Console {{ plugin_input = [a, b] }} }}"#
        ));
        let started_at = Instant::now();

        let outcome = job.run_on(&redis, &["source.0", "source.1"], &[]);

        assert_eq!(extract_rows(&outcome).len(), 200);
        assert!(started_at.elapsed() > Duration::from_millis(1_200), "{limit}: {:?}", started_at.elapsed());
    }
}

#[test]
fn large_collections_among_small_ones_are_sent_completely() {
    let redis = Redis::start();
    let tables = [Table::Lists, Table::Sets, Table::SortedSets, Table::Entries, Table::Hashes];
    for table in tables {
        redis.populate_table(table, 50);
    }
    for member_count in [255, 256, 257, 258, 1_024, 6_000] {
        let build_add_commands = |index| {
            [
                format!("RPUSH list:of{member_count} {}", index % 700),
                format!("SADD set:of{member_count} {index}"),
                format!("ZADD zset:of{member_count} {} {index}", index % 7),
                format!("HSET entries:of{member_count} {index} {index}"),
                format!("HSET hash:of{member_count} n {member_count} {index} {index}"),
            ]
        };
        redis.run_commands(&(0..member_count).flat_map(build_add_commands).collect::<Vec<_>>());
    }
    let job = Job::new_batch(&redis, &tables);

    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
}

#[test]
fn binary_keys_and_values_keep_their_bytes() {
    let redis = Redis::start();
    redis.run_args(&[&b"SET"[..], b"raw:\xff\r\n\0", b"\0\xfe\r\n"]);
    redis.run_args(&["SET", "raw:", ""]);
    let job =
        Job::new_batch(&redis, &[]).with_table_config(build_table_config("raw", "string", json!({ "data": "bytes" })));
    let job = job.with_table_option("format", "text").with_table_option("single_field_name", "data");

    job.run(&[]).assert_exit_code(0);

    let sent_records = collect_sorted(
        read_records(&job, "raw")
            .into_iter()
            .map(|record| (record.key.clone(), record.value_as_str().unwrap().to_owned())),
    );
    assert_eq!(
        sent_records,
        [(b"raw:".into(), r#"{"data":""}"#.into()), (b"raw:\xff\r\n\0".into(), r#"{"data":"AP4NCg=="}"#.into())]
    );
}

#[test]
fn the_console_never_prints_a_control_character() {
    let redis = Redis::start();
    let value = "\u{1b}[2J\u{9b}31m\u{7f}\r\n¡";
    redis.run_args(&["SET", "k", value]);

    let outcome = run_console_job(&redis, "keys = k, data_type = key");

    let [row] = extract_rows(&outcome)[..] else { panic!("{}", outcome.stdout) };
    assert!(!row.contains(char::is_control), "{row:?}");
    assert_eq!(serde_json::from_str::<Value>(row).unwrap(), json!({ "content": value }));
}

#[test]
fn a_key_that_two_patterns_match_goes_to_both_tables() {
    let redis = start_redis_with_commands(&["SET a:1 1", "SET a:b:1 2"]);
    let fields = json!({ "n": "int" });
    let job = Job::new_batch(&redis, &[])
        .with_table_config(build_table_config("a", "string", fields.clone()))
        .with_table_config(build_table_config("a:b", "string", fields));

    job.run(&[]).assert_exit_code(0);

    assert_eq!(describe_records(&read_records(&job, "a")), [r#"a:1={"n":1}"#, r#"a:b:1={"n":2}"#]);
    assert_eq!(describe_records(&read_records(&job, "a_b")), [r#"a:b:1={"n":2}"#]);
}

fn generate_text(rng: &mut fastrand::Rng, alphabet: &str, max_length: usize) -> String {
    let alphabet: Vec<_> = alphabet.chars().collect();
    (0..rng.usize(1..=max_length)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
}

fn start_redis_with_random_keys(rng: &mut fastrand::Rng) -> (Redis, BTreeSet<String>) {
    let keys: BTreeSet<_> = (0..400).map(|_| generate_text(rng, r"aaabbbc:*?[]^-\é", 4)).collect();
    let redis = Redis::start();
    redis.run_commands(&keys.iter().map(|key| format!("SET {key} {key}")).collect::<Vec<_>>());
    (redis, keys)
}

const PATTERN_ALPHABET: &str = r"aabbc:***??[[]]^-\é";

#[test]
fn a_pattern_matches_the_same_keys_as_in_redis() {
    let mut rng = fastrand::Rng::with_seed(4);
    let (redis, keys) = start_redis_with_random_keys(&mut rng);
    let mut matching_pattern_count = 0;
    for _ in 0..3_000 {
        let pattern = generate_text(&mut rng, PATTERN_ALPHABET, 7);
        let glob = Glob::new(&pattern);

        let matched_keys: BTreeSet<_> = keys.iter().filter(|key| glob.matches(key.as_bytes())).cloned().collect();

        assert_eq!(matched_keys, redis.query(&format!("KEYS {pattern}")), "{pattern}");
        matching_pattern_count += usize::from(!matched_keys.is_empty());
    }
    assert!(matching_pattern_count > 500, "only {matching_pattern_count} patterns matched anything");
}

#[test]
fn tables_that_share_a_scan_each_get_the_keys_that_redis_matches() {
    let mut rng = fastrand::Rng::with_seed(5);
    let (redis, _) = start_redis_with_random_keys(&mut rng);
    for prefix in ["", "a", "b?", r"\*", r"\\", "[ab]", "é"] {
        let mut patterns = Vec::new();
        let mut table_configs = Vec::new();
        let mut expected = Vec::new();
        for index in 0..4 {
            let pattern = format!("{prefix}{}*", generate_text(&mut rng, PATTERN_ALPHABET, 2));
            let table_name = format!("t{index}");
            table_configs.push(json!({ "keys": pattern, "data_type": "string", "schema": { "table": table_name } }));
            for key in redis.query::<Vec<String>>(&format!("KEYS {pattern}")) {
                expected.push(json!({ "table": table_name, "row": { "content": key } }).to_string());
            }
            patterns.push(pattern);
        }

        let outcome = run_console_job(&redis, &format!("tables_configs = {}", json!(table_configs)));

        assert_eq!(
            collect_sorted(outcome.assert_exit_code(0).stdout.lines()),
            collect_sorted(expected),
            "{patterns:?}"
        );
    }
}
