//! Parses and renders templates: strings that contain column references, such as `user:{id}` or `shop.${kind}`.

use crate::format::{Template, TemplatePart};

/// Parses `text`, in which `${name}` is a column reference.
pub fn parse_dollar_template(mut text: &str) -> Template {
    let mut parts = Vec::new();
    while let Some((before, after)) = text.split_once("${")
        && let Some((name, rest)) = after.split_once('}')
    {
        parts.push(TemplatePart::Literal(before.to_owned()));
        parts.push(TemplatePart::Column(name.to_owned()));
        text = rest;
    }
    parts.push(TemplatePart::Literal(text.to_owned()));
    build_template(parts)
}

/// Parses `text`, in which `{name}` is a column reference. In `{{name}}`, the outer braces are literal: they form a
/// Redis Cluster hash tag.
pub fn parse_brace_template(mut text: &str) -> Template {
    let mut parts = Vec::new();
    while let Some((before, after)) = text.split_once('{')
        && let Some((content, rest)) = after.split_once('}')
    {
        let name = content.trim_start_matches('{');
        let outer_braces = &content[..content.len() - name.len()];
        parts.push(TemplatePart::Literal(format!("{before}{outer_braces}")));
        parts.push(TemplatePart::Column(name.to_owned()));
        text = rest;
    }
    parts.push(TemplatePart::Literal(text.to_owned()));
    build_template(parts)
}

/// Builds a template from `parts`, removing empty literals and merging adjacent ones.
pub fn build_template(parts: impl IntoIterator<Item = TemplatePart>) -> Template {
    let mut merged = Vec::new();
    for part in parts {
        match (merged.last_mut(), part) {
            (_, TemplatePart::Literal(text)) if text.is_empty() => {}
            (Some(TemplatePart::Literal(previous)), TemplatePart::Literal(text)) => previous.push_str(&text),
            (_, part) => merged.push(part),
        }
    }
    Template(merged)
}

/// Returns the text of `template`, or `None` if it refers to a column.
pub fn get_literal_text(template: &Template) -> Option<String> {
    let mut text = String::new();
    for part in &template.0 {
        match part {
            TemplatePart::Literal(literal) => text.push_str(literal),
            TemplatePart::Column(_) => return None,
        }
    }
    Some(text)
}

/// Concatenates the results of `render_literal` for each literal and of `render_column` for each column name.
pub fn render_template(
    template: &Template,
    render_literal: impl Fn(&str) -> String,
    render_column: impl Fn(&str) -> String,
) -> String {
    let render_part = |part: &TemplatePart| match part {
        TemplatePart::Literal(literal) => render_literal(literal),
        TemplatePart::Column(name) => render_column(name),
    };
    template.0.iter().map(render_part).collect()
}
