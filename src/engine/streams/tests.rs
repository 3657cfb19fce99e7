use super::pruning::{MAX_DELETED_STREAM_BYTES, MIN_DELETED_RETENTION_SECONDS, RETAINED_ENTRY_COUNT};
use super::*;
use crate::ledger::{DeleteAction, Ledger, StreamEntry};
use crate::source::{PageStart, StreamInfo, StreamOffset, StreamProgress};

/// Processes a read from the beginning of a stream whose entries have the `timestamps`. Returns how many it sent.
fn read_stream(ledger: &mut Ledger, key: &str, timestamps: impl Iterator<Item = u64>) -> usize {
    let entries: Vec<_> = timestamps.map(|timestamp| StreamEntry { id: (timestamp, 0), digest: timestamp }).collect();
    let last_entry = entries[entries.len() - 1];
    let info = StreamInfo {
        entry_count: entries.len() as u64,
        first_entry: Some(entries[0]),
        last_entry: Some(last_entry),
        last_generated_id: last_entry.id,
        added_count: Some(last_entry.id.0),
    };
    let progress = StreamProgress { start: PageStart::Beginning(None), offset: StreamOffset::from_info(&info), info };
    let (table, changelog) = ledger.get_table_mut(0);
    let page = PageComparison::new(table, None, key.as_bytes(), &progress, entries.iter().map(|&entry| (entry, 1)));
    let sent_count = page.statuses.iter().filter(|status| !status.is_sent()).count();
    page.apply(table, changelog, true);
    sent_count
}

fn count_history_entries(ledger: &Ledger, key: &str) -> Option<usize> {
    let table = &ledger.tables()[0];
    Some(table.get_stream_history(table.find_row(key.as_bytes())?).entry_count())
}

fn delete_stream(ledger: &mut Ledger, key: &str, now_seconds: i64) {
    let (table, changelog) = ledger.get_table_mut(0);
    mark_stream_deleted(table, changelog, key.as_bytes(), now_seconds);
}

fn evict_streams(ledger: &mut Ledger, now_seconds: i64) {
    let (table, changelog) = ledger.get_table_mut(0);
    evict_deleted_streams(table, changelog, now_seconds);
    table.drain_deletes(usize::MAX, changelog, |_, _, _| DeleteAction::Apply);
}

#[test]
fn a_history_drops_trimmed_and_deleted_entries_but_none_that_redis_has() {
    let mut ledger = Ledger::new([0], None);
    assert_eq!(read_stream(&mut ledger, "events", 1..=9000), 9000);

    assert_eq!(read_stream(&mut ledger, "events", 3001..=9100), 100);
    assert_eq!(count_history_entries(&ledger, "events"), Some(6100 + RETAINED_ENTRY_COUNT));

    assert_eq!(read_stream(&mut ledger, "events", (3100..=9100).step_by(100)), 0);
    assert_eq!(count_history_entries(&ledger, "events"), Some(61 + RETAINED_ENTRY_COUNT));
    let table = &ledger.tables()[0];
    let history = table.get_stream_history(table.find_row(b"events").unwrap());
    assert!((3100..=9100).step_by(100).all(|timestamp| history.get_digest((timestamp, 0)).is_some()));
}

#[test]
fn a_long_stream_that_returns_after_its_history_was_shortened_is_not_sent_again() {
    let mut ledger = Ledger::new([0], None);
    read_stream(&mut ledger, "events", 1..=5000);
    delete_stream(&mut ledger, "events", 0);

    evict_streams(&mut ledger, MIN_DELETED_RETENTION_SECONDS - 1);
    assert_eq!(count_history_entries(&ledger, "events"), Some(5000));
    evict_streams(&mut ledger, MIN_DELETED_RETENTION_SECONDS);
    assert_eq!(count_history_entries(&ledger, "events"), Some(RETAINED_ENTRY_COUNT));

    assert_eq!(read_stream(&mut ledger, "events", 1..=5002), 2);
}

#[test]
fn only_the_most_recently_deleted_streams_stay_in_the_ledger() {
    let mut ledger = Ledger::new([0], None);
    let format_key = |index: i64| format!("{index:010000}");
    for index in 0..1000 {
        read_stream(&mut ledger, &format_key(index), 1..=1);
        delete_stream(&mut ledger, &format_key(index), index);
    }
    read_stream(&mut ledger, "live", 1..=1);

    evict_streams(&mut ledger, 1000 + MIN_DELETED_RETENTION_SECONDS);

    assert!((300..=MAX_DELETED_STREAM_BYTES / 10_000).contains(&(ledger.row_count() as usize)));
    let counts = [&format_key(0), &format_key(999), "live"].map(|key| count_history_entries(&ledger, key));
    assert_eq!(counts, [None, Some(1), Some(1)]);
}

#[test]
fn the_encoding_of_a_state_is_stable() {
    let state = StreamState::decode(br#"{"id":[300,3],"digest":42,"added":9,"lineage":77}"#).unwrap();
    let expected = b"\x02\x00\xac\x02\x03*\0\0\0\0\0\0\0\x09\x01M\x00\x00\x09\xac\x02\x03\x01\x00\xac\x02\x03\x00";
    assert_eq!(state.encode(), expected);
    assert_eq!(StreamState::decode(expected), Some(state));
}
