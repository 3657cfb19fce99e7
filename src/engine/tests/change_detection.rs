use std::assert_matches;

use super::{FULL, INCREMENTAL, STRINGS, TestPipeline};
use crate::engine::change_detector::{ProcessError, to_ledger_key};
use crate::ledger::MAX_KEY_BYTES;
use crate::ledger::manifest::Run;
use crate::slots::compute_slot;

#[test]
fn an_incremental_job_sends_inserts_updates_and_deletes_once_each() {
    let mut test = TestPipeline::new(INCREMENTAL, STRINGS);
    test.assert_sends("user:1", &[r#"{"id":1}"#], &[r#"user:1={"id":1}"#]);
    test.assert_sends("user:1", &[r#"{"id":1,"undeclared":2}"#], &[]);
    test.assert_sends("user:1", &[r#"{"id":2}"#], &[r#"user:1={"id":2}"#]);
    test.assert_sends("user:1", &[], &["user:1=tombstone"]);
    test.assert_sends("user:1", &[], &[]);

    let counts = test.get_split().row_counts[0];
    assert_eq!((counts.sent_count, counts.unchanged_count, counts.deleted_count), (2, 1, 1));
}

#[test]
fn a_full_batch_sends_a_row_once_unless_its_run_resends_changed_rows() {
    let mut test = TestPipeline::new(FULL, STRINGS);
    test.assert_sends("user:1", &["1"], &[r#"user:1={"id":1}"#]);
    test.assert_sends("user:1", &["2"], &[]);
    test.assert_sends("user:1", &[], &[]);

    test.get_split().manifest.run = Some(Run { resends_changed_rows: true, ..Run::default() });
    test.assert_sends("user:1", &["1"], &[]);
    test.assert_sends("user:1", &["2"], &[r#"user:1={"id":2}"#]);
}

#[test]
fn a_removed_member_gets_a_tombstone_and_the_other_members_are_not_resent() {
    let mut test = TestPipeline::new(INCREMENTAL, "keys = tags, data_type = set");
    assert_eq!(test.process_key("tags", &["a", "b"]).unwrap().len(), 2);
    test.assert_sends("tags", &["b"], &[r#"{"key":"tags","member":"a"}=tombstone"#]);
    test.assert_sends("tags", &[], &[r#"{"key":"tags","member":"b"}=tombstone"#]);
    assert_eq!(test.get_split().ledger.row_count(), 0);
}

#[test]
fn a_table_that_ignores_deletes_sends_no_tombstone_and_resends_a_recreated_row() {
    let mut test = TestPipeline::new(INCREMENTAL, &format!("{STRINGS}, deletes = ignore"));
    test.assert_sends("user:1", &["1"], &[r#"user:1={"id":1}"#]);
    test.assert_sends("user:1", &[], &[]);
    test.assert_sends("user:1", &["1"], &[r#"user:1={"id":1}"#]);
}

#[test]
fn a_bad_row_stops_the_job_after_the_rows_before_it_and_is_not_added_to_the_ledger() {
    let mut test = TestPipeline::new(INCREMENTAL, "keys = ids, data_type = set, schema.fields { id = int }");
    let result = test.process_key("ids", &["1", "x", "3"]);
    assert_matches!(result, Err(ProcessError::BadRow(error)) if error.to_string().contains(r#"key "ids", column "id""#));
    assert_eq!(test.drain_records(), [r#"{"key":"ids","member":"1"}={"id":1}"#]);
    assert_eq!(test.get_split().ledger.row_count(), 1);
}

#[test]
fn each_bad_value_is_one_dead_letter_and_a_row_that_was_never_sent_gets_no_tombstone() {
    let mut test = TestPipeline::new(INCREMENTAL, STRINGS);
    test.assignment.max_dead_letter_bytes = Some(1000);
    test.assert_sends("user:1", &["x"], &["user:1=dead letter"]);
    test.assert_sends("user:1", &["x"], &[]);
    test.assert_sends("user:1", &["y"], &["user:1=dead letter"]);
    assert_eq!(test.assignment.splits[0].count_bad_rows(&test.pipeline, 0), 1);
    test.assert_sends("user:1", &[], &[]);
    assert_eq!(test.assignment.splits[0].count_bad_rows(&test.pipeline, 0), 0);
}

#[test]
fn each_row_is_tracked_by_the_split_of_its_slot() {
    let mut test = TestPipeline::new(INCREMENTAL, &format!("{STRINGS}, splits = 2"));
    let keys: Vec<_> = (0..20).map(|index| format!("user:{index}")).collect();
    for key in &keys {
        test.process_key(key, &["1"]).unwrap();
    }
    let first_split_count = keys.iter().filter(|key| compute_slot(key.as_bytes()) < 8192).count() as u64;
    let row_counts: Vec<_> = test.assignment.splits.iter().map(|split| split.ledger.row_count()).collect();
    assert_eq!(row_counts, [first_split_count, 20 - first_split_count]);
}

#[test]
fn the_surrogate_of_an_overlong_key_is_in_the_slot_of_the_key() {
    let key = vec![b'k'; MAX_KEY_BYTES + 1];
    let surrogate = to_ledger_key(&key);
    assert!(surrogate.len() < 64);
    assert_eq!(compute_slot(&surrogate), compute_slot(&key));
    assert_eq!(to_ledger_key(&key[1..]), &key[1..]);
}
