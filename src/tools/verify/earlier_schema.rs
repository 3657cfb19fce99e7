//! Finds the Redis stream entries that were sent under an earlier schema, in tables whose record keys do not identify
//! the entries. No I/O.
//!
//! Such an entry and its record have different content IDs, so they cannot be paired. Entries are sent in order,
//! however. An entry without a record is therefore assumed to have been sent if no preceding entry of its stream has a
//! record, and if the topic has a historic record that no other entry accounts for.

use std::collections::HashSet;

use bytes::Bytes;

use super::record_hash::{Digest, RecordHash};
use super::row_history::RowHistories;

pub struct EarlierSchemaMatcher {
    /// For each topic, the number of historic records that no entry accounts for.
    unmatched_record_counts: Vec<u64>,
    /// The topic index and the Redis key of each stream in which an entry with a record has been added.
    matched_streams: HashSet<(usize, Bytes)>,
    /// The topic index and the ID of each entry that has no record, and follows no entry that has one.
    candidates: Vec<(usize, u64)>,
}

impl EarlierSchemaMatcher {
    /// `historic_record_counts` has one element per topic.
    pub fn new(historic_record_counts: impl Iterator<Item = u64>) -> Self {
        Self {
            unmatched_record_counts: historic_record_counts.collect(),
            matched_streams: HashSet::new(),
            candidates: Vec::new(),
        }
    }

    /// Adds the next entry of the stream `key`, after [`RowHistories::count_scan`] was called for it.
    pub fn add_entry(&mut self, topic_index: usize, key: &Bytes, hash: RecordHash, rows: &RowHistories) {
        let unmatched_record_count = &mut self.unmatched_record_counts[topic_index];
        if *unmatched_record_count == 0 || hash.digest == Digest::BAD_ROW {
            return;
        }
        let Some(history) = rows.iter_partitions(hash.id).next().filter(|history| history.scan_count == 1) else {
            return;
        };
        let stream = (topic_index, key.clone());
        if history.is_live() {
            *unmatched_record_count -= u64::from(history.is_historic());
            self.matched_streams.insert(stream);
        } else if !self.matched_streams.contains(&stream) {
            self.candidates.push((topic_index, hash.id));
        }
    }

    /// Returns the IDs of the entries that are assumed to have been sent.
    pub fn into_matched_ids(mut self) -> impl Iterator<Item = u64> {
        self.candidates.into_iter().filter_map(move |(topic_index, id)| {
            let unmatched_record_count = &mut self.unmatched_record_counts[topic_index];
            *unmatched_record_count = unmatched_record_count.checked_sub(1)?;
            Some(id)
        })
    }
}
