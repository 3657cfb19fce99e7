//! A recursive-descent parser for the objects, lists, fields and includes of HOCON.

use super::scanner::{Scanner, USE_DOUBLE_QUOTES, is_inline_whitespace};
use crate::job::diagnostics::{Span, SyntaxError};
use crate::job::options;
use crate::job::syntax::limits::check_depth;
use crate::job::syntax::raw::{RawField, RawNode, RawValue, check_unique_keys};

const QUOTE_THE_VALUE: &str = "put the whole value in double quotes";
const MISSING_VALUE: &str = "a value is missing; write an empty string as \"\"";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DuplicateKeys {
    /// A later field overrides an earlier one, as in HOCON.
    Allow,
    /// A duplicate key is an error, as in JSON.
    Reject,
}

/// An `include` statement.
pub struct Include {
    pub path: String,
    pub is_required: bool,
    /// The span of the keyword.
    pub span: Span,
    /// The nesting depth of the object that contains the statement.
    pub depth: usize,
}

/// Returns the top-level fields of an included file.
type IncludeLoader<'a> = &'a dyn Fn(&Include) -> Result<Vec<RawField>, SyntaxError>;

/// Parses a whole file, whose outer braces are optional. `depth` is the nesting depth at which the file is included.
pub fn parse_document(
    text: &str,
    file_span: Span,
    duplicate_keys: DuplicateKeys,
    include_loader: IncludeLoader<'_>,
    depth: usize,
) -> Result<RawNode, SyntaxError> {
    let scanner = Scanner::new(text, file_span.origin_index);
    let mut parser = Parser { scanner, duplicate_keys, include_loader: Some(include_loader) };
    parser.scanner.skip_whitespace_and_comments();
    let value = if parser.scanner.is_at("{") {
        parser.parse_object(depth)?.value
    } else {
        RawValue::Object(parser.parse_fields(None, depth)?)
    };
    parser.expect_end_of_input()?;
    Ok(RawNode { value, span: file_span })
}

/// Parses a single value that is not part of a file. It cannot contain an `include`.
pub fn parse_standalone_value(text: &str) -> Result<RawNode, SyntaxError> {
    let mut parser =
        Parser { scanner: Scanner::new(text, 0), duplicate_keys: DuplicateKeys::Allow, include_loader: None };
    parser.scanner.skip_whitespace_and_comments();
    let node = parser.parse_value(0)?;
    parser.expect_end_of_input()?;
    Ok(node)
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    duplicate_keys: DuplicateKeys,
    include_loader: Option<IncludeLoader<'a>>,
}

/// The left side of a field. In `a->b->c`, the `parent_keys` are `a` and `b`, and the `key` is `c`.
struct KeyPath {
    parent_keys: Vec<String>,
    key: String,
    span: Span,
}

impl Parser<'_> {
    fn expect_end_of_input(&mut self) -> Result<(), SyntaxError> {
        self.scanner.skip_whitespace_and_comments();
        if self.scanner.peek().is_some() {
            let message = "unexpected text after the `}` that closes the file; is there an extra `}`?";
            return Err(self.scanner.build_error(message));
        }
        Ok(())
    }

    fn parse_object(&mut self, depth: usize) -> Result<RawNode, SyntaxError> {
        let span = self.scanner.get_current_span();
        check_depth(depth, span)?;
        self.scanner.consume_token("{");
        Ok(RawNode { value: RawValue::Object(self.parse_fields(Some(span), depth)?), span })
    }

    /// Parses fields up to the `}` that matches `opening_brace`, or to the end of the input if there is no such brace.
    fn parse_fields(&mut self, opening_brace: Option<Span>, depth: usize) -> Result<Vec<RawField>, SyntaxError> {
        let mut fields = Vec::new();
        self.scanner.skip_whitespace_and_comments();
        loop {
            match (self.scanner.peek(), opening_brace) {
                (None, None) => break,
                (Some('}'), Some(_)) => {
                    self.scanner.consume_token("}");
                    break;
                }
                (None, Some(span)) => return Err(SyntaxError::new(span, "this `{` is never closed")),
                (Some('}'), None) => return Err(self.scanner.build_error("this `}` has no matching `{`")),
                (Some(']'), _) => {
                    return Err(self.scanner.build_error("this `]` has no matching `[`; is a `}` missing before it?"));
                }
                _ if self.is_at_include() => fields.extend(self.parse_include(depth)?),
                _ => fields.push(self.parse_field(depth)?),
            }
            self.scanner.skip_separator();
        }
        if self.duplicate_keys == DuplicateKeys::Reject {
            check_unique_keys(&fields)?;
        }
        Ok(fields)
    }

    fn parse_field(&mut self, parent_depth: usize) -> Result<RawField, SyntaxError> {
        let KeyPath { parent_keys, key, span } = self.parse_key_path()?;
        let depth = parent_depth + parent_keys.len() + 1;
        check_depth(depth, span)?;
        self.scanner.skip_whitespace_and_comments();
        let is_append = self.scanner.consume_token("+=");
        let has_separator = is_append || self.scanner.consume_token("=") || self.scanner.consume_token(":");
        if !has_separator && !self.scanner.is_at("{") {
            let message =
                format!("expected `=`, `:` or `{{` after this name; if it is part of a value, {QUOTE_THE_VALUE}");
            return Err(SyntaxError::new(span, message));
        }
        let node = self.parse_field_value(depth)?;
        if options::is_secret(&key) && self.is_truncated_by_comment(&node) {
            return Err(self
                .scanner
                .build_error(format!("a comment would start inside this value; {QUOTE_THE_VALUE}")));
        }
        let mut field = RawField { key, span, node, is_append };
        for parent_key in parent_keys.into_iter().rev() {
            field = RawField::new(parent_key, span, RawNode { value: RawValue::Object(vec![field]), span });
        }
        Ok(field)
    }

    /// Parses the value that follows the separator of a field. It may start on a later line.
    fn parse_field_value(&mut self, depth: usize) -> Result<RawNode, SyntaxError> {
        let separator_span = self.scanner.get_span_from(self.scanner.offset() - 1);
        self.scanner.skip_whitespace_and_comments();
        let starts_on_later_line = self.scanner.get_text_from(separator_span.end).contains('\n');
        self.parse_value(depth).map_err(|error| {
            // If the value is missing, the next line was parsed in its place. Report the cause, not that line.
            let is_value_missing = starts_on_later_line
                && matches!(self.scanner.peek(), Some('=' | '}'))
                && !self.scanner.get_text_from(separator_span.end).contains(['{', '[']);
            if is_value_missing { SyntaxError::new(separator_span, MISSING_VALUE) } else { error }
        })
    }

    /// Returns whether a comment directly follows the unquoted value `node`, as in `auth = abc#def`.
    fn is_truncated_by_comment(&self, node: &RawNode) -> bool {
        self.scanner.is_at_comment()
            && node.span.end == self.scanner.offset()
            && !self.scanner.get_text_from(0).ends_with(['"', '}'])
    }

    fn parse_key_path(&mut self) -> Result<KeyPath, SyntaxError> {
        let start = self.scanner.offset();
        let mut parent_keys = Vec::new();
        let mut key = String::new();
        let mut whitespace = "";
        let mut span = None;
        loop {
            if self.scanner.is_at("\"") {
                key += whitespace;
                key += &self.scanner.read_literal_string()?;
            } else {
                let word = self.scanner.read_word()?;
                if word.is_empty() {
                    break;
                }
                key += whitespace;
                for (index, segment) in word.split("->").enumerate() {
                    if index > 0 {
                        parent_keys.push(std::mem::take(&mut key));
                    }
                    key += segment;
                }
            }
            span = Some(self.scanner.get_span_from(start));
            whitespace = self.scanner.consume_inline_whitespace();
        }
        check_key_excludes_value(self.scanner.get_text_from(start).trim_end(), self.scanner.get_span_from(start))?;
        let span = span.ok_or_else(|| self.scanner.build_error("expected an option name"))?;
        Ok(KeyPath { parent_keys, key, span })
    }

    fn parse_value(&mut self, depth: usize) -> Result<RawNode, SyntaxError> {
        let start = self.scanner.offset();
        let mut parts: Vec<RawNode> = Vec::new();
        let mut whitespace = "";
        while !self.scanner.is_at_end_of_value() {
            let is_at_reference = self.scanner.is_at("${");
            match (parts.last().map(|part| &part.value), self.scanner.peek()) {
                // Adjacent objects are separate values. Merging them, as standard HOCON does, would lose a plugin or
                // a table.
                (Some(RawValue::Object(_)), _) if !is_at_reference => break,
                (Some(RawValue::List(_)), next) if !is_at_reference && next != Some('[') => break,
                (Some(RawValue::Text(_)), Some('{' | '[')) => return Err(self.build_reserved_char_error(start)),
                _ => {}
            }
            if !whitespace.is_empty() {
                let value = RawValue::Whitespace(whitespace.to_owned());
                parts.push(RawNode { value, span: self.scanner.get_current_span() });
            }
            parts.push(self.parse_value_part(start, depth)?);
            whitespace = self.scanner.consume_inline_whitespace();
        }
        let span = match parts.iter().find(|part| part.value.is_container()) {
            Some(container) => container.span,
            None => Span { end: self.scanner.offset() - whitespace.len(), ..self.scanner.get_span_from(start) },
        };
        match &self.scanner.text()[span.start..span.end] {
            "" => Err(SyntaxError::new(self.scanner.get_span_from(start.saturating_sub(1)), MISSING_VALUE)),
            "null" => Ok(RawNode { value: RawValue::Null, span }),
            text if text.len() > 1 && text.starts_with('\'') && text.ends_with('\'') => {
                let message = format!("single quotes would become part of the value; {USE_DOUBLE_QUOTES}");
                Err(SyntaxError::new(span, message))
            }
            text if self.scanner.is_at(",") && is_truncated_column_type(text) => {
                let message = "a comma ends an unquoted value; quote the type, as in \"decimal(10, 2)\"";
                Err(SyntaxError::new(span, message))
            }
            _ if parts.len() == 1 => Ok(parts.remove(0)),
            _ => Ok(RawNode { value: RawValue::Concatenation(parts), span }),
        }
    }

    /// Parses one object, list, string, reference or word of the value that starts at the offset `value_start`.
    fn parse_value_part(&mut self, value_start: usize, depth: usize) -> Result<RawNode, SyntaxError> {
        let part_start = self.scanner.offset();
        let value = match self.scanner.peek() {
            Some('{') => return self.parse_object(depth),
            Some('[') => return self.parse_list(depth),
            Some('"') => return self.scanner.read_string_value(),
            _ if self.scanner.is_at("${") => {
                RawValue::Reference { expression: self.scanner.read_reference()?.to_owned(), is_quoted: false }
            }
            _ => match self.scanner.read_word()? {
                "" => return Err(self.build_reserved_char_error(value_start)),
                word => RawValue::Text(word.to_owned()),
            },
        };
        Ok(RawNode { value, span: self.scanner.get_span_from(part_start) })
    }

    /// Returns the error for a reserved character in the unquoted value that starts at the offset `value_start`.
    fn build_reserved_char_error(&self, value_start: usize) -> SyntaxError {
        let has_several_words = self.scanner.get_text_from(value_start).trim_end().contains(is_inline_whitespace);
        let message = if has_several_words && matches!(self.scanner.peek(), Some('=' | ':' | '{')) {
            format!("options on one line need a comma between them; if this is one value, {QUOTE_THE_VALUE}")
        } else {
            format!("an unquoted value cannot contain any of $ {{ }} [ ] : = , # ` ^ ? ! @ * & \\; {QUOTE_THE_VALUE}")
        };
        self.scanner.build_error(message)
    }

    fn parse_list(&mut self, depth: usize) -> Result<RawNode, SyntaxError> {
        let span = self.scanner.get_current_span();
        check_depth(depth, span)?;
        self.scanner.consume_token("[");
        let mut items = Vec::new();
        self.scanner.skip_whitespace_and_comments();
        while !self.scanner.consume_token("]") {
            if matches!(self.scanner.peek(), None | Some('}')) {
                return Err(SyntaxError::new(span, "this `[` is never closed"));
            }
            items.push(self.parse_value(depth + 1)?);
            self.scanner.skip_separator();
        }
        Ok(RawNode { value: RawValue::List(items), span })
    }

    fn is_at_include(&self) -> bool {
        let Some(after_keyword) = self.scanner.get_remaining_text().strip_prefix("include") else { return false };
        let target = after_keyword.trim_start_matches(is_inline_whitespace);
        ["\"", "file(", "required(", "url(", "classpath("].iter().any(|prefix| target.starts_with(prefix))
    }

    /// Parses `include "path"`, with optional `required(…)` and `file(…)`, and returns the included fields.
    fn parse_include(&mut self, depth: usize) -> Result<Vec<RawField>, SyntaxError> {
        let start = self.scanner.offset();
        self.scanner.consume_token("include");
        let span = self.scanner.get_span_from(start);
        let is_required = self.consume_inline_token("required(");
        let has_file_qualifier = self.consume_inline_token("file(");
        self.scanner.consume_inline_whitespace();
        let (Some(load_include), Some('"')) = (self.include_loader, self.scanner.peek()) else {
            return Err(SyntaxError::new(span, "only files can be included, not `url(…)` or `classpath(…)`"));
        };
        let path = self.scanner.read_literal_string()?;
        let open_parenthesis_count = usize::from(is_required) + usize::from(has_file_qualifier);
        for _ in 0..open_parenthesis_count {
            if !self.consume_inline_token(")") {
                return Err(SyntaxError::new(span, "this `include` is missing a closing `)`"));
            }
        }
        load_include(&Include { path, is_required, span, depth })
    }

    /// Skips whitespace within the line, then consumes `token` if it is next.
    fn consume_inline_token(&mut self, token: &str) -> bool {
        self.scanner.consume_inline_whitespace();
        self.scanner.consume_token(token)
    }
}

/// Fails if `key_source` appears to contain a value, as `auth hunter2 port` does. An "unknown option" error for such a
/// key would show the password.
fn check_key_excludes_value(key_source: &str, span: Span) -> Result<(), SyntaxError> {
    if !key_source.starts_with('"') && key_source.contains(['＝', '：']) {
        return Err(SyntaxError::new(span, "expected an ASCII `=` or `:`, but found a full-width character"));
    }
    if let Some((first_word, _)) =
        key_source.split_once(|character| is_inline_whitespace(character) || character == '"')
        && options::is_secret(first_word)
    {
        return Err(SyntaxError::new(span, "expected `=` after the name; a name of several words needs quotes"));
    }
    Ok(())
}

/// Returns whether `text` is the part of a column type before its comma, such as `decimal(10` or `map<string`.
fn is_truncated_column_type(text: &str) -> bool {
    let lowercase = text.to_ascii_lowercase();
    ["decimal", "map", "array"].iter().any(|name| lowercase.starts_with(name))
        && text.matches(['(', '<']).count() > text.matches([')', '>']).count()
}
