//! Reads the tokens of HOCON: whitespace, comments, unquoted words, strings and references.

use crate::job::diagnostics::{Span, SyntaxError};
use crate::job::syntax::raw::{RawNode, RawValue, StringBuilder};

/// The characters that an unquoted word cannot contain.
const RESERVED_CHARS: &str = "$\"{}[]:=,#`^?!@*&\\";
const TYPOGRAPHIC_QUOTES: [char; 5] = ['“', '”', '„', '‘', '’'];
const TRIPLE_QUOTE: &str = "\"\"\"";
/// The lengths of `\n`, of `\u00e9` and of a surrogate pair.
const ESCAPE_LENGTHS: [usize; 3] = [2, 6, 12];

pub const USE_DOUBLE_QUOTES: &str = "use ASCII double quotes (\")";

/// Returns whether `character` is whitespace other than a newline.
pub fn is_inline_whitespace(character: char) -> bool {
    character != '\n' && (character.is_whitespace() || character == '\u{feff}')
}

pub struct Scanner<'a> {
    text: &'a str,
    offset: usize,
    origin_index: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str, origin_index: usize) -> Self {
        Self { text, offset: 0, origin_index }
    }

    pub fn text(&self) -> &'a str {
        self.text
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn get_remaining_text(&self) -> &'a str {
        &self.text[self.offset..]
    }

    /// Returns the text from the byte offset `start` to the current offset.
    pub fn get_text_from(&self, start: usize) -> &'a str {
        &self.text[start..self.offset]
    }

    /// Returns the span from the byte offset `start` to the current offset.
    pub fn get_span_from(&self, start: usize) -> Span {
        Span { origin_index: self.origin_index, start, end: self.offset }
    }

    /// Returns the span of the next byte.
    pub fn get_current_span(&self) -> Span {
        Span { origin_index: self.origin_index, start: self.offset, end: self.offset + 1 }
    }

    /// Returns an error at the next byte.
    pub fn build_error(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.get_current_span(), message)
    }

    pub fn peek(&self) -> Option<char> {
        self.get_remaining_text().chars().next()
    }

    pub fn is_at(&self, token: &str) -> bool {
        self.get_remaining_text().starts_with(token)
    }

    pub fn is_at_comment(&self) -> bool {
        self.is_at("#") || self.is_at("//")
    }

    pub fn is_at_end_of_value(&self) -> bool {
        self.is_at_comment() || matches!(self.peek(), None | Some('\n' | ',' | '}' | ']'))
    }

    /// Consumes `token` if it is next, and returns whether it was.
    pub fn consume_token(&mut self, token: &str) -> bool {
        let is_next = self.is_at(token);
        if is_next {
            self.offset += token.len();
        }
        is_next
    }

    fn consume_while(&mut self, predicate: impl Fn(char) -> bool) -> &'a str {
        let remaining = self.get_remaining_text();
        let length = remaining.find(|character| !predicate(character)).unwrap_or(remaining.len());
        self.offset += length;
        &remaining[..length]
    }

    pub fn consume_inline_whitespace(&mut self) -> &'a str {
        self.consume_while(is_inline_whitespace)
    }

    pub fn skip_whitespace_and_comments(&mut self) {
        loop {
            self.consume_while(|character| character == '\n' || is_inline_whitespace(character));
            if !self.is_at_comment() {
                return;
            }
            self.consume_while(|character| character != '\n');
        }
    }

    /// Skips the whitespace, the comments and the optional comma between two fields or list items.
    pub fn skip_separator(&mut self) {
        self.skip_whitespace_and_comments();
        self.consume_token(",");
        self.skip_whitespace_and_comments();
    }

    /// Reads unquoted text up to whitespace, a comment, `+=` or a reserved character. The result may be empty.
    pub fn read_word(&mut self) -> Result<&'a str, SyntaxError> {
        let start = self.offset;
        if self.get_remaining_text().starts_with(TYPOGRAPHIC_QUOTES) {
            return Err(self.build_error(format!("typographic quotes do not delimit a string; {USE_DOUBLE_QUOTES}")));
        }
        while let Some(character) = self.peek()
            && !(character == '\n' || is_inline_whitespace(character) || RESERVED_CHARS.contains(character))
            && !(self.is_at_comment() || self.is_at("+="))
        {
            self.offset += character.len_utf8();
        }
        Ok(self.get_text_from(start))
    }

    /// Reads `${expression}` and returns the expression.
    pub fn read_reference(&mut self) -> Result<&'a str, SyntaxError> {
        let opening_span = self.get_current_span();
        self.consume_token("${");
        let expression = self.consume_while(|character| character != '}' && character != '\n');
        if !self.consume_token("}") {
            return Err(SyntaxError::new(opening_span, "this `${` is never closed"));
        }
        Ok(expression)
    }

    /// Reads a string value in double quotes or triple quotes. It may contain references.
    pub fn read_string_value(&mut self) -> Result<RawNode, SyntaxError> {
        if self.is_at(TRIPLE_QUOTE) {
            return self.read_triple_quoted_string();
        }
        let opening_span = self.get_current_span();
        self.consume_token("\"");
        let mut builder = StringBuilder::default();
        loop {
            if starts_with_closed_reference(self.get_remaining_text()) {
                builder.push_reference(self.read_reference()?);
            } else if let Some(text) = self.read_string_segment(opening_span)? {
                builder.push_text(&text);
            } else {
                let span = self.get_span_from(opening_span.start);
                return Ok(RawNode { value: builder.build(span), span });
            }
        }
    }

    /// Reads a key or an include path in double quotes. A `${` in it is ordinary text.
    pub fn read_literal_string(&mut self) -> Result<String, SyntaxError> {
        let opening_span = self.get_current_span();
        self.consume_token("\"");
        let mut text = String::new();
        while let Some(segment) = self.read_string_segment(opening_span)? {
            text.push_str(&segment);
        }
        Ok(text)
    }

    fn read_triple_quoted_string(&mut self) -> Result<RawNode, SyntaxError> {
        let opening_span = self.get_current_span();
        self.consume_token(TRIPLE_QUOTE);
        let content_start = self.offset;
        let Some(length) = self.get_remaining_text().find(TRIPLE_QUOTE) else {
            return Err(SyntaxError::new(opening_span, "this `\"\"\"` is never closed"));
        };
        self.offset += length;
        // Only the last three of consecutive quotes close the string. The others are part of its content.
        self.consume_while(|character| character == '"');
        let content = &self.text[content_start..self.offset - TRIPLE_QUOTE.len()];
        let span = self.get_span_from(opening_span.start);
        Ok(RawNode { value: RawValue::from_string(content, span), span })
    }

    /// Reads an escape sequence, a `$` or a run of other characters inside double quotes. Returns `None` after
    /// consuming the closing quote.
    fn read_string_segment(&mut self, opening_span: Span) -> Result<Option<String>, SyntaxError> {
        if self.consume_token("\"") {
            return Ok(None);
        }
        if self.consume_token("$") {
            return Ok(Some("$".to_owned()));
        }
        match self.peek() {
            None | Some('\n') => Err(SyntaxError::new(opening_span, "a quote on this line is never closed")),
            Some('\\') => self.read_escape_sequence().map(Some),
            Some(_) => Ok(Some(self.consume_while(|character| !"\"\\$\n".contains(character)).to_owned())),
        }
    }

    /// Decodes a JSON escape sequence.
    fn read_escape_sequence(&mut self) -> Result<String, SyntaxError> {
        for length in ESCAPE_LENGTHS {
            if let Some(sequence) = self.get_remaining_text().get(..length)
                && let Ok(decoded) = serde_json::from_str(&format!("\"{sequence}\""))
            {
                self.offset += length;
                return Ok(decoded);
            }
        }
        Err(self.build_error("invalid escape sequence in a string; write a backslash as `\\\\`"))
    }
}

/// Returns whether `text` starts with a `${` that is closed within the same string. An unclosed `${` is ordinary text.
fn starts_with_closed_reference(text: &str) -> bool {
    let Some(rest) = text.strip_prefix("${") else { return false };
    rest.chars().find(|character| "}\"\n$".contains(*character)) == Some('}')
}
