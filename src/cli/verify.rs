//! `keyferry verify`

use super::args::{JobArgs, SettingsLoader, TableArgs};
use super::output::{ExitStatus, print_report};
use crate::engine::Resources;
use crate::error::Result;
use crate::settings::LogFormat;
use crate::telemetry::Stats;
use crate::telemetry::progress::Progress;
use crate::tools::verify;

/// Compare a job's topics with Redis, and list the rows that differ
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  keyferry verify shop.conf
  keyferry verify shop.conf --table user --json

It only reads, and may be used while a streaming job runs. `keyferry repair` fixes the differences.
Exit codes: 0 the topics match; 1 a difference, or a failure; 3 they match, but Redis holds bad rows.")]
pub struct VerifyCommand {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    tables: TableArgs,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

impl VerifyCommand {
    pub fn execute(self, loader: &SettingsLoader) -> Result<ExitStatus> {
        let (job, settings) = self.job.load_job(loader)?;
        let filter = self.tables.build_filter(&job)?;
        let stats: Vec<_> = job.pipelines.iter().map(Stats::new).collect();
        let progress = Progress::start(stats.clone(), settings.log_format == LogFormat::Text);
        let report = verify::verify_job(&job, &filter, &Resources::new(&job, settings), &stats)?;
        drop(progress);
        print_report(&report, self.json)?;
        Ok(if !report.is_ok() {
            ExitStatus::Failure
        } else if report.has_bad_rows() {
            ExitStatus::BadRows
        } else {
            ExitStatus::Success
        })
    }
}
