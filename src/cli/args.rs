//! The arguments that several commands share: the job file and the process settings.

use std::cell::OnceCell;
use std::path::PathBuf;

use clap::Args;

use crate::error::{Error, Result};
use crate::job::{self, Job, JobError, Overrides, TableFilter};
use crate::settings::{Settings, SettingsLayer};
use crate::telemetry::logs;
use crate::text::quote;

#[derive(Args)]
pub struct JobArgs {
    /// The job file: .conf (HOCON), .json, .yaml or .toml
    job: PathBuf,
    /// Set a variable, for ${NAME} in the job file
    #[arg(short = 'i', long = "variable", value_name = "NAME=VALUE")]
    variables: Vec<String>,
    /// Override an option, as in source.Redis.port=6380
    #[arg(long = "set", value_name = "PATH=VALUE")]
    options: Vec<String>,
}

impl JobArgs {
    pub fn read_job(&self) -> Result<Job, JobError> {
        job::load_job(&self.job, &Overrides { variables: self.variables.clone(), options: self.options.clone() })
    }

    /// Reads a streaming or incremental job as an incremental batch, which shares its state.
    pub fn read_as_incremental_batch(&self) -> Result<Job, JobError> {
        let mode_options = ["env.job.mode=BATCH", "env.snapshot=incremental"].map(String::from);
        let options = [&self.options[..], &mode_options].concat();
        job::load_job(&self.job, &Overrides { variables: self.variables.clone(), options })
    }

    /// Reads the job, applies the process settings, and logs the job's warnings.
    pub fn load_job<'a>(&self, loader: &'a SettingsLoader) -> Result<(Job, &'a Settings)> {
        let job = self.read_job()?;
        let settings = loader.apply_settings(Some(&job));
        for warning in &job.warnings {
            tracing::warn!("{warning}");
        }
        Ok((job, settings))
    }
}

#[derive(Args)]
pub struct TableArgs {
    /// Select a table; repeat it for several [default: all tables]
    #[arg(long = "table", value_name = "NAME")]
    table_names: Vec<String>,
}

impl TableArgs {
    pub fn build_filter(&self, job: &Job) -> Result<TableFilter> {
        TableFilter::new(job, &self.table_names)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Process settings (precedence: flag, KEYFERRY_* variable, --settings, the job's env)")]
pub struct SettingsArgs {
    /// Read process settings from a .toml, .yaml or .json file
    #[arg(long = "settings", global = true, value_name = "FILE")]
    settings_file: Option<PathBuf>,
    /// The format of logs [default: text]
    #[arg(long, global = true, value_name = "FORMAT", ignore_case = true, value_parser = ["text", "json"])]
    log_format: Option<String>,
    /// The most verbose level that is logged; RUST_LOG applies if KEYFERRY_LOG_LEVEL is not set [default: info]
    #[arg(long, global = true, value_name = "LEVEL", ignore_case = true)]
    #[arg(value_parser = ["off", "error", "warn", "info", "debug", "trace"])]
    log_level: Option<String>,
    /// Serve /metrics, /healthz and /readyz on this address during `run` [default: off]
    #[arg(long, global = true, value_name = "IP:PORT")]
    metrics_listen: Option<String>,
    /// The number of encoder threads per pipeline [default: the number of cores]
    #[arg(long, global = true, value_name = "N")]
    parallelism: Option<String>,
    /// The memory of the process, from which the limit of its ledgers is derived, such as 2GiB [default: auto]
    #[arg(long, global = true, value_name = "SIZE")]
    memory_limit: Option<String>,
}

/// Holds the sources of settings that are known before the job is loaded.
#[derive(Default)]
pub struct SettingsLoader {
    flags: SettingsLayer,
    environment: SettingsLayer,
    file: SettingsLayer,
    applied: OnceCell<Settings>,
}

impl SettingsLoader {
    /// Reads the sources in order of precedence, so that an error in one is reported in the log format of those before.
    pub fn read_sources(&mut self, args: &SettingsArgs) -> Result<()> {
        for (name, value) in [
            ("log.format", &args.log_format),
            ("log.level", &args.log_level),
            ("metrics.listen", &args.metrics_listen),
            ("parallelism", &args.parallelism),
            ("memory.limit", &args.memory_limit),
        ] {
            let Some(text) = value else { continue };
            self.flags.set(name, text).map_err(|error_message| {
                Error::usage(format!("--{} {error_message}, but is {}", name.replace('.', "-"), quote(text)))
            })?;
        }
        let variables =
            std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        self.environment = SettingsLayer::from_environment(variables.collect())?;
        if let Some(path) = &args.settings_file {
            self.file = SettingsLayer::from_file(path)?;
        }
        Ok(())
    }

    /// Merges the sources over the job's `env` and starts logging. Later calls return the same settings.
    pub fn apply_settings(&self, job: Option<&Job>) -> &Settings {
        self.applied.get_or_init(|| {
            let job_layer = job.map(|job| &job.settings);
            let settings =
                Settings::from_layers(job_layer.into_iter().chain([&self.file, &self.environment, &self.flags]));
            logs::init_logging(&settings);
            settings
        })
    }
}
