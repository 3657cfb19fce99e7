//! Splits the tree of a job file into `env` and the plugins of each stage.

use std::fmt;

use super::diagnostics::{Diagnostics, Span};
use super::options::{self, COLUMN_TEMPLATE_OPTIONS, TABLE_PLACEHOLDER_OPTIONS};
use super::placeholder::is_table_placeholder;
use super::syntax::{Field, Node, ResolvedTree, Value, strip_path_prefix};
use crate::row::format_suggestion;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Source,
    Transform,
    Sink,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Source, Self::Transform, Self::Sink];

    /// Returns the name of the stage's section in a job file.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Transform => "transform",
            Self::Sink => "sink",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// A source, transform or sink as written in the job file.
pub struct Plugin {
    pub name: String,
    pub span: Span,
    pub fields: Vec<Field>,
}

impl Plugin {
    /// Reads `Name { … }`.
    fn from_field(field: Field, diagnostics: &Diagnostics) -> Self {
        Self { name: field.key.clone(), span: field.span, fields: read_block_fields(field, diagnostics) }
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

#[derive(Default)]
pub struct Document {
    /// The span of the whole job file.
    pub span: Span,
    pub env: Vec<Field>,
    pub sources: Vec<Plugin>,
    pub transforms: Vec<Plugin>,
    pub sinks: Vec<Plugin>,
    /// Whether the file has a `Redis` block outside `source`. The sink of such a job defaults to `Console`.
    pub has_top_level_source: bool,
}

impl Document {
    pub fn new(tree: ResolvedTree, diagnostics: &Diagnostics) -> Self {
        let mut document = Self { span: tree.root.span, ..Self::default() };
        let Value::Object(fields) = tree.root.value else { return document };
        for field in fields {
            let has_key = |name: &str| field.key.eq_ignore_ascii_case(name);
            if let Some(stage) = Stage::ALL.into_iter().find(|stage| has_key(stage.as_str())) {
                document.get_plugins_mut(stage).extend(read_plugins(field, diagnostics));
            } else if has_key("env") {
                document.env.extend(read_block_fields(field, diagnostics));
            } else if let Some(key) = strip_path_prefix(&field.key, "env") {
                document.env.push(Field { key: key.to_owned(), ..field });
            } else if tree.referenced_keys.contains(&field.key) {
                // The field defines a variable.
            } else if has_key("redis") {
                document.has_top_level_source = true;
                document.sources.push(Plugin::from_field(field, diagnostics));
            } else {
                let key = &field.key;
                let suggestion =
                    format_suggestion(key, Stage::ALL.map(Stage::as_str).into_iter().chain(["env", "Redis"]));
                let message =
                    format!("unknown section `{key}`: expected `env`, `source`, `transform` or `sink`{suggestion}");
                diagnostics.add_error(field.span, message);
            }
        }
        document
    }

    pub fn get_plugins(&self, stage: Stage) -> &[Plugin] {
        match stage {
            Stage::Source => &self.sources,
            Stage::Transform => &self.transforms,
            Stage::Sink => &self.sinks,
        }
    }

    pub fn get_plugins_mut(&mut self, stage: Stage) -> &mut Vec<Plugin> {
        match stage {
            Stage::Source => &mut self.sources,
            Stage::Transform => &mut self.transforms,
            Stage::Sink => &mut self.sinks,
        }
    }

    /// Reports each unresolved `${name}`, unless its option can resolve it later as a table placeholder or a column.
    pub fn check_unresolved_references(&self, diagnostics: &Diagnostics) {
        let plugins = Stage::ALL.into_iter().flat_map(|stage| self.get_plugins(stage));
        for field in self.env.iter().chain(plugins.flat_map(|plugin| &plugin.fields)) {
            check_node_references(field, &field.node, diagnostics);
        }
    }
}

/// Checks `node`, which is the value of `field` or an item of that value.
fn check_node_references(field: &Field, node: &Node, diagnostics: &Diagnostics) {
    match &node.value {
        Value::Null => {}
        Value::List(items) => {
            for item in items {
                check_node_references(field, item, diagnostics);
            }
        }
        Value::Object(children) => {
            for child in children {
                check_node_references(child, &child.node, diagnostics);
            }
        }
        Value::Text { text, unresolved_names } => {
            let is_option_in = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(&field.key));
            if unresolved_names.is_empty() || is_option_in(&COLUMN_TEMPLATE_OPTIONS) {
                return;
            }
            let accepts_table_placeholders = is_option_in(&TABLE_PLACEHOLDER_OPTIONS);
            let span = if options::is_secret(&field.key) { field.span } else { node.span };
            for name in unresolved_names {
                if !(accepts_table_placeholders && is_table_placeholder(name)) {
                    diagnostics.add_error(span, format_unresolved_reference(&field.key, text, name));
                }
            }
            if !accepts_table_placeholders {
                diagnostics.suppress_errors_at(node.span);
                diagnostics.suppress_errors_at(field.span);
            }
        }
    }
}

/// Returns the error message for an unresolved `${name}` in `text`, which is the value of `option`.
fn format_unresolved_reference(option: &str, text: &str, name: &str) -> String {
    if is_table_placeholder(name) {
        return format!("`${{{name}}}` is a table placeholder, which `{option}` does not accept");
    }
    // In a secret, an apparent reference may be part of the password. Its name is shown only if it is the whole value
    // or has the conventional form of an environment variable.
    let is_conventional_name = name.chars().all(|character| character.is_ascii_uppercase() || character == '_');
    let is_whole_value = text == format!("${{{name}}}");
    if options::is_secret(option) && !is_conventional_name && !is_whole_value {
        return format!("a variable in `{option}` is not set; write a literal `${{` as `\\u0024{{`");
    }
    format!("the variable `{name}` is not set; pass `-i {name}=…` or set it in the environment")
}

/// Returns the fields of `field`, whose value must be an object or null.
fn read_block_fields(field: Field, diagnostics: &Diagnostics) -> Vec<Field> {
    match field.node.value {
        Value::Object(fields) => fields,
        Value::Null => Vec::new(),
        Value::Text { .. } | Value::List(_) => {
            diagnostics.add_error(field.span, format!("`{0}` must be a block: `{0} {{ … }}`", field.key));
            Vec::new()
        }
    }
}

/// Reads the plugins of a stage: `{ Redis { … } }`, `[{ plugin_name = Redis, … }]`, or a combination of the two, as is
/// common in YAML and TOML.
fn read_plugins(section: Field, diagnostics: &Diagnostics) -> Vec<Plugin> {
    if matches!(section.node.value, Value::List(_)) {
        return expand_list(section).into_iter().flat_map(|item| read_plugins(item, diagnostics)).collect();
    }
    let mut fields = read_block_fields(section, diagnostics);
    if let Some(index) = fields.iter().position(|field| field.key.eq_ignore_ascii_case("plugin_name")) {
        let name = fields.remove(index).node;
        return vec![Plugin { name: name.as_text().unwrap_or_default().to_owned(), span: name.span, fields }];
    }
    if let Some(option) = fields.iter().find(|field| field.node.as_text().is_some()) {
        let message = format!(
            "`{}` is outside any plugin: put it in a block such as `Redis {{ … }}`, or add `plugin_name`",
            option.key
        );
        diagnostics.add_error(option.span, message);
        return Vec::new();
    }
    fields.into_iter().flat_map(expand_list).map(|field| Plugin::from_field(field, diagnostics)).collect()
}

/// Returns one field with the same key for each item of a list, or `field` itself if its value is not a list.
fn expand_list(field: Field) -> Vec<Field> {
    match field.node.value {
        Value::List(items) => {
            items.into_iter().map(|node| Field { key: field.key.clone(), span: field.span, node }).collect()
        }
        _ => vec![field],
    }
}
