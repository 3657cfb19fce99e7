//! Parses stream entries and the reply to `XINFO STREAM`.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::ledger::{EntryId, StreamEntry};
use crate::redis::Replies;

/// An entry ID with at least this timestamp, which is in 2001, was very likely generated from the clock.
const MIN_CLOCK_TIMESTAMP: u64 = 1_000_000_000_000;

pub fn parse_entry_id(text: &[u8]) -> Option<EntryId> {
    let (timestamp, sequence) = str::from_utf8(text).ok()?.split_once('-')?;
    Some((timestamp.parse().ok()?, sequence.parse().ok()?))
}

pub fn is_clock_id((timestamp, _): EntryId) -> bool {
    timestamp >= MIN_CLOCK_TIMESTAMP
}

/// Returns whether Redis has very likely generated the entry ID `text` from its clock.
pub fn is_generated_entry_id(text: &[u8]) -> bool {
    parse_entry_id(text).is_some_and(is_clock_id)
}

/// Parses the item `[id, [name, value, …]]` at `entry_index`. The digest is stored state.
pub fn parse_entry(replies: &Replies, entry_index: usize) -> Option<StreamEntry> {
    let id = parse_entry_id(replies.get_bytes(replies.get_element_range(entry_index).next()?))?;
    let fields = replies.get_element_range(entry_index + 2);
    let digest = fields.fold(0, |digest, index| xxh3_64_with_seed(replies.get_bytes(index), digest));
    Some(StreamEntry { id, digest })
}

/// The reply to `XINFO STREAM`.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamInfo {
    pub entry_count: u64,
    pub first_entry: Option<StreamEntry>,
    pub last_entry: Option<StreamEntry>,
    pub last_generated_id: EntryId,
    /// `None` before Redis 7.
    pub added_count: Option<u64>,
}

impl StreamInfo {
    pub fn parse(replies: &Replies, reply_index: usize) -> Self {
        let find_number = |name| replies.parse_number(replies.find_field(reply_index, name)?);
        let find_entry = |name| parse_entry(replies, replies.find_field(reply_index, name)?);
        let id_index = replies.find_field(reply_index, "last-generated-id");
        Self {
            entry_count: find_number("length").unwrap_or(0),
            first_entry: find_entry("first-entry"),
            last_entry: find_entry("last-entry"),
            last_generated_id: id_index.and_then(|index| parse_entry_id(replies.get_bytes(index))).unwrap_or_default(),
            added_count: find_number("entries-added"),
        }
    }

    /// Returns the number of entries that were trimmed or deleted since the stream was created, from Redis 7.
    pub fn count_removed_entries(&self) -> Option<u64> {
        self.added_count.map(|added_count| added_count.saturating_sub(self.entry_count))
    }

    pub fn has_entries_until(&self, last_id: EntryId) -> bool {
        self.first_entry.is_some_and(|first| first.id <= last_id)
    }
}
