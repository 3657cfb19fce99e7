//! Records a new fixture with a released binary.

use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use super::fixture::{DIRECTIVE_PREFIX, Environment, Fixture};
use super::record_file::TopicRecord;
use crate::support::SchemaRegistry;

const BINARY_VARIABLE: &str = "RECORD_FIXTURES_WITH";

/// Records the fixture if it has no `state.jsonl`, and fails if `RECORD_FIXTURES_WITH` names no binary to do so with.
/// An existing recording is never overwritten.
pub fn record_if_missing(fixture: &Fixture) {
    if fixture.directory.join("state.jsonl").exists() {
        return;
    }
    let Ok(binary) = env::var(BINARY_VARIABLE) else {
        panic!("{} has no state.jsonl: set {BINARY_VARIABLE} to a released binary", fixture.directory.display());
    };
    let environment = Environment::start(fixture);
    for line in fixture.read_lines("setup.redis") {
        match line.strip_prefix(DIRECTIVE_PREFIX) {
            Some(directive) => execute_directive(&environment, &binary, directive),
            None => environment.redis.run_command(&line),
        }
    }
    let state = remove_superseded_manifests(&environment.read_state_records());
    let sent = environment.read_output_records();

    environment.execute_redis_commands("changes.redis");
    environment.complete_job(Command::new(&binary), &[]);
    let mut expected = environment.read_output_records();
    expected.retain(|later| !sent.iter().any(|earlier| earlier.topic == later.topic && earlier.record == later.record));

    let topics = environment.list_topics();
    let describe_topic =
        |name: &String| json!({ "name": name, "partition_count": environment.kafka.get_partition_count(name) });
    write_json_lines(fixture, "topics.jsonl", topics.iter().map(describe_topic));
    if let Some(registry) = &environment.registry {
        write_json_lines(fixture, "schemas.jsonl", fetch_schemas(registry));
    }
    write_json_lines(fixture, "sent.jsonl", sent.iter().map(TopicRecord::to_json));
    write_json_lines(fixture, "expected.jsonl", expected.iter().map(TopicRecord::to_json));
    write_json_lines(fixture, "state.jsonl", state.iter().map(TopicRecord::to_json_with_offset));
}

/// Executes `run ARGS`, or `interrupt RECORD_COUNT ARGS`, which stops a batch once it has committed that many records.
fn execute_directive(environment: &Environment, binary: &str, directive: &str) {
    let words: Vec<_> = directive.split_whitespace().collect();
    match words.as_slice() {
        ["run", args @ ..] => environment.complete_job(Command::new(binary), args),
        ["interrupt", record_count, args @ ..] => {
            let record_count: usize = record_count.parse().unwrap();
            let process = environment.start_job(Command::new(binary), args);
            process.wait_until(&format!("{record_count} records are committed"), || {
                environment.read_output_records().len() >= record_count
            });
            process.stop().assert_exit_code(143);
        }
        _ => panic!("unknown directive {directive:?}"),
    }
}

/// Keeps every changelog record, and the last manifest of each partition.
fn remove_superseded_manifests(state: &[TopicRecord]) -> Vec<TopicRecord> {
    let mut retained = Vec::new();
    let is_same_partition = |left: &TopicRecord, right: &TopicRecord| {
        left.topic == right.topic && left.record.partition == right.record.partition
    };
    for partition_state in state.chunk_by(is_same_partition) {
        let (last_manifest, earlier_records) = partition_state.split_last().unwrap();
        retained.extend(earlier_records.iter().filter(|record| !record.is_manifest()).cloned());
        retained.push(last_manifest.clone());
    }
    retained
}

/// Returns the latest schema of each subject, ordered by ID.
fn fetch_schemas(registry: &SchemaRegistry) -> Vec<Value> {
    let mut schemas = Vec::new();
    for subject in registry.get_json("/subjects").as_array().unwrap() {
        let latest = registry.get_json(&format!("/subjects/{}/versions/latest", subject.as_str().unwrap()));
        schemas.push(json!({ "id": latest["id"], "subject": subject, "schema": latest["schema"] }));
    }
    schemas.sort_by_key(|schema| schema["id"].as_u64());
    schemas
}

fn write_json_lines(fixture: &Fixture, file_name: &str, lines: impl IntoIterator<Item = Value>) {
    let text: String = lines.into_iter().map(|line| format!("{line}\n")).collect();
    fs::write(fixture.directory.join(file_name), text).unwrap();
}
