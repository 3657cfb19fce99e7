//! Runs the `keyferry` binary as a child process and inspects its output.

use std::ops::Deref;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use serde::Deserialize;

use super::{Process, wait_until, wait_until_ok};

pub struct Keyferry(Process);

/// Provides `kill`, `send_signal`, `suspend`, `resume` and `read_stderr`.
impl Deref for Keyferry {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}

/// Prints the last lines of stderr if the test is failing.
impl Drop for Keyferry {
    fn drop(&mut self) {
        const MAX_LINE_COUNT: usize = 25;
        if std::thread::panicking() {
            let stderr = self.read_stderr();
            let lines: Vec<_> = stderr.lines().collect();
            eprintln!("--- keyferry ---\n{}", lines[lines.len().saturating_sub(MAX_LINE_COUNT)..].join("\n"));
        }
    }
}

impl Keyferry {
    /// Returns a command that the caller can extend, for example with environment variables, before [`Self::spawn`].
    pub fn build_command(args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_keyferry"));
        command.args(args).env_remove("KEYFERRY_FAILPOINTS");
        command
    }

    pub fn spawn(command: Command) -> Self {
        Self(Process::spawn("keyferry", command))
    }

    pub fn run(args: &[&str]) -> Outcome {
        Self::spawn(Self::build_command(args)).wait_for_exit()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        self.wait_until(&format!("keyferry logs {text:?}"), || self.read_stderr().contains(text));
    }

    /// Waits until `condition` returns true. Panics immediately if the process exits before that.
    #[track_caller]
    pub fn wait_until(&self, description: &str, mut condition: impl FnMut() -> bool) {
        wait_until(description, || {
            let exit_status = self.get_exit_status();
            let is_met = condition();
            assert!(
                is_met || exit_status.is_none(),
                "keyferry exited ({}) while the test waited until {description}",
                exit_status.unwrap()
            );
            is_met
        });
    }

    #[track_caller]
    pub fn wait_for_exit(self) -> Outcome {
        let status = wait_until_ok("keyferry to exit", || self.get_exit_status().ok_or("the process is still running"));
        Outcome { status, stdout: self.read_stdout(), stderr: self.read_stderr() }
    }

    /// Sends SIGTERM and waits for the process to exit.
    #[track_caller]
    pub fn stop(self) -> Outcome {
        self.send_signal(libc::SIGTERM);
        self.wait_for_exit()
    }
}

/// The exit status and output of a process.
#[must_use = "assert the exit code"]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// One table in the summary that `run --json` prints.
#[derive(Debug, Deserialize)]
pub struct TableSummary {
    pub name: String,
    pub topic: Option<String>,
    #[serde(rename = "keys")]
    pub key_count: u64,
    #[serde(rename = "sent")]
    pub sent_count: u64,
    #[serde(rename = "unchanged")]
    pub unchanged_count: u64,
    #[serde(rename = "deleted")]
    pub deleted_count: u64,
    #[serde(rename = "bad")]
    pub bad_count: u64,
    #[serde(rename = "skipped")]
    pub skipped_count: u64,
}

impl Outcome {
    #[track_caller]
    pub fn assert_exit_code(&self, expected_code: i32) -> &Self {
        assert_eq!(self.status.code(), Some(expected_code), "keyferry exited ({}):\n{}", self.status, self.stderr);
        self
    }

    /// Asserts that the process aborted, as it does at a `crash-` failpoint.
    #[track_caller]
    pub fn assert_crashed(&self) {
        assert_eq!(self.status.signal(), Some(libc::SIGABRT), "keyferry exited ({}):\n{}", self.status, self.stderr);
    }

    #[track_caller]
    pub fn assert_stderr_contains(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "stderr does not contain {text:?}:\n{}", self.stderr);
        self
    }

    /// Parses stdout as JSON.
    #[track_caller]
    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in stdout:\n{}", self.stdout))
    }

    #[track_caller]
    pub fn get_summary(&self, table_name: &str) -> TableSummary {
        let summaries: Vec<TableSummary> = serde_json::from_value(self.parse_json()["tables"].take()).unwrap();
        let summary = summaries.into_iter().find(|summary| summary.name == table_name);
        summary.unwrap_or_else(|| panic!("the summary has no table {table_name}: {}", self.stdout))
    }
}
