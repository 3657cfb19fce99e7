//! Decodes any bytes as a manifest, a stream offset and a changelog record. Each must be rejected or be usable.

#![no_main]

use keyferry::engine::StreamState;
use keyferry::ledger::manifest::Manifest;
use keyferry::ledger::{ChangelogRange, DeleteAction, Ledger};
use libfuzzer_sys::fuzz_target;
use xxhash_rust::xxh3::xxh3_64;

const TABLE_IDS: [u32; 2] = [0, 1];

fn check_manifest(data: &[u8]) {
    let Ok(mut manifest) = Manifest::decode(data) else { return };
    assert_eq!(Manifest::decode(&manifest.encode()).unwrap(), manifest);
    let mut ledger = Ledger::new(TABLE_IDS, Some(manifest.changelog_range));
    if ledger.finish_replay().is_ok() {
        (0..ledger.tables().len()).for_each(|table_index| ledger.invalidate_digests(table_index));
        ledger.prepare_commit(usize::MAX);
    }
}

/// Adds the version, the record number 0 and a valid checksum, so that the fuzzer reaches the entries.
fn build_record(entries: &[u8]) -> Vec<u8> {
    let mut record = [&[1][..], &0_u64.to_le_bytes(), entries].concat();
    record.extend(xxh3_64(&record).to_le_bytes());
    record
}

/// A pass over an empty Redis must delete every replayed row, and its changelog must replay to the same result.
fn check_changelog(entries: &[u8]) {
    let first_record = build_record(entries);
    let mut ledger = Ledger::new(TABLE_IDS, Some(ChangelogRange { next: 1, ..ChangelogRange::default() }));
    if ledger.replay(0, Some(&first_record)).and_then(|()| ledger.finish_replay()).is_err() {
        return;
    }
    ledger.begin_pass();
    while let Some((table_index, key)) = ledger.next_unseen_key().map(|(index, key)| (index, key.to_vec())) {
        let (table, changelog) = ledger.get_table_mut(table_index);
        table.mark_deleted(&key);
        table.drain_deletes(usize::MAX, changelog, |_, _, _| DeleteAction::Apply);
    }
    assert_eq!(ledger.row_count(), 0);

    let (records, range) = ledger.prepare_commit(usize::MAX);
    let mut replayed = Ledger::new(TABLE_IDS, Some(range));
    replayed.replay(0, Some(&first_record)).unwrap();
    for (number, record) in records {
        replayed.replay(number, record.as_deref()).unwrap();
    }
    replayed.finish_replay().unwrap();
    assert_eq!(replayed.row_count(), 0);
}

fuzz_target!(|data: &[u8]| {
    check_manifest(data);
    if let Some(state) = StreamState::decode(data) {
        assert_eq!(StreamState::decode(&state.encode()), Some(state));
    }
    check_changelog(data);
});
