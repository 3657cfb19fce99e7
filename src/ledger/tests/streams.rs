//! The histories of Redis streams in the changelog.

use super::simulation::{SINGLE_ROW_TABLE, Simulation};
use crate::ledger::{DeleteAction, Ledger, StreamEntry};

const KEY: &[u8] = b"events";

fn build_entries(timestamps: std::ops::Range<u64>) -> Vec<StreamEntry> {
    timestamps.map(|timestamp| StreamEntry { id: (timestamp, 0), digest: timestamp * 7 }).collect()
}

fn list_entries(ledger: &Ledger) -> Vec<StreamEntry> {
    let table = &ledger.tables()[SINGLE_ROW_TABLE];
    table.get_stream_history(table.find_row(KEY).unwrap()).iter_entries_from((0, 0)).collect()
}

#[test]
fn a_history_that_changes_during_a_compaction_of_several_transactions_is_restored_after_each() {
    const ENTRY_COUNT: u64 = 1000;
    let mut simulation = Simulation::new();
    let mut compacting_commit_count = 0;
    for step in 0..150 {
        let (table, changelog) = simulation.ledger.get_table_mut(SINGLE_ROW_TABLE);
        let row = table.visit_row(KEY);
        let (first, end) = (step * 10 + 1, step * 10 + 1 + ENTRY_COUNT);
        table.add_stream_entries(row, &build_entries(if step == 0 { first..end } else { end - 10..end }), changelog);
        table.remove_stream_entries(row, (0, 0), (first - 1, 0), changelog);
        table.update_metadata(row, &step.to_le_bytes(), changelog);
        simulation.commit_transaction();

        compacting_commit_count += usize::from(simulation.ledger.needs_maintenance());
        assert_eq!(list_entries(&simulation.restore_ledger().unwrap()), build_entries(first..end));
    }
    assert!((10..100).contains(&compacting_commit_count), "{compacting_commit_count}");
}

#[test]
fn a_history_counts_toward_the_ledger_size_until_its_row_is_removed_or_invalidated() {
    let mut ledger = Ledger::new([0], None);
    for is_invalidated in [false, true] {
        let (table, changelog) = ledger.get_table_mut(0);
        let row = table.visit_row(KEY);
        table.add_stream_entries(row, &build_entries(1..10_001), changelog);
        let size_bytes = ledger.size_bytes();

        if is_invalidated {
            ledger.invalidate_digests(0);
        } else {
            let (table, changelog) = ledger.get_table_mut(0);
            table.mark_deleted(KEY);
            table.drain_deletes(1, changelog, |_, _, _| DeleteAction::Apply);
        }

        assert!(ledger.size_bytes() + 100_000 < size_bytes);
    }
}
