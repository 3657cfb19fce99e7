//! Topics with records of other jobs, other tools and earlier definitions of the job.

use serde_json::json;

use super::{
    assert_no_differences, assert_single_note, build_record, duplicate_last_record, get_report, list_differences,
    run_repair, start_redis_with_strings,
};
use crate::support::{Deployment, Job, Redis, Table};

#[test]
fn the_rows_of_another_job_are_ignored_but_those_of_an_unknown_writer_are_extra() {
    let redis = start_redis_with_strings(5);
    let other_redis = Redis::start();
    other_redis.run_commands(&["a", "b", "c"].map(|id| format!("SET string:{id} 1")));
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    let topic = job.get_topic("string");
    let other_job = Job::new_incremental(&other_redis, &[Table::Strings]).with_sink_option("topic", &topic);
    job.run(&[]).assert_exit_code(0);
    other_job.run(&[]).assert_exit_code(0);
    other_job.run(&["--full"]).assert_exit_code(0);
    other_redis.run_command("DEL string:c");
    other_job.run(&[]).assert_exit_code(0);
    assert_single_note(&get_report(&job, &[], 0), &["2 record keys", "another job"]);
    assert_single_note(&get_report(&other_job, &[], 0), &["5 record keys", "another job"]);

    redis.run_command("DEL string:1");
    job.kafka.produce_records(&topic, &[build_record("string:unknown", "1")]);
    assert_eq!(list_differences(&job, 1), [r#"extra "string:1""#, r#"extra "string:unknown""#]);
    run_repair(&job);
    assert_no_differences(&job);
    assert_no_differences(&other_job);
}

#[test]
fn the_rows_of_a_removed_table_are_noted_until_repair_deletes_them() {
    let redis = start_redis_with_strings(5);
    redis.populate_table(Table::Sets, 2);
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Sets]);
    let topic = job.get_topic("all");
    let job = job.with_sink_option("topic", topic);
    job.run(&[]).assert_exit_code(0);
    let job = job.with_tables(&[Table::Strings]);
    job.run(&[]).assert_exit_code(0);
    assert_single_note(&get_report(&job, &[], 0), &["6 record keys", "keyferry repair"]);
    run_repair(&job);
    assert_eq!(get_report(&job, &[], 0)["notes"], json!([]));
}

#[test]
fn repair_supersedes_a_duplicate_and_hides_no_later_one() {
    let redis = start_redis_with_strings(5);
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    job.run(&[]).assert_exit_code(0);
    duplicate_last_record(&job, Table::Strings, "string:1");
    run_repair(&job);
    assert_no_differences(&job);

    redis.run_command("SET string:2 77");
    job.run(&[]).assert_exit_code(0);
    duplicate_last_record(&job, Table::Strings, "string:2");
    assert_eq!(list_differences(&job, 1), [r#"repeated "string:2""#]);
    run_repair(&job);
    assert_no_differences(&job);
}

#[test]
fn tables_with_and_without_unique_record_keys_can_share_a_topic() {
    let redis = start_redis_with_strings(5);
    redis.run_commands(&["SET log:1 1", "SET log:2 2"].map(String::from));
    let build_log_table = |name: &str| {
        json!({ "keys": "log:*", "data_type": "string", "deletes": "ignore",
            "schema": { "table": name, "fields": { name: "int" } } })
    };
    let job = Job::new_incremental(&redis, &[Table::Strings])
        .with_table_config(build_log_table("a"))
        .with_table_config(build_log_table("b"));
    let topic = job.get_topic("all");
    let job = job.with_sink_option("topic", topic);
    job.run(&[]).assert_exit_code(0);
    assert_eq!(get_report(&job, &[], 0)["notes"], json!([]));
}
