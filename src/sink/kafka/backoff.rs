//! The backoff of the retry loops around single requests.

use std::time::Duration;

use backon::ConstantBuilder;

/// Returns an unlimited backoff. The caller checks its timeout in `when`, because backon's own limit on the total
/// delay does not count the duration of the requests.
pub const fn build_constant_backoff(delay: Duration) -> ConstantBuilder {
    ConstantBuilder::new().with_delay(delay).without_max_times()
}
