//! The unconverted text of a column, borrowed from the stored bytes.

use super::field_name::NameMatch;
use crate::format::json_string::write_json_string;

/// The syntax of the text of a [`RawValue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RawKind {
    /// The content of a JSON string that is ASCII and has no escapes or control characters.
    UnescapedString,
    /// A JSON number, `true` or `false`.
    Literal,
    /// Bytes without quoting or escapes, such as the value of a hash field. For a nested column they are JSON.
    Plain,
    /// An unquoted field of delimited text.
    TextField,
    /// The content of a quoted field of delimited text, with its quotes still doubled.
    QuotedTextField,
    /// The content of a JSON string that is not an `UnescapedString`.
    EscapedString,
    /// A syntactically valid JSON array or object.
    Container,
    /// Milliseconds since the epoch. The unit is not inferred from the magnitude.
    EpochMillis,
    Null,
    Missing,
    /// Several fields match the column's name equally well, and none matches it exactly.
    Ambiguous,
}

#[derive(Clone, Copy, Debug)]
pub struct RawValue<'a> {
    pub text: &'a [u8],
    pub kind: RawKind,
    /// For a field of delimited text, the nesting level of the separator between its children.
    pub separator_level: u8,
    /// How closely the field's name matches the column's name.
    pub name_match: NameMatch,
    /// Whether the value is part of a document with type hints, in which `["shop.Tier","GOLD"]` is not a real array.
    pub is_typed: bool,
    /// Whether the JSON strings in the value hold raw bytes for a `bytes` column, instead of base64.
    pub has_binary_strings: bool,
}

impl<'a> RawValue<'a> {
    pub const MISSING: Self = Self::new(b"", RawKind::Missing);
    pub const NULL: Self = Self::new(b"null", RawKind::Null);

    #[inline(always)]
    pub const fn new(text: &'a [u8], kind: RawKind) -> Self {
        Self {
            text,
            kind,
            separator_level: 0,
            name_match: NameMatch::Exact,
            is_typed: false,
            has_binary_strings: false,
        }
    }

    #[inline(always)]
    pub const fn from_plain(text: &'a [u8]) -> Self {
        Self::new(text, RawKind::Plain)
    }

    #[inline(always)]
    pub fn is_json_object(&self) -> bool {
        self.kind == RawKind::Container && self.text[0] == b'{'
    }

    #[inline(always)]
    pub fn is_json_array(&self) -> bool {
        self.kind == RawKind::Container && self.text[0] == b'['
    }

    pub fn is_empty_container(&self) -> bool {
        self.kind == RawKind::Container && self.text[1..].trim_ascii_start().len() == 1
    }

    /// Returns whether the value is a JSON string or plain text.
    pub fn is_text(&self) -> bool {
        matches!(self.kind, RawKind::Plain | RawKind::UnescapedString | RawKind::EscapedString)
    }

    /// Returns the value with the properties that it inherits from the container `parent`.
    #[inline(always)]
    pub fn with_parent(self, parent: &Self) -> Self {
        Self { is_typed: parent.is_typed, has_binary_strings: parent.has_binary_strings, ..self }
    }

    /// Replaces the value with that of another field for the same column, unless its own name matches more closely.
    pub fn assign_match(&mut self, value: Self, name_match: NameMatch) {
        if self.kind == RawKind::Missing || name_match > self.name_match || name_match == NameMatch::Exact {
            *self = Self { name_match, ..value };
        } else if name_match == self.name_match {
            self.kind = RawKind::Ambiguous;
        }
    }

    /// Appends plain text as a JSON string, or a scanned JSON value as it is.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        match self.kind {
            RawKind::Plain => write_json_string(self.text, out),
            RawKind::UnescapedString | RawKind::EscapedString => {
                out.push(b'"');
                out.extend_from_slice(self.text);
                out.push(b'"');
            }
            _ => out.extend_from_slice(self.text),
        }
    }
}
