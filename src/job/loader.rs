//! The entry points that load a job from a file or from text.

use std::collections::HashMap;
use std::path::Path;

use super::block::LoadContext;
use super::diagnostics::{Diagnostics, JobError};
use super::document::Document;
use super::model::Job;
use super::overrides::Overrides;
use super::pipeline::build_job;
use super::syntax::{FileAccess, Reader, Syntax, Variables, resolve_references};

/// The file name in the error messages of a job that is loaded from text.
const IN_MEMORY_FILE_NAME: &str = "job";

/// Loads the job file at `path`, in the syntax that [`Syntax::from_path`] selects.
pub fn load_job(path: &Path, overrides: &Overrides) -> Result<Job, JobError> {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("sql")) {
        let message = "SeaTunnel's SQL job syntax is not supported; use HOCON, JSON, YAML or TOML";
        return Err(build_file_error(path, message));
    }
    match FileAccess::Enabled.read_text(path) {
        Ok(text) => Loader::for_process().load_text(path, &text, Syntax::from_path(path), overrides),
        Err(error) => Err(build_file_error(path, &format!("cannot read the job file: {error}"))),
    }
}

/// Loads a job from HOCON text. Relative paths are resolved against the working directory.
pub fn parse_job(text: &str, overrides: &Overrides) -> Result<Job, JobError> {
    Loader::for_process().load_text(Path::new(IN_MEMORY_FILE_NAME), text, Syntax::Hocon, overrides)
}

/// Loads a job from text, without access to environment variables or to the files that the job refers to.
///
/// Only `overrides` and `text` define variables. The path in an `include`, in `schema_file` or in a `tls.*` option is
/// treated as nonexistent. A `time_zone` is still looked up in the system's time zone database.
pub fn parse_isolated_job(text: &str, syntax: Syntax, overrides: &Overrides) -> Result<Job, JobError> {
    let loader = Loader { environment: HashMap::new(), file_access: FileAccess::Disabled };
    loader.load_text(Path::new(IN_MEMORY_FILE_NAME), text, syntax, overrides)
}

fn build_file_error(path: &Path, message: &str) -> JobError {
    // The user may have passed a URL instead of a path, so everything up to an `@` is hidden as a possible password.
    let path = path.display().to_string();
    let safe_name = path.rsplit('@').next().unwrap_or_default();
    let diagnostics = Diagnostics::default();
    diagnostics.add_error(diagnostics.add_argument(safe_name), message);
    diagnostics.take_errors()
}

/// What a job can read in addition to its own text.
struct Loader {
    environment: HashMap<String, String>,
    file_access: FileAccess,
}

impl Loader {
    /// Uses the file system and the environment variables of this process that are valid UTF-8.
    fn for_process() -> Self {
        let environment =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self { environment: environment.collect(), file_access: FileAccess::Enabled }
    }

    fn load_text(self, path: &Path, text: &str, syntax: Syntax, overrides: &Overrides) -> Result<Job, JobError> {
        let diagnostics = Diagnostics::default();
        let variables =
            Variables { command_line: overrides.parse_variables(&diagnostics), environment: self.environment };
        let tree = Reader::new(&diagnostics, self.file_access)
            .parse_root_file(path, text, syntax)
            .and_then(|raw| resolve_references(&raw, &variables))
            .map_err(|error| diagnostics.render_syntax_error(&error))?;
        let mut document = Document::new(tree, &diagnostics);
        overrides.apply_options(&mut document, &diagnostics);
        document.check_unresolved_references(&diagnostics);
        let context = LoadContext {
            diagnostics: &diagnostics,
            base_directory: path.parent().unwrap_or(Path::new("")),
            file_access: self.file_access,
        };
        match build_job(context, document) {
            Some(job) if diagnostics.error_count() == 0 => Ok(job),
            _ => Err(diagnostics.take_errors()),
        }
    }
}
