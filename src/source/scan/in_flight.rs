//! Allows one read of a key at a time, so that an older value never follows a newer one.

use bytes::Bytes;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::batch::{KeyBatch, ReadReason, create_completion_guard};

/// The keys that are being read.
#[derive(Default)]
pub struct InFlightKeys(HashTable<InFlightKey>);

struct InFlightKey {
    hash: u64,
    /// The read that was requested while this one was in flight.
    deferred_read: Option<Box<KeyBatch>>,
    /// The read started before the current pass.
    is_stale: bool,
}

fn hash_key(table_index: usize, key: &[u8]) -> u64 {
    xxh3_64_with_seed(key, table_index as u64)
}

impl InFlightKeys {
    /// Marks a `key` of `batch` as in flight. If it already is, returns false and defers the read until the key is
    /// released. All deferred reads of a key coalesce into one.
    #[inline]
    pub fn try_acquire(&mut self, batch: &KeyBatch, key: &Bytes) -> bool {
        let hash = hash_key(batch.table_index, key);
        match self.0.entry(hash, |in_flight| in_flight.hash == hash, |in_flight| in_flight.hash) {
            Entry::Vacant(entry) => {
                entry.insert(InFlightKey { hash, deferred_read: None, is_stale: false });
                true
            }
            Entry::Occupied(mut entry) => {
                let deferred_read = &mut entry.get_mut().deferred_read;
                match deferred_read {
                    Some(_) if batch.reason == ReadReason::Invalidation => {}
                    // A SCAN page or a sweep is not complete until the deferred read is.
                    Some(deferred_read) => deferred_read.guards.extend(batch.guards.iter().cloned()),
                    None => *deferred_read = Some(Box::new(batch.clone_for_key(Bytes::copy_from_slice(key)))),
                }
                false
            }
        }
    }

    /// Schedules another read of every key in flight. A pass calls it at its start: these reads may predate the feed
    /// gap that the pass is to close, and yet their results would exclude the keys from the sweep.
    pub fn mark_all_stale(&mut self) {
        for in_flight in &mut self.0 {
            in_flight.is_stale = true;
        }
    }

    /// Ends the read of `key`, and returns the read that has to follow it, if any.
    #[inline]
    pub fn release(&mut self, table_index: usize, key: &[u8]) -> Option<Box<KeyBatch>> {
        let hash = hash_key(table_index, key);
        let (in_flight, _) = self.0.find_entry(hash, |in_flight| in_flight.hash == hash).ok()?.remove();
        if in_flight.deferred_read.is_some() || !in_flight.is_stale {
            return in_flight.deferred_read;
        }
        let (guard, _) = create_completion_guard();
        let mut batch = KeyBatch::new(table_index, ReadReason::Invalidation, &guard);
        batch.keys.push_back(Bytes::copy_from_slice(key));
        Some(Box::new(batch))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_batch(table_index: usize) -> KeyBatch {
        let (guard, _) = create_completion_guard();
        KeyBatch::new(table_index, ReadReason::Invalidation, &guard)
    }

    #[test]
    fn a_key_is_read_again_once_if_it_was_requested_or_a_pass_started_during_its_read() {
        let mut in_flight = InFlightKeys::default();
        let batch = build_batch(0);
        let [cold, hot, stale] = ["cold", "hot", "stale"].map(Bytes::from);
        assert!(in_flight.try_acquire(&batch, &stale));
        in_flight.mark_all_stale();
        assert_eq!([&cold, &hot, &hot, &hot].map(|key| in_flight.try_acquire(&batch, key)), [true, true, false, false]);
        assert_eq!(
            [&cold, &hot, &hot, &stale].map(|key| in_flight.release(0, key).map(|batch| Vec::from(batch.keys))),
            [None, Some(vec![hot.clone()]), None, Some(vec![stale.clone()])]
        );
    }

    #[test]
    fn the_same_key_is_acquired_independently_for_each_table() {
        let mut in_flight = InFlightKeys::default();
        let key = Bytes::from("key");
        assert!(in_flight.try_acquire(&build_batch(0), &key));
        assert!(in_flight.try_acquire(&build_batch(1), &key));
    }

    #[test]
    fn a_deferred_read_holds_the_completion_guard_of_a_scan_page() {
        let mut in_flight = InFlightKeys::default();
        let key = Bytes::from("key");
        assert!(in_flight.try_acquire(&build_batch(0), &key));
        assert!(!in_flight.try_acquire(&build_batch(0), &key));
        let (guard, mut completion) = create_completion_guard();
        assert!(!in_flight.try_acquire(&KeyBatch::new(0, ReadReason::Scan, &guard), &key));
        drop(guard);

        let deferred_read = in_flight.release(0, &key);
        assert!(!completion.is_complete());
        drop(deferred_read);
        assert!(completion.is_complete());
    }
}
