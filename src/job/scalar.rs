//! Parses the text of scalar options. Each error is the predicate of a sentence whose subject is the option name.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use crate::row::format_suggestion;

const MIN_DURATION: Duration = Duration::from_millis(1);
const MAX_DURATION: Duration = Duration::from_hours(365 * 24);

pub fn parse_integer<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let text = text.trim();
    // Programs that generate JSON may write 3 as `3.0`.
    let digits = text.strip_suffix(".0").unwrap_or(text);
    match digits.parse() {
        Ok(integer) if range.contains(&integer) => Ok(integer),
        _ => Err(format!("must be an integer from {} to {}", range.start(), range.end())),
    }
}

pub fn parse_bool(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("must be `true` or `false`".to_owned()),
    }
}

/// Returns the value that `choices` pairs with `text`. The comparison ignores ASCII case and treats `-` as `_`.
pub fn parse_choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let text = text.trim().replace('-', "_");
    if let Some((_, value)) = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text)) {
        return Ok(*value);
    }
    let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
    let suggestion = format_suggestion(&text, names.iter().copied());
    Err(format!("must be one of `{}`{suggestion}", names.join("`, `")))
}

/// Parses a duration. As in HOCON, a number without a unit is in milliseconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let duration = match text.parse() {
        Ok(milliseconds) => Some(Duration::from_millis(milliseconds)),
        Err(_) => parse_duration_with_unit(&text),
    };
    duration
        .filter(|duration| (MIN_DURATION..=MAX_DURATION).contains(duration))
        .ok_or_else(|| "must be a duration from 1 ms to 365 days, such as `500ms`, `30s` or `5m`".to_owned())
}

fn parse_duration_with_unit(text: &str) -> Option<Duration> {
    let span: jiff::Span = text.parse().ok()?;
    let signed_duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    signed_duration.try_into().ok()
}
