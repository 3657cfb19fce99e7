//! Writes logs to standard error, as text or JSON.

use std::io::{IsTerminal, Write};

use tracing::Level;
use tracing_subscriber::filter::{EnvFilter, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, fmt};

use super::stderr;
use crate::settings::{LogFormat, Settings};
use crate::spans;

/// The target of the error that ends the process. It is logged at every `log.level`.
pub const FATAL_ERROR_TARGET: &str = "keyferry::fatal_error";

struct StderrWriter;

impl Write for StderrWriter {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        stderr::write_text(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Installs the global subscriber. Panics if it is called twice.
pub fn init_logging(settings: &Settings) {
    let layer = fmt::layer().with_writer(|| StderrWriter).with_target(false);
    let uses_color =
        std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let layer = match settings.log_format {
        LogFormat::Json => layer.json().flatten_event(true).with_current_span(false).boxed(),
        LogFormat::Text => layer.with_ansi(uses_color).boxed(),
    };
    let level_filter = EnvFilter::builder().with_default_directive(Level::INFO.into());
    let mut level_filter = level_filter.parse_lossy(&settings.log_filter);
    for target in [spans::TARGET, FATAL_ERROR_TARGET] {
        level_filter = level_filter.add_directive(format!("{target}=error").parse().expect("the directive is valid"));
    }
    // The events of libraries are never logged, because they may contain credentials.
    let crate_filter = filter_fn(|metadata| metadata.target().starts_with("keyferry"));
    let subscriber = tracing_subscriber::registry().with(layer.with_filter(crate_filter).with_filter(level_filter));
    tracing::subscriber::set_global_default(subscriber).expect("no other subscriber is installed");
}
