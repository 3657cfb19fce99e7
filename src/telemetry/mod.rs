//! Logs, row counts, the progress display, Prometheus metrics and the summary of a run.

pub mod logs;
pub mod metrics;
pub mod progress;
mod stats;
pub mod stderr;
pub mod summary;

pub use stats::{Phase, RowCounts, Stats};
