//! The tree of a job file after substitution. Scalars keep their source text; each option parses its own type.

use indexmap::IndexMap;

use crate::job::diagnostics::Span;
use crate::job::options;

#[derive(Clone, Debug)]
pub struct Node {
    pub value: Value,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Text {
        text: String,
        /// The name in each `${name}` that could not be resolved. These references remain in `text`.
        unresolved_names: Vec<String>,
    },
    List(Vec<Node>),
    /// The fields in file order. Duplicate keys are kept, because two plugins can have the same name; see
    /// [`merge_duplicate_keys`].
    Object(Vec<Field>),
}

impl Value {
    pub fn from_text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into(), unresolved_names: Vec::new() }
    }
}

#[derive(Clone, Debug)]
pub struct Field {
    pub key: String,
    /// The span of the key.
    pub span: Span,
    pub node: Node,
}

impl Field {
    /// Returns the span for an error in the value. For a secret it is the span of the key, because an error message
    /// shows the text of its span.
    pub fn get_error_span(&self) -> Span {
        if options::is_secret(&self.key) { self.span } else { self.node.span }
    }
}

impl Node {
    pub fn from_text(text: impl Into<String>, span: Span) -> Self {
        Self { value: Value::from_text(text), span }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text { text, .. } = &self.value { Some(text) } else { None }
    }

    /// Applies HOCON's rule for a duplicate key: two objects are merged, and otherwise `later` replaces this node.
    pub fn merge(&mut self, later: Self) {
        match (&mut self.value, later.value) {
            (Value::Object(fields), Value::Object(later_fields)) => fields.extend(later_fields),
            (_, value) => *self = Self { value, span: later.span },
        }
    }

    /// Sets the span of this node and of all its descendants.
    pub(super) fn with_span(self, span: Span) -> Self {
        let value = match self.value {
            Value::List(items) => Value::List(items.into_iter().map(|item| item.with_span(span)).collect()),
            Value::Object(fields) => {
                let set_span = |field: Field| Field { key: field.key, span, node: field.node.with_span(span) };
                Value::Object(fields.into_iter().map(set_span).collect())
            }
            scalar => scalar,
        };
        Self { value, span }
    }

    /// Converts the tree to JSON. Every scalar except null becomes a string.
    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Text { text, .. } => text.as_str().into(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Object(fields) => {
                merge_duplicate_keys(fields).into_iter().map(|field| (field.key, field.node.to_json())).collect()
            }
        }
    }
}

/// Returns one field for each key, in the order of each key's first occurrence.
pub fn merge_duplicate_keys(fields: &[Field]) -> Vec<Field> {
    let mut fields_by_key = IndexMap::<&str, Field>::new();
    for field in fields {
        fields_by_key
            .entry(&field.key)
            .and_modify(|earlier| earlier.node.merge(field.node.clone()))
            .or_insert_with(|| field.clone());
    }
    fields_by_key.into_values().collect()
}

/// Returns the part of the dotted `path` after `prefix` and a dot. The comparison ignores ASCII case.
pub fn strip_path_prefix<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, tail) = path.split_at_checked(prefix.len())?;
    if head.eq_ignore_ascii_case(prefix) { tail.strip_prefix('.') } else { None }
}
