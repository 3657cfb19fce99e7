//! A schema that matches no stored field stops the job instead of sending a table of nulls.

use serde_json::json;

use super::{
    build_table_config, describe_records, extract_rows, read_records, run_console_job, start_redis_with_commands,
};
use crate::support::{Job, Redis};

const MISMATCH: &str = r#"no stored field matches a column of table "user""#;

fn with_user_table(job: Job, data_type: &str) -> Job {
    job.with_table_config(build_table_config("user", data_type, json!({ "name": "string", "age": "int" })))
}

#[test]
fn every_mode_stops_before_it_sends_a_row_and_lists_the_stored_fields() {
    let redis = start_redis_with_commands(&["HSET user:1 login ann years 41", "HSET user:2 login bo"]);
    for job in [Job::new_batch(&redis, &[]), Job::new_incremental(&redis, &[]), Job::new_streaming(&redis, &[])] {
        let job = with_user_table(job, "hash");

        job.run(&[]).assert_exit_code(1).assert_stderr_contains(MISMATCH).assert_stderr_contains(r#""login", "years""#);

        assert_eq!(read_records(&job, "user").len(), 0);
    }
}

#[test]
fn check_and_preview_report_the_mismatch_unless_it_is_allowed() {
    let redis = start_redis_with_commands(&[r#"SET user:1 {"nmae":"Ann"}"#]);
    let job = with_user_table(Job::new_incremental(&redis, &[]), "string");
    assert!(job.run_command("check", &[]).assert_exit_code(1).stdout.contains(MISMATCH));
    assert!(job.run_command("preview", &[]).stdout.contains(MISMATCH));
    job.run(&[]).assert_exit_code(1);

    let job = job.with_table_option("allow_unmatched_schema", true);

    let outcome = job.run_command("check", &[]);
    assert!(
        outcome.assert_exit_code(0).stdout.contains(r#""name" (nearest stored field: "nmae")"#),
        "{}",
        outcome.stdout
    );
    assert!(!job.run_command("preview", &[]).stdout.contains(MISMATCH));
    job.run(&[]).assert_exit_code(0);
    assert_eq!(describe_records(&read_records(&job, "user")), [r#"user:1={"name":null,"age":null}"#]);
}

#[test]
fn one_matching_value_among_the_first_thousand_suffices() {
    let redis = Redis::start();
    // The entries of a stream are read in order, and in several batches.
    let add_entries = "for i = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', 'other', string.rep('x', 2000)) end";
    for (key, unmatched_count) in [("sparse", "999"), ("user", "1000")] {
        redis.run_args(&["EVAL", add_entries, "1", key, unmatched_count]);
        redis.run_command(&format!("XADD {key} * name Ann"));
    }
    let run_job =
        |key| run_console_job(&redis, &format!("keys = {key}, data_type = stream, schema.fields.name = string"));

    assert_eq!(extract_rows(&run_job("sparse")).len(), 1000);
    assert_eq!(run_job("user").assert_exit_code(1).assert_stderr_contains(MISMATCH).stdout, "");
}

#[test]
fn a_later_run_sends_sparse_rows_but_an_edit_cannot_replace_the_rows_with_nulls() {
    let redis = start_redis_with_commands(&["HSET user:1 name Ann"]);
    let job = with_user_table(Job::new_incremental(&redis, &[]), "hash");
    job.run(&[]).assert_exit_code(0);
    redis.run_command("HSET user:1 other 1");
    redis.run_command("HDEL user:1 name");
    job.run(&[]).assert_exit_code(0);

    let job = job.with_table_option("schema", json!({ "fields": { "title": "string" } }));

    job.run(&[]).assert_exit_code(1).assert_stderr_contains(MISMATCH);
    job.run_command("repair", &["--yes"]).assert_exit_code(1).assert_stderr_contains(MISMATCH);
    assert_eq!(read_records(&job, "user").len(), 2);
}
