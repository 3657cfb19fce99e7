//! Enforces `read_limit.rows_per_second` and `read_limit.bytes_per_second` for the whole process.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::job::JobEnv;

/// Timers fire late. Up to this much unused time is credited to the next call, so that the rate is still reached.
const MAX_CREDIT: Duration = Duration::from_millis(20);

pub struct RateLimiter {
    rows_per_second: Option<u64>,
    bytes_per_second: Option<u64>,
    /// The time at which all rows acquired so far are within the limits.
    available_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(env: &JobEnv) -> Self {
        Self {
            rows_per_second: env.rows_per_second,
            bytes_per_second: env.bytes_per_second,
            available_at: Mutex::new(Instant::now()),
        }
    }

    /// Waits until the limits allow `row_count` more rows of `size_bytes` in total.
    pub async fn acquire(&self, row_count: usize, size_bytes: usize) {
        let row_delay = compute_delay(row_count, self.rows_per_second);
        let byte_delay = compute_delay(size_bytes, self.bytes_per_second);
        if let Some(delay) = row_delay.max(byte_delay) {
            tokio::time::sleep_until(self.reserve_time(delay, Instant::now())).await;
        }
    }

    /// Reserves `duration` after all earlier reservations, and returns the end of the reservation.
    fn reserve_time(&self, duration: Duration, now: Instant) -> Instant {
        let mut available_at = self.available_at.lock();
        let start = (*available_at + MAX_CREDIT).max(now) - MAX_CREDIT;
        *available_at = start + duration;
        *available_at
    }
}

fn compute_delay(amount: usize, limit_per_second: Option<u64>) -> Option<Duration> {
    limit_per_second.map(|limit| Duration::from_secs_f64(amount as f64 / limit as f64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_queue_up_and_idle_time_earns_at_most_the_maximum_credit() {
        let start = Instant::now();
        let limiter = RateLimiter { rows_per_second: None, bytes_per_second: None, available_at: Mutex::new(start) };
        let second = Duration::from_secs(1);
        assert_eq!(limiter.reserve_time(second, start), start + second);
        assert_eq!(limiter.reserve_time(second, start), start + 2 * second);
        assert_eq!(limiter.reserve_time(second, start + 60 * second), start + 61 * second - MAX_CREDIT);
    }
}
