//! A cursor over a binary value, and the errors of decoding one.

use crate::format::arena::format_size_error;
use crate::format::parse::json_scanner::MAX_VALUE_DEPTH;

/// The maximum number of values in an object graph. It bounds the memory that decoding takes.
pub const MAX_NODE_COUNT: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecodeError {
    /// The value is not in the declared format.
    Invalid(&'static str),
    TooLarge,
    TooDeep,
    TooManyNodes,
    Cyclic,
}

pub type DecodeResult<T> = Result<T, DecodeError>;

impl DecodeError {
    /// `setting` is the option that declares the format, as in `format = java`.
    pub fn describe(self, setting: &str) -> String {
        match self {
            Self::Invalid(reason) => format!("cannot decode the value with {setting}: {reason}"),
            Self::TooLarge => format_size_error(),
            Self::TooDeep => format!("the value nests more than {MAX_VALUE_DEPTH} levels deep"),
            Self::TooManyNodes => format!("the value consists of more than {MAX_NODE_COUNT} objects"),
            Self::Cyclic => "the value contains a reference cycle".to_owned(),
        }
    }
}

pub const TRUNCATED: DecodeError = DecodeError::Invalid("it ends unexpectedly");

pub struct Input<'a> {
    pub rest: &'a [u8],
}

impl<'a> Input<'a> {
    #[inline(always)]
    pub fn read_bytes(&mut self, length: usize) -> DecodeResult<&'a [u8]> {
        self.rest.split_off(..length).ok_or(TRUNCATED)
    }

    #[inline(always)]
    pub fn read_array<const N: usize>(&mut self) -> DecodeResult<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(TRUNCATED)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline(always)]
    pub fn read_byte(&mut self) -> DecodeResult<u8> {
        self.rest.split_off_first().copied().ok_or(TRUNCATED)
    }

    /// Reads an unsigned big-endian integer of `N` bytes.
    #[inline(always)]
    pub fn read_be_length<const N: usize>(&mut self) -> DecodeResult<usize> {
        Ok(self.read_array::<N>()?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte)))
    }

    /// Reads an unsigned little-endian integer of `N` bytes.
    pub fn read_le_length<const N: usize>(&mut self) -> DecodeResult<usize> {
        Ok(self.read_array::<N>()?.iter().rfold(0, |length, &byte| length << 8 | usize::from(byte)))
    }

    pub fn read_i32(&mut self) -> DecodeResult<i32> {
        self.read_array().map(i32::from_be_bytes)
    }

    pub fn read_i64(&mut self) -> DecodeResult<i64> {
        self.read_array().map(i64::from_be_bytes)
    }

    /// Consumes the bytes up to and including `terminator`, and returns those before it.
    pub fn read_until(&mut self, terminator: u8) -> DecodeResult<&'a [u8]> {
        let length = memchr::memchr(terminator, self.rest).ok_or(TRUNCATED)?;
        Ok(&self.read_bytes(length + 1)?[..length])
    }

    pub fn expect_end(&self) -> DecodeResult<()> {
        if self.rest.is_empty() { Ok(()) } else { Err(DecodeError::Invalid("it has bytes after the end of the value")) }
    }
}
