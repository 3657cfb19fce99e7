//! Changes that the change feed does not report. The next scheduled pass is ten minutes away, so the streaming job
//! must detect the gap itself.

use super::{count_tombstones, start_populated_redis};
use crate::support::{Deployment, Job, KEYSPACE_EVENT_ARGS, Keyferry, Redis, Table, for_each_feed, wait_until};

for_each_feed!(
    changes_during_a_disconnection_are_detected,
    changes_behind_a_blackholed_connection_are_detected,
    a_flush_produces_tombstones,
    a_swapped_database_is_detected,
    a_restart_from_an_older_snapshot_is_detected
);

fn start_streaming_job(feed: &str, args: &[&str]) -> (Redis, Job, Keyferry) {
    let redis = Redis::with_proxy(&[&KEYSPACE_EVENT_ARGS, args].concat());
    redis.populate_table(Table::Strings, 300);
    let job = Job::new_streaming(&redis, &[Table::Strings]).with_feed(feed);
    let process = job.start_until_caught_up();
    (redis, job, process)
}

fn update_insert_and_delete(redis: &Redis) {
    redis.run_commands(&["SET string:1 11", "SET string:new 1", "DEL string:2"].map(String::from));
}

fn changes_during_a_disconnection_are_detected(feed: &str) {
    let (redis, job, _process) = start_streaming_job(feed, &[]);

    redis.proxy().reject_connections();
    update_insert_and_delete(&redis);
    redis.proxy().resume_traffic();

    job.assert_converges(&redis);
    assert_eq!(count_tombstones(&job, Table::Strings), 1);
}

fn changes_behind_a_blackholed_connection_are_detected(feed: &str) {
    let (redis, job, _process) = start_streaming_job(feed, &[]);

    redis.proxy().blackhole_connections();
    update_insert_and_delete(&redis);

    job.assert_converges(&redis);
    assert_eq!(count_tombstones(&job, Table::Strings), 1);
}

fn a_flush_produces_tombstones(feed: &str) {
    let (redis, job, _process) = start_streaming_job(feed, &[]);

    redis.run_command("FLUSHDB");

    job.assert_converges(&redis);
    assert_eq!(count_tombstones(&job, Table::Strings), 300);
}

fn a_swapped_database_is_detected(feed: &str) {
    let (redis, job, _process) = start_streaming_job(feed, &[]);
    redis.run_commands(&(5..300).map(|id| format!("COPY string:{id} string:{id} DB 1")).collect::<Vec<_>>());
    redis.run_command("COPY string:0 string:new DB 1");

    redis.run_command("SWAPDB 0 1");

    job.assert_converges(&redis);
    assert_eq!(count_tombstones(&job, Table::Strings), 5);
}

fn a_restart_from_an_older_snapshot_is_detected(feed: &str) {
    let (redis, job, _process) = start_streaming_job(feed, &[]);
    redis.run_command("SAVE");
    update_insert_and_delete(&redis);
    job.assert_converges(&redis);

    redis.restart();

    job.assert_converges(&redis);
    assert_eq!(job.read_history(Table::Strings).len(), 306);
}

#[test]
fn a_suspended_streaming_job_recovers_after_redis_disconnects_its_feed() {
    for feed in ["tracking", "notifications"] {
        let (redis, job, process) = start_streaming_job(feed, &[]);
        redis.run_args(&["CONFIG", "SET", "client-output-buffer-limit", "pubsub 64kb 0 0"]);
        let is_subscribed = || !redis.query::<String>("CLIENT LIST TYPE pubsub").is_empty();
        assert!(is_subscribed(), "{feed}: the feed is not a pubsub client, so no output buffer limit applies");
        let long_keys = (0..1_000).map(|id| format!("string:{id:01000}"));
        let bulk_writes: Vec<_> = long_keys.flat_map(|key| [format!("SET {key} 1"), format!("DEL {key}")]).collect();

        process.suspend();
        wait_until("Redis disconnects the feed", || {
            redis.run_commands(&bulk_writes);
            !is_subscribed()
        });
        update_insert_and_delete(&redis);
        process.resume();

        job.assert_converges(&redis);
    }
}

#[test]
fn a_redis_that_is_still_loading_is_not_treated_as_empty() {
    let (redis, job, process) =
        start_streaming_job("tracking", &["--key-load-delay", "10000", "--rdbcompression", "no"]);
    // While it loads an RDB file, Redis serves its clients once every 2 MB.
    redis.run_commands(&(0..40).map(|id| format!("SETRANGE padding:{id} 2100000 x")).collect::<Vec<_>>());

    redis.restart_with_data();
    redis.run_command("SET string:new 1");

    job.assert_converges(&redis);
    assert_eq!(count_tombstones(&job, Table::Strings), 0);
    assert!(
        process.read_stderr().matches("change feed").count() > 2,
        "the job did not connect while Redis was loading"
    );
}

#[test]
fn an_overflow_of_invalidations_starts_a_pass_that_detects_the_changes() {
    let (redis, job, process) = start_streaming_job("tracking", &[]);

    redis.run_args(&[
        "EVAL",
        "for n = 1, 1500 do redis.call('SET', 'string:' .. n .. string.rep('x', 10000), n) end",
        "0",
    ]);

    process.wait_for_log("faster than they could be sent");
    job.assert_converges(&redis);
}

#[test]
fn a_batch_finishes_although_another_database_is_flushed_repeatedly() {
    let redis = start_populated_redis(&[Table::Strings], 1_000);
    let job = Job::new_incremental(&redis, &[Table::Strings]).with_rate_limit(400);
    let process = job.start(&[]);

    wait_until("the run has finished", || {
        redis.run_commands(&["SELECT 1", "FLUSHDB", "SELECT 0"].map(String::from));
        process.read_stderr().contains("finished") || process.read_stdout().contains("finished")
    });

    process.wait_for_exit().assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();
}
