//! Measures the rebuild of a ledger from its topic, against a plain consumer of that topic.

use std::time::Instant;

use jiff::Timestamp;

use crate::batch::{assert_record_count, assert_row_count};
use crate::dataset::{Dataset, RedisType};
use crate::harness::Harness;
use crate::job::{Job, JobFile, JobMode};
use crate::process::{CompletedProcess, Program, run_job};
use crate::report::highlight_missed_goal;

const START_LOG: &str = "rebuilding the ledger from the topic";
const END_LOG: &str = "rebuilt the ledger";
/// The goal for the rebuild's rows per second divided by the plain consumer's.
const MIN_SPEED_RATIO: f64 = 0.5;

struct RebuildUsage {
    consumer_seconds: f64,
    rebuild_seconds: f64,
    /// The peak memory of the run that rebuilds the ledger.
    rebuild_memory_bytes: f64,
    /// The peak memory of a run that loads the ledger from the state topic.
    restart_memory_bytes: f64,
}

impl RebuildUsage {
    fn select_minimums(self, other: Self) -> Self {
        Self {
            consumer_seconds: self.consumer_seconds.min(other.consumer_seconds),
            rebuild_seconds: self.rebuild_seconds.min(other.rebuild_seconds),
            rebuild_memory_bytes: self.rebuild_memory_bytes.min(other.rebuild_memory_bytes),
            restart_memory_bytes: self.restart_memory_bytes.min(other.restart_memory_bytes),
        }
    }
}

pub fn measure_rebuilds(harness: &mut Harness) {
    let strings = harness.get_standard_dataset();
    // The composite keys of a set must be parsed.
    let sets = Dataset { redis_type: RedisType::Set, rows_per_key: 20, ..strings };
    for (name, dataset) in [("strings", strings), ("set members", sets)] {
        let job = Job { mode: JobMode::Incremental, ..Job::new(dataset) };
        harness.run_isolated(&format!("rebuild of {name}"), |harness| measure_job(harness, name, job));
    }
}

fn measure_job(harness: &mut Harness, name: &str, job: Job) {
    let row_count = job.dataset.row_count;
    let job_file = job.write_file(harness, Program::Keyferry);
    run_job(harness, Program::Keyferry, &job_file);
    let usages = (0..harness.args.repeat_count).map(|_| measure_usage(harness, &job_file, row_count));
    let usage = usages.reduce(RebuildUsage::select_minimums).unwrap();
    // No run after the first may send a row.
    assert_record_count(harness, &job_file, row_count);

    let RebuildUsage { consumer_seconds, rebuild_seconds, rebuild_memory_bytes, restart_memory_bytes } = usage;
    let speed_ratio = consumer_seconds / rebuild_seconds;
    harness.report.add_measurement(
        &format!("Rebuilding the ledger of {row_count} {name} ({rebuild_seconds:.2} s)"),
        &highlight_missed_goal(
            format!("{speed_ratio:.2} × the speed of a plain consumer ({consumer_seconds:.2} s)"),
            speed_ratio >= MIN_SPEED_RATIO,
        ),
        &format!("at least {MIN_SPEED_RATIO}"),
    );
    let memory_name = format!(
        "Peak memory of that run ({:.2} × the {:.0} MB of a run with its ledger)",
        rebuild_memory_bytes / restart_memory_bytes,
        restart_memory_bytes / 1e6
    );
    let max_megabytes = job.compute_max_memory_bytes() as f64 / 1e6;
    harness.report.add_bounded_measurement(&memory_name, rebuild_memory_bytes / 1e6, max_megabytes, "MB");
}

/// Requires the job to have sent its rows, and leaves it in that state.
fn measure_usage(harness: &Harness, job_file: &JobFile, row_count: u64) -> RebuildUsage {
    let restart = run_job(harness, Program::Keyferry, job_file);
    assert!(!restart.process.read_stderr().contains(START_LOG), "an ordinary restart rebuilt the ledger");

    // The first read warms up the broker for both of the measured ones.
    assert_record_count(harness, job_file, row_count);
    let started_at = Instant::now();
    assert_row_count(harness.topics.consume_records(&job_file.get_topic_prefix(), |_| {}), row_count);
    let consumer_seconds = started_at.elapsed().as_secs_f64();

    harness.kafka.delete_topic(&job_file.get_state_topic());
    let CompletedProcess { usage, process } = run_job(harness, Program::Keyferry, job_file);
    let log = process.read_stderr();
    let rebuild_duration = find_log_timestamp(&log, END_LOG).duration_since(find_log_timestamp(&log, START_LOG));
    RebuildUsage {
        consumer_seconds,
        rebuild_seconds: rebuild_duration.as_secs_f64(),
        rebuild_memory_bytes: usage.peak_memory_bytes,
        restart_memory_bytes: restart.usage.peak_memory_bytes,
    }
}

/// Returns the timestamp at the start of the first line of `log` that contains `text`.
fn find_log_timestamp(log: &str, text: &str) -> Timestamp {
    let line = log.lines().find(|line| line.contains(text)).unwrap_or_else(|| panic!("no log line has {text:?}"));
    line.split(' ').next().unwrap().parse().unwrap()
}
