//! `keyferry run`

use std::io::IsTerminal;
use std::time::Instant;

use super::args::{JobArgs, SettingsLoader, TableArgs};
use super::output::{ExitStatus, print_json, print_stderr};
use super::signals;
use crate::engine::{self, Resources, RunOptions, RunOutcome, ShutdownSignal};
use crate::error::{Error, ErrorKind, Result};
use crate::job::{Job, Sink};
use crate::settings::{LogFormat, Settings};
use crate::telemetry::progress::Progress;
use crate::telemetry::summary::Summary;
use crate::telemetry::{Stats, metrics};

/// Run a batch job until it finishes, or a streaming job until it is stopped
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  keyferry run shop.conf
  keyferry run shop.conf --run-id 2024-03-05 --json
  keyferry run shop.conf --splits 0,1
  keyferry run shop.conf --full --table user

An interrupted batch job resumes from its last commit. SIGTERM and Ctrl-C commit the open transaction first.")]
pub struct RunCommand {
    #[command(flatten)]
    job: JobArgs,
    /// Print the summary as one JSON object on standard output
    #[arg(long)]
    json: bool,
    /// Name this run of a batch; a finished run of that name is not repeated
    #[arg(long, value_name = "ID")]
    run_id: Option<String>,
    /// Send every row again, changed or not; deletes are still found
    #[arg(long)]
    full: bool,
    #[command(flatten)]
    tables: TableArgs,
    /// Take over from a running instance whose job file is newer than this one
    #[arg(long)]
    allow_rollback: bool,
    /// Send tombstones even if a restarted or replaced Redis lacks most of a table
    #[arg(long)]
    allow_mass_delete: bool,
    /// Process only these splits of a batch, numbered from 0
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    splits: Option<Vec<usize>>,
}

impl RunCommand {
    pub fn execute(self, loader: &SettingsLoader) -> Result<ExitStatus> {
        let (job, settings) = self.job.load_job(loader)?;
        let filter = self.tables.build_filter(&job)?;
        if !self.full && !filter.selects_all() {
            return Err(Error::usage("--table selects the tables that --full sends again: add --full"));
        }
        let options = RunOptions {
            run_id: self.run_id,
            full: self.full.then_some(filter),
            repair: None,
            allow_rollback: self.allow_rollback,
            allow_mass_delete: self.allow_mass_delete,
            splits: self.splits,
        };
        execute_job(&job, &options, settings, self.json)
    }
}

/// Runs `job` with signal handlers, metrics and a progress display, and prints its summary.
pub fn execute_job(job: &Job, options: &RunOptions, settings: &Settings, is_json: bool) -> Result<ExitStatus> {
    let started_at = Instant::now();
    let shutdown = ShutdownSignal::default();
    let is_streaming = job.pipelines.iter().any(|pipeline| pipeline.policy.is_streaming());
    let signal_status = signals::install_handlers(&shutdown, is_streaming)?;
    let stats: Vec<_> = job.pipelines.iter().map(Stats::new).collect();
    if let Some(address) = settings.metrics_address {
        metrics::start_server(address, stats.clone())?;
    }

    let shows_progress_bar = settings.log_format == LogFormat::Text && !prints_rows_to_terminal(job);
    let progress = Progress::start(stats.clone(), shows_progress_bar);
    let result = engine::run_job(job, options, &Resources::new(job, settings), &stats, &shutdown);
    drop(progress);

    let outcome = match &result {
        Ok(RunOutcome::Finished) => "finished",
        Ok(RunOutcome::Stopped) => "stopped",
        Ok(RunOutcome::OutputClosed) => return Ok(ExitStatus::Success),
        Err(error) if error.kind == ErrorKind::Usage => return Err(error.clone()),
        Err(_) => "failed",
    };
    let summary = Summary::new(&stats, outcome, started_at.elapsed());
    let mut print_result = Ok(());
    if is_json {
        print_result = print_json(&summary);
    } else if settings.log_format == LogFormat::Json {
        tracing::info!(summary = %serde_json::json!(summary), "{outcome}");
    } else if result.is_ok() || summary.has_rows() {
        print_stderr(&summary);
    }
    let outcome = result?;
    print_result?;
    Ok(if outcome == RunOutcome::Stopped {
        signal_status.get().copied().unwrap_or(ExitStatus::Failure)
    } else if summary.has_bad_rows() {
        ExitStatus::BadRows
    } else {
        ExitStatus::Success
    })
}

fn prints_rows_to_terminal(job: &Job) -> bool {
    job.pipelines.iter().any(|pipeline| matches!(pipeline.sink, Sink::Console(_))) && std::io::stdout().is_terminal()
}
