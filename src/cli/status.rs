//! `keyferry status`

use super::args::{JobArgs, SettingsLoader};
use super::output::{ExitStatus, print_report};
use crate::error::Result;
use crate::tools::status;

/// Show a job's progress, ledger size and last commit, from its state in Kafka
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  keyferry status shop.conf
  keyferry status shop.conf --json

It needs no Redis. An idle streaming job commits nothing, so its last commit may be old.")]
pub struct StatusCommand {
    #[command(flatten)]
    job: JobArgs,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

impl StatusCommand {
    pub fn execute(self, loader: &SettingsLoader) -> Result<ExitStatus> {
        let (job, _) = self.job.load_job(loader)?;
        let status = status::get_status(&job)?;
        print_report(&status, self.json)?;
        Ok(if status.is_readable() { ExitStatus::Success } else { ExitStatus::Failure })
    }
}
