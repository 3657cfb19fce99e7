//! State format 1.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::fixture::{Completion, Environment, Fixture};
use super::loader::{assert_run_sends_expected_records, edit_manifest, load_edited_fixture, load_fixture};
use super::record_file::TopicRecord;
use crate::support::Keyferry;

pub const FORMAT: &str = "state-format-1";

/// Asserts that the first run after the upgrade sends only the changes, and that the next run sends nothing.
#[track_caller]
fn assert_job_continues(fixture_name: &str, completion: Completion) {
    let fixture = Fixture::new(FORMAT, fixture_name, completion);
    let environment = load_fixture(&fixture);

    assert_run_sends_expected_records(&environment);
    assert_run_sends_expected_records(&environment);
}

#[test]
fn an_incremental_json_job_sends_only_the_changes() {
    assert_job_continues("incremental-json", Completion::Exit(0));
}

#[test]
fn an_incremental_avro_job_sends_only_the_changes() {
    assert_job_continues("incremental-avro", Completion::Exit(0));
}

#[test]
fn a_streaming_json_job_sends_only_the_changes() {
    assert_job_continues("streaming-json", Completion::CaughtUp);
}

#[test]
fn a_streaming_avro_job_sends_only_the_changes() {
    assert_job_continues("streaming-avro", Completion::CaughtUp);
}

#[test]
fn a_job_with_a_schema_registry_sends_only_the_changes() {
    assert_job_continues("schema-registry", Completion::Exit(0));
}

#[test]
fn a_job_with_several_splits_sends_only_the_changes() {
    assert_job_continues("splits", Completion::CaughtUp);
}

#[test]
fn a_job_with_several_pipelines_sends_only_the_changes() {
    assert_job_continues("pipelines", Completion::Exit(0));
}

#[test]
fn a_job_with_text_values_headers_key_columns_and_routed_topics_sends_only_the_changes() {
    assert_job_continues("record-options", Completion::Exit(0));
}

#[test]
fn a_job_with_a_compacted_changelog_sends_only_the_changes() {
    assert_job_continues("compacted-changelog", Completion::Exit(0));
}

#[test]
fn a_job_with_stored_bad_rows_repeats_no_dead_letter() {
    assert_job_continues("dead-letters", Completion::Exit(3));
}

#[test]
fn an_unfinished_full_batch_sends_only_the_remaining_rows() {
    const ROW_COUNT: usize = 48;
    let fixture = Fixture::new(FORMAT, "unfinished-batch", Completion::Exit(0));

    // A run that has been idle for over an hour compares digests too. A more recent one compares only row identities.
    for idle_time in [SignedDuration::ZERO, SignedDuration::from_hours(2)] {
        let environment = load_edited_fixture(&fixture, |record| {
            if record.is_manifest() {
                edit_manifest(record, |manifest| manifest["committed_at"] = json!(Timestamp::now() - idle_time));
            }
        });

        assert_run_sends_expected_records(&environment);

        let mut records = fixture.read_records("sent.jsonl");
        records.extend(environment.read_output_records());
        let distinct_keys: BTreeSet<_> = records.iter().map(|sent| &sent.record.key).collect();
        assert_eq!(distinct_keys.len(), ROW_COUNT);
        assert_eq!(records.len(), ROW_COUNT);
    }
}

/// Asserts that the job exits with code 1 and `message_fragment`, and sends no record.
#[track_caller]
fn assert_state_is_rejected(environment: &Environment, message_fragment: &str) {
    environment
        .start_job(Keyferry::build_command(&[]), &[])
        .wait_for_exit()
        .assert_exit_code(1)
        .assert_stderr_contains(message_fragment);
    assert_eq!(environment.read_output_records().len(), 0);
}

#[test]
fn an_undecodable_manifest_is_an_error() {
    let fixture = Fixture::new(FORMAT, "corrupt-manifest", Completion::Exit(0));
    let truncate: fn(&mut TopicRecord) = |manifest_record| manifest_record.record.value.as_mut().unwrap().truncate(100);
    let remove_field: fn(&mut TopicRecord) = |manifest_record| {
        edit_manifest(manifest_record, |manifest| {
            manifest.as_object_mut().unwrap().remove("tables").unwrap();
        });
    };

    for corrupt_manifest in [truncate, remove_field] {
        let environment = load_edited_fixture(&fixture, |record| {
            if record.is_manifest() {
                corrupt_manifest(record);
            }
        });

        assert_state_is_rejected(&environment, "keyferry reset");
    }
}

#[test]
fn an_undecodable_stream_offset_is_an_error() {
    let fixture = Fixture::new(FORMAT, "corrupt-stream-offset", Completion::Exit(0));
    let mut corrupted_count = 0;
    let environment = load_edited_fixture(&fixture, |record| {
        if !record.is_manifest() {
            corrupted_count += corrupt_stream_offsets(record.record.value.as_mut().unwrap());
        }
    });
    assert!(corrupted_count > 0, "the fixture has no stream offset");

    assert_state_is_rejected(&environment, "cannot decode the stored offset");
}

/// Renames the `digest` field of each stream offset in a changelog record, and returns their count. The record keeps
/// its length and gets a valid checksum, so only the offsets are undecodable.
fn corrupt_stream_offsets(changelog_record: &mut [u8]) -> usize {
    const FIELD: &[u8] = br#""digest":"#;
    let (body, checksum) = changelog_record.split_last_chunk_mut().unwrap();
    let field_offsets: Vec<_> = memchr::memmem::find_iter(body, FIELD).collect();
    for &offset in &field_offsets {
        body[offset..offset + FIELD.len()].copy_from_slice(br#""absent":"#);
    }
    *checksum = xxh3_64(body).to_le_bytes();
    field_offsets.len()
}
