//! The layout of an encoded record in the output buffer.

use std::ops::Range;

/// The length prefix of a null header.
const NULL_LENGTH: u32 = u32::MAX;
const LENGTH_PREFIX_BYTES: usize = size_of::<u32>();

/// The byte ranges of a record's parts in the output buffer. They are adjacent, in the order of these fields.
#[derive(Clone, Debug, Default)]
pub struct RecordRanges {
    pub key: Range<usize>,
    pub value: Range<usize>,
    /// Read these bytes with [`unpack_headers`].
    pub packed_headers: Range<usize>,
    pub route: Range<usize>,
}

/// The schema registry IDs of a table's schemas. An Avro key or value that has an ID starts with
/// [`FRAMING_BYTES`](super::FRAMING_BYTES) bytes of framing.
#[derive(Clone, Copy, Debug, Default)]
pub struct SchemaIds {
    pub key: Option<u32>,
    pub value: Option<u32>,
}

/// Returns the values of `RecordSpec::headers` in order, with `None` for null.
pub fn unpack_headers(mut packed: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    std::iter::from_fn(move || {
        let length = u32::from_le_bytes(packed.split_off(..LENGTH_PREFIX_BYTES)?.try_into().ok()?);
        if length == NULL_LENGTH {
            return Some(None);
        }
        packed.split_off(..length as usize).map(Some)
    })
}

/// Appends one header value in the format that [`unpack_headers`] reads.
pub fn append_header(value: Option<&[u8]>, out: &mut Vec<u8>) {
    let Ok(()) = pack_header::<std::convert::Infallible>(out, |out| {
        Ok(value.inspect(|value| out.extend_from_slice(value)).is_some())
    });
}

/// Appends one length-prefixed header. `write_value` appends the value, or returns `false` if it is null.
pub(super) fn pack_header<E>(
    out: &mut Vec<u8>,
    write_value: impl FnOnce(&mut Vec<u8>) -> Result<bool, E>,
) -> Result<(), E> {
    out.extend_from_slice(&NULL_LENGTH.to_le_bytes());
    let start = out.len();
    if write_value(out)? {
        let length = (out.len() - start) as u32;
        out[start - LENGTH_PREFIX_BYTES..start].copy_from_slice(&length.to_le_bytes());
    }
    Ok(())
}
