//! The path of a nested field, as in `items[0].sku`.

use std::fmt;
use std::str::FromStr;

const INVALID_PATH: &str =
    r#"must be a path such as "customer.id" or "items[0].sku"; write a name with a dot as ['a.b']"#;

/// A non-empty sequence of segments.
#[derive(Clone, Debug, PartialEq)]
pub struct FieldPath(Vec<PathSegment>);

#[derive(Clone, Debug, PartialEq)]
pub enum PathSegment {
    Name(String),
    /// A zero-based index into an array.
    Index(usize),
}

impl FieldPath {
    pub fn segments(&self) -> &[PathSegment] {
        &self.0
    }

    /// Returns the first segment, unless it is an index.
    pub fn get_first_name(&self) -> Option<&str> {
        match &self.0[0] {
            PathSegment::Name(name) => Some(name),
            PathSegment::Index(_) => None,
        }
    }
}

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut segments = Vec::new();
        // `$.` is the root in JSONPath.
        let mut rest = text.strip_prefix("$.").unwrap_or(text);
        while segments.is_empty() || !rest.is_empty() {
            let (segment, next) = split_segment(rest, segments.is_empty()).ok_or(INVALID_PATH)?;
            segments.push(segment);
            rest = next;
        }
        Ok(Self(segments))
    }
}

fn split_segment(text: &str, is_first: bool) -> Option<(PathSegment, &str)> {
    if let Some(quoted) = text.strip_prefix("['") {
        let (name, rest) = quoted.split_once("']")?;
        return Some((PathSegment::Name(name.to_owned()), rest));
    }
    if let Some(bracketed) = text.strip_prefix('[') {
        let (digits, rest) = bracketed.split_once(']')?;
        return Some((PathSegment::Index(digits.parse().ok()?), rest));
    }
    let text = if is_first { text } else { text.strip_prefix('.')? };
    let (name, rest) = text.split_at(text.find(['.', '[', ']']).unwrap_or(text.len()));
    (!name.is_empty()).then(|| (PathSegment::Name(name.to_owned()), rest))
}

/// The text is an input of the definition hash.
impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, segment) in self.0.iter().enumerate() {
            match segment {
                PathSegment::Index(index) => write!(f, "[{index}]")?,
                PathSegment::Name(name) if name.is_empty() || name == "$" || name.contains(['.', '[', ']']) => {
                    write!(f, "['{name}']")?;
                }
                PathSegment::Name(name) => write!(f, "{}{name}", if position == 0 { "" } else { "." })?,
            }
        }
        Ok(())
    }
}
