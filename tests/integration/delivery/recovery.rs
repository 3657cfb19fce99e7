//! Recovery of a full batch job from crashes and outages.
//!
//! Most scenarios run twice: with all safeguards, and with a failpoint that disables the safeguard under test, in which
//! case the audit must fail.

use std::thread::{self, sleep};
use std::time::Duration;

use super::{assert_duplicates_rows, assert_loses_rows, start_populated_redis};
use crate::support::{Audit, Deployment, Job, KafkaCluster, Outcome, Proxy, Record, Redis, Table};

const KEY_COUNT: u64 = 3_000;
const NO_FAILPOINTS: &str = "";
/// A fixed run ID prevents a second run if an attempt is killed after its last commit.
const RUN_ID_ARGS: &[&str] = &["--run-id", "only"];

fn create_string_job(failpoints: &str) -> (Redis, Job) {
    let redis = start_populated_redis(&[Table::Strings], KEY_COUNT);
    let job = Job::new_batch(&redis, &[Table::Strings]).with_failpoints(failpoints);
    (redis, job)
}

/// Returns a clone that reads slowly and keeps each transaction open for the maximum time.
fn with_rare_commits(job: &Job) -> Job {
    job.clone().with_rate_limit(100).with_env_option("checkpoint.interval", 10_000)
}

fn finish_and_audit(job: &Job, redis: &Redis) -> Audit {
    job.run(RUN_ID_ARGS).assert_exit_code(0);
    job.audit_topics(redis)
}

fn run_with_random_kills(failpoints: &str) -> Audit {
    let redis = start_populated_redis(&Table::ALL, 400);
    let job = Job::new_batch(&redis, &Table::ALL).with_failpoints(failpoints).with_sink_option("topic.partitions", 2);
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..8 {
        let process = job
            .clone()
            .with_rate_limit(400)
            .with_env_option("checkpoint.interval", 200)
            .start_until_written(RUN_ID_ARGS);
        sleep(Duration::from_millis(rng.u64(..400)));
        process.kill();
        let starting_process = job.clone().with_rate_limit(400).start(RUN_ID_ARGS);
        sleep(Duration::from_millis(rng.u64(..200)));
        starting_process.kill();
    }
    finish_and_audit(&job, &redis)
}

#[test]
fn sigkill_at_random_times_causes_no_loss_or_duplicates() {
    run_with_random_kills(NO_FAILPOINTS).assert_clean();
}

#[test]
fn without_transactions_sigkill_duplicates_rows() {
    assert_duplicates_rows(&run_with_random_kills("no-transactions"));
}

/// Crashes the job `"before"` or `"after"` a commit, three times. The large set spans several commits, so the SCAN
/// cursor alone does not determine which rows have been sent.
fn run_with_crashes(phase: &str, failpoints: &str) -> Audit {
    let redis = start_populated_redis(&[Table::Sets], 20);
    redis.run_commands(&(0..20_000).map(|id| format!("SADD set:big {id}")).collect::<Vec<_>>());
    let job = Job::new_batch(&redis, &[Table::Sets]).with_failpoints(failpoints);
    for commit_number in [3, 1, 2] {
        let crashing_job =
            job.with_failpoints(&format!("crash-{phase}-commit={commit_number},{failpoints}")).with_rate_limit(4_000);
        let outcome = crashing_job.run(RUN_ID_ARGS);
        outcome.assert_crashed();
    }
    finish_and_audit(&job, &redis)
}

#[test]
fn a_crash_just_before_a_commit_causes_no_loss_or_duplicates() {
    run_with_crashes("before", NO_FAILPOINTS).assert_clean();
}

#[test]
fn without_transactions_a_crash_just_before_a_commit_duplicates_rows() {
    assert_duplicates_rows(&run_with_crashes("before", "no-transactions"));
}

#[test]
fn a_crash_just_after_a_commit_causes_no_loss_or_duplicates() {
    run_with_crashes("after", NO_FAILPOINTS).assert_clean();
}

#[test]
fn without_the_ledger_a_crash_just_after_a_commit_duplicates_rows() {
    assert_duplicates_rows(&run_with_crashes("after", "no-ledger"));
}

fn restart_redis_during_run(failpoints: &str) -> Audit {
    let (redis, job) = create_string_job(failpoints);
    let process = job.clone().with_rate_limit(600).start_until_committed(RUN_ID_ARGS, 600);
    redis.restart_with_data();
    process.wait_for_exit().assert_exit_code(0);
    job.audit_topics(&redis)
}

#[test]
fn a_redis_restart_during_a_run_causes_no_loss_or_duplicates() {
    restart_redis_during_run(NO_FAILPOINTS).assert_clean();
}

#[test]
fn without_the_fingerprint_a_redis_restart_during_a_run_loses_rows() {
    assert_loses_rows(&restart_redis_during_run("no-fingerprint"));
}

#[test]
fn without_the_ledger_a_redis_restart_during_a_run_duplicates_rows() {
    assert_duplicates_rows(&restart_redis_during_run("no-ledger"));
}

fn restart_redis_between_attempts(failpoints: &str) -> Audit {
    let (redis, job) = create_string_job(failpoints);
    job.clone().with_rate_limit(600).start_until_committed(RUN_ID_ARGS, 1_000).kill();
    redis.restart_with_data();
    finish_and_audit(&job, &redis)
}

#[test]
fn a_redis_restart_between_two_attempts_causes_no_loss_or_duplicates() {
    restart_redis_between_attempts(NO_FAILPOINTS).assert_clean();
}

#[test]
fn without_the_fingerprint_and_the_ledger_a_redis_restart_between_attempts_loses_and_duplicates_rows() {
    let audit = restart_redis_between_attempts("no-fingerprint,no-ledger");
    assert_loses_rows(&audit);
    assert_duplicates_rows(&audit);
}

/// After `SWAPDB`, SCAN continues in the other database from a cursor that is already past some of its keys.
fn swap_database_during_run(failpoints: &str) -> Audit {
    let (redis, job) = create_string_job(failpoints);
    redis.run_command("SWAPDB 0 1");
    redis.run_commands(&(0..KEY_COUNT).map(|id| format!("SET string:old{id} {id}")).collect::<Vec<_>>());
    let process = job.clone().with_rate_limit(600).start_until_committed(RUN_ID_ARGS, 600);
    redis.run_command("SWAPDB 0 1");
    process.wait_for_exit().assert_exit_code(0);
    let mut history = job.read_history(Table::Strings);
    history.retain(|record| !record.key_as_str().starts_with("string:old"));
    Audit::from_full_batch(&history, &Table::Strings.read_expected_rows(&redis))
}

#[test]
fn a_database_swapped_in_during_a_run_is_sent_completely() {
    swap_database_during_run(NO_FAILPOINTS).assert_clean();
}

#[test]
fn without_the_fingerprint_a_database_swapped_in_during_a_run_loses_rows() {
    assert_loses_rows(&swap_database_during_run("no-fingerprint"));
}

/// A single shrink rarely makes SCAN return a key twice, so the keyspace grows and shrinks throughout the run.
fn shrink_keyspace_during_scan(failpoints: &str) -> Audit {
    let redis = Redis::with_args(&["--hz", "200"]);
    redis.populate_table(Table::Strings, 2_000);
    let job = Job::new_batch(&redis, &[Table::Strings]).with_failpoints(failpoints);
    let process = job.clone().with_rate_limit(500).start(RUN_ID_ARGS);
    while process.get_exit_status().is_none() {
        for statement in ["redis.call('SET', 'filler:' .. i, 1)", "redis.call('DEL', 'filler:' .. i)"] {
            redis.run_args(&["EVAL", &format!("for i = 1, 20000 do {statement} end"), "0"]);
            sleep(Duration::from_millis(60));
        }
    }
    process.wait_for_exit().assert_exit_code(0);
    job.audit_topics(&redis)
}

#[test]
fn a_keyspace_that_shrinks_during_the_scan_causes_no_duplicates() {
    shrink_keyspace_during_scan(NO_FAILPOINTS).assert_clean();
}

#[test]
fn without_the_ledger_a_keyspace_that_shrinks_during_the_scan_duplicates_rows() {
    assert!((0..5).any(|_| !shrink_keyspace_during_scan("no-ledger").duplicated.is_empty()));
}

/// Both jobs share one broker, because its startup takes most of the test's time.
#[test]
fn a_killed_broker_causes_no_loss_or_duplicates_unless_transactions_are_disabled() {
    let kafka_cluster = KafkaCluster::start_single_broker(&[]);
    let redis = start_populated_redis(&[Table::Strings], 10_000);
    let jobs = [NO_FAILPOINTS, "no-transactions"].map(|failpoints| {
        Job::new_batch(&redis, &[Table::Strings]).with_kafka(&kafka_cluster.create_client()).with_failpoints(failpoints)
    });

    let processes = jobs.each_ref().map(|job| job.clone().with_rate_limit(50).start_until_committed(RUN_ID_ARGS, 1));
    kafka_cluster[0].restart();
    for (job, process) in jobs.iter().zip(processes) {
        let count_committed_records = || job.kafka.read_visible_records(&job.get_topic("string")).len();
        let initial_count = count_committed_records();
        process.wait_until("the job commits more records", || count_committed_records() > initial_count + 50);
        process.stop().assert_exit_code(143);
    }

    // This simulates a power failure: the jobs and the broker are killed together, between two commits.
    let processes = thread::scope(|scope| {
        let handles =
            jobs.each_ref().map(|job| scope.spawn(|| with_rare_commits(job).start_until_written(RUN_ID_ARGS)));
        handles.map(|handle| handle.join().unwrap())
    });
    kafka_cluster[0].kill();
    drop(processes);
    kafka_cluster[0].restart();
    kafka_cluster.create_client().wait_until_replicated();

    finish_and_audit(&jobs[0], &redis).assert_clean();
    assert_duplicates_rows(&finish_and_audit(&jobs[1], &redis));
}

#[test]
fn commits_whose_replies_are_lost_are_not_resent() {
    let (redis, job) = create_string_job(NO_FAILPOINTS);
    let proxy = Proxy::for_kafka(&job.kafka);
    let process = job.clone().with_kafka_proxy(&proxy).with_rate_limit(100).start_until_committed(RUN_ID_ARGS, 1);
    for expected_count in 1..=3 {
        proxy.drop_commit_reply();
        process.wait_until("a reply is dropped", || proxy.get_dropped_reply_count() == expected_count);
    }
    process.stop().assert_exit_code(143);
    finish_and_audit(&job, &redis).assert_clean();
}

/// Returns the outcome of the suspended process, and the audit after its successor has finished.
fn resume_suspended_run_after_takeover(failpoints: &str) -> (Outcome, Audit) {
    let (redis, job) = create_string_job(failpoints);
    job.clone().with_rate_limit(100).start_until_committed(RUN_ID_ARGS, 1).stop().assert_exit_code(143);
    let first_process =
        with_rare_commits(&job).with_env_option("read_limit.rows_per_second", 500).start_until_written(RUN_ID_ARGS);
    first_process.suspend();
    let successor = job.clone().with_rate_limit(1_000).start_until_written(RUN_ID_ARGS);
    first_process.resume();
    let first_outcome = first_process.wait_for_exit();
    successor.wait_for_exit().assert_exit_code(0);
    (first_outcome, job.audit_topics(&redis))
}

#[test]
fn a_run_that_resumes_after_a_takeover_writes_nothing_and_reports_the_takeover() {
    let (first_outcome, audit) = resume_suspended_run_after_takeover(NO_FAILPOINTS);
    first_outcome.assert_exit_code(1).assert_stderr_contains("taken over by a newer run");
    audit.assert_clean();
}

#[test]
fn without_fencing_a_run_that_resumes_after_a_takeover_duplicates_rows() {
    let (_, audit) = resume_suspended_run_after_takeover("no-fencing");
    assert_duplicates_rows(&audit);
}

/// Interrupts a run, and recreates its state topic with the same offsets and with `edit` applied to one ledger record.
/// Also restarts Redis, so that the next attempt scans from cursor 0 and depends on the whole ledger.
fn edit_state_record(edit: fn(&mut Record), failpoints: &str) -> (Redis, Job) {
    let (redis, job) = create_string_job(failpoints);
    job.clone().with_rate_limit(300).start_until_committed(RUN_ID_ARGS, 200).stop().assert_exit_code(143);
    let kafka = &job.kafka;
    let topic = job.get_state_topic();
    let mut state_records = kafka.read_history(&topic);
    edit(state_records.iter_mut().filter(|record| record.key.starts_with(b"entries/")).nth(1).unwrap());
    let padding = Record { key: b"padding".to_vec(), ..state_records[0].clone() };
    let get_record_at =
        |offset| state_records.iter().find(|record| record.offset == offset).unwrap_or(&padding).clone();
    let copied_records: Vec<_> = (0..=state_records.last().unwrap().offset).map(get_record_at).collect();

    kafka.delete_topic(&topic);
    kafka.create_topic(&topic, 1, &[("cleanup.policy", "compact")]);
    kafka.produce_records(&topic, &copied_records);
    redis.restart_with_data();
    (redis, job)
}

/// Turns `record` into padding, which the job ignores, so that the later records keep their offsets.
fn remove_record(record: &mut Record) {
    record.key = b"padding".to_vec();
}

#[test]
fn a_job_resumes_from_an_exact_copy_of_its_state_topic() {
    let (redis, job) = edit_state_record(|_| {}, NO_FAILPOINTS);
    finish_and_audit(&job, &redis).assert_clean();
}

#[test]
fn a_missing_deleted_or_corrupt_state_record_stops_the_job_before_it_sends_anything() {
    let corruptions: [fn(&mut Record); 3] =
        [remove_record, |record| record.value = None, |record| record.value.as_mut().unwrap()[20] ^= 1];
    for corruption in corruptions {
        let (_redis, job) = edit_state_record(corruption, NO_FAILPOINTS);
        let initial_history = job.read_history(Table::Strings);

        job.run(RUN_ID_ARGS)
            .assert_exit_code(1)
            .assert_stderr_contains("state is corrupt")
            .assert_stderr_contains("reset");

        assert_eq!(job.read_history(Table::Strings), initial_history);
    }
}

#[test]
fn without_the_record_check_a_missing_state_record_duplicates_rows() {
    let (redis, job) = edit_state_record(remove_record, "no-record-check");
    assert_duplicates_rows(&finish_and_audit(&job, &redis));
}
