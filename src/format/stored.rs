//! The input of a codec: one row as Redis stores it.

use super::error::{BadRow, RowResult};
use super::json_string::write_json_string;

/// The maximum size of the stored value of one row.
pub const MAX_VALUE_BYTES: usize = 64 << 20;

/// One row as Redis stores it.
#[derive(Clone, Copy, Debug)]
pub struct StoredRow<'a> {
    pub key: &'a [u8],
    pub value: RedisValue<'a>,
    /// The expiry time of the key, in milliseconds since the epoch.
    pub expires_at: Option<i64>,
}

/// The part of a Redis key's value that forms one row.
#[derive(Clone, Copy, Debug)]
pub enum RedisValue<'a> {
    String(&'a [u8]),
    /// `occurrence` numbers the equal elements of a list, starting at 1.
    ListElement {
        element: &'a [u8],
        occurrence: u32,
    },
    SetMember(&'a [u8]),
    /// `score` is the text in the Redis reply, whose format differs between Redis versions.
    ScoredMember {
        member: &'a [u8],
        score: &'a [u8],
    },
    /// The name-value pairs of a whole hash, or of its fetched fields, in any order.
    Hash(&'a [(&'a [u8], &'a [u8])]),
    HashField {
        name: &'a [u8],
        value: &'a [u8],
    },
    StreamEntry {
        id: &'a [u8],
        fields: &'a [(&'a [u8], &'a [u8])],
    },
}

/// The data from which the columns of a row are parsed.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Value(&'a [u8]),
    /// Name-value pairs.
    Fields(&'a [(&'a [u8], &'a [u8])]),
}

impl<'a> RedisValue<'a> {
    /// Returns the stored bytes for a dead letter. Name-value pairs are serialized as a JSON object.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        match self.as_payload() {
            Payload::Value(value) => bytes.extend_from_slice(value),
            Payload::Fields(fields) => write_fields_as_json(fields, &mut bytes),
        }
        bytes
    }

    #[inline]
    pub(super) fn as_payload(&self) -> Payload<'a> {
        match *self {
            Self::String(value)
            | Self::ListElement { element: value, .. }
            | Self::SetMember(value)
            | Self::ScoredMember { member: value, .. }
            | Self::HashField { value, .. } => Payload::Value(value),
            Self::Hash(fields) | Self::StreamEntry { fields, .. } => Payload::Fields(fields),
        }
    }
}

impl Payload<'_> {
    /// Fails if the payload is larger than [`MAX_VALUE_BYTES`].
    #[inline]
    pub fn check_size(self) -> RowResult<()> {
        let size_bytes = match self {
            Self::Value(value) => value.len(),
            Self::Fields(fields) => fields.iter().map(|(name, value)| name.len() + value.len()).sum(),
        };
        if size_bytes > MAX_VALUE_BYTES {
            let value = if let Self::Value(value) = self { value } else { &[] };
            let reason = format!("the value has {size_bytes} bytes, and the limit is {} MiB", MAX_VALUE_BYTES >> 20);
            return Err(BadRow::new(value, reason));
        }
        Ok(())
    }
}

/// Appends `fields` as a JSON object. The members are sorted by name, because Redis returns the fields of a hash in
/// an unspecified order.
fn write_fields_as_json(fields: &[(&[u8], &[u8])], out: &mut Vec<u8>) {
    let mut sorted_fields = fields.to_vec();
    sorted_fields.sort_by_key(|&(name, _)| name);
    out.push(b'{');
    for (position, (name, value)) in sorted_fields.into_iter().enumerate() {
        if position > 0 {
            out.push(b',');
        }
        write_json_string(name, out);
        out.push(b':');
        write_json_string(value, out);
    }
    out.push(b'}');
}
