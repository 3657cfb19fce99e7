//! Parses YAML from the event stream of `yaml_rust2`, whose document loader would convert `007` to 7.

use std::collections::{HashMap, HashSet};
use std::str::Chars;

use yaml_rust2::parser::{self, Event};
use yaml_rust2::scanner::{Marker, TScalarStyle};

use super::limits::{ExpansionBudget, VALUE_OVERHEAD_BYTES, check_depth};
use super::raw::{RawField, RawNode, RawValue, check_unique_keys};
use crate::job::diagnostics::{Span, SyntaxError};

/// The anchor ID of an event that has no anchor.
const NO_ANCHOR_ID: usize = 0;
const MERGE_KEY: &str = "<<";

pub fn parse_document(text: &str, file_span: Span) -> Result<RawNode, SyntaxError> {
    let mut parser = Parser::new(text, file_span);
    let mut root = None;
    loop {
        match parser.read_event()? {
            (Event::StreamEnd, _) => break,
            (Event::StreamStart | Event::DocumentStart | Event::DocumentEnd, _) => {}
            (event, span) => match parser.parse_node(event, span, 0)?.value {
                RawValue::Null => {}
                value @ RawValue::Object(_) if root.is_none() => root = Some(value),
                _ => {
                    let message = "a job file must be one YAML document with a mapping of `env`, `source` and `sink`";
                    return Err(SyntaxError::new(span, message));
                }
            },
        }
    }
    Ok(RawNode { value: root.unwrap_or(RawValue::Object(Vec::new())), span: file_span })
}

struct Parser<'a> {
    events: parser::Parser<Chars<'a>>,
    text: &'a str,
    file_span: Span,
    /// The character index at which each line starts. Events have a line and a column, but spans need byte offsets.
    line_starts: Vec<usize>,
    /// The byte offset of each character.
    char_offsets: Vec<usize>,
    anchors: HashMap<usize, Anchor>,
    budget: ExpansionBudget,
    /// The greatest depth reached so far within the node that is being parsed.
    reached_depth: usize,
}

struct Anchor {
    value: RawValue,
    /// What each alias of this anchor consumes of the expansion budget.
    expanded_bytes: usize,
    /// The number of nesting levels below `value`.
    height: usize,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, file_span: Span) -> Self {
        let mut line_starts = vec![0];
        let mut char_offsets = Vec::new();
        for (offset, character) in text.char_indices() {
            char_offsets.push(offset);
            if character == '\n' {
                line_starts.push(char_offsets.len());
            }
        }
        Self {
            events: parser::Parser::new_from_str(text),
            text,
            file_span,
            line_starts,
            char_offsets,
            anchors: HashMap::new(),
            budget: ExpansionBudget::default(),
            reached_depth: 0,
        }
    }

    fn get_marker_span(&self, marker: &Marker) -> Span {
        let line_start = self.line_starts.get(marker.line().saturating_sub(1));
        let offset = line_start.and_then(|line_start| self.char_offsets.get(line_start + marker.col()));
        let start = offset.copied().unwrap_or(self.text.trim_end().len());
        Span { start, end: start + 1, ..self.file_span }
    }

    /// Extends `start_span` over the source text of `scalar`, because an event has only a start position.
    fn get_scalar_span(&self, start_span: Span, scalar: &str) -> Span {
        let source = &self.text[start_span.start..];
        let quote_bytes = usize::from(source.starts_with(['"', '\'']));
        let length = if source[quote_bytes..].starts_with(scalar) { scalar.len() + 2 * quote_bytes } else { 1 };
        Span { end: start_span.start + length, ..start_span }
    }

    fn read_event(&mut self) -> Result<(Event, Span), SyntaxError> {
        match self.events.next_token() {
            Ok((event, marker)) => Ok((event, self.get_marker_span(&marker))),
            Err(error) => {
                let span = self.get_marker_span(error.marker());
                Err(SyntaxError::new(span, format!("not valid YAML: {}", error.info())))
            }
        }
    }

    /// Parses the node that starts with `event`, and records its anchor if it has one.
    fn parse_node(&mut self, event: Event, span: Span, depth: usize) -> Result<RawNode, SyntaxError> {
        check_depth(depth, span)?;
        let used_bytes_before = self.budget.used_bytes();
        let reached_depth_before = std::mem::replace(&mut self.reached_depth, depth);
        self.budget.consume(VALUE_OVERHEAD_BYTES, span)?;
        let (node, anchor_id) = match event {
            Event::Scalar(text, style, anchor_id, _) => (self.parse_scalar(&text, style, span)?, anchor_id),
            Event::SequenceStart(anchor_id, _) => (self.parse_sequence(span, depth)?, anchor_id),
            Event::MappingStart(anchor_id, _) => (self.parse_mapping(span, depth)?, anchor_id),
            Event::Alias(anchor_id) => (self.expand_alias(anchor_id, span, depth)?, NO_ANCHOR_ID),
            _ => return Err(SyntaxError::new(span, "expected a value")),
        };
        if anchor_id != NO_ANCHOR_ID {
            let anchor = Anchor {
                value: node.value.clone(),
                expanded_bytes: self.budget.used_bytes() - used_bytes_before,
                height: self.reached_depth - depth,
            };
            self.anchors.insert(anchor_id, anchor);
        }
        self.reached_depth = self.reached_depth.max(reached_depth_before);
        Ok(node)
    }

    fn parse_scalar(&mut self, text: &str, style: TScalarStyle, start_span: Span) -> Result<RawNode, SyntaxError> {
        self.budget.consume(text.len(), start_span)?;
        let span = self.get_scalar_span(start_span, text);
        let is_null = style == TScalarStyle::Plain && matches!(text, "" | "~" | "null" | "Null" | "NULL");
        let value = if is_null { RawValue::Null } else { RawValue::from_string(text, span) };
        Ok(RawNode { value, span })
    }

    fn parse_sequence(&mut self, span: Span, depth: usize) -> Result<RawNode, SyntaxError> {
        let mut items = Vec::new();
        loop {
            match self.read_event()? {
                (Event::SequenceEnd, _) => return Ok(RawNode { value: RawValue::List(items), span }),
                (event, item_span) => items.push(self.parse_node(event, item_span, depth + 1)?),
            }
        }
    }

    /// Parses a mapping. The fields from a merge key come first, except those that the mapping overrides.
    fn parse_mapping(&mut self, start_span: Span, depth: usize) -> Result<RawNode, SyntaxError> {
        let mut inherited_fields = Vec::new();
        let mut own_fields = Vec::new();
        loop {
            let (key, key_span) = match self.read_event()? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(key, ..), span) => (key, span),
                (_, span) => return Err(SyntaxError::new(span, "a key must be a scalar")),
            };
            let key_span = self.get_scalar_span(key_span, &key);
            self.budget.consume(key.len(), key_span)?;
            let (event, value_span) = self.read_event()?;
            let node = self.parse_node(event, value_span, depth + 1)?;
            match node.value {
                RawValue::Object(fields) if key == MERGE_KEY => inherited_fields.extend(fields),
                // `{auth:hunter2}` is one key without a value, and an "unknown option" error would show the password.
                RawValue::Null if key.contains([':', '=']) => {
                    return Err(SyntaxError::new(key_span, "expected `: ` after the key"));
                }
                RawValue::Null | RawValue::List(_) | RawValue::Object(_) => {
                    own_fields.push(RawField::new(key, key_span, RawNode { span: key_span, ..node }));
                }
                _ => own_fields.push(RawField::new(key, key_span, node)),
            }
        }
        check_unique_keys(&own_fields)?;
        let own_keys: HashSet<_> = own_fields.iter().map(|field| &field.key).collect();
        inherited_fields.retain(|field| !own_keys.contains(&field.key));
        let mut fields = inherited_fields;
        fields.extend(own_fields);
        let span = fields.first().map_or(start_span, |first| first.span);
        Ok(RawNode { value: RawValue::Object(fields), span })
    }

    fn expand_alias(&mut self, anchor_id: usize, span: Span, depth: usize) -> Result<RawNode, SyntaxError> {
        let Some(anchor) = self.anchors.get(&anchor_id) else {
            return Err(SyntaxError::new(span, "an alias cannot be inside its own anchor"));
        };
        self.budget.consume(anchor.expanded_bytes, span)?;
        self.reached_depth = depth + anchor.height;
        check_depth(self.reached_depth, span)?;
        Ok(RawNode { value: anchor.value.clone(), span })
    }
}
