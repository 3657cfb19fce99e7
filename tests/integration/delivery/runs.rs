//! Run IDs, exit codes and signals, and the `reset` command.

use super::start_populated_redis;
use crate::support::{Audit, Deployment, Job, KafkaClient, Keyferry, Redis, ReservedPort, Table};

const STRINGS: &[Table] = &[Table::Strings];

#[test]
fn each_run_of_a_full_batch_sends_every_row_once() {
    let redis = start_populated_redis(STRINGS, 200);
    let job = Job::new_batch(&redis, STRINGS);

    job.run(&[]).assert_exit_code(0);
    job.run(&[]).assert_exit_code(0);

    let history = job.read_history(Table::Strings);
    assert_eq!(history.len(), 400);
    for run_records in history.chunks(200) {
        Audit::from_full_batch(run_records, &Table::Strings.read_expected_rows(&redis)).assert_clean();
    }
}

#[test]
fn a_finished_run_is_not_repeated_with_the_same_run_id() {
    let redis = start_populated_redis(STRINGS, 200);
    let job = Job::new_batch(&redis, STRINGS);

    job.run(&["--run-id", "monday"]).assert_exit_code(0);
    job.run(&["--run-id", "monday"]).assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();

    job.run(&["--run-id", "tuesday"]).assert_exit_code(0);
    assert_eq!(job.read_history(Table::Strings).len(), 400);
}

#[test]
fn another_run_id_abandons_an_unfinished_run_and_starts_from_the_beginning() {
    let redis = start_populated_redis(STRINGS, 3_000);
    let job = Job::new_batch(&redis, STRINGS);
    job.clone().with_rate_limit(100).start_until_committed(&["--run-id", "monday"], 1).stop().assert_exit_code(143);
    let abandoned_count = job.read_history(Table::Strings).len();

    job.run(&["--run-id", "tuesday"]).assert_exit_code(0);

    let history = job.read_history(Table::Strings);
    Audit::from_full_batch(&history[abandoned_count..], &Table::Strings.read_expected_rows(&redis)).assert_clean();
}

#[test]
fn a_run_with_a_slow_replay_still_takes_over_and_an_incompatible_run_does_not() {
    let redis = start_populated_redis(STRINGS, 3_000);
    let job = Job::new_incremental(&redis, STRINGS)
        .with_table_option("schema.table", "string")
        .with_failpoints("slow-replay");
    let first_process = job.clone().with_rate_limit(20).start_until_committed(&[], 1);
    let narrowed_job = job.clone().with_table_option("keys", "string:x*");
    narrowed_job.run(&[]).assert_exit_code(1).assert_stderr_contains("keyferry repair");
    let sent_count = job.read_history(Table::Strings).len();
    first_process
        .wait_until("the first run sends more records", || job.read_history(Table::Strings).len() > sent_count);

    job.clone().with_env_option("retry.timeout", "2s").run(&[]).assert_exit_code(0);

    first_process.wait_for_exit().assert_exit_code(1).assert_stderr_contains("taken over by a newer run");
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_signal_commits_the_uncommitted_records_and_the_next_run_resumes() {
    let redis = start_populated_redis(STRINGS, 3_000);
    let job = Job::new_batch(&redis, STRINGS);
    let job_with_rare_commits = job.clone().with_rate_limit(100).with_env_option("checkpoint.interval", 10_000);

    for (signal, exit_code) in [(libc::SIGTERM, 143), (libc::SIGINT, 130)] {
        let initial_count = job.read_history(Table::Strings).len();
        let process = job_with_rare_commits.start_until_written(&[]);
        process.send_signal(signal);
        process.wait_for_exit().assert_exit_code(exit_code);
        assert!(job.read_history(Table::Strings).len() > initial_count);
    }

    job.run(&[]).assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_bad_row_stops_the_job_and_a_rerun_after_the_fix_causes_no_duplicates() {
    let redis = start_populated_redis(STRINGS, 3_000);
    let job = Job::new_batch(&redis, STRINGS);
    job.clone().with_rate_limit(100).start_until_committed(&[], 1).stop().assert_exit_code(143);
    let sent_records = job.read_history(Table::Strings);
    let mut unsent_rows = Table::Strings.read_expected_rows(&redis);
    unsent_rows.retain(|key, _| sent_records.iter().all(|record| record.key_as_str() != key));
    let (key, _) = unsent_rows.pop_first().unwrap();
    redis.run_command(&format!("SET {key} 1.9"));

    job.run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("string")
        .assert_stderr_contains(&key)
        .assert_stderr_contains("column")
        .assert_stderr_contains("1.9")
        .assert_stderr_contains("fraction");

    redis.run_command(&format!("SET {key} 2"));
    job.run(&[]).assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn an_invalid_job_file_exits_2_and_reports_the_line_and_the_closest_option_name() {
    let job = Job::new_batch(&Redis::start(), STRINGS);
    let file =
        job.write_file("typo.conf", "Redis {\n  host = \"127.0.0.1\"\n  keys = \"a:*\"\n  data_tpye = string\n}\n");

    Keyferry::run(&["run", &file])
        .assert_exit_code(2)
        .assert_stderr_contains("typo.conf:4")
        .assert_stderr_contains("data_type");
}

#[test]
fn an_unreachable_redis_at_startup_is_reported_with_its_address() {
    let redis = Redis::start();
    redis.kill();

    Job::new_batch(&redis, STRINGS).run(&[]).assert_exit_code(1).assert_stderr_contains(&redis.get_address());
}

#[test]
fn an_unreachable_kafka_at_startup_is_reported_with_its_address() {
    let redis = Redis::start();
    let unused_port = ReservedPort::reserve();

    Job::new_batch(&redis, STRINGS)
        .with_kafka(&KafkaClient::new(&unused_port.get_address()))
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains(&unused_port.get_address());
}

#[test]
fn a_wrong_password_is_reported_but_not_printed() {
    let redis = Redis::with_args(&["--requirepass", "sesame"]);

    let outcome = Job::new_batch(&redis, STRINGS).with_source_option("auth", "barley").run(&[]);

    assert!(!outcome.assert_exit_code(1).assert_stderr_contains("password").stderr.contains("barley"));
}

#[test]
fn an_outage_longer_than_the_retry_timeout_fails_the_run_and_loses_no_rows() {
    let redis = start_populated_redis(STRINGS, 3_000);
    let job = Job::new_batch(&redis, STRINGS).with_env_option("retry.timeout", "1s");
    let process = job.clone().with_rate_limit(300).start_until_committed(&[], 1);

    redis.run_command("SAVE");
    redis.kill();
    process.wait_for_exit().assert_exit_code(1).assert_stderr_contains(&redis.get_address());

    redis.restart();
    job.run(&[]).assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn reset_deletes_the_state_only_with_confirmation() {
    let redis = start_populated_redis(STRINGS, 200);
    let job = Job::new_incremental(&redis, STRINGS);
    job.run(&[]).assert_exit_code(0);

    job.spawn_command("reset", &[]).wait_for_exit().assert_exit_code(2).assert_stderr_contains("--yes");
    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").sent_count, 0);

    job.spawn_command("reset", &["--yes"]).wait_for_exit().assert_exit_code(0);
    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").sent_count, 200);
    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").unchanged_count, 200);
    assert_eq!(job.read_history(Table::Strings).len(), 400);
}

#[test]
fn reset_fails_while_a_batch_is_running() {
    let redis = start_populated_redis(STRINGS, 3_000);
    let job = Job::new_batch(&redis, STRINGS);
    let process = job.clone().with_rate_limit(50).start_until_committed(&[], 1);

    job.spawn_command("reset", &["--yes"]).wait_for_exit().assert_exit_code(1);

    process.stop().assert_exit_code(143);
    job.run(&[]).assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn reset_fails_while_a_streaming_job_is_running_and_does_not_stop_it() {
    let redis = start_populated_redis(STRINGS, 200);
    let job = Job::new_streaming(&redis, STRINGS);
    let process = job.start_until_caught_up();

    job.spawn_command("reset", &["--yes"]).wait_for_exit().assert_exit_code(1);

    redis.populate_table(Table::Strings, 300);
    job.assert_converges(&redis);
    process.stop().assert_exit_code(0);
    job.spawn_command("reset", &["--yes"]).wait_for_exit().assert_exit_code(0);
}
