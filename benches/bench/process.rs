//! Runs a program as a child process and measures its resource usage.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::harness::Harness;
use crate::job::JobFile;
use crate::support::{Keyferry, Process, ReservedPort};

/// The argument of `timeout`, which kills a command that runs for longer.
const COMMAND_TIMEOUT: &str = "180s";
const CLOCK_TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// The binary that is measured against the goals.
    Keyferry,
    /// The keyferry binary of `--baseline`.
    Baseline,
    SeaTunnel,
}

impl Program {
    fn get_path(self, harness: &Harness) -> PathBuf {
        match self {
            Self::Keyferry => harness.args.keyferry.clone(),
            Self::Baseline => harness.args.baseline.clone().expect("--baseline is not set"),
            Self::SeaTunnel => {
                harness.seatunnel_home.as_ref().expect("SEATUNNEL_HOME is not set").join("bin/seatunnel.sh")
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct ResourceUsage {
    pub elapsed_seconds: f64,
    pub cpu_seconds: f64,
    pub peak_memory_bytes: f64,
}

pub struct CompletedProcess {
    pub usage: ResourceUsage,
    pub process: Process,
}

/// Runs a batch job to completion. Panics if it fails.
pub fn run_job(harness: &Harness, program: Program, job_file: &JobFile) -> CompletedProcess {
    match program {
        Program::Keyferry | Program::Baseline => run_program(harness, program, &["run", &job_file.path]),
        Program::SeaTunnel => run_program(harness, program, &["--config", &job_file.path, "-m", "local"]),
    }
}

/// Runs `program` to completion. Panics if it fails.
///
/// GNU time is the direct parent, because Linux counts the parent's memory at the fork toward a child's peak memory.
pub fn run_program(harness: &Harness, program: Program, args: &[&str]) -> CompletedProcess {
    let program_path = program.get_path(harness);
    let usage_path = harness.get_temporary_path("resource-usage");
    let mut command = Command::new("/usr/bin/time");
    command.args(["-f", "%e %U %S %M", "-o", &usage_path, "timeout", "-s", "KILL", COMMAND_TIMEOUT]);
    command.arg(&program_path).args(args);
    if program == Program::SeaTunnel {
        command.env("JAVA_OPTS", "-XX:+UseParallelGC");
    }

    let label = program_path.display().to_string();
    let process = Process::spawn(&label, command);
    let status = loop {
        match process.get_exit_status() {
            Some(status) => break status,
            None => sleep(Duration::from_millis(20)),
        }
    };
    assert!(
        status.success(),
        "{label} failed ({status}): {}",
        process.read_stderr().lines().last().unwrap_or("no message")
    );
    CompletedProcess { usage: parse_time_output(&fs::read_to_string(usage_path).unwrap()), process }
}

fn parse_time_output(output: &str) -> ResourceUsage {
    let values: Vec<f64> = output.split_whitespace().map(|value| value.parse().unwrap()).collect();
    let [elapsed_seconds, user_seconds, system_seconds, peak_kibibytes] = values[..] else {
        panic!("expected four numbers from GNU time, got {output:?}");
    };
    ResourceUsage {
        elapsed_seconds,
        cpu_seconds: user_seconds + system_seconds,
        peak_memory_bytes: peak_kibibytes * 1024.0,
    }
}

/// One running instance of a streaming job.
pub struct Instance {
    keyferry: Keyferry,
    metrics_port: ReservedPort,
    pub started_at: Instant,
}

impl Deref for Instance {
    type Target = Keyferry;

    fn deref(&self) -> &Keyferry {
        &self.keyferry
    }
}

impl Instance {
    pub fn start(harness: &Harness, program: Program, job_file: &JobFile, args: &[&str]) -> Self {
        let metrics_port = ReservedPort::reserve();
        // The shell prints its process ID for `read_proc_file`, and `exec` gives keyferry the same ID.
        let mut command = Command::new("sh");
        command.args(["-c", "echo $$; exec \"$@\"", "sh"]).arg(program.get_path(harness));
        command.args(["run", &job_file.path]).args(args);
        command.args(["--set", &format!("env.metrics.listen={}", metrics_port.get_address())]);
        Self { started_at: Instant::now(), keyferry: Keyferry::spawn(command), metrics_port }
    }

    pub fn stop(self) {
        self.keyferry.stop().assert_exit_code(0);
    }

    pub fn get_resident_memory_bytes(&self) -> f64 {
        self.read_memory_field("VmRSS")
    }

    pub fn get_peak_memory_bytes(&self) -> f64 {
        self.read_memory_field("VmHWM")
    }

    pub fn get_cpu_seconds(&self) -> f64 {
        let stat = self.read_proc_file("stat");
        // utime and stime are the 12th and 13th fields after the program name, which is in parentheses.
        let (_, fields) = stat.rsplit_once(')').unwrap();
        let tick_count: f64 =
            fields.split_whitespace().skip(11).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
        tick_count / CLOCK_TICKS_PER_SECOND
    }

    /// Returns the sum of all series of the metric `name`, or 0 if the metrics endpoint is unavailable.
    pub fn fetch_metric(&self, name: &str) -> f64 {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let response = agent.get(format!("http://{}/metrics", self.metrics_port.get_address())).call();
        let body = response.and_then(|mut response| response.body_mut().read_to_string()).unwrap_or_default();
        let series = body.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Returns a field of `/proc/PID/status` in bytes.
    fn read_memory_field(&self, field: &str) -> f64 {
        let status = self.read_proc_file("status");
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        let kibibytes: f64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        kibibytes * 1024.0
    }

    fn read_proc_file(&self, file_name: &str) -> String {
        let stdout = self.read_stdout();
        let process_id = stdout.trim();
        fs::read_to_string(format!("/proc/{process_id}/{file_name}")).unwrap()
    }
}
