//! Polls a condition until it holds or a timeout expires.

use std::fmt::Display;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder};

/// The timeout is long enough for a loaded machine. It is much shorter than the default `reconcile.interval` of a
/// streaming job, because a scheduled pass would hide any missed change.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Calls `operation` until it succeeds or `timeout` expires, and returns its last result.
fn retry_until_timeout<T, E>(timeout: Duration, operation: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let deadline = Instant::now() + timeout;
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(5))
        .with_factor(1.5)
        .with_max_delay(Duration::from_millis(200))
        .without_max_times();
    operation.retry(backoff).when(|_| Instant::now() <= deadline).call()
}

/// Returns the first successful result of `operation`. Panics with the last error after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until_ok<T, E: Display>(description: &str, operation: impl FnMut() -> Result<T, E>) -> T {
    wait_with_timeout(WAIT_TIMEOUT, description, operation)
}

/// Like [`wait_until_ok`], with another `timeout`.
#[track_caller]
pub(super) fn wait_with_timeout<T, E: Display>(
    timeout: Duration,
    description: &str,
    operation: impl FnMut() -> Result<T, E>,
) -> T {
    match retry_until_timeout(timeout, operation) {
        Ok(value) => value,
        Err(error) => panic!("timed out waiting for {description}: {error}"),
    }
}

/// Panics if `condition` does not return true within [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, condition: impl FnMut() -> bool) {
    assert!(poll_until(WAIT_TIMEOUT, condition), "timed out waiting until {description}");
}

/// Returns whether `condition` returned true within `timeout`.
pub fn poll_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    retry_until_timeout(timeout, || if condition() { Ok(()) } else { Err(()) }).is_ok()
}
