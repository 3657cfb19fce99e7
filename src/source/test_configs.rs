//! Builds source configurations for unit tests.

use super::config::{ReadMode, SourceConfig};
use crate::job::{Overrides, parse_job};

/// Returns the configuration of a job whose Redis source has `source_options`, in HOCON.
pub fn build_config(source_options: &str) -> SourceConfig {
    let text = format!("source {{ Redis {{ host = localhost\n{source_options}\n}} }}\nsink {{ Console {{}} }}");
    let job = parse_job(&text, &Overrides::default()).unwrap_or_else(|error| panic!("{error}"));
    SourceConfig::new(&job.pipelines[0], &job.env, ReadMode::Incremental)
}

/// Returns the configuration of a job with one string table for each of `patterns`.
pub fn build_config_for_patterns(patterns: &[&str]) -> SourceConfig {
    let format_table =
        |(index, pattern)| format!("{{ keys = {pattern:?}, data_type = string, schema.table = t{index} }}");
    let tables: Vec<_> = patterns.iter().enumerate().map(format_table).collect();
    build_config(&format!("tables_configs = [{}]", tables.join(", ")))
}
