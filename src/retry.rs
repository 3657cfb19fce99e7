//! Decides whether and when a failed operation is retried.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::error::{Error, ErrorKind, Result};

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1))
    .without_max_times();
/// An outage is logged as a warning when it starts, and then at this interval.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Limits the duration of one server's outages to `retry.timeout`.
#[derive(Debug)]
pub struct RetryPolicy {
    timeout: Option<Duration>,
    has_connected: bool,
    outage: Option<Outage>,
}

/// Consecutive failures without progress between them.
#[derive(Debug)]
struct Outage {
    started_at: Instant,
    warned_at: Option<Instant>,
    backoff: ExponentialBackoff,
}

impl RetryPolicy {
    /// Without a `timeout`, retries never end. An unavailable server is not retried before [`Self::mark_connected`].
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, has_connected: false, outage: None }
    }

    /// Records a successful connection. It does not end an outage.
    pub fn mark_connected(&mut self) {
        self.has_connected = true;
    }

    /// Records completed work, which ends an outage.
    pub fn mark_progress(&mut self) {
        self.has_connected = true;
        self.outage = None;
    }

    /// Returns the delay before the next attempt, or the error that stops the job.
    pub fn get_delay(&mut self, error: Error) -> Result<Duration> {
        if !error.is_retriable() {
            return Err(error);
        }
        if error.kind == ErrorKind::Unavailable && !self.has_connected {
            return Err(error.with_kind(ErrorKind::Fatal));
        }
        let outage = self.outage.get_or_insert_with(|| Outage {
            started_at: Instant::now(),
            warned_at: None,
            backoff: BACKOFF.build(),
        });
        if let Some(timeout) = self.timeout
            && outage.started_at.elapsed() >= timeout
        {
            return Err(Error::fatal(format!("{error}; gave up after {timeout:?} (retry.timeout)")));
        }
        if outage.warned_at.is_none_or(|warned_at| warned_at.elapsed() >= WARNING_INTERVAL) {
            tracing::warn!("{error}; trying again");
            outage.warned_at = Some(Instant::now());
        } else {
            tracing::debug!("{error}; trying again");
        }
        Ok(outage.backoff.next().expect("the backoff has no attempt limit"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_delay_millis(policy: &mut RetryPolicy) -> u64 {
        (policy.get_delay(Error::transient("loading")).unwrap().as_secs_f64() * 1000.0).round() as u64
    }

    #[test]
    fn the_delay_doubles_up_to_one_second_and_progress_resets_it() {
        let mut policy = RetryPolicy::new(None);
        assert_eq!([(); 7].map(|()| get_delay_millis(&mut policy)), [50, 100, 200, 400, 800, 1000, 1000]);
        policy.mark_connected();
        assert_eq!(get_delay_millis(&mut policy), 1000);
        policy.mark_progress();
        assert_eq!(get_delay_millis(&mut policy), 50);
    }

    #[test]
    fn an_unavailable_server_is_retried_only_after_a_first_connection() {
        let mut policy = RetryPolicy::new(None);
        assert_eq!(policy.get_delay(Error::unavailable("down")).unwrap_err().kind, ErrorKind::Fatal);
        policy.mark_connected();
        assert!(policy.get_delay(Error::unavailable("down")).is_ok());
        assert_eq!(policy.get_delay(Error::usage("bad option")).unwrap_err().kind, ErrorKind::Usage);
    }

    #[test]
    fn an_outage_that_exceeds_the_timeout_is_fatal() {
        let error = RetryPolicy::new(Some(Duration::ZERO)).get_delay(Error::transient("loading")).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Fatal);
        assert_eq!(error.to_string(), "loading; gave up after 0ns (retry.timeout)");
    }
}
