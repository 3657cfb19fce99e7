//! The `tracing` spans that name the subject of a log line.
//!
//! They have the level `ERROR`, so that they are enabled at every `log.level` that shows an event.

use std::fmt::Display;

use tracing::{Span, error_span};

use crate::text::escape;

/// The target of these spans, which the log filter always enables.
pub const TARGET: &str = module_path!();

pub fn create_pipeline_span(name: &str) -> Span {
    error_span!("pipeline", id = %name)
}

pub fn create_split_span(index: usize) -> Span {
    error_span!("split", id = index)
}

pub fn create_table_span(name: &str) -> Span {
    error_span!("table", id = %escape(name))
}

pub fn create_node_span(address: &impl Display) -> Span {
    error_span!("node", id = %escape(address.to_string()))
}

/// Wraps `task` so that it runs in the caller's current span on another thread.
pub fn propagate_span<T>(task: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let span = Span::current();
    move || span.in_scope(task)
}
