//! `keyferry reset`

use super::args::{JobArgs, SettingsLoader, TableArgs};
use super::output::{ExitStatus, print_stdout, prompt_for_confirmation};
use crate::engine;
use crate::error::{Error, Result};

/// Delete a job's state, so that its next run sends every row again
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  keyferry reset shop.conf --yes
  keyferry reset shop.conf --table user

The data topics are not changed. An incremental or streaming job reads them to find its deletes.")]
pub struct ResetCommand {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    tables: TableArgs,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
}

impl ResetCommand {
    pub fn execute(self, loader: &SettingsLoader) -> Result<ExitStatus> {
        let (job, _) = self.job.load_job(loader)?;
        let filter = self.tables.build_filter(&job)?;
        let names: Vec<_> = job.pipelines.iter().map(|pipeline| pipeline.name.as_str()).collect();
        let scope = if filter.selects_all() { "the state" } else { "the state of the selected tables" };
        let question = format!("Delete {scope} of {}? The next run will send every row again.", names.join(", "));
        if !self.yes && !prompt_for_confirmation(&question) {
            return Err(Error::usage("nothing was reset: confirm at a terminal, or pass --yes"));
        }
        let state_topics = engine::reset_state(&job.pipelines, &filter)?;
        if state_topics.is_empty() {
            print_stdout("the job has no state")?;
        } else {
            print_stdout(format_args!("deleted {scope} in {}", state_topics.join(", ")))?;
        }
        Ok(ExitStatus::Success)
    }
}
