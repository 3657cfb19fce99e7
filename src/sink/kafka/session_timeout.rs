//! Chooses a session timeout for the consumer group that the brokers accept. No I/O.

use super::config::parse_numeric_property;
use crate::job::KafkaSink;

/// The shortest timeout that brokers allow by default.
pub const DEFAULT_SESSION_TIMEOUT_MILLIS: usize = 6000;
/// The timeouts to try if the brokers' bounds cannot be read. The last is the longest that they allow by default.
const FALLBACK_MILLIS: [usize; 9] =
    [DEFAULT_SESSION_TIMEOUT_MILLIS, 10_000, 20_000, 30_000, 45_000, 60_000, 120_000, 300_000, 1_800_000];

/// The brokers' `group.min.session.timeout.ms` and `group.max.session.timeout.ms`, if the user may read them.
pub type SessionBounds = Option<(usize, usize)>;

/// Returns the allowed timeout that is nearest to the configured one or, if it is in `rejected_millis`, another to try.
pub fn choose_session_timeout(sink: &KafkaSink, bounds: SessionBounds, rejected_millis: &[usize]) -> Option<usize> {
    let configured = parse_numeric_property(sink, "session.timeout.ms").unwrap_or(DEFAULT_SESSION_TIMEOUT_MILLIS);
    let nearest = bounds.map_or(configured, |(min, max)| configured.min(max).max(min));
    let (shorter, longer) = FALLBACK_MILLIS.split_at(FALLBACK_MILLIS.partition_point(|&millis| millis < nearest));
    let mut candidates = [&nearest].into_iter().chain(longer).chain(shorter.iter().rev()).copied();
    candidates.find(|millis| !rejected_millis.contains(millis))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sink::kafka::config::build_test_sink;

    /// Returns the first chosen timeout from `min` to `max`.
    fn negotiate_timeout(configured: &str, (min, max): (usize, usize), is_readable: bool) -> Option<usize> {
        let sink = build_test_sink(&[("session.timeout.ms", configured)]);
        let mut rejected_millis = Vec::new();
        loop {
            let millis = choose_session_timeout(&sink, is_readable.then_some((min, max)), &rejected_millis)?;
            if (min..=max).contains(&millis) {
                return Some(millis);
            }
            rejected_millis.push(millis);
        }
    }

    #[test]
    fn the_timeout_is_the_nearest_allowed_one_that_can_be_found() {
        for (configured, bounds, expected_if_readable, expected_otherwise) in [
            ("7000", (6000, 60_000), 7000, Some(7000)),
            ("6000", (12_000, 60_000), 12_000, Some(20_000)),
            ("90000", (6000, 50_000), 50_000, Some(45_000)),
            ("6000", (7000, 8000), 7000, None),
        ] {
            assert_eq!(negotiate_timeout(configured, bounds, true), Some(expected_if_readable));
            assert_eq!(negotiate_timeout(configured, bounds, false), expected_otherwise);
        }
    }
}
