//! Classifies the exits of a job's processes.

use std::os::unix::process::ExitStatusExt;
use std::sync::OnceLock;

use crate::support::Outcome;

/// A process that starts during an outage may exit with an error. It must never crash, and no injected fault
/// justifies a fatal error, which is one that requires an operator's action.
#[derive(Default)]
pub struct ExitMonitor {
    fatal_error: OnceLock<String>,
}

impl ExitMonitor {
    /// Panics if the process crashed, and stores its error if that is the first fatal one.
    pub fn check_exit(&self, outcome: &Outcome) {
        let log = &outcome.stderr;
        let was_stopped_during_startup = outcome.status.signal() == Some(libc::SIGTERM) && log.is_empty();
        if outcome.status.success() || was_stopped_during_startup || log.contains("taken over by a newer run") {
            return;
        }
        assert!(outcome.status.code() == Some(1) && !log.contains("panicked"), "{}:\n{log}", outcome.status);
        let error = log.lines().rfind(|line| line.starts_with("error")).unwrap_or(log);
        if ["keyferry reset", "keyferry repair", "--allow-mass-delete"].iter().any(|remedy| error.contains(remedy)) {
            self.fatal_error.get_or_init(|| error.to_owned());
        } else {
            println!("keyferry exited with an error and will be restarted: {error}");
        }
    }

    pub fn get_fatal_error(&self) -> Option<String> {
        self.fatal_error.get().cloned()
    }
}
