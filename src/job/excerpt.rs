//! Selects the part of a source line that an error message may show.
//!
//! Any text in a job file may be a password: the value of a misspelled option, a comment, or another value on the same
//! line as the error. An excerpt therefore shows only the name or value that has the error.

use std::ops::Range;

use super::options;

const MAX_HIGHLIGHT_CHARS: usize = 80;
/// A longer unknown word at the start of a malformed line is not assumed to be a name.
const MAX_UNKNOWN_NAME_BYTES: usize = 40;
const MASK: &str = "***";

pub struct SourceLine<'a> {
    /// Starts at 1.
    pub number: usize,
    pub text: &'a str,
    /// The bytes of `text` that the error refers to.
    pub error_range: Range<usize>,
}

impl SourceLine<'_> {
    /// Returns whether the error may be in the rest of an unquoted secret that contains a comma, as in `auth=a,b=c`.
    pub fn continues_secret(&self) -> bool {
        let before_error = &self.text[..self.error_range.start];
        let before_word = before_error.trim_end_matches(|character: char| !character.is_whitespace());
        let Some(comma_index) = before_error[before_word.len()..].rfind(',') else { return false };
        let through_value = &before_error[..before_word.len() + comma_index];
        let search_start = before_word.trim_end().len().saturating_sub(1);
        through_value.match_indices(['=', ':']).filter(|&(index, _)| index >= search_start).any(|(index, _)| {
            let through_name = through_value[..index].trim_end();
            let name = &through_name[through_name.trim_end_matches(is_name_char).len()..];
            options::is_secret(name) && !through_value[index + 1..].trim_start().starts_with('"')
        })
    }
}

/// The redacted form of a [`SourceLine`].
pub struct Excerpt {
    pub prefix: String,
    /// The text that is underlined.
    pub highlight: String,
    /// Whether the line has more text after `highlight`.
    pub has_hidden_suffix: bool,
}

impl Excerpt {
    /// Shows the error range and, if that is a value, the option name before it.
    pub fn from_parsed_line(line: &SourceLine<'_>) -> Self {
        let before_error = &line.text[..line.error_range.start];
        let hidden = strip_trailing_option_name(before_error);
        let option_name = &before_error[hidden.len()..];
        let ellipsis = if hidden.trim().is_empty() { "" } else { "… " };
        let padding = " ".repeat(hidden.chars().count().saturating_sub(ellipsis.chars().count()));
        let highlight = mask_credentials(&line.text[line.error_range.clone()]);
        Self {
            prefix: format!("{padding}{ellipsis}{option_name}"),
            highlight: truncate_text(&highlight, MAX_HIGHLIGHT_CHARS),
            has_hidden_suffix: !line.text[line.error_range.end..].trim().is_empty(),
        }
    }

    /// Shows nothing of a line.
    pub fn create_masked() -> Self {
        Self { prefix: String::new(), highlight: MASK.to_owned(), has_hidden_suffix: false }
    }

    /// Shows the first name of a line with a syntax error, and the next word if that name is a known option that is
    /// not a secret.
    pub fn from_malformed_line(line: &SourceLine<'_>) -> Self {
        let content = line.text.trim_start();
        let after_name = content.trim_start_matches(is_name_char);
        let name = content[..content.len() - after_name.len()].trim_matches('"');
        // An unknown name needs a space before `=`, because `abc=def` may be the second line of a password.
        let is_option_name =
            options::is_known(name) || (after_name.starts_with(" =") && name.len() <= MAX_UNKNOWN_NAME_BYTES);
        if is_option_name && let Some(value) = after_name.trim_start().strip_prefix(['=', ':', '{']) {
            return Self::from_malformed_value(line, name, value.trim_start());
        }
        let is_punctuation = content.chars().all(|character| "{}[], ".contains(character));
        Self {
            prefix: line.text[..line.text.len() - content.len()].to_owned(),
            highlight: truncate_text(if is_punctuation { content } else { MASK }, MAX_HIGHLIGHT_CHARS),
            has_hidden_suffix: false,
        }
    }

    /// `value` is the suffix of `line` that follows the option `name` and its separator.
    fn from_malformed_value(line: &SourceLine<'_>, name: &str, value: &str) -> Self {
        let first_word = value.split_whitespace().next().unwrap_or_default();
        let is_public_option = options::is_known(name) && !options::is_secret(name);
        let may_contain_secret =
            first_word.contains(['=', ',', '{']) || first_word.contains("://") || value.contains('@');
        let is_shown = first_word.is_empty() || (is_public_option && !may_contain_secret);
        Self {
            prefix: line.text[..line.text.len() - value.len()].to_owned(),
            highlight: if is_shown { truncate_text(first_word, MAX_HIGHLIGHT_CHARS) } else { MASK.to_owned() },
            has_hidden_suffix: is_shown && value.trim_end().len() > first_word.len(),
        }
    }
}

fn is_name_char(character: char) -> bool {
    character.is_alphanumeric() || "_.-\"".contains(character)
}

/// Returns `text` without a final `name =` or `name:`.
fn strip_trailing_option_name(text: &str) -> &str {
    let Some(through_name) = text.trim_end().strip_suffix(['=', ':']) else { return text };
    // A quoted name has one pair of quotes. Any further quote belongs to the preceding value.
    let through_name = through_name.trim_end();
    let without_closing_quote = through_name.strip_suffix('"').unwrap_or(through_name);
    let before_name = without_closing_quote.trim_end_matches(|character| character != '"' && is_name_char(character));
    before_name.strip_suffix('"').unwrap_or(before_name)
}

/// Masks a URL or a `name=value` pair, either of which may contain a password. Of `user@host`, the host is kept.
fn mask_credentials(text: &str) -> String {
    match text.rsplit_once('@') {
        Some((_, host)) if !host.contains(['=', '?']) => format!("{MASK}@{host}"),
        None if !text.contains("://") && !text.contains('=') => text.to_owned(),
        _ => MASK.to_owned(),
    }
}

/// Returns at most `max_chars` characters of `text`, followed by an ellipsis if `text` is longer.
pub fn truncate_text(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
