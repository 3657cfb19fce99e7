//! Applies `retry.timeout` to a scan that keeps restarting. Each restart reads keys, so it is not an outage. No I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::job::Address;
use crate::slots::SlotSet;

/// A scan may always restart this often, because a single try may take longer than `retry.timeout`.
const MIN_RESTART_COUNT: u32 = 3;

/// A node and its slots. A resharding that advances changes the slots, so each of its rounds is a new scan.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ScanId {
    pub address: Address,
    pub slots: SlotSet,
}

pub struct RescanLimit {
    timeout: Option<Duration>,
    /// The scans since the last complete pass.
    scans: HashMap<ScanId, ScanHistory>,
    /// The reason for the last restart of any scan.
    cause: String,
}

#[derive(Default)]
struct ScanHistory {
    /// The number of keys that the current try has examined.
    key_count: u64,
    /// The number of keys of the last try that counted as progress.
    max_key_count: u64,
    restart_count: u32,
    first_restart_at: Option<Instant>,
}

impl RescanLimit {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, scans: HashMap::new(), cause: String::new() }
    }

    pub fn set_cause(&mut self, cause: impl ToString) {
        self.cause = cause.to_string();
    }

    /// Records that a scan starts at cursor 0. Fails if it has restarted without progress for longer than the timeout.
    pub fn start_scan(&mut self, id: &ScanId, now: Instant) -> Result<()> {
        let Some(timeout) = self.timeout else { return Ok(()) };
        let Some(scan) = self.scans.get_mut(id) else {
            self.scans.insert(id.clone(), ScanHistory::default());
            return Ok(());
        };
        let key_count = std::mem::take(&mut scan.key_count);
        // The margin keeps random variation between tries from counting as progress.
        if key_count > scan.max_key_count + scan.max_key_count / 4 {
            *scan = ScanHistory { max_key_count: key_count, ..ScanHistory::default() };
        }
        scan.restart_count += 1;
        let first_restart_at = *scan.first_restart_at.get_or_insert(now);
        if scan.restart_count > MIN_RESTART_COUNT && now - first_restart_at >= timeout {
            return Err(Error::fatal(format!(
                "the scan of {} has restarted {} times, the last time because {}; gave up after {timeout:?} \
                 (retry.timeout)",
                id.address, scan.restart_count, self.cause
            )));
        }
        Ok(())
    }

    pub fn add_scanned_keys(&mut self, id: &ScanId, key_count: u64) {
        if let Some(scan) = self.scans.get_mut(id) {
            scan.key_count += key_count;
        }
    }

    pub fn finish_pass(&mut self) {
        self.scans.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts a try every minute, each with its last slot and its key count. Returns the index of the one that fails.
    fn find_failing_try(timeout_minutes: Option<u64>, tries: impl Iterator<Item = (u16, u64)>) -> Option<usize> {
        let mut limit = RescanLimit::new(timeout_minutes.map(Duration::from_mins));
        let mut now = Instant::now();
        tries.take(20).position(|(last_slot, key_count)| {
            let address = Address { host: "redis".to_owned(), port: 6379 };
            let id = ScanId { address, slots: std::iter::once(0..=last_slot).collect() };
            now += Duration::from_mins(1);
            let result = limit.start_scan(&id, now);
            limit.add_scanned_keys(&id, key_count);
            result.is_err()
        })
    }

    #[test]
    fn a_scan_that_gets_no_further_fails_after_the_timeout_and_three_restarts() {
        let list_tries = || (1000..).map(|key_count| (0, key_count));
        assert_eq!(find_failing_try(Some(5), list_tries()), Some(6));
        assert_eq!(find_failing_try(Some(0), list_tries()), Some(4));
        assert_eq!(find_failing_try(None, list_tries()), None);
    }

    #[test]
    fn a_scan_that_gets_further_and_an_advancing_resharding_are_progress() {
        assert_eq!(find_failing_try(Some(0), (0..).map(|index| (0, 10 << index))), None);
        assert_eq!(find_failing_try(Some(0), (0..).map(|last_slot| (last_slot, 1000))), None);
        assert_eq!(find_failing_try(Some(0), (0..).map(|index| (index % 2, 1000))), Some(8));
    }
}
