//! Server activity and settings that must not make a job read the same keys for ever.

use std::thread::sleep;
use std::time::Duration;

use super::{count_tombstones, start_populated_redis};
use crate::support::{Deployment, Job, Outcome, Redis, Table, wait_until};

const STRINGS: &[Table] = &[Table::Strings];

/// Runs a batch of about two seconds, and `commands` on their own connection at least five times per second.
fn run_batch_during(job: &Job, redis: &Redis, commands: &[&str]) -> Outcome {
    let mut connection = redis.connect().unwrap();
    let process = job.clone().with_rate_limit(300).start(&[]);
    wait_until("the job has exited", || {
        for command in commands {
            redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).exec(&mut connection).unwrap();
        }
        process.get_exit_status().is_some()
    });
    process.wait_for_exit()
}

#[test]
fn a_batch_finishes_although_other_databases_are_swapped_repeatedly() {
    let redis = start_populated_redis(STRINGS, 900);
    let job = Job::new_incremental(&redis, STRINGS);

    run_batch_during(&job, &redis, &["INCR counter", "SWAPDB 1 2"]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_streaming_job_detects_a_swap_of_its_database_among_those_of_others() {
    let redis = start_populated_redis(STRINGS, 300);
    redis.run_commands(&(5..300).map(|id| format!("COPY string:{id} string:{id} DB 1")).collect::<Vec<_>>());
    redis.run_command("SWAPDB 2 3");
    let job = Job::new_streaming(&redis, STRINGS);
    let process = job.start_until_caught_up();

    redis.run_command("SWAPDB 2 3");
    let initial_count = redis.get_call_count("exec");
    process.wait_until("the job has checked for swaps", || redis.get_call_count("exec") > initial_count + 3);
    assert!(!process.read_stderr().contains("swapped"));
    redis.run_command("SWAPDB 0 1");

    job.assert_converges(&redis);
    assert_eq!(count_tombstones(&job, Table::Strings), 5);
}

#[test]
fn a_batch_scans_once_although_keys_are_migrated_repeatedly() {
    let redis = start_populated_redis(STRINGS, 900);
    let target = Redis::start();
    let job = Job::new_batch(&redis, STRINGS);
    let migrate_command = format!("MIGRATE 127.0.0.1 {} moved 0 60000 REPLACE", target.get_port());

    let outcome = run_batch_during(&job, &redis, &["SELECT 1", "SET moved 1", &migrate_command]);

    assert_eq!(outcome.assert_exit_code(0).get_summary("string").unchanged_count, 0);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_batch_whose_scan_keeps_restarting_stops_after_the_retry_timeout() {
    let redis = start_populated_redis(STRINGS, 900);
    redis.run_commands(&(0..900).map(|id| format!("COPY string:{id} string:{id} DB 1")).collect::<Vec<_>>());
    let job = Job::new_batch(&redis, STRINGS).with_env_option("retry.timeout", "3s");

    run_batch_during(&job, &redis, &["SWAPDB 0 1"])
        .assert_exit_code(1)
        .assert_stderr_contains("swapped; gave up after 3s (retry.timeout)");
}

#[test]
fn no_connection_is_closed_as_idle_while_a_pass_reads_large_collections() {
    let redis = Redis::start();
    redis.run_commands(&(0..2_000).map(|id| format!("SADD set:{} {id}", id % 2)).collect::<Vec<_>>());
    redis.run_command("CONFIG SET timeout 1");
    let job = Job::new_incremental(&redis, &[Table::Sets]).with_rate_limit(400);

    let outcome = job.run(&[]);

    assert!(!outcome.assert_exit_code(0).stderr.contains("trying again"), "{}", outcome.stderr);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn the_read_of_a_deleted_key_causes_no_further_read_with_key_miss_notifications() {
    for flags in ["KAm", "EAm"] {
        let redis = Redis::with_args(&["--notify-keyspace-events", flags]);
        redis.populate_table(Table::Strings, 5);
        let job = Job::new_streaming(&redis, STRINGS).with_feed("notifications");
        let process = job.start_until_caught_up();
        let initial_count = redis.get_call_count("mget");

        redis.run_command("DEL string:1");
        process.wait_until("the tombstone is sent", || count_tombstones(&job, Table::Strings) == 1);
        // A loop would read the key in every tick of 10 ms.
        sleep(Duration::from_millis(300));

        assert_eq!(redis.get_call_count("mget") - initial_count, 1, "{flags}");
    }
}
