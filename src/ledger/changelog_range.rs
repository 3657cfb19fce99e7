//! The position of a ledger's changelog in the state topic.

use serde::{Deserialize, Serialize};

use super::corruption::build_corrupt_state_error;
use crate::error::Result;

/// No job writes this many records, since a partition has no more offsets. The limit prevents an overflow when the
/// numbers of further records are computed.
const MAX_RECORD_NUMBER: u64 = i64::MAX as u64;

/// The numbers of the changelog records that hold the ledger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangelogRange {
    /// Every record with a lower number has a tombstone.
    #[serde(rename = "retired")]
    pub tombstoned_until: u64,
    /// The live records are `first..next`.
    pub first: u64,
    pub next: u64,
    /// No live record has a lower Kafka offset. A replay starts here, whether or not Kafka has compacted the topic.
    pub first_offset: i64,
}

impl ChangelogRange {
    pub fn has_records(&self) -> bool {
        self.first < self.next
    }

    /// Fails unless `tombstoned_until <= first <= next <= MAX_RECORD_NUMBER` and `first_offset` is not negative.
    pub(super) fn validate(&self) -> Result<()> {
        let Self { tombstoned_until, first, next, first_offset } = *self;
        if [tombstoned_until, first, next, MAX_RECORD_NUMBER].is_sorted() && first_offset >= 0 {
            return Ok(());
        }
        Err(build_corrupt_state_error(format_args!(
            "its changelog range is invalid (records {first}..{next} from offset {first_offset}, tombstones below \
             record {tombstoned_until})"
        )))
    }
}
