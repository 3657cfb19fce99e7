//! Loads a fixture into real servers, and compares what the current build then sends with the recorded output.

use serde_json::{Value, json};

use super::fixture::{Environment, Fixture};
use super::record_file::TopicRecord;
use super::recorder::record_if_missing;
use super::topics::fetch_topic_id;
use crate::support::{Keyferry, SchemaRegistry};

/// Recreates the Redis data, the topics, the schemas and the state, and then applies `changes.redis`. The output
/// topics are empty.
pub fn load_fixture(fixture: &Fixture) -> Environment<'_> {
    load_edited_fixture(fixture, |_| {})
}

/// As [`load_fixture`], but the output topics have the records of `sent.jsonl`.
pub fn load_fixture_with_history(fixture: &Fixture) -> Environment<'_> {
    let environment = load_fixture(fixture);
    for topic_history in fixture.read_records("sent.jsonl").chunk_by(|left, right| left.topic == right.topic) {
        let records: Vec<_> = topic_history.iter().map(|sent| sent.record.clone()).collect();
        environment.kafka.produce_records(&topic_history[0].topic, &records);
    }
    environment
}

/// As [`load_fixture`], but passes each state record to `edit_record` before it is produced.
pub fn load_edited_fixture(fixture: &Fixture, mut edit_record: impl FnMut(&mut TopicRecord)) -> Environment<'_> {
    record_if_missing(fixture);
    let environment = Environment::start(fixture);
    environment.execute_redis_commands("setup.redis");
    environment.execute_redis_commands("changes.redis");
    for topic in fixture.read_json_lines("topics.jsonl") {
        let partition_count = topic["partition_count"].as_u64().unwrap() as usize;
        let config = [("cleanup.policy", "compact")];
        environment.kafka.create_topic(topic["name"].as_str().unwrap(), partition_count, &config);
    }
    if let Some(registry) = &environment.registry {
        for schema in fixture.read_json_lines("schemas.jsonl") {
            register_schema(registry, &schema);
        }
    }

    let recorded_state = fixture.read_records("state.jsonl");
    for topic_state in recorded_state.chunk_by(|left, right| left.topic == right.topic) {
        let mut records = Vec::new();
        for mut state_record in topic_state.iter().cloned() {
            if state_record.is_manifest() {
                relocate_manifest(&environment, &mut state_record, topic_state);
            }
            edit_record(&mut state_record);
            records.push(state_record.record);
        }
        environment.kafka.produce_records(&topic_state[0].topic, &records);
    }
    environment
}

/// Registers a recorded schema, and asserts that it gets its recorded ID.
fn register_schema(registry: &SchemaRegistry, recorded: &Value) {
    let url = format!("{}/subjects/{}/versions", registry.get_url(), recorded["subject"].as_str().unwrap());
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let request = agent.post(url).content_type("application/vnd.schemaregistry.v1+json");
    let mut response = request.send(json!({ "schema": recorded["schema"] }).to_string()).unwrap();
    let registered: Value = serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
    assert_eq!(registered["id"], recorded["id"], "the ID of {}", recorded["subject"]);
}

/// Replaces the topic IDs and offsets in a manifest, which are the values that a new broker cannot reproduce.
fn relocate_manifest(environment: &Environment, manifest_record: &mut TopicRecord, topic_state: &[TopicRecord]) {
    let partition = manifest_record.record.partition;
    edit_manifest(manifest_record, |manifest| {
        // The loaded partition has no transaction markers and no superseded manifests, so its offsets are consecutive.
        let first_offset = manifest["extent"]["first_offset"].as_i64().unwrap();
        let is_earlier =
            |stored: &&TopicRecord| stored.record.partition == partition && stored.record.offset < first_offset;
        manifest["extent"]["first_offset"] = json!(topic_state.iter().filter(is_earlier).count());

        for table in manifest["tables"].as_array_mut().unwrap() {
            table["first_offsets"].as_array_mut().unwrap().fill(json!(0));
            // The topic is null if it depends on the row.
            if let Some(topic) = table["topic"]["name"].as_str() {
                table["topic"]["id"] = json!(fetch_topic_id(&environment.kafka, topic));
            }
        }
    });
}

pub fn edit_manifest(manifest_record: &mut TopicRecord, edit: impl FnOnce(&mut Value)) {
    let mut manifest = manifest_record.record.parse_json();
    edit(&mut manifest);
    manifest_record.record.value = Some(manifest.to_string().into_bytes());
}

/// Runs the current build, and asserts that the output topics then hold exactly the records of `expected.jsonl`.
#[track_caller]
pub fn assert_run_sends_expected_records(environment: &Environment) {
    environment.complete_job(Keyferry::build_command(&[]), &[]);
    assert_same_records(environment.read_output_records(), environment.fixture.read_records("expected.jsonl"));
}

/// Compares the records regardless of their order, offsets and owners.
#[track_caller]
pub fn assert_same_records(actual: Vec<TopicRecord>, expected: Vec<TopicRecord>) {
    let [actual, expected] = [actual, expected].map(format_for_comparison);
    assert!(!expected.is_empty(), "expected.jsonl is empty, so the fixture tests nothing");
    assert!(actual == expected, "expected:\n{}\n\nactual:\n{}", expected.join("\n"), actual.join("\n"));
}

/// Returns the records as sorted lines, because the order of keys in a SCAN differs between servers.
fn format_for_comparison(records: Vec<TopicRecord>) -> Vec<String> {
    let mut lines = Vec::new();
    for record in records {
        let mut line = record.to_json();
        // A dead letter's reason is an error message, whose wording may change.
        if record.topic.ends_with(".dead-letters") {
            line["value"]["reason"] = Value::Null;
        }
        lines.push(line.to_string());
    }
    lines.sort();
    lines
}
