//! Child processes that are killed no later than the test process exits.

use std::fs::{self, File};
use std::io;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::thread;

use parking_lot::Mutex;
use tempfile::TempDir;

/// A child process whose stdout and stderr go to temporary files. It is killed on drop.
pub struct Process {
    child: Mutex<Child>,
    output_directory: TempDir,
}

impl Process {
    pub fn spawn(label: &str, command: Command) -> Self {
        Self::spawn_with_stdin(label, command, Stdio::null())
    }

    pub fn spawn_with_stdin(label: &str, mut command: Command, stdin: Stdio) -> Self {
        let output_directory = TempDir::new().unwrap();
        let create_file = |file_name| File::create(output_directory.path().join(file_name)).unwrap();
        command.stdin(stdin).stdout(create_file("stdout")).stderr(create_file("stderr"));
        let child = spawn_on_spawner_thread(command).unwrap_or_else(|error| panic!("cannot start {label}: {error}"));
        Self { child: Mutex::new(child), output_directory }
    }

    /// Returns `None` while the process is running.
    pub fn get_exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().unwrap()
    }

    /// Returns the peak resident set size of the running process.
    pub fn get_peak_memory_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.lock().id())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
        value.trim().parse::<u64>().unwrap() << 10
    }

    pub fn read_stdout(&self) -> String {
        self.read_output("stdout")
    }

    pub fn read_stderr(&self) -> String {
        self.read_output("stderr")
    }

    fn read_output(&self, file_name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output_directory.path().join(file_name)).unwrap()).into_owned()
    }

    /// Does nothing if the process has exited.
    pub fn send_signal(&self, signal: libc::c_int) {
        let mut child = self.child.lock();
        if child.try_wait().unwrap().is_none() {
            // SAFETY: `kill` accesses no memory. The PID still belongs to the child, because it has not been reaped.
            unsafe { libc::kill(child.id() as libc::pid_t, signal) };
        }
    }

    pub fn suspend(&self) {
        self.send_signal(libc::SIGSTOP);
    }

    pub fn resume(&self) {
        self.send_signal(libc::SIGCONT);
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub fn kill(&self) {
        self.send_signal(libc::SIGKILL);
        self.child.lock().wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Spawns `command` with a parent-death signal. Linux sends that signal when the spawning *thread* exits, so all
/// children are spawned on one thread that never exits.
fn spawn_on_spawner_thread(command: Command) -> io::Result<Child> {
    struct SpawnRequest {
        command: Command,
        result_sender: mpsc::Sender<io::Result<Child>>,
    }
    static REQUEST_SENDER: LazyLock<mpsc::Sender<SpawnRequest>> = LazyLock::new(|| {
        let (request_sender, request_receiver) = mpsc::channel::<SpawnRequest>();
        thread::spawn(move || {
            for mut request in request_receiver {
                set_parent_death_signal(&mut request.command);
                request.result_sender.send(request.command.spawn()).unwrap();
            }
        });
        request_sender
    });
    let (result_sender, result_receiver) = mpsc::channel();
    REQUEST_SENDER.send(SpawnRequest { command, result_sender }).unwrap();
    result_receiver.recv().unwrap()
}

#[cfg(target_os = "linux")]
fn set_parent_death_signal(command: &mut Command) {
    use std::os::unix::process::CommandExt;
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
    }
}

#[cfg(not(target_os = "linux"))]
fn set_parent_death_signal(_: &mut Command) {}
