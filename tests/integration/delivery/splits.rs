//! Splits, and their distribution among instances.

use crc::{CRC_16_XMODEM, Crc};

use super::start_populated_redis;
use crate::support::{Deployment, Job, Keyferry, Redis, Table};

const STRINGS: &[Table] = &[Table::Strings];
const KEY_COUNT: u64 = 400;

#[test]
fn splits_in_one_process_send_each_row_once_across_a_crash() {
    let redis = start_populated_redis(&Table::ALL, 300);
    let job = Job::new_batch(&redis, &Table::ALL).with_source_option("splits", 4);

    job.clone().with_rate_limit(500).start_until_committed(&[], 30).kill();
    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
    assert_eq!(job.kafka.get_partition_count(&job.get_state_topic()), 4);
}

#[test]
fn a_batch_instance_sends_only_the_slots_of_its_splits() {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    let job = Job::new_batch(&redis, STRINGS).with_source_option("splits", ["0-999", "1000-8999", "9000-16383"]);
    let compute_slot = |key: &str| Crc::<u16>::new(&CRC_16_XMODEM).checksum(key.as_bytes()) % 16_384;

    job.run(&["--splits", "0,2"]).assert_exit_code(0);

    let mut middle_split_rows = Table::Strings.read_expected_rows(&redis);
    middle_split_rows.retain(|key, _| (1_000..9_000).contains(&compute_slot(key)));
    assert_eq!(job.audit_topics(&redis).lost, middle_split_rows.into_keys().collect::<Vec<_>>());
}

#[test]
fn batch_instances_that_start_together_do_not_fence_each_other() {
    let redis = start_populated_redis(STRINGS, 2_000);
    let job = Job::new_batch(&redis, STRINGS).with_source_option("splits", 4).with_rate_limit(1_000);

    let instances = ["0,1", "2", "3"].map(|splits| job.start(&["--splits", splits]));

    let sent_counts =
        instances.map(|instance| instance.wait_for_exit().assert_exit_code(0).get_summary("string").sent_count);
    assert_eq!(sent_counts.iter().sum::<u64>(), 2_000);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn overlapping_ranges_missing_slots_and_unknown_splits_are_rejected() {
    let redis = Redis::start();
    let job = Job::new_batch(&redis, STRINGS);

    job.clone()
        .with_source_option("splits", ["0-9000", "9000-16383"])
        .run(&[])
        .assert_exit_code(2)
        .assert_stderr_contains("9000");
    job.clone()
        .with_source_option("splits", ["0-8999", "9001-16383"])
        .run(&[])
        .assert_exit_code(2)
        .assert_stderr_contains("9000");
    job.with_source_option("splits", 2).run(&["--splits", "2"]).assert_exit_code(2).assert_stderr_contains("--splits");
}

/// Starts two instances of one streaming job, and waits until both have caught up.
fn start_two_instances() -> (Redis, Job, [Keyferry; 2]) {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    let job = Job::new_streaming(&redis, STRINGS).with_source_option("splits", 4);
    let instances = [job.start_until_caught_up(), job.start_until_caught_up()];
    (redis, job, instances)
}

fn update_all_rows_and_converge(redis: &Redis, job: &Job) {
    redis.run_commands(&(0..KEY_COUNT).map(|id| format!("INCR string:{id}")).collect::<Vec<_>>());
    job.assert_converges(redis);
}

#[test]
fn a_joining_instance_takes_half_of_the_rows_and_releases_them_when_it_leaves() {
    let (redis, job, [_first, second]) = start_two_instances();

    update_all_rows_and_converge(&redis, &job);
    let second_sent_count = second.stop().assert_exit_code(0).get_summary("string").sent_count;
    update_all_rows_and_converge(&redis, &job);

    assert!(
        (KEY_COUNT * 2 / 5..KEY_COUNT * 3 / 5).contains(&second_sent_count),
        "{second_sent_count} of {KEY_COUNT} rows"
    );
    assert_eq!(job.read_history(Table::Strings).len() as u64, 3 * KEY_COUNT);
}

#[test]
fn the_splits_of_a_killed_instance_are_reassigned() {
    let (redis, job, [first, _second]) = start_two_instances();

    first.kill();

    update_all_rows_and_converge(&redis, &job);
}

#[test]
fn a_suspended_instance_is_replaced_and_rejoins_when_it_resumes() {
    let (redis, job, [first, second]) = start_two_instances();

    first.suspend();
    update_all_rows_and_converge(&redis, &job);
    first.resume();
    update_all_rows_and_converge(&redis, &job);
    second.stop().assert_exit_code(0);
    update_all_rows_and_converge(&redis, &job);

    assert_eq!(job.read_history(Table::Strings).len() as u64, 4 * KEY_COUNT);
}

#[test]
fn a_standby_instance_takes_over_when_the_active_instance_stops() {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    let job = Job::new_streaming(&redis, STRINGS);
    let active = job.start_until_caught_up();
    let standby = job.start(&[]);
    standby.wait_until("both instances are in the consumer group", || {
        job.kafka.get_group_member_count(&format!("keyferry.{}", job.name)) == 2
    });

    update_all_rows_and_converge(&redis, &job);
    active.stop().assert_exit_code(0);
    update_all_rows_and_converge(&redis, &job);

    standby.stop().assert_exit_code(0);
}

#[test]
fn a_split_that_has_finished_its_part_of_a_run_still_sends_a_table_that_is_added_later() {
    let redis = start_populated_redis(&[Table::Strings, Table::Hashes], KEY_COUNT);
    for job in [Job::new_incremental(&redis, STRINGS), Job::new_batch(&redis, STRINGS)] {
        let job = job.with_source_option("splits", 2);
        job.run(&["--run-id", "night", "--splits", "0"]).assert_exit_code(0);
        job.clone()
            .with_rate_limit(300)
            .with_failpoints("crash-after-commit=1")
            .run(&["--run-id", "night", "--splits", "1"])
            .assert_crashed();

        let job = job.with_tables(&[Table::Strings, Table::Hashes]);
        job.run(&[]).assert_exit_code(0);

        job.audit_topics(&redis).assert_clean();
    }
}

#[test]
fn the_state_of_a_finished_full_batch_with_splits_restricts_no_later_run() {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    let job = Job::new_batch(&redis, STRINGS).with_source_option("splits", 2);
    let fixed_partition_job = job.clone().with_sink_option("partition", 0);
    let incremental_job =
        job.clone().with_env_option("snapshot", "incremental").with_table_option("keys", "string:[0-9]*");

    // The incremental job finds every row in the topic.
    for (job, expected_count) in
        [(&job, KEY_COUNT), (&job, KEY_COUNT), (&fixed_partition_job, KEY_COUNT), (&incremental_job, 0)]
    {
        job.spawn_command("check", &[]).wait_for_exit().assert_exit_code(0);
        let summary = job.run(&[]).assert_exit_code(0).get_summary("string");
        assert_eq!((summary.sent_count, summary.deleted_count), (expected_count, 0));
    }
}

#[test]
fn separately_interrupted_splits_resume_together_without_duplicates() {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    let job = Job::new_batch(&redis, STRINGS).with_source_option("splits", 2);
    for split in ["0", "1"] {
        job.clone()
            .with_rate_limit(300)
            .with_failpoints("crash-after-commit=1")
            .run(&["--splits", split])
            .assert_crashed();
    }

    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_key_too_long_for_the_ledger_is_a_bad_row_of_its_own_split_until_it_is_deleted() {
    let redis = start_populated_redis(STRINGS, 10);
    let keys: Vec<_> = (0..6).map(|id| format!("string:{id:.>8}{}", "x".repeat(70_000))).collect();
    for key in &keys {
        redis.run_args(&["SET", key, "1"]);
    }
    let job = Job::new_incremental(&redis, STRINGS).with_source_option("splits", 2);
    let job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead"));
    assert_eq!(job.run(&[]).assert_exit_code(3).get_summary("string").bad_count, 6);

    for key in &keys {
        redis.run_args(&["DEL", key]);
    }

    for split in ["0", "1"] {
        job.run(&["--splits", split]).assert_exit_code(0);
    }
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn one_of_two_concurrent_batches_on_the_same_splits_finishes() {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    for _ in 0..6 {
        let job = Job::new_incremental(&redis, STRINGS).with_source_option("splits", 4);

        let outcomes = [job.start(&[]), job.start(&[])].map(Keyferry::wait_for_exit);

        let [first, second] = &outcomes;
        assert!(first.status.success() || second.status.success(), "{}{}", first.stderr, second.stderr);
        job.audit_topics(&redis).assert_clean();
    }
}

#[test]
fn a_batch_fails_while_a_streaming_job_is_running() {
    let redis = start_populated_redis(STRINGS, 3_000);
    let job = Job::new_streaming(&redis, STRINGS);
    let _process = job.start_until_caught_up();

    job.clone()
        .with_env_option("job.mode", ())
        .with_env_option("snapshot", "incremental")
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("is running: stop it first");

    redis.run_command("SET string:new 1");
    job.assert_converges(&redis);
}
