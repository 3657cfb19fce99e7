//! Long lists that are written while they are read.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::start_populated_redis;
use crate::support::{Job, Keyferry, Redis, Table};

const KEY: &str = "list:queue";
const UNREADABLE_LOG: &str = "cannot be read as of one instant";

/// Starts a server with a list of the elements from 0 to `length - 1`, and with one string.
fn start_redis_with_list(length: u64) -> Redis {
    let redis = start_populated_redis(&[Table::Strings], 1);
    let script = "for n = 0, ARGV[1] - 1 do redis.call('RPUSH', KEYS[1], n) end";
    redis.run_args(&["EVAL", script, "1", KEY, &length.to_string()]);
    redis
}

/// Sets its flag on drop, so that a failed assertion also stops the thread that polls it.
struct StopGuard<'a>(&'a AtomicBool);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Calls `operation` while another thread atomically replaces the list's first element by a new last one.
fn run_while_rotating<T>(redis: &Redis, operation: impl FnOnce() -> T) -> T {
    let script = "redis.call('RPUSH', KEYS[1], redis.call('LINDEX', KEYS[1], -1) + 1) redis.call('LPOP', KEYS[1])";
    let is_stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_stopped.load(Ordering::Relaxed) {
                redis.run_args(&["EVAL", script, "1", KEY]);
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let _guard = StopGuard(&is_stopped);
        operation()
    })
}

fn read_elements(job: &Job) -> Vec<u64> {
    job.read_history(Table::Lists).iter().map(|record| record.parse_json()["n"].as_u64().unwrap()).collect()
}

#[track_caller]
fn assert_forwards_string(redis: &Redis, job: &Job, process: &Keyferry) {
    redis.run_command("SET string:new 1");
    process.wait_until("the new string is sent", || job.read_history(Table::Strings).len() == 2);
}

#[test]
fn a_full_batch_sends_a_changing_list_as_of_one_instant() {
    const LENGTH: u64 = 5_000;
    for semantics in ["EXACTLY_ONCE", "AT_LEAST_ONCE"] {
        let redis = start_redis_with_list(LENGTH);
        // With the rate limit, a paged read takes a second.
        let job = Job::new_batch(&redis, &[Table::Lists])
            .with_sink_option("semantics", semantics)
            .with_env_option("read_limit.rows_per_second", LENGTH);

        let process = job.start(&[]);
        process.wait_until("a page has been read", || redis.get_call_count("exec") > 1);
        run_while_rotating(&redis, || process.wait_for_exit()).assert_exit_code(0);

        let elements = read_elements(&job);
        assert_eq!(elements, Vec::from_iter(elements[0]..elements[0] + LENGTH));
    }
}

#[test]
fn a_full_batch_sends_one_version_of_a_list_although_redis_disconnects_while_it_is_sent() {
    const LENGTH: usize = 100_000;
    let redis = start_redis_with_list(LENGTH as u64);
    redis.run_command("RPUSH list:short -1 -2");
    let options = format!(r#"url = "redis://{}", keys = "list:*", data_type = list"#, redis.get_address());
    let job = Job::new_batch(&redis, &[]);
    let mut command =
        Keyferry::build_command(&["run", &job.write_file("console.conf", &format!("Redis {{ {options} }}"))]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    // The job blocks while its output is not read.
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.by_ref().take(10).count(), 10);

    for key in [KEY, "list:short"] {
        redis.run_command(&format!("LSET {key} 0 replaced"));
    }
    let scan_count = redis.get_call_count("scan");
    redis.run_command("CLIENT KILL TYPE normal");
    let remaining_count = lines.count();

    assert_eq!((10 + remaining_count, child.wait().unwrap().code()), (LENGTH + 2, Some(0)));
    assert!(redis.get_call_count("scan") > scan_count, "the job has not reconnected");
}

#[test]
fn a_changing_list_of_over_a_million_elements_is_sent_and_stops_no_other_table() {
    let redis = start_redis_with_list(1_000_100);
    let job = Job::new_streaming(&redis, &[Table::Strings, Table::Lists])
        .with_env_option("read_limit.rows_per_second", 20_000);

    run_while_rotating(&redis, || {
        let process = job.start_until_committed(&[], 1);
        // Only the read with one command can get this far.
        let count_offsets = || job.kafka.get_end_offset(&job.get_topic("list"));
        process.wait_until("the list is being sent", || count_offsets() > 40_000);

        assert_forwards_string(&redis, &job, &process);
        assert!(!process.read_stderr().contains(UNREADABLE_LOG));
    });
}

#[test]
fn a_changing_list_that_is_too_long_for_one_command_stops_no_other_table_and_is_sent_when_the_writes_end() {
    let redis = start_redis_with_list(5_000);
    let job = Job::new_streaming(&redis, &[Table::Strings, Table::Lists]).with_failpoints("short-lists");
    let limited_job = job.clone().with_env_option("read_limit.rows_per_second", 5_000);

    let process = run_while_rotating(&redis, || {
        let process = limited_job.start_until_caught_up();
        assert!(process.read_stderr().contains(UNREADABLE_LOG));
        assert_forwards_string(&redis, &job, &process);
        process
    });
    job.assert_converges(&redis);
    process.stop().assert_exit_code(0);

    // A rebuild stays incomplete while the list is unreadable, so the next start still knows all its rows.
    job.delete_state_topics();
    run_while_rotating(&redis, || limited_job.start_until_caught_up().stop()).assert_exit_code(0);
    let _process = job.start_until_caught_up();
    job.assert_converges(&redis);
}

#[test]
fn a_batch_fails_if_a_changing_list_is_too_long_for_one_command() {
    let redis = start_redis_with_list(5_000);
    let job = Job::new_batch(&redis, &[Table::Lists]).with_rate_limit(2_000).with_failpoints("short-lists");

    run_while_rotating(&redis, || job.run(&[])).assert_exit_code(1).assert_stderr_contains(UNREADABLE_LOG);

    assert_eq!(read_elements(&job), [0_u64; 0]);
}
