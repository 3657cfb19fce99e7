//! The summary of each row's records in each partition of a topic. It does not depend on the order in which the
//! partitions are read. No I/O.

use super::record_hash::{ANY_PARTITION, Digest, IdMap, RecordHash};
use crate::sink::kafka::Writer;

/// A [`Writer`] in one byte.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum WriterKind {
    ThisJob,
    OtherJob,
    #[default]
    Unknown,
}

impl From<Writer<'_>> for WriterKind {
    fn from(writer: Writer<'_>) -> Self {
        match writer {
            Writer::ThisJob { .. } => Self::ThisJob,
            Writer::OtherJob => Self::OtherJob,
            Writer::Unknown => Self::Unknown,
        }
    }
}

#[derive(Clone, Copy)]
pub struct TopicRecord {
    pub hash: RecordHash,
    /// The low 16 bits of the value's schema ID. The same bytes with a new schema ID are not a duplicate.
    pub short_schema_id: u16,
    /// Whether the record precedes the exactly-once range.
    pub is_historic: bool,
    pub writer: WriterKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RecordStatus {
    /// The record precedes the exactly-once range, or there is no record.
    #[default]
    Historic,
    /// The record is in the exactly-once range, and is not a duplicate.
    Current,
    /// The record equals its predecessor, and both are in the exactly-once range.
    Duplicate,
}

/// The summary of one row's records in one partition.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowHistory {
    /// The digest of the last record.
    pub digest: Digest,
    pub partition: u16,
    short_schema_id: u16,
    /// The status of the last record.
    pub status: RecordStatus,
    /// The writer of the last record. A tombstone without an owner header has the writer of the record that it deletes.
    pub writer: WriterKind,
    /// The number of records with [`RecordStatus::Duplicate`].
    pub duplicate_count: u16,
    /// The number of times that the Redis scan returned the row.
    pub scan_count: u16,
}

const _: () = assert!(size_of::<RowHistory>() == 16 && size_of::<RecordHash>() == 16, "both are stored for each row");

impl RowHistory {
    #[inline]
    pub fn is_live(&self) -> bool {
        self.digest != Digest::ABSENT
    }

    #[inline]
    pub fn is_historic(&self) -> bool {
        self.status == RecordStatus::Historic
    }

    #[inline]
    pub fn is_in_partition(&self, expected_partition: u16) -> bool {
        expected_partition == self.partition || expected_partition == ANY_PARTITION
    }

    #[inline]
    fn add_record(&mut self, record: TopicRecord) {
        // A content ID has one history for all partitions, so an older record may be read later.
        if record.is_historic && !self.is_historic() {
            return;
        }
        let is_anonymous_tombstone = record.hash.digest == Digest::ABSENT && record.writer == WriterKind::Unknown;
        let writer = if is_anonymous_tombstone { self.writer } else { record.writer };
        let is_duplicate = !self.is_historic()
            && self.digest == record.hash.digest
            && self.short_schema_id == record.short_schema_id
            && self.writer != WriterKind::OtherJob
            && writer != WriterKind::OtherJob;
        self.status = if is_duplicate {
            self.duplicate_count = self.duplicate_count.saturating_add(1);
            RecordStatus::Duplicate
        } else if record.is_historic {
            RecordStatus::Historic
        } else {
            RecordStatus::Current
        };
        self.digest = record.hash.digest;
        self.short_schema_id = record.short_schema_id;
        self.writer = writer;
    }
}

/// The histories of a topic's rows, by row ID.
#[derive(Default)]
pub struct RowHistories {
    /// Each row's history in the first partition in which it was read.
    primary: IdMap<RowHistory>,
    /// Element `n` has the rows that were read in more than `n + 1` partitions, and their history in the next of them.
    overflow: Vec<IdMap<RowHistory>>,
}

impl RowHistories {
    pub fn with_capacity(row_count: usize) -> Self {
        Self { primary: IdMap::with_capacity_and_hasher(row_count, Default::default()), overflow: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.primary.is_empty()
    }

    pub fn contains_row(&self, id: u64) -> bool {
        self.primary.contains_key(&id)
    }

    /// Returns whether a row has records in several partitions.
    #[inline]
    pub fn has_moved_rows(&self) -> bool {
        !self.overflow.is_empty()
    }

    #[inline]
    pub fn add_record(&mut self, record: TopicRecord) {
        let RecordHash { id, partition, .. } = record.hash;
        let empty_history = RowHistory { partition, ..RowHistory::default() };
        for map in std::iter::once(&mut self.primary).chain(&mut self.overflow) {
            let history = map.entry(id).or_insert(empty_history);
            if history.partition == partition {
                return history.add_record(record);
            }
        }
        self.overflow.push_mut(IdMap::default()).entry(id).or_insert(empty_history).add_record(record);
    }

    /// Increments the row's [`RowHistory::scan_count`] in each partition, and returns its first history.
    #[inline]
    pub fn count_scan(&mut self, id: u64) -> RowHistory {
        let history = self.primary.entry(id).or_default();
        history.scan_count = history.scan_count.saturating_add(1);
        for other_history in self.overflow.iter_mut().map_while(|map| map.get_mut(&id)) {
            other_history.scan_count = history.scan_count;
        }
        *history
    }

    /// Returns the row's history in each partition that has a record of it.
    pub fn iter_partitions(&self, id: u64) -> impl Iterator<Item = &RowHistory> + Clone {
        std::iter::once(&self.primary).chain(&self.overflow).map_while(move |map| map.get(&id))
    }

    pub fn iter_ids(&self) -> impl Iterator<Item = u64> {
        self.primary.keys().copied()
    }

    pub fn remove_row(&mut self, id: u64) {
        for map in std::iter::once(&mut self.primary).chain(&mut self.overflow) {
            map.remove(&id);
        }
    }

    /// Keeps the rows whose ID and history satisfy `predicate` in at least one partition, and frees the others.
    pub fn retain_rows(&mut self, predicate: impl Fn(u64, &RowHistory) -> bool) {
        let Self { primary, overflow } = self;
        primary.retain(|&id, history| {
            predicate(id, history) || overflow.iter().map_while(|map| map.get(&id)).any(|other| predicate(id, other))
        });
        primary.shrink_to_fit();
        for map in overflow {
            map.retain(|id, _| primary.contains_key(id));
            map.shrink_to_fit();
        }
    }

    /// Resets each history to that of a row without records, so that the records can be added again.
    pub fn clear_records(&mut self) {
        for history in std::iter::once(&mut self.primary).chain(&mut self.overflow).flat_map(IdMap::values_mut) {
            *history =
                RowHistory { partition: history.partition, scan_count: history.scan_count, ..RowHistory::default() };
        }
    }
}
