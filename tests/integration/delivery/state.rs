//! Compaction of the state, and its consistency after changes to the job or its topics.

use serde_json::json;

use super::{count_tombstones, describe_records, start_populated_redis};
use crate::support::{Deployment, Job, Redis, Table, wait_until_ok};

const STRINGS: &[Table] = &[Table::Strings];

#[test]
fn compaction_keeps_the_state_small_and_correct_across_many_updates() {
    const KEY_COUNT: u64 = 4_000;
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    let job = Job::new_streaming(&redis, STRINGS);
    let aggressive_compaction = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "200"),
        ("min.cleanable.dirty.ratio", "0.01"),
        ("delete.retention.ms", "200"),
    ];
    job.kafka.create_topic(&job.get_state_topic(), 1, &aggressive_compaction);
    let measure_state_bytes = || -> usize {
        let state_records = job.kafka.read_history(&job.get_state_topic());
        state_records.iter().map(|record| record.key.len() + record.value.as_ref().map_or(0, Vec::len)).sum()
    };
    let process = job.start_until_caught_up();
    let initial_bytes = measure_state_bytes();

    for round in 1..=20 {
        redis.run_commands(&(0..KEY_COUNT).map(|id| format!("INCR string:{id}")).collect::<Vec<_>>());
        process.wait_until("the updates of this round are sent", || {
            job.kafka.get_end_offset(&job.get_topic("string")) as u64 >= (round + 1) * KEY_COUNT
        });
    }
    wait_until_ok("the state to shrink", || {
        // The active segment is not compacted until a write causes it to roll.
        redis.run_command("INCR string:0");
        let current_bytes = measure_state_bytes();
        if current_bytes <= 3 * initial_bytes {
            Ok(())
        } else {
            Err(format!("{current_bytes} bytes; the initial size was {initial_bytes}"))
        }
    });
    process.stop().assert_exit_code(0);

    redis.run_command("DEL string:1");
    let _process = job.start_until_caught_up();
    job.assert_converges(&redis);
    assert_eq!(count_tombstones(&job, Table::Strings), 1);
}

#[test]
fn adding_a_table_sends_only_that_table_and_removing_one_deletes_nothing() {
    let redis = start_populated_redis(&[Table::Strings, Table::Hashes], 100);
    let string_job = Job::new_incremental(&redis, STRINGS);
    let two_table_job = string_job.clone().with_tables(&[Table::Hashes, Table::Strings]);
    let hash_job = string_job.clone().with_tables(&[Table::Hashes]);

    for job in [&string_job, &two_table_job, &hash_job] {
        job.run(&[]).assert_exit_code(0);
    }

    let audit = two_table_job.audit_topics(&redis);
    audit.assert_clean();
    assert_eq!(audit.record_count, 200);
}

#[test]
fn a_table_added_to_an_unfinished_run_is_scanned_from_the_start() {
    let redis = start_populated_redis(&[Table::Strings, Table::Hashes], 2_000);
    let job = Job::new_batch(&redis, STRINGS);
    job.clone().with_rate_limit(500).start_until_committed(&[], 500).stop().assert_exit_code(143);

    let job = job.with_tables(&[Table::Strings, Table::Hashes]);
    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_changed_schema_resends_the_rows() {
    let redis = start_populated_redis(&[Table::Hashes], 2);
    let job = Job::new_incremental(&redis, &[Table::Hashes]);
    job.run(&[]).assert_exit_code(0);

    let extended_schema = json!({ "fields": { "n": "bigint", "undeclared": "string" } });
    job.clone().with_table_option("schema", extended_schema).run(&[]).assert_exit_code(0);

    let resent_records = describe_records(&job.read_history(Table::Hashes)[2..]);
    assert_eq!(resent_records, [r#"hash:0={"n":0,"undeclared":"x"}"#, r#"hash:1={"n":1,"undeclared":"x"}"#]);
}

#[test]
fn a_topic_that_is_recreated_between_runs_causes_a_resend_of_only_its_table() {
    let redis = start_populated_redis(&[Table::Strings, Table::Hashes], 100);
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Hashes]);
    job.run(&[]).assert_exit_code(0);

    job.kafka.delete_topic(&job.get_topic("string"));
    job.kafka.create_topic(&job.get_topic("string"), 3, &[]);
    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_topic_that_is_recreated_during_a_streaming_job_causes_a_resend_of_its_table() {
    let redis = start_populated_redis(STRINGS, 100);
    let job = Job::new_streaming(&redis, STRINGS);
    let process = job.start_until_caught_up();

    process.suspend();
    job.kafka.delete_topic(&job.get_topic("string"));
    job.kafka.create_topic(&job.get_topic("string"), 1, &[]);
    process.resume();

    job.assert_converges(&redis);
}

#[test]
fn a_narrower_pattern_is_rejected_unless_it_excludes_only_unsent_keys() {
    let redis = Redis::start();
    redis.run_commands(&["SET string:1 1", "SET string:22 2", "SET string:bad x"].map(String::from));
    let job = Job::new_incremental(&redis, &[Table::Strings]).with_table_option("schema.table", "string");
    let job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead"));
    job.run(&[]).assert_exit_code(3);

    job.clone()
        .with_table_option("keys", "string:?")
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("string:22")
        .assert_stderr_contains("keyferry repair");
    redis.run_command("SET string:bad 3");

    let outcome = job.with_table_option("keys", "string:[0-9]*").run(&[]);
    assert_eq!(outcome.assert_exit_code(0).get_summary("string").sent_count, 0);
}

/// Creates an incremental job with one table for each of `patterns`. All tables write to the same topic.
fn create_shared_topic_job(redis: &Redis, patterns: &[&str]) -> Job {
    let job = Job::new_incremental(redis, &[]);
    with_patterns(&job.clone().with_sink_option("topic", job.get_topic("users")), patterns)
}

fn with_patterns(job: &Job, patterns: &[&str]) -> Job {
    let mut job = job.clone().with_tables(&[]);
    for pattern in patterns {
        job = job.with_table_config(json!({ "keys": pattern, "data_type": "string" }));
    }
    job
}

#[test]
fn a_table_that_is_renamed_by_a_new_pattern_keeps_its_ledger() {
    let redis = Redis::start();
    redis.run_command("MSET user:eu:1 a user:eu:2 b user:us:1 c");
    let job = create_shared_topic_job(&redis, &["user:eu:*"]);
    job.run(&[]).assert_exit_code(0);
    redis.run_command("DEL user:eu:2");

    let summary = with_patterns(&job, &["order:*", "user:*"]).run(&[]).assert_exit_code(0).get_summary("user");

    assert_eq!((summary.sent_count, summary.unchanged_count, summary.deleted_count), (1, 1, 1));
    with_patterns(&job, &["user:us:*"])
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("user:eu:1")
        .assert_stderr_contains("keyferry repair");
}

#[test]
fn removing_one_of_the_tables_of_a_topic_logs_a_warning() {
    let redis = Redis::start();
    redis.run_command("MSET user:eu:1 a user:us:1 c");
    let job = create_shared_topic_job(&redis, &["user:eu:*", "user:us:*"]);
    job.run(&[]).assert_exit_code(0);

    let reduced_job = with_patterns(&job, &["order:*", "user:us:*"]);
    let check_outcome = reduced_job.spawn_command("check", &[]).wait_for_exit();
    assert!(check_outcome.assert_exit_code(0).stdout.contains("is no longer in the job"));
    let run_outcome = reduced_job.run(&[]);
    run_outcome.assert_exit_code(0).assert_stderr_contains(r#""user_eu" is no longer in the job"#);
    assert_eq!(run_outcome.get_summary("user_us").sent_count, 0);
}
