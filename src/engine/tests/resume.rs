use std::collections::BTreeMap;

use super::{FULL, INCREMENTAL, STRINGS, TestPipeline};
use crate::engine::source_state::{decode_stream_offsets, find_common_cursors};
use crate::engine::streams::StreamState;
use crate::ledger::manifest::{Run, ScanCursor};
use crate::source::StreamOffset;

fn create_cursors(cursors: &[(&str, u64)]) -> BTreeMap<String, ScanCursor> {
    cursors.iter().map(|&(node, next)| (node.to_owned(), ScanCursor { fingerprint: 1, next: Some(next) })).collect()
}

fn store_stream_metadata(env: &str, metadata: &[u8]) -> TestPipeline {
    let mut test = TestPipeline::new(env, "keys = events, data_type = stream");
    let (table, changelog) = test.get_split().ledger.get_table_mut(0);
    let row = table.visit_row(b"events");
    table.update_metadata(row, metadata, changelog);
    test
}

#[test]
fn a_scan_resumes_only_from_the_cursors_that_every_split_has_committed() {
    let mut test = TestPipeline::new(FULL, &format!("{STRINGS}, splits = 2"));
    let splits = &mut test.assignment.splits;
    splits[0].manifest.run = Some(Run { cursors: create_cursors(&[("a", 5), ("b", 6), ("c", 7)]), ..Run::default() });
    assert!(find_common_cursors(splits).is_empty());
    splits[1].manifest.run = Some(Run { cursors: create_cursors(&[("a", 5), ("b", 9)]), ..Run::default() });
    assert_eq!(find_common_cursors(splits), create_cursors(&[("a", 5)]));
}

#[test]
fn a_stored_stream_offset_is_restored() {
    let test = store_stream_metadata(INCREMENTAL, &StreamState::default().encode());
    let offsets = decode_stream_offsets(&test.pipeline, &test.assignment.splits).unwrap();
    assert_eq!(offsets, [((0, "events".into()), StreamOffset::default())].into());
}

#[test]
fn an_undecodable_stream_offset_is_an_error() {
    let test = store_stream_metadata(INCREMENTAL, b"{}");
    let error = decode_stream_offsets(&test.pipeline, &test.assignment.splits).unwrap_err();
    assert!(error.to_string().contains(r#"cannot decode the stored offset of the Redis stream "events""#), "{error}");
}

#[test]
fn the_digest_of_a_bad_stream_entry_in_a_full_batch_is_not_decoded_as_an_offset() {
    let test = store_stream_metadata(FULL, &7_u64.to_le_bytes());
    assert!(decode_stream_offsets(&test.pipeline, &test.assignment.splits).unwrap().is_empty());
}
