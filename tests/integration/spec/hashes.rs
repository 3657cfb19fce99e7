//! Hashes as one row or as one row per field, and reading only the declared fields.

use serde_json::json;

use super::{
    JobFile, build_table_config, describe_records, extract_rows, read_records, run_console_job,
    start_redis_with_commands,
};
use crate::support::{Deployment, Job, Redis};

const ROW_PER_FIELD_HASH: &str = r#"HSET team:a 001 {"name":"Ann"} 002 {"name":"Bo"}"#;
const ROW_PER_KEY_HASH: &str = "HSET team:b name Cy";

fn create_kv_job(redis: &Redis) -> Job {
    let team_table = build_table_config("team", "hash", json!({ "id": "string", "name": "string" }));
    Job::new_incremental(redis, &[]).with_table_config(team_table).with_table_option("hash_key_parse_mode", "kv")
}

#[test]
fn an_explicit_mode_applies_regardless_of_the_fields_of_the_hash() {
    let redis = start_redis_with_commands(&[ROW_PER_FIELD_HASH, ROW_PER_KEY_HASH]);
    let run_with_mode = |mode: &str| {
        let schema = "schema { fields { hash_key = string, name = string } }";
        run_console_job(&redis, &format!("keys = \"team:*\", data_type = hash, hash_key_parse_mode = {mode}, {schema}"))
    };

    assert_eq!(
        extract_rows(&run_with_mode("all")),
        [r#"{"hash_key":"team:a","name":null}"#, r#"{"hash_key":"team:b","name":"Cy"}"#]
    );
    assert_eq!(
        extract_rows(&run_with_mode("entries")),
        [
            r#"{"hash_key":"001","name":"Ann"}"#,
            r#"{"hash_key":"002","name":"Bo"}"#,
            r#"{"hash_key":"name","name":"Cy"}"#
        ]
    );
}

#[test]
fn kv_is_resolved_by_the_first_hash_and_a_later_run_rejects_a_hash_that_implies_the_other_mode() {
    let per_field_records = [
        r#"{"key":"team:a","member":"001"}={"id":"001","name":"Ann"}"#,
        r#"{"key":"team:a","member":"002"}={"id":"002","name":"Bo"}"#,
    ];
    let per_key_records = [r#"team:b={"id":null,"name":"Cy"}"#];
    for (first_command, mode, expected, conflicting_command) in [
        (ROW_PER_FIELD_HASH, "entries", &per_field_records[..], ROW_PER_KEY_HASH),
        (ROW_PER_KEY_HASH, "all", &per_key_records, ROW_PER_FIELD_HASH),
    ] {
        let redis = start_redis_with_commands(&[first_command]);
        let job = create_kv_job(&redis).with_table_option("deletes", "ignore");
        job.run(&[]).assert_exit_code(0).assert_stderr_contains(&format!("kv is read as {mode}"));

        // After the first hash is deleted, the resolved mode is recorded only in the state.
        redis.run_command("DEL team:a team:b");
        redis.run_command(conflicting_command);

        job.run(&[])
            .assert_exit_code(1)
            .assert_stderr_contains("bad row")
            .assert_stderr_contains("hash_key_parse_mode");
        assert_eq!(describe_records(&read_records(&job, "team")), expected);
    }
}

#[test]
fn kv_stays_unresolved_until_a_hash_exists() {
    let redis = Redis::start();
    let job = create_kv_job(&redis);
    job.run(&[]).assert_exit_code(0);
    redis.run_command(ROW_PER_KEY_HASH);

    job.run(&[]).assert_exit_code(0).assert_stderr_contains("kv is read as all");

    assert_eq!(describe_records(&read_records(&job, "team")), [r#"team:b={"id":null,"name":"Cy"}"#]);
}

#[test]
fn kv_finds_a_declared_field_in_a_first_hash_that_is_larger_than_a_page() {
    let redis = start_redis_with_commands(&[ROW_PER_KEY_HASH]);
    redis.run_commands(&(0..20_000).map(|index| format!("HSET team:b f{index} {index}")).collect::<Vec<_>>());
    let job = create_kv_job(&redis);

    job.run(&[]).assert_exit_code(0).assert_stderr_contains("kv is read as all");

    assert_eq!(describe_records(&read_records(&job, "team")), [r#"team:b={"id":null,"name":"Cy"}"#]);
}

/// Starts a server with hashes that have both declared fields, one, none, or names in another letter case. Each hash
/// also has `extra_field_count` undeclared fields.
fn start_redis_with_people(extra_field_count: usize) -> Redis {
    let padding: String = (0..extra_field_count).map(|index| format!(" f{index} {}", "x".repeat(400))).collect();
    let select_fields = |index: usize| match index % 6 {
        0 => "name Ann age 41",
        1 => "name Bo",
        2 => "other 1",
        3 => "NAME Cy Age 7",
        4 => "name Di NAME shadowed age 9",
        _ => "nAmE Ed",
    };
    let redis = Redis::start();
    let commands: Vec<_> =
        (0..120).map(|index| format!("HSET person:{index} {}{padding}", select_fields(index))).collect();
    redis.run_commands(&commands);
    redis
}

#[test]
fn only_the_declared_fields_of_a_wide_hash_are_read_and_its_rows_equal_those_of_a_narrow_hash() {
    let export_and_update = |redis: &Redis| {
        let table_config = build_table_config("person", "hash", json!({ "name": "string", "age": "int" }));
        let job = Job::new_incremental(redis, &[]).with_table_config(table_config);
        job.run(&[]).assert_exit_code(0);
        // One key is deleted, and another loses only its declared fields.
        redis.run_command("DEL person:0");
        redis.run_command("HSET person:6 other 1");
        redis.run_command("HDEL person:6 name age");
        job.run(&[]).assert_exit_code(0);
        describe_records(&read_records(&job, "person"))
    };
    let wide_redis = start_redis_with_people(100);
    let narrow_redis = start_redis_with_people(0);

    let sent_records = export_and_update(&wide_redis);

    assert_eq!(wide_redis.get_call_count("hgetall") + wide_redis.get_call_count("hscan"), 0);
    assert!(wide_redis.get_info_counter("total_net_output_bytes") < 120 * 100 * 400 / 5);
    assert_eq!(sent_records, export_and_update(&narrow_redis));
    assert!(narrow_redis.get_call_count("hgetall") > 0);
    for expected in [
        "person:0",
        r#"person:1={"name":"Bo","age":null}"#,
        r#"person:2={"name":null,"age":null}"#,
        r#"person:3={"name":"Cy","age":7}"#,
        r#"person:4={"name":"Di","age":9}"#,
        r#"person:5={"name":"Ed","age":null}"#,
        r#"person:6={"name":null,"age":null}"#,
    ] {
        assert!(sent_records.iter().any(|record| record == expected), "{expected} is not in {sent_records:#?}");
    }
}

#[test]
fn a_column_that_a_filter_drops_is_not_fetched() {
    let redis = start_redis_with_people(100);
    let job = JobFile::new(
        r#"source { Redis { keys = "person:*", data_type = hash, schema { fields { name = string, f0 = int, f1 = int } } } }
           transform { Filter { include_fields = [name] } }
           sink { Console {} }"#,
    );

    let outcome = job.run_on(&redis, &["source"], &[]);

    assert_eq!(extract_rows(&outcome).iter().filter(|row| **row == r#"{"name":"Cy"}"#).count(), 20);
    assert_eq!(redis.get_call_count("hgetall"), 0);
}
