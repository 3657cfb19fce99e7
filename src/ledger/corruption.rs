//! The errors for stored state that cannot be decoded.

use std::fmt::Display;

use crate::error::Error;

pub fn build_corrupt_state_error(reason: impl Display) -> Error {
    Error::fatal(format!(
        "the job's state is corrupt: {reason}. `keyferry reset` deletes it; every row is then sent again"
    ))
}

/// The reason why a changelog record cannot be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("its checksum does not match")]
    ChecksumMismatch,
    #[error("it has the unknown version {0}")]
    UnknownVersion(u8),
    #[error("it has the number {0}")]
    NumberMismatch(u64),
    #[error("it is truncated")]
    Truncated,
    #[error("it has the unknown opcode {0:#04x}")]
    UnknownOpcode(u8),
    #[error("it has an invalid operand for the opcode {0:#04x}")]
    InvalidOperand(u8),
    #[error("it has an entry before the first table ID")]
    MissingTable,
    #[error("it has a member before the first collection key")]
    MissingCollection,
    #[error("it has a member ID of {0} bytes")]
    InvalidMemberId(usize),
    #[error("it changes a member of a key that is a single row")]
    MemberOfSingleRow,
    #[error("it changes a collection as if it were a single row")]
    CollectionAsSingleRow,
}
