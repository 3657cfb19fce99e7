//! The settings of a process: how it logs and which resources it uses. They never affect the records that a job writes.
//!
//! Each source of settings is validated into a [`SettingsLayer`], and the `config` crate merges the layers.

use std::net::SocketAddr;
use std::path::Path;

use bytesize::ByteSize;
use config::{Config, ConfigError, Environment, File, FileFormat, Map, Source, Value, ValueKind};
use tracing::level_filters::LevelFilter;

use crate::error::{Error, Result};
use crate::row::format_suggestion;
use crate::text::{escape, quote};

pub const SETTING_NAMES: [&str; 5] = ["log.format", "log.level", "metrics.listen", "parallelism", "memory.limit"];

/// The memory that the process needs in addition to its ledgers.
pub const BASE_MEMORY_BYTES: u64 = 64 << 20;
const MIN_MEMORY_LIMIT_BYTES: u64 = BASE_MEMORY_BYTES + (16 << 20);
const MAX_PARALLELISM: usize = 1024;
const MAX_FILE_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub log_format: LogFormat,
    /// A level, or the filter directives of `RUST_LOG`.
    pub log_filter: String,
    pub metrics_address: Option<SocketAddr>,
    /// The number of encoder threads per pipeline.
    pub parallelism: usize,
    /// `None` stands for the memory of the machine or container.
    pub memory_limit_bytes: Option<u64>,
}

impl Settings {
    /// Merges `layers` over the defaults. A later layer overrides an earlier one.
    pub fn from_layers<'a>(layers: impl IntoIterator<Item = &'a SettingsLayer>) -> Self {
        let builder = layers.into_iter().fold(Config::builder(), |builder, layer| builder.add_source(layer.clone()));
        let config = builder.build().expect("a layer holds only known names");
        let get_text = |name| config.get_string(name).ok();
        let count_cores = || std::thread::available_parallelism().map_or(1, usize::from);
        // Each layer has validated its values, so no parse error is discarded here.
        Self {
            log_format: get_text("log.format").and_then(|text| parse_log_format(&text).ok()).unwrap_or(LogFormat::Text),
            log_filter: get_text("log.level").unwrap_or_else(|| "info".to_owned()),
            metrics_address: get_text("metrics.listen").and_then(|text| parse_metrics_address(&text).ok()?),
            parallelism: (get_text("parallelism").and_then(|text| parse_parallelism(&text).ok()))
                .unwrap_or_else(count_cores),
            memory_limit_bytes: get_text("memory.limit").and_then(|text| parse_memory_limit(&text).ok()?),
        }
    }
}

/// The validated settings of one source.
#[derive(Clone, Debug, Default)]
pub struct SettingsLayer(Map<String, Value>);

impl Source for SettingsLayer {
    fn clone_into_box(&self) -> Box<dyn Source + Send + Sync> {
        Box::new(self.clone())
    }

    fn collect(&self) -> Result<Map<String, Value>, ConfigError> {
        Ok(self.0.clone())
    }
}

impl SettingsLayer {
    /// Validates and stores a setting. The error is a predicate whose subject is the setting, such as "must be ...".
    pub fn set(&mut self, name: &str, text: &str) -> Result<(), String> {
        let text = text.trim().to_ascii_lowercase();
        match name {
            "log.format" => parse_log_format(&text).map(drop),
            "log.level" => parse_log_level(&text).map(drop),
            "metrics.listen" => parse_metrics_address(&text).map(drop),
            "parallelism" => parse_parallelism(&text).map(drop),
            "memory.limit" => parse_memory_limit(&text).map(drop),
            _ => Err(format!("is not one of {}{}", SETTING_NAMES.join(", "), format_suggestion(name, SETTING_NAMES))),
        }?;
        self.0.insert(name.to_owned(), text.into());
        Ok(())
    }

    /// Reads the `KEYFERRY_*` variables of `variables`. `RUST_LOG` applies if `KEYFERRY_LOG_LEVEL` is not set.
    ///
    /// Other variables with the prefix are ignored, because Kubernetes defines some for a service named `keyferry`.
    pub fn from_environment(variables: Map<String, String>) -> Result<Self> {
        let mut layer = Self::default();
        if let Some(directives) =
            variables.get("RUST_LOG").filter(|directives| directives.split(',').any(applies_to_keyferry))
        {
            layer.0.insert("log.level".to_owned(), directives.as_str().into());
        }
        let environment = Environment::with_prefix("KEYFERRY").separator("_").ignore_empty(true);
        let values = environment.source(Some(variables)).collect().map_err(|error| Error::usage(error.to_string()))?;
        for name in SETTING_NAMES {
            let Some(text) = values.get(name).map(Value::to_string) else { continue };
            layer.set(name, &text).map_err(|error_message| {
                let variable = format!("KEYFERRY_{}", name.replace('.', "_").to_uppercase());
                Error::usage(format!("{variable} {error_message}, but is {}", quote(text)))
            })?;
        }
        Ok(layer)
    }

    /// Reads a TOML, YAML or JSON file, according to its extension.
    pub fn from_file(path: &Path) -> Result<Self> {
        let mut layer = Self::default();
        let result = read_file(path).and_then(|values| layer.set_nested("", values));
        result.map_err(|error_message| {
            Error::usage(format!("cannot use the settings file {}: {error_message}", path.display()))
        })?;
        Ok(layer)
    }

    fn set_nested(&mut self, prefix: &str, values: Map<String, Value>) -> Result<(), String> {
        for (key, value) in values {
            let name = format!("{prefix}{}", key.to_lowercase());
            let result = match value.kind {
                ValueKind::Nil => Ok(()),
                ValueKind::Table(values) if !SETTING_NAMES.contains(&name.as_str()) => {
                    self.set_nested(&format!("{name}."), values)?;
                    continue;
                }
                ValueKind::Table(_) | ValueKind::Array(_) if SETTING_NAMES.contains(&name.as_str()) => {
                    Err("must be one value, not a list or a table".to_owned())
                }
                scalar => self.set(&name, &scalar.to_string()),
            };
            result.map_err(|error_message| format!("`{}` {error_message}", escape(&name)))?;
        }
        Ok(())
    }
}

fn read_file(path: &Path) -> Result<Map<String, Value>, String> {
    let format = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("toml") => FileFormat::Toml,
        Some("yaml" | "yml") => FileFormat::Yaml,
        Some("json") => FileFormat::Json,
        _ => return Err("its name must end in .toml, .yaml or .json".to_owned()),
    };
    if std::fs::metadata(path).map_err(|error| error.to_string())?.len() > MAX_FILE_BYTES {
        return Err(format!("it is larger than {} KiB", MAX_FILE_BYTES >> 10));
    }
    File::from(path).format(format).collect().map_err(|error| {
        // The parser's message quotes the file over several lines.
        error.to_string().lines().map(escape).collect::<Vec<_>>().join("\n")
    })
}

fn parse_log_format(text: &str) -> Result<LogFormat, String> {
    match text {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("must be `text` or `json`".to_owned()),
    }
}

fn parse_log_level(text: &str) -> Result<LevelFilter, String> {
    // `LevelFilter` also parses an empty string and digits.
    let level = text.parse().ok().filter(|_| text.starts_with(char::is_alphabetic));
    level.ok_or_else(|| "must be `off`, `error`, `warn`, `info`, `debug` or `trace`".to_owned())
}

fn parse_metrics_address(text: &str) -> Result<Option<SocketAddr>, String> {
    if text == "off" {
        return Ok(None);
    }
    match text.replace("localhost:", "127.0.0.1:").parse() {
        Ok(address) => Ok(Some(address)),
        Err(_) => Err("must be an IP address and a port, such as \"127.0.0.1:9464\", or `off`".to_owned()),
    }
}

fn parse_parallelism(text: &str) -> Result<usize, String> {
    let thread_count = text.parse().ok().filter(|thread_count| (1..=MAX_PARALLELISM).contains(thread_count));
    thread_count.ok_or_else(|| format!("must be an integer from 1 to {MAX_PARALLELISM}"))
}

fn parse_memory_limit(text: &str) -> Result<Option<u64>, String> {
    match text.parse::<ByteSize>() {
        _ if text == "auto" => Ok(None),
        Ok(size) if size.as_u64() >= MIN_MEMORY_LIMIT_BYTES => Ok(Some(size.as_u64())),
        _ => {
            Err(format!("must be a size of at least {}MiB, such as \"2GiB\", or `auto`", MIN_MEMORY_LIMIT_BYTES >> 20))
        }
    }
}

/// Returns whether a directive of `RUST_LOG` is a level or names this crate. Any other would only disable all logs.
fn applies_to_keyferry(directive: &str) -> bool {
    let directive = directive.trim();
    directive.starts_with("keyferry")
        || (!directive.is_empty() && directive.parse::<tracing::level_filters::LevelFilter>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_environment(variables: &[(&str, &str)]) -> Result<SettingsLayer> {
        SettingsLayer::from_environment(variables.iter().map(|&(name, text)| (name.into(), text.into())).collect())
    }

    fn read_text(file_name: &str, text: &str) -> Result<SettingsLayer> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(file_name);
        std::fs::write(&path, text).unwrap();
        SettingsLayer::from_file(&path)
    }

    #[test]
    fn a_later_layer_overrides_only_the_settings_that_it_has() {
        let file =
            read_text("a.toml", "parallelism = 3\nmemory.limit = '1GiB'\nmetrics.listen = 'localhost:1'").unwrap();
        let variables =
            [("KEYFERRY_LOG_FORMAT", "JSON"), ("KEYFERRY_METRICS_LISTEN", "off"), ("KEYFERRY_PARALLELISM", "")];
        let expected = Settings {
            log_format: LogFormat::Json,
            log_filter: "info".to_owned(),
            metrics_address: None,
            parallelism: 3,
            memory_limit_bytes: Some(1 << 30),
        };
        assert_eq!(Settings::from_layers([&file, &read_environment(&variables).unwrap()]), expected);
    }

    #[test]
    fn every_file_format_letter_case_and_line_ending_gives_the_same_settings() {
        for (file_name, text) in [
            ("a.toml", "\u{feff}[Log]\r\nLevel = \"DEBUG\"\r\n[memory]\r\nlimit = 536870912\r\n"),
            ("a.YML", "log:\n  level: debug\n  format:\nmemory.limit: 512Mi\nmetrics:\n  listen: off\n"),
            ("a.json", r#"{"log.level": " debug ", "memory": {"limit": "512 MiB"}}"#),
        ] {
            let settings = Settings::from_layers([&read_text(file_name, text).unwrap()]);
            assert_eq!(
                (settings.log_filter.as_str(), settings.memory_limit_bytes),
                ("debug", Some(512 << 20)),
                "{text}"
            );
        }
    }

    #[test]
    fn rust_log_applies_unless_the_keyferry_variable_is_set() {
        let get_filter = |variables| Settings::from_layers([&read_environment(variables).unwrap()]).log_filter;
        assert_eq!(get_filter(&[("RUST_LOG", "keyferry::sink=debug")]), "keyferry::sink=debug");
        assert_eq!(get_filter(&[("RUST_LOG", "debug"), ("KEYFERRY_LOG_LEVEL", "warn")]), "warn");
        assert_eq!(get_filter(&[("RUST_LOG", "other=trace,DEBUG")]), "other=trace,DEBUG");
        assert_eq!(get_filter(&[("RUST_LOG", "other=debug,inf")]), "info");
    }

    #[test]
    fn unrelated_variables_with_the_prefix_are_ignored() {
        let layer =
            read_environment(&[("KEYFERRY_METRICS_PORT", "tcp://10.0.0.1:9464"), ("KEYFERRY_LOG", "x")]).unwrap();
        assert_eq!(Settings::from_layers([&layer]), Settings::from_layers([]));
    }

    #[test]
    fn an_invalid_setting_is_rejected_with_its_source_and_name() {
        for (result, expected) in [
            (read_environment(&[("KEYFERRY_LOG_LEVEL", "verbose")]), "KEYFERRY_LOG_LEVEL must be `off`, `error`"),
            (read_environment(&[("KEYFERRY_MEMORY_LIMIT", "512")]), "at least 80MiB"),
            (read_text("a.toml", "parallelism = 0"), "a.toml: `parallelism` must be an integer from 1 to 1024"),
            (read_text("a.toml", "parallelism = [1]"), "`parallelism` must be one value"),
            (read_text("a.yaml", "log:\n  levl: info"), "did you mean `log.level`?"),
            (read_text("a.conf", "parallelism = 1"), "must end in .toml, .yaml or .json"),
            (read_text("a.json", &" ".repeat(20_000)), "larger than 16 KiB"),
            (SettingsLayer::from_file(Path::new("missing.toml")), "missing.toml: No such file"),
        ] {
            let error = result.unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
