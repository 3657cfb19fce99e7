//! Collects the errors and warnings of a job file and renders each with its location.
//!
//! Any text in a job file may be a password, so messages do not repeat values, and [`super::excerpt`] redacts the
//! source line that is shown with a message.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use super::excerpt::{Excerpt, SourceLine, truncate_text};
use crate::error::{Cause, Error};

const MAX_ERROR_COUNT: usize = 20;
const MAX_WARNING_COUNT: usize = 100;
const MAX_MESSAGE_CHARS: usize = 600;

const DIVIDED_SECRET: &str = "the text after a comma on this line is not a valid option; if it is part of a password, \
                              put the whole value in double quotes";
/// The characters that web pages and word processors insert, and that an editor shows as a space or not at all.
const UNUSUAL_SPACES: [(char, &str); 7] = [
    ('\u{a0}', "no-break space"),
    ('\u{2007}', "figure space"),
    ('\u{200b}', "zero-width space"),
    ('\u{202f}', "narrow no-break space"),
    ('\u{2060}', "word joiner"),
    ('\u{3000}', "ideographic space"),
    ('\u{feff}', "zero-width no-break space"),
];

/// The errors of a job file. Its `Display` output is safe for a terminal and contains no secrets.
#[derive(Debug)]
pub struct JobError {
    /// One rendered message for each error, in file order.
    pub diagnostics: Vec<String>,
}

impl fmt::Display for JobError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.diagnostics.join("\n\n"))
    }
}

impl std::error::Error for JobError {}

impl From<JobError> for Error {
    fn from(error: JobError) -> Self {
        Self::usage(error.to_string()).with_cause(Cause::InvalidJob)
    }
}

/// A byte range in a file or a command-line argument. The span of a list or an object covers only its opening bracket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// Identifies the file or argument. Assigned by [`Diagnostics::add_file`] and [`Diagnostics::add_argument`].
    pub origin_index: usize,
    pub start: usize,
    pub end: usize,
}

/// An error that aborts the parsing of a file.
#[derive(Debug)]
pub struct SyntaxError {
    pub span: Span,
    pub message: String,
}

impl SyntaxError {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { span, message: message.into() }
    }
}

/// A file or a command-line argument. The `text` of an argument is empty.
struct Origin {
    name: String,
    text: Rc<str>,
}

impl Origin {
    /// Returns the line that contains the start of `span`, or `None` if `span` refers to the whole origin.
    fn find_line(&self, span: Span) -> Option<SourceLine<'_>> {
        if span.end == 0 || self.text.is_empty() {
            return None;
        }
        let error_start = self.text.floor_char_boundary(span.start);
        let line_start = self.text[..error_start].rfind('\n').map_or(0, |newline| newline + 1);
        let text = self.text[line_start..].split('\n').next()?;
        let error_end_in_line = text.ceil_char_boundary(span.end.max(error_start) - line_start);
        Some(SourceLine {
            number: self.text[..line_start].matches('\n').count() + 1,
            text,
            error_range: error_start - line_start..error_end_in_line,
        })
    }

    /// Names an unusual space in the line `line_number` or the one before it, where a YAML error may have its cause.
    fn describe_unusual_space(&self, line_number: usize) -> Option<String> {
        let lines = self.text.split('\n').zip(1..=line_number).skip(line_number.saturating_sub(2));
        let find_space = |(text, number): (&str, usize)| {
            let (space, name) = UNUSUAL_SPACES.iter().find(|(space, _)| text.contains(*space))?;
            Some(format!("; line {number} contains U+{:04X} ({name}), which may be the cause", u32::from(*space)))
        };
        lines.filter_map(find_space).last()
    }
}

#[derive(PartialEq)]
struct Diagnostic {
    span: Span,
    message: String,
}

/// The errors and warnings of one job. Duplicates are discarded.
#[derive(Default)]
pub struct Diagnostics {
    origins: RefCell<Vec<Origin>>,
    /// Holds up to one more than [`MAX_ERROR_COUNT`], to record that the limit was exceeded.
    errors: RefCell<Vec<Diagnostic>>,
    warnings: RefCell<Vec<Diagnostic>>,
    suppressed_spans: RefCell<Vec<Span>>,
}

impl Diagnostics {
    /// Registers a file and returns the span that refers to the whole of it.
    pub fn add_file(&self, name: &str, text: Rc<str>) -> Span {
        let mut origins = self.origins.borrow_mut();
        origins.push(Origin { name: escape_unprintable(name), text });
        Span { origin_index: origins.len() - 1, start: 0, end: 0 }
    }

    /// Registers a command-line argument, of which only `name` is ever shown, and returns its span.
    pub fn add_argument(&self, name: &str) -> Span {
        self.add_file(name, "".into())
    }

    pub fn add_error(&self, span: Span, message: impl Into<String>) {
        if self.is_full() || self.suppressed_spans.borrow().contains(&span) {
            return;
        }
        let error = Diagnostic { span, message: message.into() };
        let mut errors = self.errors.borrow_mut();
        if !errors.contains(&error) {
            errors.push(error);
        }
    }

    /// Discards later errors at `span`, because they would be consequences of an error that is already reported.
    pub fn suppress_errors_at(&self, span: Span) {
        if !self.is_full() {
            self.suppressed_spans.borrow_mut().push(span);
        }
    }

    pub fn add_warning(&self, span: Span, message: impl Into<String>) {
        let warning = Diagnostic { span, message: message.into() };
        let mut warnings = self.warnings.borrow_mut();
        if warnings.len() < MAX_WARNING_COUNT && !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    /// Returns whether the error limit is exceeded, so that further errors are discarded.
    pub fn is_full(&self) -> bool {
        self.error_count() > MAX_ERROR_COUNT
    }

    pub fn error_count(&self) -> usize {
        self.errors.borrow().len()
    }

    /// Returns one line of the form `file:line: message` for each warning.
    pub fn render_warnings(&self) -> Vec<String> {
        let origins = self.origins.borrow();
        let render_warning = |warning: &Diagnostic| {
            let origin = &origins[warning.span.origin_index];
            let message = escape_unprintable(&warning.message);
            match origin.find_line(warning.span) {
                Some(line) if line.continues_secret() => format!("{}:{}: {DIVIDED_SECRET}", origin.name, line.number),
                Some(line) => format!("{}:{}: {message}", origin.name, line.number),
                None => format!("{}: {message}", origin.name),
            }
        };
        self.warnings.borrow().iter().map(render_warning).collect()
    }

    /// Removes the collected errors and renders them in file order.
    pub fn take_errors(&self) -> JobError {
        let is_truncated = self.is_full();
        let mut errors = self.errors.take();
        errors.truncate(MAX_ERROR_COUNT);
        errors.sort_by_key(|error| (error.span.origin_index, error.span.start));
        let mut diagnostics = Vec::new();
        for error in &errors {
            diagnostics.push(self.render_error(error.span, &error.message, Excerpt::from_parsed_line));
        }
        if is_truncated {
            diagnostics.push(format!("error: too many errors; only the first {MAX_ERROR_COUNT} are shown"));
        }
        JobError { diagnostics }
    }

    /// Renders `error` alone, without the collected errors.
    pub fn render_syntax_error(&self, error: &SyntaxError) -> JobError {
        JobError { diagnostics: vec![self.render_error(error.span, &error.message, Excerpt::from_malformed_line)] }
    }

    fn render_error(&self, span: Span, message: &str, build_excerpt: fn(&SourceLine<'_>) -> Excerpt) -> String {
        let origin = &self.origins.borrow()[span.origin_index];
        let message = escape_unprintable(&truncate_text(message, MAX_MESSAGE_CHARS));
        let Some(line) = origin.find_line(span) else {
            return format!("error: {message}\n --> {}", origin.name);
        };
        let (excerpt, mut message) = if line.continues_secret() {
            (Excerpt::create_masked(), DIVIDED_SECRET.to_owned())
        } else {
            (build_excerpt(&line), message)
        };
        message.extend(origin.describe_unusual_space(line.number));
        let prefix = escape_unprintable(&excerpt.prefix.replace('\t', " "));
        let highlight = escape_unprintable(&excerpt.highlight);
        let ellipsis = if excerpt.has_hidden_suffix { " …" } else { "" };
        let text = format!("{prefix}{highlight}{ellipsis}");
        let snippet = Snippet::source(&text)
            .line_start(line.number)
            .path(&origin.name)
            .annotation(AnnotationKind::Primary.span(prefix.len()..prefix.len() + highlight.len()));
        Renderer::plain().render(&[Level::ERROR.primary_title(&message).element(snippet)])
    }
}

/// Escapes the control characters and invisible characters in `text`. Quotes and backslashes are not escaped.
fn escape_unprintable(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if matches!(character, '"' | '\'' | '\\') {
            escaped.push(character);
        } else {
            escaped.extend(character.escape_debug());
        }
    }
    escaped
}
