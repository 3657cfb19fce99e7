//! Locates the values in JSON text and validates its syntax, without copying.

use super::raw_value::{RawKind, RawValue};
use crate::format::error::{BadRow, RowResult};
use crate::format::json_string::count_unescaped_bytes;
use crate::row::ConversionError;

/// The maximum nesting depth of arrays and objects in a stored value.
pub const MAX_VALUE_DEPTH: usize = 128;

/// The size of a `\uXXXX` escape.
const UNICODE_ESCAPE_BYTES: usize = 6;

/// Scans `text`, which must contain exactly one JSON value.
pub fn scan_document(text: &[u8]) -> RowResult<RawValue<'_>> {
    let mut scanner = JsonScanner::new(text);
    let value = scanner.scan_value(0)?;
    scanner.expect_end()?;
    Ok(value)
}

/// Calls `visit` with each child of the JSON container `parent`. Only the members of an object have names.
#[inline]
pub fn visit_json_children<'a>(
    parent: &RawValue<'a>,
    mut visit: impl FnMut(Option<RawValue<'a>>, RawValue<'a>) -> RowResult<()>,
) -> RowResult<()> {
    let closing_bracket = if parent.text[0] == b'{' { b'}' } else { b']' };
    let mut scanner = JsonScanner::new(parent.text);
    let mut has_child = scanner.enter_container(closing_bracket);
    while has_child {
        let member_name = if closing_bracket == b'}' { Some(scanner.scan_member_name()?) } else { None };
        visit(member_name, scanner.scan_value(1)?.with_parent(parent))?;
        has_child = scanner.advance_to_next_child(closing_bracket)?;
    }
    scanner.expect_end()
}

pub struct JsonScanner<'a> {
    text: &'a [u8],
    offset: usize,
}

impl<'a> JsonScanner<'a> {
    #[inline(always)]
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, offset: 0 }
    }

    #[inline(always)]
    pub fn get_remaining(&self) -> &'a [u8] {
        &self.text[self.offset..]
    }

    #[inline(always)]
    pub fn skip_bytes(&mut self, byte_count: usize) {
        self.offset += byte_count;
    }

    /// Fails if anything but whitespace remains.
    #[inline(always)]
    pub fn expect_end(&mut self) -> RowResult<()> {
        self.peek_token();
        if self.offset == self.text.len() { Ok(()) } else { Err(self.build_error("the end of the input")) }
    }

    /// Consumes the opening bracket at the current offset, and returns whether the container has a child.
    /// The closing bracket of an empty container is also consumed.
    #[inline(always)]
    pub fn enter_container(&mut self, closing_bracket: u8) -> bool {
        self.offset += 1;
        !self.consume_token(closing_bracket)
    }

    /// Consumes a comma or the closing bracket, and returns whether another child follows.
    #[inline(always)]
    pub fn advance_to_next_child(&mut self, closing_bracket: u8) -> RowResult<bool> {
        if self.consume_token(b',') {
            self.peek_token();
            Ok(true)
        } else if self.consume_token(closing_bracket) {
            Ok(false)
        } else {
            Err(self.build_error(if closing_bracket == b'}' { "`,` or `}`" } else { "`,` or `]`" }))
        }
    }

    /// Scans the name of an object member and the colon after it.
    #[inline(always)]
    pub fn scan_member_name(&mut self) -> RowResult<RawValue<'a>> {
        if self.peek_token() != b'"' {
            return Err(self.build_error("a name in double quotes"));
        }
        let name = self.scan_string()?;
        if self.consume_token(b':') { Ok(name) } else { Err(self.build_error("`:`")) }
    }

    /// Scans one value. `depth` is the number of containers that enclose it.
    #[inline(always)]
    pub fn scan_value(&mut self, depth: usize) -> RowResult<RawValue<'a>> {
        let first_byte = self.peek_token();
        let start = self.offset;
        let kind = match first_byte {
            b'"' => return self.scan_string(),
            b'0'..=b'9' | b'-' => self.scan_number()?,
            b't' => self.scan_keyword(b"true", RawKind::Literal)?,
            b'f' => self.scan_keyword(b"false", RawKind::Literal)?,
            b'n' => self.scan_keyword(b"null", RawKind::Null)?,
            b'{' | b'[' => {
                self.offset = find_container_end(self.text, start, depth + 1)?;
                RawKind::Container
            }
            _ => return Err(self.build_error("a value")),
        };
        Ok(RawValue::new(&self.text[start..self.offset], kind))
    }

    #[inline(always)]
    fn scan_keyword(&mut self, keyword: &[u8], kind: RawKind) -> RowResult<RawKind> {
        if !self.get_remaining().starts_with(keyword) {
            return Err(self.build_error("a value"));
        }
        self.offset += keyword.len();
        Ok(kind)
    }

    #[inline(always)]
    fn scan_number(&mut self) -> RowResult<RawKind> {
        self.consume_byte_if(|byte| byte == b'-');
        if !self.consume_byte_if(|byte| byte == b'0') {
            self.scan_digits()?;
        }
        if self.consume_byte_if(|byte| byte == b'.') {
            self.scan_digits()?;
        }
        if self.consume_byte_if(|byte| matches!(byte, b'e' | b'E')) {
            self.consume_byte_if(|byte| matches!(byte, b'+' | b'-'));
            self.scan_digits()?;
        }
        Ok(RawKind::Literal)
    }

    #[inline(always)]
    fn scan_digits(&mut self) -> RowResult<()> {
        let start = self.offset;
        while self.text.get(self.offset).is_some_and(u8::is_ascii_digit) {
            self.offset += 1;
        }
        if self.offset > start { Ok(()) } else { Err(self.build_error("a digit")) }
    }

    #[inline(always)]
    fn scan_string(&mut self) -> RowResult<RawValue<'a>> {
        let start = self.offset + 1;
        let mut end = start + count_unescaped_bytes::<true>(&self.text[start..]);
        let mut kind = RawKind::UnescapedString;
        if self.text.get(end) != Some(&b'"') {
            end = find_closing_quote(self.text, end)?;
            kind = RawKind::EscapedString;
        }
        self.offset = end + 1;
        Ok(RawValue::new(&self.text[start..end], kind))
    }

    /// Skips whitespace and returns the next byte. Returns 0 at the end of the text and at a control character.
    #[inline(always)]
    fn peek_token(&mut self) -> u8 {
        loop {
            match self.text.get(self.offset) {
                Some(&byte) if byte > b' ' => return byte,
                Some(b' ' | b'\n' | b'\r' | b'\t') => self.offset += 1,
                _ => return 0,
            }
        }
    }

    /// Skips whitespace, consumes `token` if it is the next byte, and returns whether it did.
    #[inline(always)]
    fn consume_token(&mut self, token: u8) -> bool {
        let is_match = self.peek_token() == token;
        if is_match {
            self.offset += 1;
        }
        is_match
    }

    /// Consumes the next byte if it satisfies `predicate`, and returns whether it did. Whitespace is not skipped.
    #[inline(always)]
    fn consume_byte_if(&mut self, predicate: impl Fn(u8) -> bool) -> bool {
        let is_match = self.text.get(self.offset).is_some_and(|&byte| predicate(byte));
        if is_match {
            self.offset += 1;
        }
        is_match
    }

    #[inline(always)]
    fn build_error(&self, expected: &str) -> Box<BadRow> {
        build_syntax_error(self.text, self.offset, expected)
    }
}

#[cold]
fn build_syntax_error(text: &[u8], offset: usize, expected: &str) -> Box<BadRow> {
    let location = if offset < text.len() { format!("at byte {}", offset + 1) } else { "at the end".into() };
    BadRow::new(text, format!("invalid JSON: expected {expected} {location}"))
}

/// Returns the offset of the closing quote of the string that contains `offset`, and validates its escapes.
/// Unescaped control characters are accepted, as in SeaTunnel.
fn find_closing_quote(text: &[u8], mut offset: usize) -> RowResult<usize> {
    loop {
        let Some(distance) = memchr::memchr2(b'"', b'\\', &text[offset..]) else {
            return Err(build_syntax_error(text, text.len(), "a closing quote"));
        };
        offset += distance;
        offset += match text[offset..] {
            [b'"', ..] => return Ok(offset),
            [_, b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
            _ if parse_unicode_escape(&text[offset..]).is_some() => UNICODE_ESCAPE_BYTES,
            _ => return Err(build_syntax_error(text, offset, "an escape such as \\n or \\u00e9")),
        };
    }
}

/// Validates the container that begins at `start`, and returns the offset after its closing bracket.
fn find_container_end(text: &[u8], start: usize, depth: usize) -> RowResult<usize> {
    if depth > MAX_VALUE_DEPTH {
        return Err(BadRow::new(text, format!("the JSON nests more than {MAX_VALUE_DEPTH} levels deep")));
    }
    let closing_bracket = if text[start] == b'{' { b'}' } else { b']' };
    let mut scanner = JsonScanner { text, offset: start };
    let mut has_child = scanner.enter_container(closing_bracket);
    while has_child {
        if closing_bracket == b'}' {
            scanner.scan_member_name()?;
        }
        scanner.scan_value(depth)?;
        has_child = scanner.advance_to_next_child(closing_bracket)?;
    }
    Ok(scanner.offset)
}

/// Returns the UTF-16 code unit of the `\uXXXX` escape at the start of `text`.
fn parse_unicode_escape(text: &[u8]) -> Option<u16> {
    let hex_digits = text.strip_prefix(b"\\u")?.first_chunk::<4>()?;
    hex_digits.iter().try_fold(0, |code_unit, &digit| Some(code_unit << 4 | char::from(digit).to_digit(16)? as u16))
}

/// Decodes the `\uXXXX` escape, or the surrogate pair of two escapes, at the start of `text`.
fn decode_unicode_character(text: &[u8]) -> Result<char, ConversionError> {
    let code_units = [0, UNICODE_ESCAPE_BYTES].into_iter().map_while(|offset| parse_unicode_escape(&text[offset..]));
    match char::decode_utf16(code_units).next() {
        Some(Ok(character)) => Ok(character),
        _ => Err("a \\u escape is an unpaired surrogate"),
    }
}

/// Decodes the content of a scanned string. The result is in `buffer` only if `text` has escapes.
pub fn unescape_string<'a>(mut text: &'a [u8], buffer: &'a mut Vec<u8>) -> Result<&'a [u8], ConversionError> {
    buffer.clear();
    while let Some(offset) = memchr::memchr(b'\\', text) {
        buffer.extend_from_slice(&text[..offset]);
        let (character, escape_bytes) = match text[offset + 1] {
            b'u' => {
                let character = decode_unicode_character(&text[offset..])?;
                (character, UNICODE_ESCAPE_BYTES * character.len_utf16())
            }
            b'b' => ('\u{8}', 2),
            b'f' => ('\u{c}', 2),
            b'n' => ('\n', 2),
            b'r' => ('\r', 2),
            b't' => ('\t', 2),
            other => (char::from(other), 2),
        };
        buffer.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        text = &text[offset + escape_bytes..];
    }
    if buffer.is_empty() {
        return Ok(text);
    }
    buffer.extend_from_slice(text);
    Ok(buffer)
}

/// Appends the scanned container `text` without the whitespace between its tokens.
pub fn write_minified(text: &[u8], out: &mut Vec<u8>) -> RowResult<()> {
    let mut scanner = JsonScanner::new(text);
    loop {
        let byte = scanner.peek_token();
        let start = scanner.offset;
        match byte {
            0 => return Ok(()),
            b'"' => {
                scanner.scan_string()?;
                out.extend_from_slice(&text[start..scanner.offset]);
            }
            _ => {
                out.push(byte);
                scanner.offset += 1;
            }
        }
    }
}
