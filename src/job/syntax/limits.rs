//! The limits that bound the memory and the stack depth needed to load a job.

use crate::job::diagnostics::{Span, SyntaxError};

/// The maximum size of a job file together with its includes, and of a schema file.
pub const MAX_INPUT_BYTES: usize = 4 << 20;
pub const MAX_DEPTH: usize = 64;
pub const MAX_FILE_COUNT: usize = 100;
/// The maximum size of a job after substitutions and YAML aliases are expanded.
const MAX_EXPANDED_BYTES: usize = 32 << 20;
/// What each value counts towards [`MAX_EXPANDED_BYTES`], in addition to its text.
pub const VALUE_OVERHEAD_BYTES: usize = 32;

pub fn check_depth(depth: usize, span: Span) -> Result<(), SyntaxError> {
    if depth > MAX_DEPTH {
        return Err(SyntaxError::new(span, format!("the nesting depth exceeds the limit of {MAX_DEPTH} levels")));
    }
    Ok(())
}

pub fn format_input_size_error() -> String {
    format!("its size exceeds the limit of {} MiB", MAX_INPUT_BYTES >> 20)
}

/// Counts the size of a job while it is expanded.
#[derive(Default)]
pub struct ExpansionBudget {
    used_bytes: usize,
}

impl ExpansionBudget {
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// Adds `size_bytes` to the total. Fails if the total then exceeds [`MAX_EXPANDED_BYTES`].
    pub fn consume(&mut self, size_bytes: usize, span: Span) -> Result<(), SyntaxError> {
        self.used_bytes += size_bytes;
        if self.used_bytes > MAX_EXPANDED_BYTES {
            let message = format!("the expanded job exceeds the limit of {} MiB", MAX_EXPANDED_BYTES >> 20);
            return Err(SyntaxError::new(span, message));
        }
        Ok(())
    }
}
