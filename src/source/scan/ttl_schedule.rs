//! The times at which keys expire. Redis reports an expiry only when it reclaims the key, which can be minutes later,
//! so a streaming job reads each key again when its TTL ends. No I/O.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Deadlines are rounded up to a multiple of this, so that another read of the same TTL rarely changes the schedule.
const TICK_MILLIS: u64 = 100;
/// A TTL is counted from when its command was sent, so its deadline is early by the command's latency.
const DEADLINE_MARGIN: Duration = Duration::from_millis(50);
/// The approximate memory of a scheduled key in addition to its bytes.
const KEY_OVERHEAD_BYTES: usize = 100;
/// Separates the deadline of a hash's fields from that of the key itself.
const FIELD_HASH_SEED: u64 = 1;
/// The horizon exceeds the expected time until the next read of a key by a quarter, and by this.
const HORIZON_MARGIN: Duration = Duration::from_mins(1);

pub struct TtlSchedule {
    /// The instant of tick 0.
    origin: Instant,
    /// A longer TTL is not stored, because the next pass reads the key before it expires.
    horizon: Duration,
    /// Whether a TTL has exceeded the horizon during the current pass.
    has_skipped_keys: bool,
    ticks_by_hash: HashMap<u64, u64>,
    keys_by_tick_and_hash: BTreeMap<(u64, u64), Box<[u8]>>,
    /// The sum of the lengths of the keys.
    key_bytes: usize,
}

impl TtlSchedule {
    pub fn new(now: Instant) -> Self {
        Self {
            origin: now,
            horizon: Duration::MAX,
            has_skipped_keys: false,
            ticks_by_hash: HashMap::new(),
            keys_by_tick_and_hash: BTreeMap::new(),
            key_bytes: 0,
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.key_bytes + self.keys_by_tick_and_hash.len() * KEY_OVERHEAD_BYTES
    }

    /// `period` is the expected time from the start of this pass to the start of the next.
    pub fn start_pass(&mut self, period: Duration) {
        self.horizon = period.saturating_add(period / 4).saturating_add(HORIZON_MARGIN);
        self.has_skipped_keys = false;
    }

    /// Returns the delay before the next pass. It is less than `interval` if the last pass took so long that keys
    /// beyond the horizon would expire before their next read.
    pub fn limit_pass_interval(&self, interval: Duration, pass_duration: Duration) -> Duration {
        if !self.has_skipped_keys {
            return interval;
        }
        interval.min(self.horizon.saturating_sub(pass_duration + pass_duration / 4))
    }

    /// Replaces the deadline of `key`. `ttl` is `None` if the key has none or does not exist.
    #[inline]
    pub fn update_key(&mut self, key: &[u8], ttl: Option<Duration>, read_at: Instant) {
        let tick = ttl.and_then(|ttl| self.compute_tick(ttl, read_at));
        self.set_tick(xxh3_64(key), key, tick);
    }

    /// Adds the deadline of a field of the hash `key`. A read may cover only some fields, so the earliest one is kept.
    pub fn add_field_ttl(&mut self, key: &[u8], ttl: Duration, read_at: Instant) {
        let hash = xxh3_64_with_seed(key, FIELD_HASH_SEED);
        if let Some(tick) = self.compute_tick(ttl, read_at)
            && self.ticks_by_hash.get(&hash).is_none_or(|&stored_tick| tick < stored_tick)
        {
            self.set_tick(hash, key, Some(tick));
        }
    }

    /// Returns `None` for a TTL beyond the horizon.
    fn compute_tick(&mut self, ttl: Duration, read_at: Instant) -> Option<u64> {
        if ttl > self.horizon {
            self.has_skipped_keys = true;
            return None;
        }
        let deadline = read_at - self.origin + ttl + DEADLINE_MARGIN;
        Some((deadline.as_millis() as u64).div_ceil(TICK_MILLIS))
    }

    fn set_tick(&mut self, hash: u64, key: &[u8], tick: Option<u64>) {
        let previous_tick = match tick {
            Some(tick) => self.ticks_by_hash.insert(hash, tick),
            None => self.ticks_by_hash.remove(&hash),
        };
        if previous_tick != tick {
            let stored_key = previous_tick.and_then(|tick| self.keys_by_tick_and_hash.remove(&(tick, hash)));
            self.key_bytes -= stored_key.as_ref().map_or(0, |key| key.len());
            if let Some(tick) = tick {
                let key = stored_key.unwrap_or_else(|| key.into());
                self.key_bytes += key.len();
                self.keys_by_tick_and_hash.insert((tick, hash), key);
            }
        }
    }

    /// Returns the earliest deadline, if it has passed.
    pub fn find_due_deadline(&self, now: Instant) -> Option<Instant> {
        let (&(tick, _), _) = self.keys_by_tick_and_hash.first_key_value()?;
        self.origin.checked_add(Duration::from_millis(tick.saturating_mul(TICK_MILLIS))).filter(|&due_at| due_at <= now)
    }

    /// Removes up to `max_count` keys whose deadlines have passed, the earliest first.
    pub fn take_due_keys(&mut self, now: Instant, max_count: usize) -> Vec<Bytes> {
        let mut keys = Vec::new();
        while keys.len() < max_count
            && self.find_due_deadline(now).is_some()
            && let Some(((_, hash), key)) = self.keys_by_tick_and_hash.pop_first()
        {
            self.ticks_by_hash.remove(&hash);
            self.key_bytes -= key.len();
            keys.push(key.into());
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_schedule(ttls: &[(&str, Option<u64>)]) -> TtlSchedule {
        let now = Instant::now();
        let mut schedule = TtlSchedule::new(now);
        schedule.start_pass(Duration::from_mins(8));
        for (key, seconds) in ttls {
            schedule.update_key(key.as_bytes(), seconds.map(Duration::from_secs), now);
        }
        schedule
    }

    fn take_keys_at(schedule: &mut TtlSchedule, millis: u64, max_count: usize) -> Vec<Bytes> {
        schedule.take_due_keys(schedule.origin + Duration::from_millis(millis), max_count)
    }

    #[test]
    fn keys_are_due_once_and_in_order_after_their_ttl() {
        let mut schedule = build_schedule(&[("c", Some(3)), ("a", Some(1)), ("b", Some(2))]);
        assert!(take_keys_at(&mut schedule, 1000, 9).is_empty());
        assert_eq!(take_keys_at(&mut schedule, 1100, 9), ["a"]);
        assert_eq!(take_keys_at(&mut schedule, 9000, 1), ["b"]);
        let now = schedule.origin + Duration::from_secs(9);
        assert_eq!(schedule.find_due_deadline(now), Some(schedule.origin + Duration::from_millis(3100)));
        assert_eq!(take_keys_at(&mut schedule, 9000, 9), ["c"]);
        assert!(schedule.ticks_by_hash.is_empty());
    }

    #[test]
    fn only_the_last_ttl_of_a_key_is_stored() {
        let mut schedule = build_schedule(&[
            ("extended", Some(1)),
            ("extended", Some(5)),
            ("shortened", Some(5)),
            ("shortened", Some(1)),
            ("deleted", Some(1)),
            ("deleted", None),
        ]);
        assert_eq!(take_keys_at(&mut schedule, 2000, 9), ["shortened"]);
        assert_eq!(take_keys_at(&mut schedule, 9000, 9), ["extended"]);
    }

    #[test]
    fn the_earliest_field_ttl_is_kept_independently_of_the_ttl_of_the_key() {
        let mut schedule = build_schedule(&[]);
        for seconds in [5, 1, 3] {
            schedule.add_field_ttl(b"hash", Duration::from_secs(seconds), schedule.origin);
        }
        schedule.update_key(b"hash", None, schedule.origin);
        assert_eq!(take_keys_at(&mut schedule, 2000, 9), ["hash"]);
        assert_eq!(schedule.size_bytes(), 0);
    }

    #[test]
    fn a_key_beyond_the_horizon_is_left_to_a_pass_that_starts_in_time() {
        let interval = Duration::from_mins(8);
        let mut schedule = build_schedule(&[("near", Some(660))]);
        assert_eq!(schedule.limit_pass_interval(interval, Duration::from_mins(4)), interval);

        schedule.update_key(b"far", Some(Duration::from_secs(661)), schedule.origin);
        assert_eq!(take_keys_at(&mut schedule, 999_000, 9), ["near"]);
        assert_eq!(schedule.limit_pass_interval(interval, Duration::from_mins(1)), interval);
        assert_eq!(schedule.limit_pass_interval(interval, Duration::from_mins(4)), Duration::from_mins(6));
    }
}
