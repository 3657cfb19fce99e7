//! Parses TOML. Decimal numbers keep their source text.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

use super::limits::check_depth;
use super::raw::{RawField, RawNode, RawValue};
use crate::job::diagnostics::{Span, SyntaxError};

pub fn parse_document(text: &str, file_span: Span) -> Result<RawNode, SyntaxError> {
    let table = DeTable::parse(text).map_err(|error| {
        let span = build_span(file_span, error.span().unwrap_or_default());
        SyntaxError::new(span, format!("not valid TOML: {}", error.message()))
    })?;
    convert_value(&DeValue::Table(table.into_inner()), file_span, 0)
}

/// Returns the span of `range` in the file that `base` belongs to.
fn build_span(base: Span, range: Range<usize>) -> Span {
    Span { start: range.start, end: range.end, ..base }
}

fn convert_value(toml_value: &DeValue<'_>, mut span: Span, depth: usize) -> Result<RawNode, SyntaxError> {
    check_depth(depth, span)?;
    if toml_value.is_array() || toml_value.is_table() {
        span.end = span.end.min(span.start + 1);
    }
    let value = match toml_value {
        DeValue::String(text) => RawValue::from_string(text, span),
        DeValue::Integer(integer) if integer.radix() == 10 => RawValue::Text(integer.as_str().to_owned()),
        DeValue::Integer(integer) => match i64::from_str_radix(integer.as_str(), integer.radix()) {
            Ok(number) => RawValue::Text(number.to_string()),
            Err(_) => return Err(SyntaxError::new(span, "this integer exceeds the signed 64-bit range")),
        },
        DeValue::Float(float) => RawValue::Text(float.as_str().to_owned()),
        DeValue::Boolean(boolean) => RawValue::Text(boolean.to_string()),
        DeValue::Datetime(datetime) => RawValue::Text(datetime.to_string()),
        DeValue::Array(array) => {
            let mut items = Vec::new();
            for item in array.iter() {
                items.push(convert_value(item.get_ref(), build_span(span, item.span()), depth + 1)?);
            }
            RawValue::List(items)
        }
        DeValue::Table(table) => {
            let mut fields = Vec::new();
            for (key, item) in table {
                let node = convert_value(item.get_ref(), build_span(span, item.span()), depth + 1)?;
                fields.push(RawField::new(key.get_ref().to_string(), build_span(span, key.span()), node));
            }
            RawValue::Object(fields)
        }
    };
    Ok(RawNode { value, span })
}
