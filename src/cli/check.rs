//! `keyferry check`

use super::args::{JobArgs, SettingsLoader};
use super::output::{ExitStatus, print_report};
use crate::error::Result;
use crate::tools::check::{self, Report};

/// Check a job's file, servers and permissions, and list every problem
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  keyferry check shop.conf
  keyferry check shop.conf --offline

Nothing is written, created or registered, and a running job is not affected.
Exit codes: 0 no problem, possibly with warnings; 1 a problem; 2 an invalid job file.")]
pub struct CheckCommand {
    #[command(flatten)]
    job: JobArgs,
    /// Check only the file, and list the topics and ACLs that the job will need
    #[arg(long)]
    offline: bool,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

impl CheckCommand {
    pub fn execute(self, loader: &SettingsLoader) -> Result<ExitStatus> {
        let report = match self.job.read_job() {
            Ok(job) => check::check_job(&job, loader.apply_settings(Some(&job)), self.offline),
            Err(error) if self.json => Report::from_diagnostics(&error.diagnostics),
            Err(error) => return Err(error.into()),
        };
        print_report(&report, self.json)?;
        Ok(if report.has_usage_error() {
            ExitStatus::Usage
        } else if report.is_ok() {
            ExitStatus::Success
        } else {
            ExitStatus::Failure
        })
    }
}
