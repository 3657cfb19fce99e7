//! Selects the parser for a file and loads the files that it includes.

use std::cell::Cell;
use std::io::ErrorKind;
use std::path::Path;
use std::rc::Rc;

use super::file::FileAccess;
use super::hocon::{self, DuplicateKeys, Include};
use super::limits::{MAX_DEPTH, MAX_FILE_COUNT, MAX_INPUT_BYTES, format_input_size_error};
use super::raw::{RawField, RawNode, RawValue};
use super::{toml, yaml};
use crate::job::diagnostics::{Diagnostics, SyntaxError};

/// The syntax of a job file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Hocon,
    Json,
    Yaml,
    Toml,
}

impl Syntax {
    /// Selects the syntax by the extension of `path`: `.json`, `.yaml`, `.yml`, `.toml`, and HOCON for any other.
    pub fn from_path(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("json") => Self::Json,
            Some("yaml" | "yml") => Self::Yaml,
            Some("toml") => Self::Toml,
            _ => Self::Hocon,
        }
    }
}

/// Parses the files of one job and enforces the limits on their total size and number.
pub struct Reader<'a> {
    diagnostics: &'a Diagnostics,
    file_access: FileAccess,
    total_bytes: Cell<usize>,
    file_count: Cell<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(diagnostics: &'a Diagnostics, file_access: FileAccess) -> Self {
        Self { diagnostics, file_access, total_bytes: Cell::new(0), file_count: Cell::new(0) }
    }

    /// Parses `text`, the content of the job file at `path`. Includes are resolved relative to `path`.
    pub fn parse_root_file(&self, path: &Path, text: &str, syntax: Syntax) -> Result<RawNode, SyntaxError> {
        self.parse_file(path, text, syntax, 0)
    }

    fn parse_file(&self, path: &Path, text: &str, syntax: Syntax, depth: usize) -> Result<RawNode, SyntaxError> {
        let text: Rc<str> = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").into();
        let file_span = self.diagnostics.add_file(&path.display().to_string(), text.clone());
        self.total_bytes.update(|total| total + text.len());
        self.file_count.update(|count| count + 1);
        if self.total_bytes.get() > MAX_INPUT_BYTES {
            return Err(SyntaxError::new(file_span, format!("cannot read the job: {}", format_input_size_error())));
        }
        if self.file_count.get() > MAX_FILE_COUNT {
            let message = format!("the job and its includes exceed the limit of {MAX_FILE_COUNT} files");
            return Err(SyntaxError::new(file_span, message));
        }
        let load_include = |include: &Include| self.load_include(path, include);
        match syntax {
            Syntax::Hocon => hocon::parse_document(&text, file_span, DuplicateKeys::Allow, &load_include, depth),
            Syntax::Json => hocon::parse_document(&text, file_span, DuplicateKeys::Reject, &load_include, depth),
            Syntax::Yaml => yaml::parse_document(&text, file_span),
            Syntax::Toml => toml::parse_document(&text, file_span),
        }
    }

    /// Returns the top-level fields of the file that `include` refers to.
    fn load_include(&self, including_path: &Path, include: &Include) -> Result<Vec<RawField>, SyntaxError> {
        let span = include.span;
        let mut path = including_path.with_file_name("").join(&include.path);
        if path.extension().is_none() && !self.file_access.is_file(&path) {
            path.set_extension("conf");
        }
        if include.depth >= MAX_DEPTH {
            return Err(SyntaxError::new(span, "includes are nested too deeply; does a file include itself?"));
        }
        let text = match self.file_access.read_text(&path) {
            Ok(text) => text,
            Err(error) if error.kind() == ErrorKind::NotFound && !include.is_required => {
                let message = format!("{} does not exist, so nothing is included", path.display());
                self.diagnostics.add_warning(span, message);
                return Ok(Vec::new());
            }
            Err(error) => return Err(SyntaxError::new(span, format!("cannot include {}: {error}", path.display()))),
        };
        match self.parse_file(&path, &text, Syntax::from_path(&path), include.depth + 1)?.value {
            RawValue::Object(fields) => Ok(fields),
            _ => Err(SyntaxError::new(span, "an included file must contain a block of options")),
        }
    }
}
