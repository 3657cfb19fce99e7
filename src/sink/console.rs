//! Prints rows to standard output, one JSON object per line.

use std::borrow::Cow;
use std::io::Write;

use serde_json::json;

use super::record::{Record, SinkWriter, Target};
use crate::error::{Error, Result};
use crate::job::{ConsoleSink, Pipeline};

pub struct ConsoleWriter {
    sink: ConsoleSink,
    /// For each table, the start of its lines.
    line_prefixes: Vec<String>,
    buffer: Vec<u8>,
}

impl ConsoleWriter {
    pub fn new(pipeline: &Pipeline, sink: ConsoleSink) -> Self {
        let line_prefixes = pipeline.tables.iter().map(|table| format_line_prefix(table.name())).collect();
        Self { sink, line_prefixes, buffer: Vec::new() }
    }

    fn print_records(&mut self, records: &[Record<'_>]) -> Result<()> {
        self.buffer.clear();
        for record in records {
            if let Target::Table(table_index) = record.target {
                append_line(&mut self.buffer, &self.line_prefixes[table_index], record);
            }
        }
        std::io::stdout().write_all(&escape_control_characters(&self.buffer)).map_err(Error::from_stdout)
    }
}

impl SinkWriter for ConsoleWriter {
    fn send(&mut self, records: &[Record<'_>]) -> Result<()> {
        let chunk_length = if self.sink.row_delay.is_zero() { usize::MAX } else { 1 };
        for chunk in records.chunks(chunk_length) {
            if self.sink.print_rows {
                self.print_records(chunk)?;
            }
            std::thread::sleep(self.sink.row_delay);
        }
        Ok(())
    }
}

fn format_line_prefix(table_name: &str) -> String {
    format!("{{\"table\":{},", json!(table_name))
}

/// Only the line of a tombstone shows the record key. The key of a multi-row record is already JSON.
fn append_line(buffer: &mut Vec<u8>, prefix: &str, record: &Record<'_>) {
    buffer.extend_from_slice(prefix.as_bytes());
    if record.value.is_none() {
        buffer.extend_from_slice(b"\"key\":");
        if record.is_multi_row {
            buffer.extend_from_slice(record.key);
        } else {
            buffer.extend_from_slice(json!(String::from_utf8_lossy(record.key)).to_string().as_bytes());
        }
        buffer.push(b',');
    }
    buffer.extend_from_slice(b"\"row\":");
    buffer.extend_from_slice(record.value.unwrap_or(b"null"));
    buffer.extend_from_slice(b"}\n");
}

/// Escapes U+007F to U+009F. JSON allows them unescaped in strings, and some terminals interpret them.
fn escape_control_characters(json: &[u8]) -> Cow<'_, [u8]> {
    let mut escaped = Vec::new();
    let mut copied_bytes = 0;
    // In UTF-8, U+0080 to U+009F are the byte 0xC2 followed by the code point.
    for offset in memchr::memchr2_iter(0x7F, 0xC2, json) {
        let (code_point, length) = match json[offset..] {
            [0x7F, ..] => (0x7F, 1),
            [_, code_point @ 0x80..=0x9F, ..] => (code_point, 2),
            _ => continue,
        };
        escaped.extend_from_slice(&json[copied_bytes..offset]);
        escaped.extend_from_slice(format!("\\u{code_point:04x}").as_bytes());
        copied_bytes = offset + length;
    }
    if escaped.is_empty() {
        return Cow::Borrowed(json);
    }
    escaped.extend_from_slice(&json[copied_bytes..]);
    Cow::Owned(escaped)
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn format_line(record: Record<'_>) -> String {
        let mut buffer = Vec::new();
        append_line(&mut buffer, &format_line_prefix("a\"b"), &record);
        String::from_utf8(buffer).unwrap()
    }

    #[test]
    fn a_line_shows_the_record_key_only_for_a_tombstone() {
        let row = Record::new(Target::Table(0), b"k\n", Some(b"{}"));
        let tombstone = Record { value: None, ..row };
        let multi_row_tombstone = Record { key: br#"{"n":1}"#, is_multi_row: true, ..tombstone };
        assert_eq!(format_line(row), concat!(r#"{"table":"a\"b","row":{}}"#, "\n"));
        assert_eq!(format_line(tombstone).trim_end(), r#"{"table":"a\"b","key":"k\n","row":null}"#);
        assert_eq!(format_line(multi_row_tombstone).trim_end(), r#"{"table":"a\"b","key":{"n":1},"row":null}"#);
    }

    #[test]
    fn del_and_c1_control_characters_are_escaped() {
        let escaped = escape_control_characters("\u{7f}a\u{80}\u{9f}\u{a0}é".as_bytes());
        assert_eq!(str::from_utf8(&escaped).unwrap(), "\\u007fa\\u0080\\u009f\u{a0}é");
    }

    #[test]
    fn text_without_control_characters_is_not_copied() {
        assert_matches!(escape_control_characters("£中\u{a0}".as_bytes()), Cow::Borrowed(_));
    }
}
