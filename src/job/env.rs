//! Reads the `env` block.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::block::Block;
use super::model::JobEnv;
use super::policy::Mode;
use super::scalar::parse_duration;
use crate::settings::{SETTING_NAMES, SettingsLayer};

const DEFAULT_BATCH_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_STREAMING_CHECKPOINT_INTERVAL: Duration = Duration::from_millis(100);
const DEFAULT_BATCH_RETRY_TIMEOUT: Duration = Duration::from_mins(5);

pub fn read_env(env: &Block<'_>) -> JobEnv {
    let is_streaming = env.get_choice("job.mode", &[("BATCH", false), ("STREAMING", true)]).unwrap_or(false);
    let batch_mode = env.get_choice("snapshot", &[("full", Mode::Full), ("incremental", Mode::Incremental)]);
    let default_retry_timeout = if is_streaming { None } else { Some(DEFAULT_BATCH_RETRY_TIMEOUT) };
    let default_checkpoint_interval =
        if is_streaming { DEFAULT_STREAMING_CHECKPOINT_INTERVAL } else { DEFAULT_BATCH_CHECKPOINT_INTERVAL };
    JobEnv {
        mode: if is_streaming { Mode::Streaming } else { batch_mode.unwrap_or(Mode::Full) },
        retry_timeout: env.parse_option("retry.timeout", parse_retry_timeout).unwrap_or(default_retry_timeout),
        checkpoint_interval: env.get_duration("checkpoint.interval").unwrap_or(default_checkpoint_interval),
        rows_per_second: env.get_integer("read_limit.rows_per_second", 1..=u64::MAX),
        bytes_per_second: env.get_integer("read_limit.bytes_per_second", 1..=u64::MAX),
    }
}

/// Reads the process settings in the `env` block.
pub fn read_process_settings(env: &Block<'_>) -> SettingsLayer {
    let mut layer = SettingsLayer::default();
    for name in SETTING_NAMES {
        env.parse_option(name, |text| layer.set(name, text));
    }
    layer
}

/// Parses a duration, `0`, or `none` for no timeout.
fn parse_retry_timeout(text: &str) -> Result<Option<Duration>, String> {
    match text.trim() {
        text if text.eq_ignore_ascii_case("none") => Ok(None),
        "0" => Ok(Some(Duration::ZERO)),
        text => parse_duration(text).map(Some).map_err(|reason| reason + ", or `none`"),
    }
}

/// Decodes the plugin options that `shade.identifier = base64` declares as encoded.
pub struct ShadeDecoder {
    encoded_options: Vec<String>,
}

impl ShadeDecoder {
    pub fn from_env(env: &Block<'_>) -> Self {
        let is_enabled = env.get_choice("shade.identifier", &[("base64", true), ("default", false)]).unwrap_or(false);
        if !is_enabled {
            env.warn_if_set("shade.options", "without `shade.identifier = base64`");
            return Self { encoded_options: Vec::new() };
        }
        let mut encoded_options = vec!["auth".to_owned(), "sentinel_auth".to_owned()];
        encoded_options.extend(env.get_list("shade.options").unwrap_or_default().into_iter().map(|name| name.text));
        encoded_options.sort();
        encoded_options.dedup();
        Self { encoded_options }
    }

    pub fn decode_options(&self, block: &mut Block<'_>) {
        for name in &self.encoded_options {
            block.replace_text(name, |text| {
                let decoded = STANDARD.decode(text.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                decoded.ok_or_else(|| "must be base64-encoded text, because `shade.identifier` is `base64`".to_owned())
            });
        }
    }
}
