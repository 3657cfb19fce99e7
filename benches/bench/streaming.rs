//! Measures streaming jobs: latency, idle cost, failover between instances, and catching up after a write burst.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::comparison::{Pair, measure_pair};
use crate::dataset::{Dataset, connect_to_nodes};
use crate::harness::Harness;
use crate::job::{Job, JobFile, JobMode};
use crate::probe::{Probe, Prober, parse_row_id};
use crate::process::{Instance, Program};
use crate::report::highlight_missed_goal;
use crate::support::WAIT_TIMEOUT;

/// keyferry logs this once it has subscribed to changes, before its first pass.
const CHANGE_FEED_LOG_TEXT: &str = "change feed";
/// keyferry logs this after its first pass.
const CAUGHT_UP_LOG_TEXT: &str = "caught up";

const LATENCY_WRITES_PER_SECOND: u32 = 5000;
const FAILOVER_WRITES_PER_SECOND: u32 = 500;
/// This many consecutive probes include keys of both splits.
const FAILOVER_WINDOW_PROBE_COUNT: usize = 32;

fn build_streaming_job(harness: &Harness) -> Job {
    Job { mode: JobMode::Streaming, ..Job::new(harness.get_standard_dataset()) }
}

#[derive(Clone, Copy)]
struct Latency {
    probe_count: usize,
    median_millis: f64,
    p99_millis: f64,
}

impl Latency {
    fn from_probes(probes: &[Probe]) -> Self {
        let mut millis: Vec<_> =
            probes.iter().map(|probe| (probe.received_at.unwrap() - probe.scheduled_at).as_secs_f64() * 1e3).collect();
        millis.sort_by(f64::total_cmp);
        let probe_count = millis.len();
        Self { probe_count, median_millis: millis[probe_count / 2], p99_millis: millis[probe_count * 99 / 100] }
    }
}

struct IdleCost {
    cpu_percent: f64,
    /// The number of records and commit markers that were written.
    offset_count: i64,
}

struct LatencyResults {
    during_first_pass: Latency,
    with_default_interval: Latency,
    with_short_interval: Latency,
    peak_memory_bytes: f64,
    max_memory_bytes: f64,
    idle_cost: IdleCost,
}

pub fn measure_latency(harness: &mut Harness) {
    let results = measure_pair(harness, run_latency_job);
    report_latency(harness, "during the first pass", results.map(|result| result.during_first_pass), 500.0);
    report_latency(harness, "by default", results.map(|result| result.with_default_interval), 150.0);
    report_latency(harness, "with `checkpoint.interval = 10`", results.map(|result| result.with_short_interval), 50.0);

    let report = &mut harness.report;
    let name = "Peak memory of that streaming job";
    let peak_megabytes = results.map(|result| result.peak_memory_bytes / 1e6);
    report.add_bounded_measurement(name, peak_megabytes.keyferry, results.keyferry.max_memory_bytes / 1e6, "MB");
    report.comparison.add_value(name, peak_megabytes, "MB");

    let IdleCost { cpu_percent, offset_count } = results.keyferry.idle_cost;
    report.add_bounded_measurement("CPU of an idle streaming job", cpu_percent, 1.0, "% of a core");
    let formatted_count = highlight_missed_goal(offset_count.to_string(), offset_count == 0);
    report.add_measurement("Records and commit markers of an idle streaming job", &formatted_count, "0");
}

fn report_latency(harness: &mut Harness, condition: &str, latencies: Pair<Latency>, max_p99_millis: f64) {
    let Latency { probe_count, median_millis, p99_millis } = latencies.keyferry;
    let prefix = format!("Write-to-consumer latency {condition}");
    let name = format!(
        "{prefix}, 99th percentile of {probe_count} writes at {LATENCY_WRITES_PER_SECOND} per second \
         (median {median_millis:.0} ms)"
    );
    harness.report.add_bounded_measurement(&name, p99_millis, max_p99_millis, "ms");
    let comparison = &mut harness.report.comparison;
    comparison.add_value(&format!("{prefix}, median"), latencies.map(|latency| latency.median_millis), "ms");
    comparison.add_value(&format!("{prefix}, 99th percentile"), latencies.map(|latency| latency.p99_millis), "ms");
}

fn run_latency_job(harness: &mut Harness, program: Program) -> LatencyResults {
    let job = build_streaming_job(harness);
    let source = harness.load_dataset(job.dataset);
    let job_file = job.write_file(harness, program);
    let mut prober = Prober::new(harness, &source.nodes[0], &job_file);
    let duration = harness.scale_duration(Duration::from_secs(10));
    let has_duration_elapsed =
        |probes: &[Probe]| probes.first().is_some_and(|first| first.scheduled_at.elapsed() > duration);

    let instance = Instance::start(harness, program, &job_file, &[]);
    instance.wait_for_log(CHANGE_FEED_LOG_TEXT);
    let first_pass_probes =
        prober.send_probes(LATENCY_WRITES_PER_SECOND, |_| instance.read_stderr().contains(CAUGHT_UP_LOG_TEXT));
    let default_interval_probes = prober.send_probes(LATENCY_WRITES_PER_SECOND, has_duration_elapsed);
    let job_with_probes = Job { dataset: Dataset::new_strings(job.dataset.row_count + prober.written_count), ..job };
    let peak_memory_bytes = instance.get_peak_memory_bytes();
    let idle_cost = measure_idle_cost(harness, &instance, &job_file, duration);
    instance.stop();

    let instance = Instance::start(harness, program, &job_file, &["--set", "env.checkpoint.interval=10"]);
    instance.wait_for_log(CAUGHT_UP_LOG_TEXT);
    let short_interval_probes = prober.send_probes(LATENCY_WRITES_PER_SECOND, has_duration_elapsed);
    instance.stop();
    // The broker must not compact this job's topics while the other binary is measured.
    drop(prober);
    harness.topics.delete_job_topics();

    LatencyResults {
        during_first_pass: Latency::from_probes(&first_pass_probes),
        with_default_interval: Latency::from_probes(&default_interval_probes),
        with_short_interval: Latency::from_probes(&short_interval_probes),
        peak_memory_bytes,
        max_memory_bytes: job_with_probes.compute_max_memory_bytes() as f64,
        idle_cost,
    }
}

fn measure_idle_cost(harness: &Harness, instance: &Instance, job_file: &JobFile, duration: Duration) -> IdleCost {
    let sum_end_offsets = || {
        harness.topics.sum_end_offsets(&job_file.get_topic_prefix())
            + harness.topics.sum_end_offsets(&job_file.get_state_topic())
    };
    // The broker writes the markers of the last commit asynchronously.
    sleep(Duration::from_secs(1));
    let initial_cpu_seconds = instance.get_cpu_seconds();
    let initial_offset_sum = sum_end_offsets();
    sleep(duration);
    let cpu_seconds = instance.get_cpu_seconds() - initial_cpu_seconds;
    IdleCost {
        cpu_percent: 100.0 * cpu_seconds / duration.as_secs_f64(),
        offset_count: sum_end_offsets() - initial_offset_sum,
    }
}

struct MemoryUsage {
    ledger_megabytes: f64,
    resident_megabytes: f64,
}

fn get_memory_usage(instance: &Instance) -> MemoryUsage {
    MemoryUsage {
        ledger_megabytes: instance.fetch_metric("keyferry_ledger_bytes") / 1e6,
        resident_megabytes: instance.get_resident_memory_bytes() / 1e6,
    }
}

pub fn measure_failover(harness: &mut Harness) {
    let job = Job { split_count: 2, ..build_streaming_job(harness) };
    let row_count = job.dataset.row_count;
    let source = harness.load_dataset(job.dataset);
    let job_file = job.write_file(harness, Program::Keyferry);
    let mut prober = Prober::new(harness, &source.nodes[0], &job_file);

    let survivor = Instance::start(harness, Program::Keyferry, &job_file, &[]);
    survivor.wait_for_log(CAUGHT_UP_LOG_TEXT);
    let single_instance_usage = get_memory_usage(&survivor);
    for (signal_name, signal, max_seconds) in [("SIGTERM", libc::SIGTERM, 5.0), ("SIGKILL", libc::SIGKILL, 15.0)] {
        let peer = Instance::start(harness, Program::Keyferry, &job_file, &[]);
        peer.wait_for_log(CAUGHT_UP_LOG_TEXT);
        let total_row_count = row_count + prober.written_count;
        peer.wait_until("each instance owns half of the rows", || {
            has_half_of_rows(&survivor, total_row_count) && has_half_of_rows(&peer, total_row_count)
        });
        if signal == libc::SIGTERM {
            report_memory_per_instance(harness, [&survivor, &peer].map(get_memory_usage), &single_instance_usage);
        }

        let failover = terminate_and_probe(&peer, signal, &mut prober);
        let name = format!(
            "An instance with {} rows receives {signal_name}, and its split resumes \
             (the writes made in between arrive within {:.1} s)",
            row_count / 2,
            failover.time_to_deliver_backlog.as_secs_f64()
        );
        harness.report.add_bounded_measurement(&name, failover.time_to_resume.as_secs_f64(), max_seconds, "s");
    }
    survivor.stop();
}

fn has_half_of_rows(instance: &Instance, total_row_count: u64) -> bool {
    let fraction = instance.fetch_metric("keyferry_ledger_rows") / total_row_count as f64;
    (0.4..0.6).contains(&fraction)
}

fn report_memory_per_instance(harness: &mut Harness, [first, second]: [MemoryUsage; 2], single: &MemoryUsage) {
    let format_sizes = |get_megabytes: fn(&MemoryUsage) -> f64| {
        let [first, second, single] = [&first, &second, single].map(get_megabytes);
        format!("{first:.0} and {second:.0} MB, compared with {single:.0} MB for a single instance")
    };
    let is_goal_met = first.ledger_megabytes.max(second.ledger_megabytes) <= 0.6 * single.ledger_megabytes;
    let ledger_sizes = highlight_missed_goal(format_sizes(|usage| usage.ledger_megabytes), is_goal_met);
    harness.report.add_measurement("The ledgers of two instances", &ledger_sizes, "about half each");
    harness.report.add_measurement("Their resident memory", &format_sizes(|usage| usage.resident_megabytes), "");
}

/// Both durations start at the signal.
struct FailoverTimes {
    /// Until any window of probes has been received, which shows that both splits are delivering changes.
    time_to_resume: Duration,
    /// Until the first window of probes has been received, which was written while one split had no owner.
    time_to_deliver_backlog: Duration,
}

fn terminate_and_probe(instance: &Instance, signal: libc::c_int, prober: &mut Prober) -> FailoverTimes {
    let signalled_at = Instant::now();
    instance.send_signal(signal);
    instance.wait_until("the instance has exited", || instance.get_exit_status().is_some());
    let probes = prober.send_probes(FAILOVER_WRITES_PER_SECOND, |probes| {
        probes.get(..FAILOVER_WINDOW_PROBE_COUNT).and_then(get_completion_time).is_some()
    });
    let resumed_at = probes.windows(FAILOVER_WINDOW_PROBE_COUNT).filter_map(get_completion_time).min().unwrap();
    let backlog_delivered_at = get_completion_time(&probes[..FAILOVER_WINDOW_PROBE_COUNT]).unwrap();
    FailoverTimes {
        time_to_resume: resumed_at - signalled_at,
        time_to_deliver_backlog: backlog_delivered_at - signalled_at,
    }
}

/// Returns the time at which the last of `probes` was received, or `None` if any is outstanding.
fn get_completion_time(probes: &[Probe]) -> Option<Instant> {
    let receive_times: Option<Vec<_>> = probes.iter().map(|probe| probe.received_at).collect();
    receive_times?.into_iter().max()
}

pub fn measure_catch_up(harness: &mut Harness) {
    const WRITE_BATCH_ROW_COUNT: u64 = 10_000;
    let job = build_streaming_job(harness);
    let row_count = job.dataset.row_count;
    let source = harness.load_dataset(job.dataset);
    let job_file = job.write_file(harness, Program::Keyferry);
    let topic = job_file.get_topic("t0");
    let write_duration = harness.scale_duration(Duration::from_mins(1));

    let instance = Instance::start(harness, Program::Keyferry, &job_file, &[]);
    instance.wait_for_log(CAUGHT_UP_LOG_TEXT);
    let pass_duration = instance.started_at.elapsed();

    let mut connections = connect_to_nodes(&source.nodes);
    let started_at = Instant::now();
    let mut next_id = row_count;
    while started_at.elapsed() < write_duration {
        job.dataset.write_rows(&mut connections, next_id..next_id + WRITE_BATCH_ROW_COUNT);
        next_id += WRITE_BATCH_ROW_COUNT;
    }
    let catch_up_duration = measure_time_to_last_commit(harness, &topic, 2 * pass_duration + Duration::from_secs(1));
    let peak_memory_bytes = instance.get_peak_memory_bytes();
    instance.stop();
    let record_count = assert_final_values(harness, &topic, next_id - row_count..next_id);

    let pass_seconds = pass_duration.as_secs_f64();
    let name = format!(
        "Catching up after {} writes per second for {} s, sent as {} records, none lost (the first pass takes \
         {pass_seconds:.1} s)",
        (next_id - row_count) / write_duration.as_secs(),
        write_duration.as_secs(),
        record_count - row_count,
    );
    harness.report.add_bounded_measurement(&name, catch_up_duration.as_secs_f64(), pass_seconds, "s");
    let max_megabytes = job.compute_max_memory_bytes() as f64 / 1e6;
    harness.report.add_bounded_measurement("Peak memory under that load", peak_memory_bytes / 1e6, max_megabytes, "MB");
}

/// Returns the time from now to the last commit to `topic`. A commit is the last if none follows within `idle_duration`.
fn measure_time_to_last_commit(harness: &Harness, topic: &str, idle_duration: Duration) -> Duration {
    let started_at = Instant::now();
    let mut committed_at = started_at;
    let mut previous_offset_sum = harness.topics.sum_last_stable_offsets(topic);
    while committed_at.elapsed() < idle_duration {
        assert!(started_at.elapsed() < WAIT_TIMEOUT, "the streaming job was not idle after {WAIT_TIMEOUT:?}");
        sleep(Duration::from_millis(20));
        let offset_sum = harness.topics.sum_last_stable_offsets(topic);
        if offset_sum != previous_offset_sum {
            previous_offset_sum = offset_sum;
            committed_at = Instant::now();
        }
    }
    committed_at - started_at
}

/// Checks that the last record of each key has its ID in `final_ids`, which has one ID per key.
/// Returns the record count of `topic`.
fn assert_final_values(harness: &Harness, topic: &str, final_ids: Range<u64>) -> u64 {
    let key_count = final_ids.end - final_ids.start;
    let mut last_id_by_key = vec![0; key_count as usize];
    let record_count = harness.topics.read_records(topic, |record| {
        let id = parse_row_id(record);
        last_id_by_key[(id % key_count) as usize] = id;
    });
    let stale_count = final_ids.filter(|&id| last_id_by_key[(id % key_count) as usize] != id).count();
    assert!(stale_count == 0, "the last record of {stale_count} keys is stale");
    record_count
}
