//! Estimates the reply sizes of a table's keys from the replies so far. No I/O.

use std::cell::Cell;

/// The target size of one page of a collection.
pub const PAGE_BYTES: usize = 256 << 10;
/// The lowest number of members in a request. A stream needs two, because its first is the entry at the offset.
pub const MIN_PAGE_SIZE: usize = 2;
/// The estimate for a key or a member before the first reply. It is high, so that the first requests are small.
const INITIAL_ESTIMATE_BYTES: usize = 128 << 10;
/// A reply of this size makes the reader probe the sizes of the table's keys before it reads them.
const MIN_LARGE_REPLY_BYTES: usize = 128 << 10;
/// Probing ends after this many keys without another large reply.
const PROBED_KEY_COUNT: u32 = 50_000;
/// The limit of a collection's first page. A collection with more members is a large key.
const MAX_FIRST_PAGE_MEMBERS: usize = 256;
/// The weight of a key without rows in the sample. It is low, since such a key is not representative.
const MISSING_KEY_WEIGHT: f64 = 0.125;
/// The sample is halved when it exceeds either limit, so that old replies lose their influence.
const MAX_SAMPLE_KEYS: f64 = 20_000.0;
const MAX_SAMPLE_BYTES: f64 = 64e6;

/// Returns the number of members to request from a collection of unknown length.
pub fn compute_first_page_size(member_bytes: usize) -> usize {
    (PAGE_BYTES / member_bytes).clamp(MIN_PAGE_SIZE, MAX_FIRST_PAGE_MEMBERS)
}

pub struct SizeEstimator {
    sample_bytes: Cell<f64>,
    sample_key_count: Cell<f64>,
    remaining_probe_count: Cell<u32>,
    /// It rises immediately, and decays slowly.
    member_bytes: Cell<Option<usize>>,
}

impl SizeEstimator {
    pub fn new() -> Self {
        Self {
            sample_bytes: Cell::new(INITIAL_ESTIMATE_BYTES as f64),
            sample_key_count: Cell::new(1.0),
            remaining_probe_count: Cell::new(0),
            member_bytes: Cell::new(None),
        }
    }

    pub fn estimate_key_bytes(&self) -> usize {
        (self.sample_bytes.get() / self.sample_key_count.get()) as usize + 1
    }

    pub fn estimate_member_bytes(&self) -> usize {
        self.member_bytes.get().map_or(INITIAL_ESTIMATE_BYTES, |member_bytes| member_bytes.max(1))
    }

    pub fn should_probe_sizes(&self) -> bool {
        self.remaining_probe_count.get() > 0
    }

    pub fn start_probing_sizes(&self) {
        self.remaining_probe_count.set(PROBED_KEY_COUNT);
    }

    /// Records the reply for a key that has rows.
    #[inline]
    pub fn record_hit(&self, reply_bytes: usize) {
        self.record_reply(reply_bytes, 1.0);
    }

    /// Records a reply that yielded no rows.
    #[inline]
    pub fn record_miss(&self, reply_bytes: usize) {
        self.record_reply(reply_bytes, MISSING_KEY_WEIGHT);
    }

    #[inline]
    fn record_reply(&self, reply_bytes: usize, key_weight: f64) {
        let mut sample_bytes = self.sample_bytes.get() + reply_bytes as f64;
        let mut sample_key_count = self.sample_key_count.get() + key_weight;
        if sample_key_count > MAX_SAMPLE_KEYS || sample_bytes > MAX_SAMPLE_BYTES {
            sample_bytes /= 2.0;
            sample_key_count /= 2.0;
        }
        self.sample_bytes.set(sample_bytes);
        self.sample_key_count.set(sample_key_count);
        if reply_bytes >= MIN_LARGE_REPLY_BYTES {
            self.start_probing_sizes();
        } else {
            self.remaining_probe_count.update(|count| count.saturating_sub(1));
        }
    }

    #[inline]
    pub fn record_members(&self, member_count: usize, reply_bytes: usize) {
        if let Some(mean_bytes) = reply_bytes.checked_div(member_count) {
            let decayed_bytes = self.member_bytes.get().map_or(0, |previous| previous - previous / 16);
            self.member_bytes.set(Some(mean_bytes.max(decayed_bytes)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_estimate_starts_high_and_converges_to_the_mean() {
        let estimator = SizeEstimator::new();
        assert!(estimator.estimate_key_bytes() > INITIAL_ESTIMATE_BYTES);
        for _ in 0..100_000 {
            estimator.record_hit(100);
        }
        assert_eq!(estimator.estimate_key_bytes(), 101);
    }

    #[test]
    fn eight_misses_lower_the_key_estimate_as_much_as_one_empty_value() {
        let after_hit = SizeEstimator::new();
        after_hit.record_hit(0);
        let after_misses = SizeEstimator::new();
        for _ in 0..8 {
            after_misses.record_miss(0);
        }
        assert_eq!(after_misses.estimate_key_bytes(), after_hit.estimate_key_bytes());
    }

    #[test]
    fn a_large_reply_enables_size_probes_for_a_limited_number_of_keys() {
        let estimator = SizeEstimator::new();
        estimator.record_hit(MIN_LARGE_REPLY_BYTES - 1);
        assert!(!estimator.should_probe_sizes());
        estimator.record_hit(MIN_LARGE_REPLY_BYTES);
        for _ in 0..PROBED_KEY_COUNT {
            assert!(estimator.should_probe_sizes());
            estimator.record_hit(10);
        }
        assert!(!estimator.should_probe_sizes());
    }

    #[test]
    fn the_member_estimate_rises_immediately_and_decays_slowly() {
        let estimator = SizeEstimator::new();
        let estimates = [(0, 50), (10, 100), (1, 1600), (10, 100)].map(|(member_count, reply_bytes)| {
            estimator.record_members(member_count, reply_bytes);
            estimator.estimate_member_bytes()
        });
        assert_eq!(estimates, [INITIAL_ESTIMATE_BYTES, 10, 1600, 1500]);
    }

    #[test]
    fn the_first_page_size_is_bounded() {
        assert_eq!([1, 4096, 1 << 30].map(compute_first_page_size), [MAX_FIRST_PAGE_MEMBERS, 64, 2]);
    }
}
