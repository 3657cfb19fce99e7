//! The position in a Redis stream, and the checks that the stream before it is unchanged.

use serde::{Deserialize, Serialize};

use super::info::StreamInfo;
use crate::ledger::{EntryId, StreamEntry};

/// Identifies the last entry of a stream that has been read. It is stored in the job's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamOffset {
    /// Its ID is 0-0 if no entry has been read.
    pub last_entry: StreamEntry,
    /// A lower bound for the stream's `entries-added`: the entries up to `last_entry`, and those known to be removed.
    pub added_count: u64,
    /// The dataset in which the stream was last read.
    pub dataset_id: Option<u64>,
    /// `None` in state format 1.
    pub(super) summary: Option<StreamSummary>,
    /// The entries before the offset have to be read again.
    pub(in crate::source) needs_reread: bool,
}

/// What the last read observed of the entries before the offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct StreamSummary {
    pub first_entry: Option<StreamEntry>,
    /// An upper bound for the number of entries up to the offset.
    pub entry_count: u64,
    /// It is 0 before Redis 7.
    pub removed_count: u64,
    /// The number of entries that were removed behind an unchanged first entry, since the last read from the beginning.
    pub inner_removed_count: u64,
    pub is_last_entry_removed: bool,
}

#[derive(Deserialize)]
struct Format1Offset {
    id: EntryId,
    digest: u64,
    added: u64,
    lineage: Option<u64>,
}

impl StreamOffset {
    pub fn decode_format_1(metadata: &[u8]) -> Option<Self> {
        let Format1Offset { id, digest, added, lineage } = serde_json::from_slice(metadata).ok()?;
        Some(Self {
            last_entry: StreamEntry { id, digest },
            added_count: added,
            dataset_id: lineage,
            ..Self::default()
        })
    }

    pub fn is_format_1(&self) -> bool {
        self.summary.is_none()
    }

    /// Returns whether appending, trimming and deleting entries can have turned the offset's stream into the one that
    /// `info` describes. If not, the stream has been recreated, replaced or rolled back.
    pub fn can_lead_to(&self, info: &StreamInfo) -> bool {
        let last_id = self.last_entry.id;
        let has_removed = |min_count| info.count_removed_entries().is_none_or(|count| count >= min_count);
        let has_consistent_start = match (info.first_entry.filter(|first| first.id <= last_id), self.summary) {
            (None, _) => has_removed(self.added_count),
            (Some(_), None) => true,
            (Some(first), Some(summary)) if summary.first_entry == Some(first) => has_removed(summary.removed_count),
            (Some(first), Some(summary)) => {
                summary.first_entry.is_some_and(|previous| previous.id < first.id)
                    && has_removed(summary.removed_count + 1)
            }
        };
        has_consistent_start
            && info.last_generated_id >= last_id
            && info.added_count.is_none_or(|added_count| added_count >= self.added_count)
            && info.last_entry.is_none_or(|last| last.id != last_id || last == self.last_entry)
    }

    /// Returns whether `XDEL` or `XTRIM … ACKED` explains that the offset's entry is gone while earlier ones remain.
    pub(super) fn explains_removed_entry(&self, info: &StreamInfo, dataset_id: Option<u64>) -> bool {
        let Some(summary) = self.summary.filter(|_| dataset_id == self.dataset_id) else { return false };
        summary.is_last_entry_removed
            || (summary.first_entry == info.first_entry
                && info.count_removed_entries().is_none_or(|count| count > summary.removed_count))
    }
}

#[cfg(test)]
impl StreamOffset {
    /// Returns the offset after a complete read of the stream that `info` describes.
    pub fn from_info(info: &StreamInfo) -> Self {
        let summary = StreamSummary {
            first_entry: info.first_entry,
            entry_count: info.entry_count,
            removed_count: info.count_removed_entries().unwrap_or(0),
            ..StreamSummary::default()
        };
        let last_entry = info.last_entry.unwrap_or_default();
        Self { last_entry, added_count: info.added_count.unwrap_or(0), summary: Some(summary), ..Self::default() }
    }
}
