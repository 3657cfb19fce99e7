//! Scenarios that run several commands: the start-up cost, the diagnostic commands, and the growth of the state.

use std::collections::HashMap;

use rdkafka::Message;

use crate::batch::assert_record_count;
use crate::comparison::measure_pair;
use crate::dataset::{Dataset, connect_to_nodes};
use crate::harness::Harness;
use crate::job::{Job, JobFile, JobMode};
use crate::process::{CompletedProcess, Program, ResourceUsage, run_job, run_program};

const UPDATE_COUNT: u64 = 20;

fn measure_median_seconds(harness: &Harness, program: Program, job_file: &JobFile, run_count: usize) -> f64 {
    let mut seconds: Vec<_> =
        (0..run_count).map(|_| run_job(harness, program, job_file).usage.elapsed_seconds).collect();
    seconds.sort_by(f64::total_cmp);
    seconds[run_count / 2]
}

pub fn measure_small_job(harness: &mut Harness) {
    let job = Job::new(Dataset::new_strings(100));
    let measure_runs = |harness: &mut Harness, program, run_count| {
        let job_file = job.write_file(harness, program);
        let median_seconds = measure_median_seconds(harness, program, &job_file, run_count);
        assert_record_count(harness, &job_file, job.dataset.row_count * run_count as u64);
        median_seconds
    };

    let name = "A job of 100 rows, the median of 11 runs";
    let seconds = measure_pair(harness, |harness, program| measure_runs(harness, program, 11));
    harness.report.add_bounded_measurement(name, seconds.keyferry, 0.4, "s");
    harness.report.comparison.add_value(name, seconds, "s");
    if harness.seatunnel_home.is_some() {
        let seconds = measure_runs(harness, Program::SeaTunnel, 3);
        harness.report.add_measurement(
            "The same job in SeaTunnel, the median of 3 runs",
            &format!("{seconds:.2} s"),
            "",
        );
    }
}

pub fn measure_tools(harness: &mut Harness) {
    let job = Job::new(Dataset::new_strings(5 * harness.args.row_count));
    let row_count = job.dataset.row_count;
    let source = harness.load_dataset(job.dataset);
    for (command, expected_output) in [("discover", "email"), ("preview", "@example.com"), ("check", "\n")] {
        harness.run_isolated(command, |harness| {
            let argument = match command {
                "discover" => format!("redis://{}", source.nodes[0].get_address()),
                _ => job.write_file(harness, Program::Keyferry).path,
            };
            let CompletedProcess { usage, process } = run_program(harness, Program::Keyferry, &[command, &argument]);
            assert!(process.read_stdout().contains(expected_output), "stdout does not contain {expected_output:?}");
            let name = format!("`{command}` on {row_count} keys");
            harness.report.add_bounded_measurement(&name, usage.elapsed_seconds, 3.0, "s");
        });
    }

    let results = measure_pair(harness, |harness, program| measure_run_and_verify(harness, program, job));
    let RunAndVerifyUsage { run, verify } = results.keyferry;
    let name = format!(
        "`verify` of {row_count} rows ({:.1} s, {:.0} MB)",
        verify.elapsed_seconds,
        verify.peak_memory_bytes / 1e6
    );
    harness.report.add_bounded_measurement(&name, verify.elapsed_seconds / run.elapsed_seconds, 2.0, "× a full run");
    harness.report.comparison.add_usage(&format!("`run` of {row_count} rows"), results.map(|usage| usage.run));
    harness.report.comparison.add_usage(&format!("`verify` of {row_count} rows"), results.map(|usage| usage.verify));
}

struct RunAndVerifyUsage {
    run: ResourceUsage,
    verify: ResourceUsage,
}

fn measure_run_and_verify(harness: &mut Harness, program: Program, job: Job) -> RunAndVerifyUsage {
    let job_file = job.write_file(harness, program);
    let run = run_job(harness, program, &job_file).usage;
    assert_record_count(harness, &job_file, job.dataset.row_count);
    let verify = run_program(harness, program, &["verify", &job_file.path]).usage;
    harness.topics.delete_job_topics();
    RunAndVerifyUsage { run, verify }
}

#[derive(Clone, Copy)]
struct StateCost {
    /// The size of the state topic after compaction.
    compacted_bytes: f64,
    /// The time to load the state, which the broker has not compacted yet, and to run a pass that finds no change.
    restart_seconds: f64,
}

struct StateGrowth {
    after_first_pass: StateCost,
    after_updates: StateCost,
}

pub fn measure_state_growth(harness: &mut Harness) {
    let job = Job { mode: JobMode::Incremental, ..Job::new(Dataset::new_strings(harness.args.row_count / 10)) };
    let results = measure_pair(harness, |harness, program| run_updates(harness, program, job));
    let StateGrowth { after_first_pass, after_updates } = results.keyferry;
    let unit = "× the value after the first pass";

    let size_name = format!("Compacted state after {UPDATE_COUNT} updates of each of {} rows", job.dataset.row_count);
    let size_ratio = after_updates.compacted_bytes / after_first_pass.compacted_bytes;
    let name = format!("{size_name} ({:.1} MB)", after_updates.compacted_bytes / 1e6);
    harness.report.add_bounded_measurement(&name, size_ratio, 3.0, unit);
    harness.report.comparison.add_value(
        &size_name,
        results.map(|growth| growth.after_updates.compacted_bytes / 1e6),
        "MB",
    );

    let restart_name = "Loading that state before compaction, and one pass";
    let restart_ratio = after_updates.restart_seconds / after_first_pass.restart_seconds;
    let name = format!("{restart_name} ({:.2} s)", after_updates.restart_seconds);
    harness.report.add_bounded_measurement(&name, restart_ratio, 3.0, unit);
    harness.report.comparison.add_value(restart_name, results.map(|growth| growth.after_updates.restart_seconds), "s");
}

/// Runs the incremental job once, and again after each of [`UPDATE_COUNT`] updates of every row.
fn run_updates(harness: &mut Harness, program: Program, job: Job) -> StateGrowth {
    let row_count = job.dataset.row_count;
    let source = harness.load_dataset(job.dataset);
    let job_file = job.write_file(harness, program);

    run_job(harness, program, &job_file);
    let after_first_pass = measure_state_cost(harness, program, &job_file);
    for update_number in 1..=UPDATE_COUNT {
        let first_id = update_number * row_count;
        job.dataset.write_rows(&mut connect_to_nodes(&source.nodes), first_id..first_id + row_count);
        run_job(harness, program, &job_file);
    }
    let after_updates = measure_state_cost(harness, program, &job_file);
    assert_record_count(harness, &job_file, (UPDATE_COUNT + 1) * row_count);
    harness.topics.delete_job_topics();
    StateGrowth { after_first_pass, after_updates }
}

fn measure_state_cost(harness: &Harness, program: Program, job_file: &JobFile) -> StateCost {
    // Compaction retains the last record of each key in each partition, unless it is a tombstone.
    let mut retained_bytes_by_key = HashMap::new();
    harness.topics.read_records(&job_file.get_state_topic(), |record| {
        let record_bytes = record.payload().map_or(0, |value| record.key_len() + value.len());
        retained_bytes_by_key.insert((record.partition(), record.key().unwrap().to_vec()), record_bytes);
    });
    StateCost {
        compacted_bytes: retained_bytes_by_key.values().sum::<usize>() as f64,
        restart_seconds: measure_median_seconds(harness, program, job_file, 3),
    }
}
