//! The `verify` command.

mod differences;
mod partitions;
mod selection;
mod streams;
mod writers;

use serde_json::Value;

use super::build_record;
use crate::support::{Deployment, Job, Outcome, Redis, Table};

fn run_verify(job: &Job) -> Outcome {
    job.spawn_command("verify", &["--json"]).wait_for_exit()
}

/// Runs `verify`, asserts its exit code, and returns each example in its report as `<kind> <row>`.
#[track_caller]
fn list_differences(job: &Job, expected_exit_code: i32) -> Vec<String> {
    let report = get_report(job, &[], expected_exit_code);
    let examples = report["tables"].as_array().unwrap().iter().flat_map(|table| table["examples"].as_array().unwrap());
    examples
        .map(|example| format!("{} {}", example["kind"].as_str().unwrap(), example["row"].as_str().unwrap()))
        .collect()
}

#[track_caller]
fn assert_no_differences(job: &Job) {
    assert_eq!(list_differences(job, 0), [""; 0]);
}

fn start_redis_with_strings(key_count: u64) -> Redis {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, key_count);
    redis
}

fn duplicate_last_record(job: &Job, table: Table, key: &str) {
    let record = job.read_history(table).into_iter().rfind(|record| record.key_as_str() == key).unwrap();
    job.kafka.produce_records(&job.get_topic(table.get_name()), &[record]);
}

/// Runs `verify` with `args`, asserts its exit code, and returns its report.
#[track_caller]
fn get_report(job: &Job, args: &[&str], expected_exit_code: i32) -> Value {
    let outcome = job.spawn_command("verify", &[&["--json"], args].concat()).wait_for_exit();
    assert_eq!(outcome.status.code(), Some(expected_exit_code), "{}{}", outcome.stdout, outcome.stderr);
    outcome.parse_json()
}

/// Asserts that the report has exactly one note, and that it contains each of `fragments`.
#[track_caller]
fn assert_single_note(report: &Value, fragments: &[&str]) {
    let [note] = &report["notes"].as_array().unwrap()[..] else { panic!("expected one note: {report}") };
    assert!(fragments.iter().all(|fragment| note.as_str().unwrap().contains(fragment)), "{note}");
}

#[track_caller]
fn run_repair(job: &Job) {
    job.spawn_command("repair", &["--yes"]).wait_for_exit().assert_exit_code(0);
}
