//! Expands table placeholders such as `${table_name}`.

use super::template::{build_template, get_literal_text, parse_dollar_template};
use crate::format::{Template, TemplatePart};

pub const TABLE_PLACEHOLDERS: [&str; 8] = [
    "database_name",
    "schema_name",
    "table_name",
    "schema_full_name",
    "table_full_name",
    "primary_key",
    "unique_key",
    "field_names",
];

pub fn is_table_placeholder(name: &str) -> bool {
    TABLE_PLACEHOLDERS.contains(&name)
}

/// Splits the `name:default` between the braces of a reference. The default is optional.
pub fn split_name_and_default(expression: &str) -> (&str, Option<&str>) {
    match expression.split_once(':') {
        Some((name, default)) => (name.trim(), Some(default.trim())),
        None => (expression.trim(), None),
    }
}

/// The values of the table placeholders for one table.
#[derive(Clone, Default)]
pub struct PlaceholderValues {
    pub database_name: String,
    pub schema_name: String,
    pub table_name: String,
    pub primary_key: Vec<String>,
    pub unique_key: Vec<String>,
    pub field_names: Vec<String>,
}

impl PlaceholderValues {
    /// Returns the value of the placeholder `name`, or `None` if `name` is not a table placeholder.
    fn get_value(&self, name: &str) -> Option<String> {
        Some(match name {
            "database_name" => self.database_name.clone(),
            "schema_name" => self.schema_name.clone(),
            "table_name" => self.table_name.clone(),
            "schema_full_name" => join_qualified_name(&[&self.database_name, &self.schema_name]),
            "table_full_name" => join_qualified_name(&[&self.database_name, &self.schema_name, &self.table_name]),
            _ => self.get_column_list(name)?.join(","),
        })
    }

    /// Returns the column names of the placeholder `name`, or `None` if it is not a list of columns.
    fn get_column_list(&self, name: &str) -> Option<&[String]> {
        match name {
            "primary_key" => Some(&self.primary_key),
            "unique_key" => Some(&self.unique_key),
            "field_names" => Some(&self.field_names),
            _ => None,
        }
    }

    /// Expands the table placeholders in `text`. Any other `${name}` becomes a column reference.
    pub fn expand_template(&self, text: &str) -> Result<Template, String> {
        let mut parts = Vec::new();
        for part in parse_dollar_template(text).0 {
            parts.push(match part {
                TemplatePart::Literal(_) => part,
                TemplatePart::Column(expression) => self.expand_reference(&expression)?,
            });
        }
        Ok(build_template(parts))
    }

    fn expand_reference(&self, expression: &str) -> Result<TemplatePart, String> {
        let (name, default) = split_name_and_default(expression);
        match (self.get_value(name), default) {
            (None, _) => Ok(TemplatePart::Column(name.to_owned())),
            (Some(value), Some(default)) if value.is_empty() => Ok(TemplatePart::Literal(default.to_owned())),
            (Some(value), None) if value.is_empty() && self.get_column_list(name).is_some() => {
                Err(format!("uses `${{{name}}}`, but table `{}` has no such key", self.table_name))
            }
            (Some(value), _) => Ok(TemplatePart::Literal(value)),
        }
    }

    /// Expands the table placeholders in `text`. Fails on any other `${name}`.
    pub fn expand_text(&self, text: &str) -> Result<String, String> {
        get_literal_text(&self.expand_template(text)?)
            .ok_or_else(|| "accepts table placeholders, but no other `${name}`".to_owned())
    }

    /// Expands one item of a list of column names. An item such as `${primary_key}` expands to several names.
    pub fn expand_list_item(&self, text: &str) -> Result<Vec<String>, String> {
        if let Some(name) = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'))
            && let Some(columns) = self.get_column_list(name)
            && !columns.is_empty()
        {
            return Ok(columns.to_vec());
        }
        Ok(vec![self.expand_text(text)?])
    }
}

/// Joins the non-empty `segments` with dots.
fn join_qualified_name(segments: &[&str]) -> String {
    let segments: Vec<_> = segments.iter().copied().filter(|segment| !segment.is_empty()).collect();
    segments.join(".")
}
