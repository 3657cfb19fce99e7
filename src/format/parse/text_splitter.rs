//! Splits delimited text into fields, which may be quoted as in CSV.

use super::raw_value::{RawKind, RawValue};
use crate::format::delimiter::{find_delimiter, get_separator};
use crate::format::error::{BadRow, RowResult};

pub struct TextSplitter<'text, 'delimiter> {
    /// The text after the last consumed delimiter, or `None` after the last field.
    pub rest: Option<&'text [u8]>,
    delimiter: &'delimiter [u8],
    level: u8,
}

impl<'text, 'delimiter> TextSplitter<'text, 'delimiter> {
    pub fn new(text: &'text [u8], delimiter: &'delimiter [u8]) -> Self {
        Self { rest: Some(text), delimiter, level: 0 }
    }

    /// Creates a splitter for the children of the nested value `parent`.
    pub fn from_nested_value(parent: &RawValue<'text>) -> Self {
        let level = parent.separator_level;
        Self { rest: Some(parent.text), delimiter: get_separator(level), level }
    }

    /// Returns the next field, or `None` after the last one.
    #[inline(always)]
    pub fn read_field(&mut self) -> RowResult<Option<RawValue<'text>>> {
        let Some(rest) = self.rest else { return Ok(None) };
        let (field, end) = if rest.starts_with(b"\"") {
            let end = self.find_quoted_field_end(rest)?;
            (RawValue::new(&rest[1..end - 1], RawKind::QuotedTextField), end)
        } else {
            let end = find_delimiter(self.delimiter, rest).unwrap_or(rest.len());
            (RawValue::new(&rest[..end], RawKind::TextField), end)
        };
        self.rest = rest.get(end + self.delimiter.len()..);
        Ok(Some(RawValue { separator_level: self.level + 1, ..field }))
    }

    /// Returns the offset after the closing quote of the field at the start of `text`.
    fn find_quoted_field_end(&self, text: &[u8]) -> RowResult<usize> {
        let mut offset = 1;
        loop {
            let Some(distance) = memchr::memchr(b'"', &text[offset..]) else {
                return Err(BadRow::new(text, "a quote is not closed"));
            };
            offset += distance + 1;
            match &text[offset..] {
                [b'"', ..] => offset += 1,
                rest if rest.is_empty() || rest.starts_with(self.delimiter) => return Ok(offset),
                _ => return Err(BadRow::new(text, "a quoted field has text after its closing quote")),
            }
        }
    }

    /// Assigns the fields, in order, to the `slots` at `slot_indices`. Fails if there are more fields than indices.
    #[inline]
    pub fn fill_slots(
        mut self,
        slot_indices: impl ExactSizeIterator<Item = usize>,
        slots: &mut [RawValue<'text>],
    ) -> RowResult<()> {
        let text = self.rest.unwrap_or_default();
        let column_count = slot_indices.len();
        for slot in slot_indices {
            let Some(field) = self.read_field()? else { return Ok(()) };
            slots[slot] = field;
        }
        if self.rest.is_some() {
            let reason =
                format!("too many fields: expected {column_count}; a field that contains the delimiter needs quotes");
            return Err(BadRow::new(text, reason));
        }
        Ok(())
    }
}

/// Appends the content of a quoted field, replacing each doubled quote with a single one.
pub fn unquote_field(mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(offset) = memchr::memchr(b'"', text) {
        out.extend_from_slice(&text[..=offset]);
        text = &text[offset + 2..];
    }
    out.extend_from_slice(text);
}
