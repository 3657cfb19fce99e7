//! The hash table of the ledger, which tracks the sent rows. It maps the hash of a key or member to its arena entry.
//!
//! Cache misses dominate the time that a large ledger takes. Unlike a library's hash table, this one can prefetch the
//! slots of many rows at once, grows without reading the entries, and uses about the same memory per row at any size.

use super::arena::EntryRef;

/// Each shard grows separately, so growth neither stalls the job nor doubles its memory.
const SHARD_COUNT: usize = 64;
/// A shard is allocated in segments of this many slots. They have equal sizes, so the allocator can reuse the segments
/// that growth frees.
const SEGMENT_SLOT_COUNT: usize = 2048;
const SLOTS_PER_CACHE_LINE: usize = 64 / size_of::<Slot>();

#[derive(Clone, Copy)]
struct Slot {
    /// The low 32 bits of the entry's hash. They also determine its home slot.
    tag: u32,
    entry: EntryRef,
}

impl Slot {
    const EMPTY: Self = Self { tag: 0, entry: EntryRef::NONE };

    #[inline]
    fn is_empty(self) -> bool {
        self.entry == EntryRef::NONE
    }
}

/// A table with open addressing and linear probing. Its load factor is at most 4/5.
#[derive(Default)]
struct Shard {
    segments: Vec<Box<[Slot]>>,
    slot_count: usize,
    entry_count: usize,
}

impl Shard {
    /// Returns an empty slot if `position` is beyond the end.
    #[inline]
    fn get_slot(&self, position: usize) -> Slot {
        let segment = self.segments.get(position / SEGMENT_SLOT_COUNT);
        segment.and_then(|segment| segment.get(position % SEGMENT_SLOT_COUNT)).copied().unwrap_or(Slot::EMPTY)
    }

    #[inline]
    fn get_slot_mut(&mut self, position: usize) -> &mut Slot {
        &mut self.segments[position / SEGMENT_SLOT_COUNT][position % SEGMENT_SLOT_COUNT]
    }

    /// Returns the position at which the probe sequence of `tag` starts.
    #[inline]
    fn get_home_position(&self, tag: u32) -> usize {
        ((u64::from(tag) * self.slot_count as u64) >> 32) as usize
    }

    #[inline]
    fn get_next_position(&self, position: usize) -> usize {
        if position + 1 == self.slot_count { 0 } else { position + 1 }
    }

    /// Returns the number of probe steps from `start` to `end`.
    #[inline]
    fn measure_distance(&self, start: usize, end: usize) -> usize {
        (end + self.slot_count - start) % self.slot_count
    }

    /// Returns `Ok` with the position of the entry that `is_match` accepts, or `Err` with the empty position at which
    /// to insert it.
    #[inline]
    fn find_position(&self, tag: u32, is_match: impl Fn(EntryRef) -> bool) -> Result<usize, usize> {
        let mut position = self.get_home_position(tag);
        loop {
            let slot = self.get_slot(position);
            if slot.is_empty() {
                return Err(position);
            }
            if slot.tag == tag && is_match(slot.entry) {
                return Ok(position);
            }
            position = self.get_next_position(position);
        }
    }

    /// The initial size depends on `shard_index`, so that the shards do not all have their lowest load at one time.
    #[cold]
    fn grow_slots(&mut self, shard_index: usize) {
        self.slot_count = (self.slot_count * 5 / 3).max(12 + shard_index / 8);
        let segment_count = self.slot_count.div_ceil(SEGMENT_SLOT_COUNT);
        let segment_length = self.slot_count.min(SEGMENT_SLOT_COUNT);
        let new_segments = (0..segment_count).map(|_| vec![Slot::EMPTY; segment_length].into()).collect();
        let old_segments = std::mem::replace(&mut self.segments, new_segments);
        for slot in old_segments.into_iter().flatten() {
            if !slot.is_empty() {
                let (Ok(position) | Err(position)) = self.find_position(slot.tag, |_| false);
                *self.get_slot_mut(position) = slot;
            }
        }
    }
}

pub struct Index([Shard; SHARD_COUNT]);

fn get_shard_index(hash: u64) -> usize {
    (hash >> 32) as usize % SHARD_COUNT
}

fn get_tag(hash: u64) -> u32 {
    hash as u32
}

impl Index {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Shard::default()))
    }

    pub fn size_bytes(&self) -> usize {
        self.0.iter().map(|shard| shard.slot_count * size_of::<Slot>()).sum()
    }

    /// Loads the slots of `hashes` into the CPU cache. The loads are independent, so their cache misses overlap.
    pub fn prefetch_slots(&self, hashes: &[u64]) {
        let mut combined_tags = 0;
        for &hash in hashes {
            let shard = &self.0[get_shard_index(hash)];
            let home_position = shard.get_home_position(get_tag(hash));
            combined_tags ^=
                shard.get_slot(home_position).tag ^ shard.get_slot(home_position + SLOTS_PER_CACHE_LINE / 2).tag;
        }
        std::hint::black_box(combined_tags);
    }

    #[inline]
    pub fn find_entry(&self, hash: u64, is_match: impl Fn(EntryRef) -> bool) -> Option<EntryRef> {
        let shard = &self.0[get_shard_index(hash)];
        let position = shard.find_position(get_tag(hash), is_match).ok()?;
        Some(shard.get_slot(position).entry)
    }

    /// Returns `Ok` with the entry that `is_match` accepts, or `Err` with a reserved slot, which the caller must fill
    /// before it uses the index again.
    #[inline]
    pub fn find_or_reserve(
        &mut self,
        hash: u64,
        is_match: impl Fn(EntryRef) -> bool,
    ) -> Result<EntryRef, &mut EntryRef> {
        let shard_index = get_shard_index(hash);
        let shard = &mut self.0[shard_index];
        if (shard.entry_count + 1) * 5 > shard.slot_count * 4 {
            shard.grow_slots(shard_index);
        }
        match shard.find_position(get_tag(hash), is_match) {
            Ok(position) => Ok(shard.get_slot(position).entry),
            Err(position) => {
                shard.entry_count += 1;
                let slot = shard.get_slot_mut(position);
                slot.tag = get_tag(hash);
                Err(&mut slot.entry)
            }
        }
    }

    pub fn remove_entry(&mut self, hash: u64, entry: EntryRef) {
        let shard = &mut self.0[get_shard_index(hash)];
        let mut empty_position =
            shard.find_position(get_tag(hash), |found| found == entry).expect("every entry is indexed");
        // Backward-shift deletion: no empty slot may remain between an entry and its home position, so an entry whose
        // probe sequence passes the empty slot is moved into it.
        let mut position = shard.get_next_position(empty_position);
        while let slot = shard.get_slot(position)
            && !slot.is_empty()
        {
            let home_position = shard.get_home_position(slot.tag);
            if shard.measure_distance(home_position, position) >= shard.measure_distance(empty_position, position) {
                *shard.get_slot_mut(empty_position) = slot;
                empty_position = position;
            }
            position = shard.get_next_position(position);
        }
        *shard.get_slot_mut(empty_position) = Slot::EMPTY;
        shard.entry_count -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ENTRY_COUNT: u32 = 400;

    /// Generates one of 50 hashes in one shard. The highest has the last slot as its home position.
    fn generate_colliding_hash() -> impl Strategy<Value = u64> {
        (0..50_u32).prop_map(|step| u64::from(u32::MAX - (step << 26)))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_index_behaves_like_a_set_when_hashes_collide_and_probes_wrap_around(
            hashes in vec(generate_colliding_hash(), ENTRY_COUNT as usize),
            operations in vec((0..ENTRY_COUNT, any::<bool>()), 10_000..12_000),
        ) {
            let mut index = Index::new();
            let mut expected = HashSet::new();
            for (entry_number, is_removal) in operations {
                let entry = EntryRef(entry_number);
                let hash = hashes[entry_number as usize];
                prop_assert_eq!(index.find_entry(hash, |found| found == entry).is_some(), expected.contains(&entry));
                if is_removal && expected.remove(&entry) {
                    index.remove_entry(hash, entry);
                } else if let Err(slot) = index.find_or_reserve(hash, |found| found == entry) {
                    *slot = entry;
                    prop_assert!(expected.insert(entry));
                }
            }
        }
    }
}
