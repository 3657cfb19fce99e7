//! The Markdown report that the benchmark prints.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{fmt, fs};

use crate::Args;
use crate::comparison::Comparison;

const BATCH_HEADER: &str = "Job | Program | Rows | Seconds | Raw read, s | × raw read | Own CPU, µs per row | \
                            Redis CPU, × raw read | Slowest command | Peak MB | Bound, MB | Goal";
const MEASUREMENT_HEADER: &str = "Measurement | Value | Goal";

/// The cells of one row under [`BATCH_HEADER`].
pub type BatchRow = [String; 12];

pub struct Report {
    pub redis_version: String,
    pub failures: Vec<String>,
    pub comparison: Comparison,
    batch_rows: Vec<String>,
    measurement_rows: Vec<String>,
    environment_description: String,
    started_at: Instant,
}

impl Report {
    pub fn new(args: &Args, seatunnel_home: Option<&Path>) -> Self {
        let mut environment_description = describe_environment(args);
        if let Some(path) = &args.baseline {
            environment_description += &describe_baseline(path);
        }
        if let Some(home) = seatunnel_home {
            environment_description += &describe_seatunnel(home);
        }
        Self {
            redis_version: "Redis".to_owned(),
            failures: Vec::new(),
            comparison: Comparison::default(),
            batch_rows: Vec::new(),
            measurement_rows: Vec::new(),
            environment_description,
            started_at: Instant::now(),
        }
    }

    /// Prints `message` to stderr.
    pub fn log_progress(&self, message: &str) {
        eprintln!("[{:4} s] {message}", self.started_at.elapsed().as_secs());
    }

    pub fn add_batch_row(&mut self, cells: BatchRow) {
        let row = cells.join(" | ");
        self.log_progress(&row);
        self.batch_rows.push(row);
    }

    pub fn add_measurement(&mut self, name: &str, value: &str, goal: &str) {
        let row = format!("{name} | {value} | {goal}");
        self.log_progress(&row);
        self.measurement_rows.push(row);
    }

    /// Adds a measurement whose goal is that `value` does not exceed `max_value`.
    pub fn add_bounded_measurement(&mut self, name: &str, value: f64, max_value: f64, unit: &str) {
        let formatted_value = highlight_missed_goal(format_quantity(value, unit), value <= max_value);
        self.add_measurement(name, &formatted_value, &format!("at most {}", format_quantity(max_value, unit)));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_table(formatter, BATCH_HEADER, &self.batch_rows)?;
        write_table(formatter, MEASUREMENT_HEADER, &self.measurement_rows)?;
        write!(formatter, "{}", self.comparison)?;
        writeln!(
            formatter,
            "A value in bold misses its goal. {}, {}",
            self.redis_version, self.environment_description
        )?;
        for failure in &self.failures {
            writeln!(formatter, "\nFailed: {failure}")?;
        }
        Ok(())
    }
}

/// Returns `text` in bold unless `is_goal_met`.
pub fn highlight_missed_goal(text: String, is_goal_met: bool) -> String {
    if is_goal_met { text } else { format!("**{text}**") }
}

/// Writes nothing if `rows` is empty.
pub fn write_table(formatter: &mut fmt::Formatter, header: &str, rows: &[String]) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(formatter, "| {header} |")?;
    writeln!(formatter, "|{}", "---|".repeat(header.split('|').count()))?;
    for row in rows {
        writeln!(formatter, "| {row} |")?;
    }
    writeln!(formatter)
}

fn format_quantity(value: f64, unit: &str) -> String {
    let precision = if value < 20.0 && value.fract() != 0.0 { 2 } else { 0 };
    format!("{value:.precision$} {unit}")
}

fn describe_environment(args: &Args) -> String {
    let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap();
    let memory_info = fs::read_to_string("/proc/meminfo").unwrap();
    let memory_kibibytes: f64 = find_field(&memory_info, "MemTotal").trim_end_matches(" kB").parse().unwrap();
    format!(
        "Kafka {kafka_version} (one node, three partitions per topic) on {java_version}, and {keyferry_version} share \
         {core_count} cores of {cpu_model} and {memory_gibibytes:.0} GiB. \
         Each batch job is the fastest run of {run_count}.",
        kafka_version = find_field(include_str!("../../scripts/servers"), "KAFKA_VERSION="),
        java_version = get_program_version("java"),
        keyferry_version = get_program_version(&args.keyferry),
        core_count = std::thread::available_parallelism().unwrap(),
        cpu_model = find_field(&cpu_info, "model name"),
        memory_gibibytes = memory_kibibytes / f64::from(1 << 20),
        run_count = args.repeat_count,
    )
}

fn describe_baseline(path: &Path) -> String {
    format!(
        " The baseline is {} (`{}`). A ratio is keyferry's value divided by the baseline's. The time, the CPU time and \
         the peak memory in the table of ratios are each the minimum over a job's runs.",
        get_program_version(path),
        path.file_name().unwrap_or_default().display(),
    )
}

fn describe_seatunnel(home: &Path) -> String {
    let entries = fs::read_dir(home.join("connectors")).expect("SEATUNNEL_HOME has no connectors directory");
    let connector_jar = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .find(|file_name| file_name.starts_with("connector-redis"))
        .expect("SEATUNNEL_HOME has no Redis connector");
    format!(
        " SeaTunnel (`{connector_jar}`) runs on Zeta in local mode, without exactly-once, with `batch_size = 1000`, \
         `linger.ms = 50`, `batch.size = 524288`, lz4 and the parallel garbage collector."
    )
}

/// Returns the first line that `program --version` prints.
fn get_program_version(program: impl AsRef<OsStr>) -> String {
    let mut command = Command::new(program);
    let output = command.arg("--version").output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or("an unknown version").to_owned()
}

/// Returns the value in the first line of `text` that starts with `name`.
fn find_field<'a>(text: &'a str, name: &str) -> &'a str {
    match text.lines().find_map(|line| line.strip_prefix(name)) {
        Some(value) => value.trim_start_matches(['\t', ' ', ':']),
        None => "unknown",
    }
}
