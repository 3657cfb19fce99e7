//! The tree that the parsers produce, before substitution.

use std::collections::HashSet;

use crate::job::diagnostics::{Span, SyntaxError};

#[derive(Clone, Debug)]
pub struct RawNode {
    pub value: RawValue,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum RawValue {
    Null,
    Text(String),
    /// Whitespace between the parts of a concatenation. It is kept after a string, and ignored after a list or object.
    Whitespace(String),
    Reference {
        /// The text between `${` and `}`.
        expression: String,
        /// A quoted reference can refer to a variable, but not to a value of the file.
        is_quoted: bool,
    },
    Concatenation(Vec<RawNode>),
    List(Vec<RawNode>),
    Object(Vec<RawField>),
}

#[derive(Clone, Debug)]
pub struct RawField {
    pub key: String,
    /// The span of the key.
    pub span: Span,
    pub node: RawNode,
    /// Whether the field is written with `+=`.
    pub is_append: bool,
}

impl RawField {
    pub fn new(key: String, span: Span, node: RawNode) -> Self {
        Self { key, span, node, is_append: false }
    }
}

impl RawValue {
    /// Splits a YAML string, a TOML string or a triple-quoted HOCON string into text and references.
    pub fn from_string(mut text: &str, span: Span) -> Self {
        let mut builder = StringBuilder::default();
        while let Some((before, after)) = text.split_once("${")
            && let Some((expression, rest)) = after.split_once('}')
        {
            builder.push_text(before);
            builder.push_reference(expression);
            text = rest;
        }
        builder.push_text(text);
        builder.build(span)
    }

    pub fn is_container(&self) -> bool {
        matches!(self, Self::List(_) | Self::Object(_))
    }
}

/// Assembles the value of a quoted string from its text and its references.
#[derive(Default)]
pub struct StringBuilder {
    /// Everything up to and including the last reference.
    parts: Vec<RawValue>,
    /// The text after the last reference.
    pending_text: String,
}

impl StringBuilder {
    pub fn push_text(&mut self, text: &str) {
        self.pending_text.push_str(text);
    }

    pub fn push_reference(&mut self, expression: &str) {
        self.flush_text();
        self.parts.push(RawValue::Reference { expression: expression.to_owned(), is_quoted: true });
    }

    /// Returns plain text if there is no reference. Otherwise returns a concatenation whose parts all have `span`.
    pub fn build(mut self, span: Span) -> RawValue {
        if self.parts.is_empty() {
            return RawValue::Text(self.pending_text);
        }
        self.flush_text();
        RawValue::Concatenation(self.parts.into_iter().map(|value| RawNode { value, span }).collect())
    }

    fn flush_text(&mut self) {
        if !self.pending_text.is_empty() {
            self.parts.push(RawValue::Text(std::mem::take(&mut self.pending_text)));
        }
    }
}

/// Fails on a duplicate key, which JSON and YAML forbid. In HOCON, a duplicate key is an override.
pub fn check_unique_keys(fields: &[RawField]) -> Result<(), SyntaxError> {
    let mut keys = HashSet::new();
    for field in fields {
        if !keys.insert(&field.key) {
            return Err(SyntaxError::new(field.span, format!("duplicate key `{}`", field.key)));
        }
    }
    Ok(())
}
