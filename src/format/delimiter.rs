//! The delimiters of delimited text, shared by its parser and its writer.

use super::error::SpecError;

/// SeaTunnel's separators, indexed by nesting level. `field_delimiter` replaces the first one.
const SEPARATORS: [u8; 7] = [1, 2, 3, 4, 5, 6, 7];

/// The number of nesting levels available to a column. An array or a row uses one, and a map of scalars uses two.
pub const MAX_TEXT_DEPTH: usize = SEPARATORS.len() - 1;

pub fn get_separator(level: u8) -> &'static [u8] {
    std::slice::from_ref(&SEPARATORS[usize::from(level)])
}

/// Returns the offset of the first occurrence of `delimiter` in `text`.
#[inline(always)]
pub fn find_delimiter(delimiter: &[u8], text: &[u8]) -> Option<usize> {
    let mut offset = 0;
    loop {
        offset += memchr::memchr(delimiter[0], &text[offset..])?;
        if delimiter.len() == 1 || text[offset..].starts_with(delimiter) {
            return Some(offset);
        }
        offset += 1;
    }
}

pub fn validate_delimiter(delimiter: &str) -> Result<(), SpecError> {
    if delimiter.is_empty() || delimiter.contains('"') {
        return Err(SpecError::new("field_delimiter", "it cannot be empty or contain the quote character `\"`"));
    }
    Ok(())
}
