//! Limits the unacknowledged bytes of a pipeline according to the sink's observed throughput. No I/O.
//!
//! A commit has to wait for all of them, and the transaction's timeout does not stop meanwhile. A broker enforces a
//! quota by delaying its responses, so with a full producer queue no transaction would end in time.

use std::time::{Duration, Instant};

use super::record::DeliveryProgress;

/// The throughput is an exponentially weighted average with this time constant. Kafka averages a quota over 11 s, and
/// accepts that much at once. So a shorter time would mistake such a burst for the sustained throughput.
const THROUGHPUT_TIME_CONSTANT: Duration = Duration::from_secs(10);
/// The window holds what the sink acknowledges in this time.
const TARGET_FLUSH_TIME: Duration = Duration::from_secs(3);
/// The size of the window before anything is acknowledged. It is about one page of a collection.
const MIN_WINDOW_BYTES: usize = 256 << 10;

pub struct SendWindow {
    progress: DeliveryProgress,
    bytes_per_second: f64,
    updated_at: Instant,
}

impl SendWindow {
    pub fn new(now: Instant) -> Self {
        Self { progress: DeliveryProgress::default(), bytes_per_second: 0.0, updated_at: now }
    }

    /// `progress` is the total of all splits, because they share the quota.
    pub fn update_progress(&mut self, progress: DeliveryProgress, now: Instant) {
        let decay = (-now.duration_since(self.updated_at).div_duration_f64(THROUGHPUT_TIME_CONSTANT)).exp();
        let new_bytes = progress.acknowledged_bytes - self.progress.acknowledged_bytes;
        let bytes_per_second =
            self.bytes_per_second * decay + new_bytes as f64 / THROUGHPUT_TIME_CONSTANT.as_secs_f64();
        *self = Self { progress, bytes_per_second, updated_at: now };
    }

    pub fn get_size_bytes(&self) -> usize {
        MIN_WINDOW_BYTES.max((self.bytes_per_second * TARGET_FLUSH_TIME.as_secs_f64()) as usize)
    }

    /// Returns the number of bytes that may be sent now.
    pub fn get_free_bytes(&self) -> usize {
        let unacknowledged_bytes = self.progress.sent_bytes.saturating_sub(self.progress.acknowledged_bytes);
        self.get_size_bytes().saturating_sub(unacknowledged_bytes as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    /// Keeps the window full for `step_count` steps, in each of which the sink acknowledges up to `step_bytes`.
    fn fill_window(window: &mut SendWindow, step_count: usize, step_bytes: u64) {
        for _ in 0..step_count {
            let sent_bytes = window.progress.sent_bytes + window.get_free_bytes() as u64;
            let acknowledged_bytes = sent_bytes.min(window.progress.acknowledged_bytes + step_bytes);
            window.update_progress(DeliveryProgress { sent_bytes, acknowledged_bytes }, window.updated_at + STEP);
        }
    }

    #[test]
    fn a_fast_sink_opens_the_window_within_twenty_round_trips() {
        let mut window = SendWindow::new(Instant::now());
        fill_window(&mut window, 20, u32::MAX.into());
        assert!(window.get_free_bytes() > 10 << 20, "{}", window.get_free_bytes());
    }

    #[test]
    fn the_window_follows_a_falling_throughput_down_to_its_minimum() {
        let mut window = SendWindow::new(Instant::now());
        for bytes_per_second in [5_000_000, 200_000] {
            fill_window(&mut window, 10_000, bytes_per_second / 100);
            let flush_seconds = window.get_size_bytes() as f64 / bytes_per_second as f64;
            assert!((2.9..3.1).contains(&flush_seconds), "{flush_seconds}");
        }
        fill_window(&mut window, 10_000, 0);
        assert_eq!((window.get_size_bytes(), window.get_free_bytes()), (MIN_WINDOW_BYTES, 0));
    }
}
