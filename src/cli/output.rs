//! What a command prints, and its exit status.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stdin};

use serde::Serialize;

use crate::error::{Error, ErrorKind, Result};
use crate::telemetry::stderr;

/// The discriminant is the exit code.
#[derive(Clone, Copy, PartialEq)]
pub enum ExitStatus {
    Success = 0,
    /// The command failed, or found a problem or a difference.
    Failure = 1,
    Usage = 2,
    /// The command succeeded, but bad rows remain.
    BadRows = 3,
    /// SIGINT stopped a batch job.
    Interrupted = 130,
    /// SIGTERM stopped a batch job.
    Terminated = 143,
}

/// Writes `text` and a line break to standard output. A closed pipe is ignored, so that it changes neither what a
/// command does nor its exit status.
pub fn print_stdout(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}").map_err(Error::from_stdout) {
        Err(error) if error.kind == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    print_stdout(serde_json::to_string(report).expect("a report is serializable"))
}

pub fn print_report(report: &(impl Serialize + Display), is_json: bool) -> Result<()> {
    if is_json { print_json(report) } else { print_stdout(report) }
}

/// Writes `message` and a line break to standard error.
pub fn print_stderr(message: impl Display) {
    stderr::write_text(format!("{message}\n").into_bytes());
}

/// Asks `question` on standard error. Returns false if standard input is not a terminal.
pub fn prompt_for_confirmation(question: &str) -> bool {
    if !stdin().is_terminal() {
        return false;
    }
    print_stderr(format_args!("{question} [y/N]"));
    let mut answer = String::new();
    stdin().read_line(&mut answer).is_ok() && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}
