//! The error type of the whole crate. Code branches on its kind and its cause; its message is only for the operator.

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: Option<Cause>,
    message: String,
}

/// Determines whether the operation is retried, and the exit code if it is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A server does not respond. It is retried only after a first successful connection, since before that the
    /// address is probably wrong.
    Unavailable,
    /// A server responds, but is not ready or has changed. It is always retried.
    Transient,
    /// A retry cannot succeed without an operator's action.
    Fatal,
    /// The command line, the settings or the job file is invalid.
    Usage,
    /// The reader of standard output has exited, as `head` does.
    BrokenPipe,
}

/// A specific failure that some caller handles differently from others of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The job file is invalid. The message is a complete diagnostic, with its own headings.
    InvalidJob,
    /// Kafka rejected the name of a topic.
    InvalidTopic,
    /// The state topic has been given more partitions, which the next attempt finds.
    PartitionsAdded,
    /// A transactional producer needs other size limits. The next attempt has them, so it starts without a delay.
    ProducerLimitsChanged,
    /// Redis replied `NOAUTH`.
    RedisAuthRequired,
    /// A partition of a data topic has lost records.
    TopicTruncated,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, cause: None, message: message.into() }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    pub fn fatal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Fatal, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// Converts the error of a write to standard output.
    pub fn from_stdout(error: std::io::Error) -> Self {
        let is_broken_pipe = error.kind() == std::io::ErrorKind::BrokenPipe;
        let kind = if is_broken_pipe { ErrorKind::BrokenPipe } else { ErrorKind::Fatal };
        Self::new(kind, format!("cannot write the output: {error}"))
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub fn with_cause(self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    /// Prefixes the message with `context` and a colon.
    pub fn with_context(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub fn is_retriable(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Transient)
    }
}
