//! A server that `scripts/servers` starts. It can be killed and restarted with the same port and directory.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;

use super::wait::wait_with_timeout;
use super::{Process, ReservedPort};

/// Three Kafka nodes can take minutes to form a quorum while other tests use all cores.
const STARTUP_TIMEOUT: Duration = Duration::from_mins(5);

pub struct Server {
    process: Mutex<Process>,
    /// The subcommand of `scripts/servers`, such as `redis` or `kafka`.
    kind: &'static str,
    args: Vec<String>,
    pub(super) directory: TempDir,
    pub(super) port: ReservedPort,
}

impl Server {
    /// Starts the server without waiting for it, because a Kafka node listens only once a quorum is running.
    pub(super) fn launch(kind: &'static str, port: ReservedPort, args: Vec<String>) -> Self {
        let directory = TempDir::new().unwrap();
        let process = Mutex::new(spawn_server(kind, directory.path(), &port, &args));
        Self { process, kind, args, directory, port }
    }

    pub(super) fn wait_until_listening(&self) {
        wait_with_timeout(STARTUP_TIMEOUT, &format!("{} to listen on port {}", self.kind, self.port.number), || {
            let process = self.process.lock();
            let exit_status = process.get_exit_status();
            let log = process.read_stdout() + &process.read_stderr();
            drop(process);
            assert!(exit_status.is_none(), "{} exited during startup:\n{log}", self.kind);
            TcpStream::connect(self.port.get_address()).map_err(|_| log)
        });
    }

    pub fn kill(&self) {
        self.process.lock().kill();
    }

    /// Kills the server if it is running, starts it again, and waits until it listens.
    pub fn restart(&self) {
        self.relaunch();
        self.wait_until_listening();
    }

    /// As [`Self::restart`], but does not wait.
    pub(super) fn relaunch(&self) {
        self.kill();
        *self.process.lock() = spawn_server(self.kind, self.directory.path(), &self.port, &self.args);
    }

    pub fn suspend(&self) {
        self.process.lock().suspend();
    }

    pub fn resume(&self) {
        self.process.lock().resume();
    }
}

fn spawn_server(kind: &str, directory: &Path, port: &ReservedPort, args: &[String]) -> Process {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers"));
    command.arg(kind).arg(directory).arg(port.number.to_string()).args(args);
    Process::spawn(&format!("{kind} on port {}", port.number), command)
}
