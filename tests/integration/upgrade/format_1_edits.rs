//! Edits of jobs with state format 1. Their topics have the recorded history, whose records lack `keyferry.job`.

use super::fixture::{Completion, Environment, Fixture};
use super::format_1::FORMAT;
use super::loader::{assert_same_records, load_fixture_with_history};
use super::record_file::TopicRecord;
use crate::support::Keyferry;

const THREE_SPLITS: &[&str] = &["--set", "source.Redis.splits=3"];

/// Executes a command that must succeed, and returns its stderr and the records that it has written.
#[track_caller]
fn execute_command(environment: &Environment, subcommand: &str, args: &[&str]) -> (String, Vec<TopicRecord>) {
    let earlier_records = environment.read_output_records();
    let outcome = environment.start_command(Keyferry::build_command(&[]), subcommand, args).wait_for_exit();
    outcome.assert_exit_code(0);
    let mut records = environment.read_output_records();
    records.retain(|record| !earlier_records.contains(record));
    (outcome.stderr, records)
}

/// Asserts that a run writes exactly the records of `expected.jsonl`.
#[track_caller]
fn assert_migrates(environment: &Environment, args: &[&str]) {
    let (_, records) = execute_command(environment, "run", args);
    assert_same_records(records, environment.fixture.read_records("expected.jsonl"));
}

/// Asserts that `records` are `expected_count` tombstones for `key`.
#[track_caller]
fn assert_tombstones(records: &[TopicRecord], key: &str, expected_count: usize) {
    let actual: Vec<_> = records.iter().map(|sent| (sent.record.key_as_str(), sent.record.value.is_none())).collect();
    assert_eq!(actual, vec![(key, true); expected_count]);
}

#[test]
fn an_edit_at_the_time_of_the_upgrade_sends_only_the_changes() {
    for fixture_name in ["incremental-json", "incremental-avro"] {
        let fixture = Fixture::new(FORMAT, fixture_name, Completion::Exit(0));

        assert_migrates(&load_fixture_with_history(&fixture), THREE_SPLITS);
    }
}

#[test]
fn an_edit_after_the_upgrade_still_tombstones_a_row_that_only_the_ledger_attributes_to_the_job() {
    let fixture = Fixture::new(FORMAT, "incremental-json", Completion::Exit(0));
    let environment = load_fixture_with_history(&fixture);
    assert_migrates(&environment, &[]);
    environment.redis.run_command("DEL string:1");

    let (_, records) = execute_command(&environment, "run", THREE_SPLITS);

    assert_tombstones(&records, "string:1", 1);
    execute_command(&environment, "verify", THREE_SPLITS);
}

#[test]
fn a_reset_of_state_in_format_1_leaves_the_deletes_of_unattributed_rows_to_repair() {
    let fixture = Fixture::new(FORMAT, "incremental-json", Completion::Exit(0));
    let environment = load_fixture_with_history(&fixture);
    execute_command(&environment, "reset", &["--yes"]);

    let (stderr, _) = execute_command(&environment, "run", &[]);
    assert!(stderr.contains("keyferry repair"), "{stderr}");
    let (_, mut records) = execute_command(&environment, "repair", &["--yes"]);

    let mut expected = fixture.read_records("expected.jsonl");
    for records in [&mut records, &mut expected] {
        records.retain(|sent| sent.record.value.is_none());
    }
    assert_same_records(records, expected);
}

#[test]
fn a_state_loss_after_the_upgrade_causes_no_resend_and_leaves_unattributed_rows_to_repair() {
    let fixture = Fixture::new(FORMAT, "incremental-json", Completion::Exit(0));
    let environment = load_fixture_with_history(&fixture);
    assert_migrates(&environment, &[]);
    environment.kafka.delete_topic(&environment.read_state_records()[0].topic);
    // Only the record of `string:4` was sent after the upgrade.
    environment.redis.run_command("DEL string:1 string:4");

    let (stderr, records) = execute_command(&environment, "run", &[]);

    assert_tombstones(&records, "string:4", 1);
    assert!(stderr.contains("keyferry repair"), "{stderr}");
    assert_tombstones(&execute_command(&environment, "repair", &["--yes"]).1, "string:1", 1);
}

#[test]
fn several_pipelines_migrate_and_then_swap_their_sinks_without_a_resend() {
    let fixture = Fixture::new(FORMAT, "pipelines", Completion::Exit(0));
    let mut environment = load_fixture_with_history(&fixture);
    assert_migrates(&environment, &[]);
    environment.edit_job_file(|lines| {
        let first_sink_index = lines.iter().position(|line| line.contains("Kafka {")).unwrap();
        lines.swap(first_sink_index, first_sink_index + 1);
    });
    environment.redis.run_command("DEL hash:1");

    let (_, records) = execute_command(&environment, "run", &[]);

    assert_tombstones(&records, "hash:1", 2);
}

#[test]
fn a_job_with_headers_key_columns_and_routed_topics_migrates_over_its_history() {
    let fixture = Fixture::new(FORMAT, "record-options", Completion::Exit(0));
    let environment = load_fixture_with_history(&fixture);

    assert_migrates(&environment, &[]);

    assert_eq!(execute_command(&environment, "run", &[]).1.len(), 0);
}
