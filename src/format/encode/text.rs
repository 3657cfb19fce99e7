//! Writes delimited text. An ambiguous field is quoted as in CSV: null is an empty field, and an empty string is `""`.

use super::writer::{Container, Writer};
use crate::format::delimiter::{find_delimiter, get_separator};
use crate::row::{BOM, Column, ConversionError, Value, trim_text};

/// The maximum size of a field for which a byte loop is faster than the setup of a `memchr` search.
const MAX_SHORT_FIELD_BYTES: usize = 12;

#[derive(Clone, Copy)]
pub struct TextWriter<'a> {
    delimiter: &'a [u8],
    level: u8,
    /// Whether the delimiter can occur in a formatted number, boolean, date or time.
    is_delimiter_in_scalars: bool,
    /// False for the nested value of a map entry, which needs no quotes because it extends to the end of the entry.
    quotes_nested_values: bool,
}

impl<'a> TextWriter<'a> {
    #[inline]
    pub fn new(delimiter: &'a [u8]) -> Self {
        let is_delimiter_in_scalars =
            delimiter[0].is_ascii_alphanumeric() || matches!(delimiter[0], b'.' | b'-' | b':' | b' ');
        Self { delimiter, level: 0, is_delimiter_in_scalars, quotes_nested_values: true }
    }

    /// Calls `quote_if_needed`, with a fast path for short fields. Most map keys and entries are short.
    #[inline(always)]
    fn quote_short_if_needed(self, start: usize, out: &mut Vec<u8>) {
        let is_safe_byte =
            |&byte: &u8| byte.is_ascii() && byte != self.delimiter[0] && !matches!(byte, b'"' | b'\n' | b'\r');
        let is_short = matches!(out.len() - start, 1..=MAX_SHORT_FIELD_BYTES);
        if !(is_short && out[start..].iter().all(is_safe_byte)) {
            self.quote_if_needed(start, out);
        }
    }

    /// Quotes the field `out[start..]` if it would otherwise be parsed as a different value.
    fn quote_if_needed(self, start: usize, out: &mut Vec<u8>) {
        let end = out.len();
        // The delimiter is appended temporarily to detect a match that starts in the field and ends after it.
        out.extend_from_slice(self.delimiter);
        let contains_delimiter = find_delimiter(self.delimiter, &out[start..]) != Some(end - start);
        out.truncate(end);
        let field = &out[start..];
        if contains_delimiter
            || field.is_empty()
            || field.starts_with(BOM)
            || memchr::memchr3(b'"', b'\n', b'\r', field).is_some()
        {
            quote_field(start, out);
        }
    }
}

/// Encloses the field `out[start..]` in quotes and doubles the quotes in it, in place.
fn quote_field(start: usize, out: &mut Vec<u8>) {
    let mut end = out.len();
    let mut shift = 1 + memchr::memchr_iter(b'"', &out[start..]).count();
    out.resize(end + shift + 1, b'"');
    // The segments between quotes move right, last one first, by one byte for each quote inserted before them.
    while let Some(quote_offset) = memchr::memrchr(b'"', &out[start..end]) {
        let segment_start = start + quote_offset;
        out.copy_within(segment_start..end, segment_start + shift);
        end = segment_start;
        shift -= 1;
        out[end + shift] = b'"';
    }
    out.copy_within(start..end, start + 1);
    out[start] = b'"';
}

impl Writer for TextWriter<'_> {
    #[inline(always)]
    fn write_null(self, _: &Column, _: &mut Vec<u8>) {}

    #[inline(always)]
    fn write_unescaped_string(self, text: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(text);
        if text.is_empty() || memchr::memchr(self.delimiter[0], text).is_some() {
            self.quote_if_needed(start, out);
        }
    }

    #[inline(always)]
    fn write_scalar(self, _: &Column, value: Value<'_>, out: &mut Vec<u8>) -> Result<(), ConversionError> {
        let start = out.len();
        value.format_text_field(out);
        if self.is_delimiter_in_scalars || matches!(value, Value::String(_) | Value::Bytes(_)) {
            self.quote_if_needed(start, out);
        }
        Ok(())
    }

    #[inline]
    fn to_child_writer(self) -> Self {
        let level = self.level + 1;
        Self { delimiter: get_separator(level), level, is_delimiter_in_scalars: false, quotes_nested_values: true }
    }

    fn end_nested_value(self, start: usize, out: &mut Vec<u8>) {
        if !self.quotes_nested_values {
            return;
        }
        if trim_text(&out[start..]).is_empty() {
            // An unquoted field of only whitespace would be parsed as null.
            quote_field(start, out);
        } else {
            self.quote_if_needed(start, out);
        }
    }

    #[inline(always)]
    fn write_separator(self, out: &mut Vec<u8>) {
        match self.delimiter {
            [byte] => out.push(*byte),
            bytes => out.extend_from_slice(bytes),
        }
    }

    fn write_map_key(self, key: &[u8], is_value_nested: bool, out: &mut Vec<u8>) -> Self {
        let entry_writer = self.to_child_writer();
        let start = out.len();
        out.extend_from_slice(key);
        entry_writer.quote_short_if_needed(start, out);
        entry_writer.write_separator(out);
        // In SeaTunnel's format, the children of a nested value use the same separator as the key and the value.
        if is_value_nested { Self { quotes_nested_values: false, ..self } } else { entry_writer }
    }

    fn end_map_entry(self, start: usize, is_value_null: bool, out: &mut Vec<u8>) {
        if is_value_null {
            // A null value is represented by a key without a separator.
            out.pop();
        }
        self.quote_short_if_needed(start, out);
    }

    #[inline(always)]
    fn end_container(
        self,
        container: Container,
        start: usize,
        child_count: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), ConversionError> {
        if container == Container::Array && child_count == 1 && out.len() == start {
            return Err("text cannot distinguish an array of one null from an empty array; use JSON or Avro");
        }
        Ok(())
    }
}
