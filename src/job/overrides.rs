//! Applies the `-i` and `--set` arguments. Their values may be passwords, so no message repeats a value.

use std::collections::HashMap;
use std::fmt;

use super::diagnostics::Diagnostics;
use super::document::{Document, Plugin, Stage};
use super::placeholder::is_table_placeholder;
use super::plugin::is_plugin_name;
use super::syntax::{Field, Node, Value, strip_path_prefix};

/// The unparsed command-line arguments that modify a job file.
#[derive(Clone, Default)]
pub struct Overrides {
    /// The value of each `-i`: one or more comma-separated `name=value` pairs.
    pub variables: Vec<String>,
    /// The value of each `--set`: `path=value`.
    pub options: Vec<String>,
}

/// Omits the fields, which may contain passwords.
impl fmt::Debug for Overrides {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Overrides").finish_non_exhaustive()
    }
}

impl Overrides {
    pub(super) fn parse_variables(&self, diagnostics: &Diagnostics) -> HashMap<String, String> {
        let report_error = |message: String| diagnostics.add_error(diagnostics.add_argument("-i"), message);
        let mut variables = HashMap::new();
        for text in self.variables.iter().flat_map(|argument| split_assignments(argument)) {
            match parse_assignment(text) {
                None => report_error("`-i` takes `name=value`".to_owned()),
                Some(Assignment { name, .. }) if is_table_placeholder(name) => {
                    report_error(format!("`{name}` is a table placeholder and cannot be a variable"));
                }
                Some(Assignment { name, value }) => {
                    variables.insert(name.to_owned(), value.to_owned());
                }
            }
        }
        variables
    }

    pub(super) fn apply_options(&self, document: &mut Document, diagnostics: &Diagnostics) {
        for text in &self.options {
            let Some(Assignment { name: path, value }) = parse_assignment(text) else {
                let message = "`--set` takes `path=value`, as in `source.Redis.port=6380`";
                diagnostics.add_error(diagnostics.add_argument("--set"), message);
                continue;
            };
            let span = diagnostics.add_argument(&format!("--set {path}"));
            if let Err(message) = set_in_document(document, path, &Node::from_text(value, span)) {
                diagnostics.add_error(span, message);
            }
        }
    }
}

struct Assignment<'a> {
    name: &'a str,
    value: &'a str,
}

/// Parses `name=value`, and removes one pair of double quotes around a value that has no other double quote.
fn parse_assignment(text: &str) -> Option<Assignment<'_>> {
    let (name, value) = text.split_once('=')?;
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|character| character.is_alphanumeric() || "_.-".contains(character)) {
        return None;
    }
    let unquoted = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    Some(Assignment { name, value: unquoted.filter(|unquoted| !unquoted.contains('"')).unwrap_or(value) })
}

/// Splits `argument` at each comma that is outside quotes and brackets and is followed by another assignment.
fn split_assignments(argument: &str) -> Vec<&str> {
    let mut assignments = Vec::new();
    let mut start = 0;
    let mut bracket_depth = 0_usize;
    let mut is_in_quotes = false;
    for (offset, character) in argument.char_indices() {
        match character {
            '"' => is_in_quotes = !is_in_quotes,
            _ if is_in_quotes => {}
            '[' | '{' => bracket_depth += 1,
            ']' | '}' => bracket_depth = bracket_depth.saturating_sub(1),
            ',' if bracket_depth == 0 && parse_assignment(&argument[offset + 1..]).is_some() => {
                assignments.push(&argument[start..offset]);
                start = offset + 1;
            }
            _ => {}
        }
    }
    assignments.push(&argument[start..]);
    assignments
}

/// Splits `path` into its first segment and the rest, which may be empty.
fn split_first_segment(path: &str) -> (&str, &str) {
    path.split_once('.').unwrap_or((path, ""))
}

/// Splits `path` into a leading numeric index and the rest.
fn split_leading_index(path: &str) -> Option<(usize, &str)> {
    let (index, rest) = split_first_segment(path);
    Some((index.parse().ok()?, rest))
}

fn set_in_document(document: &mut Document, path: &str, value: &Node) -> Result<(), String> {
    if let Some(option_path) = strip_path_prefix(path, "env") {
        return set_in_fields(&mut document.env, option_path, value);
    }
    for stage in Stage::ALL {
        if let Some(plugin_path) = strip_path_prefix(path, stage.as_str()) {
            return set_in_stage(document, stage, plugin_path, value);
        }
    }
    if document.has_top_level_source && strip_path_prefix(path, "redis").is_some() {
        return set_in_stage(document, Stage::Source, path, value);
    }
    Err("the path must start with `env.`, `source.`, `transform.` or `sink.`".to_owned())
}

/// Sets `[plugin name.][index.]option` in one plugin of `stage`. If the stage is empty, the named plugin is added.
fn set_in_stage(document: &mut Document, stage: Stage, path: &str, value: &Node) -> Result<(), String> {
    let plugins = document.get_plugins_mut(stage);
    let (first_segment, after_first_segment) = split_first_segment(path);
    let has_plugin_name = is_plugin_name(first_segment);
    if has_plugin_name && plugins.is_empty() {
        plugins.push(Plugin { name: first_segment.to_owned(), span: value.span, fields: Vec::new() });
    }
    let path = if has_plugin_name { after_first_segment } else { path };
    let mut candidates: Vec<_> =
        plugins.iter_mut().filter(|plugin| !has_plugin_name || plugin.has_name(first_segment)).collect();
    let (index, option_path) = match split_leading_index(path) {
        Some(index_and_rest) => index_and_rest,
        None if candidates.len() <= 1 => (0, path),
        None => {
            return Err(format!("the path matches several {stage}s; add a zero-based index, as in `{stage}.0.{path}`"));
        }
    };
    let Some(plugin) = candidates.get_mut(index) else {
        return Err(format!("the job has no such {stage}"));
    };
    if option_path.is_empty() {
        return Err("the path must end in an option name".to_owned());
    }
    set_in_fields(&mut plugin.fields, option_path, value)
}

/// Follows `path` through the existing blocks and lists. Any remainder is added as a field with a dotted key.
fn set_in_fields(fields: &mut Vec<Field>, path: &str, value: &Node) -> Result<(), String> {
    let is_value_object = matches!(value.parse_embedded().value, Value::Object(_));
    let mut is_applied = false;
    for field in fields.iter_mut() {
        let canonical_key = if field.key == "table_list" { "tables_configs" } else { &field.key };
        let remaining_path = strip_path_prefix(path, &field.key).or_else(|| strip_path_prefix(path, canonical_key));
        match (remaining_path, &field.node.value) {
            (Some(remaining_path), Value::Object(_) | Value::List(_)) => {
                set_in_node(&mut field.node, remaining_path, value)?;
            }
            // A scalar does not replace an object, because `topic { … }` and `topic = …` can both be present.
            (None, old_value) if field.key == path && (is_value_object || !matches!(old_value, Value::Object(_))) => {
                field.span = value.span;
                field.node = value.clone();
            }
            _ => continue,
        }
        is_applied = true;
    }
    if !is_applied {
        fields.push(Field { key: path.to_owned(), span: value.span, node: value.clone() });
    }
    Ok(())
}

fn set_in_node(node: &mut Node, path: &str, value: &Node) -> Result<(), String> {
    if path.is_empty() {
        *node = value.parse_embedded();
        return Ok(());
    }
    match &mut node.value {
        Value::Object(fields) => set_in_fields(fields, path, value),
        Value::List(items) => match split_leading_index(path) {
            Some((index, remaining_path)) if index < items.len() => {
                set_in_node(&mut items[index], remaining_path, value)
            }
            _ => Err(format!("the path must select one of the list's {} items by zero-based index", items.len())),
        },
        Value::Null | Value::Text { .. } => Err("the path continues past a scalar value".to_owned()),
    }
}
