//! Incremental batch jobs, which send only the changes since the previous run.

use super::{count_tombstones, describe_records, start_populated_redis};
use crate::support::{Deployment, Job, Table};

#[test]
fn a_run_without_changes_sends_no_record_even_after_a_redis_restart() {
    let redis = start_populated_redis(&Table::ALL, 100);
    let job = Job::new_incremental(&redis, &Table::ALL);
    job.run(&[]).assert_exit_code(0);
    let first_audit = job.audit_topics(&redis);
    first_audit.assert_clean();

    redis.restart_with_data();
    let outcome = job.run(&[]);

    outcome.assert_exit_code(0);
    assert_eq!(job.audit_topics(&redis).record_count, first_audit.record_count);
    assert_eq!(
        [outcome.get_summary("string").unchanged_count, outcome.get_summary("zset").unchanged_count],
        [100, 300]
    );
    assert_eq!(job.kafka.get_topic_setting(&job.get_topic("string"), "cleanup.policy"), "compact");
}

#[test]
fn a_run_sends_changed_rows_and_tombstones_for_deleted_rows() {
    let redis = start_populated_redis(&[Table::Hashes], 100);
    let job = Job::new_incremental(&redis, &[Table::Hashes]);
    job.run(&[]).assert_exit_code(0);
    redis.run_commands(
        &["HSET hash:1 n 11", "HSET hash:new n 7", "DEL hash:2", "HSET hash:3 undeclared y"].map(String::from),
    );

    let summary = job.run(&[]).assert_exit_code(0).get_summary("hash");

    let changes = describe_records(&job.read_history(Table::Hashes)[100..]);
    assert_eq!(changes, [r#"hash:1={"n":11}"#, "hash:2 deleted", r#"hash:new={"n":7}"#]);
    assert_eq!([summary.sent_count, summary.unchanged_count, summary.deleted_count], [2, 98, 1]);
}

#[test]
fn deleted_collections_and_deleted_members_produce_tombstones() {
    let redis = start_populated_redis(&Table::UPSERT, 20);
    let job = Job::new_incremental(&redis, &Table::UPSERT);
    job.run(&[]).assert_exit_code(0);
    redis.run_commands(&Table::UPSERT.map(|table| format!("DEL {}", table.format_key(0))));
    redis.run_commands(&["HDEL entries:1 0", "LPOP list:1", "SREM set:1 0", "ZREM zset:1 0"].map(String::from));

    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
    assert_eq!(Table::UPSERT.map(|table| count_tombstones(&job, table)), [1, 1, 4, 4, 4, 4]);
}

#[test]
fn the_full_flag_resends_every_row_and_still_detects_deletes() {
    let redis = start_populated_redis(&[Table::Strings], 100);
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    job.run(&[]).assert_exit_code(0);
    redis.run_command("DEL string:5");

    let summary = job.run(&["--full"]).assert_exit_code(0).get_summary("string");

    assert_eq!([summary.sent_count, summary.deleted_count], [99, 1]);
    let audit = job.audit_topics(&redis);
    assert!(audit.has_converged() && audit.duplicated.len() == 99, "{audit}");
    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").sent_count, 0);
}

#[test]
fn an_interrupted_run_neither_duplicates_rows_nor_deletes_rows_that_it_had_scanned() {
    let redis = start_populated_redis(&[Table::Strings], 2_000);
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    job.run(&[]).assert_exit_code(0);
    let changes = (0..2_000).map(|id| if id < 100 { format!("DEL string:{id}") } else { format!("INCR string:{id}") });
    redis.run_commands(&changes.collect::<Vec<_>>());

    job.clone().with_rate_limit(300).start_until_committed(&[], 2_300).kill();
    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
    assert_eq!(count_tombstones(&job, Table::Strings), 100);
}

#[test]
fn a_table_that_ignores_deletes_sends_no_tombstone() {
    let redis = start_populated_redis(&[Table::Strings], 10);
    let job = Job::new_incremental(&redis, &[Table::Strings]).with_table_option("deletes", "ignore");
    job.run(&[]).assert_exit_code(0);
    redis.run_commands(&["DEL string:1", "SET string:2 22"].map(String::from));

    job.run(&[]).assert_exit_code(0);

    assert_eq!(describe_records(&job.read_history(Table::Strings)[10..]), [r#"string:2={"n":22}"#]);
}

#[test]
fn a_streaming_job_resumes_from_the_ledger_of_an_incremental_batch() {
    let redis = start_populated_redis(&[Table::Strings], 100);
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    job.run(&[]).assert_exit_code(0);
    redis.run_command("DEL string:1");

    job.clone()
        .with_env_option("snapshot", ())
        .with_env_option("job.mode", "STREAMING")
        .start_until_caught_up()
        .stop()
        .assert_exit_code(0);

    assert_eq!(describe_records(&job.read_history(Table::Strings)[100..]), ["string:1 deleted"]);
}
