//! Shows the progress of passes: one bar for the job on a terminal, and otherwise a periodic log line per pipeline.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressStyle};

use super::stats::{PassProgress, Stats};
use crate::spans;

const UPDATE_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Hides the progress bar while `write` writes to the terminal.
pub fn suspend_bar<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(write)
}

/// Shows progress until it is dropped.
pub struct Progress {
    stop_sender: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Progress {
    /// A bar is shown if `allows_bar` is true and standard error is a terminal. Callers disallow it if it would be
    /// interleaved with console rows or JSON logs.
    pub fn start(pipeline_stats: Vec<Arc<Stats>>, allows_bar: bool) -> Self {
        let mut reporters = if allows_bar && std::io::stderr().is_terminal() {
            vec![Reporter::new(Output::Bar, pipeline_stats)]
        } else {
            pipeline_stats.into_iter().map(|stats| Reporter::new(Output::Log, vec![stats])).collect()
        };
        let (stop_sender, stop_receiver) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            while stop_receiver.recv_timeout(UPDATE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                for reporter in &mut reporters {
                    reporter.report_progress(Instant::now());
                }
            }
        });
        Self { stop_sender, thread: Some(thread) }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        // Both calls fail only if the thread has panicked.
        let _ = self.stop_sender.send(());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Output {
    Bar,
    Log,
}

/// Reports the combined progress of some pipelines. With [`Output::Log`] it has exactly one pipeline.
struct Reporter {
    output: Output,
    pipeline_stats: Vec<Arc<Stats>>,
    /// `None` while none of the pipelines has a pass in progress.
    meter: Option<PassMeter>,
}

impl Reporter {
    fn new(output: Output, pipeline_stats: Vec<Arc<Stats>>) -> Self {
        Self { output, pipeline_stats, meter: None }
    }

    fn report_progress(&mut self, now: Instant) {
        let mut row_count = 0;
        let mut passes = Vec::new();
        for stats in &self.pipeline_stats {
            let metrics = stats.lock_metrics();
            for counts in &metrics.row_counts {
                row_count += counts.sent_count + counts.unchanged_count;
            }
            passes.extend(metrics.pass);
        }
        if passes.is_empty() {
            self.meter = None;
            return;
        }
        let total = PassProgress {
            scanned_key_count: passes.iter().map(|pass| pass.scanned_key_count).sum(),
            total_key_count: passes.iter().map(|pass| pass.total_key_count).sum(),
        };
        let meter = self.meter.get_or_insert_with(|| PassMeter::new(self.output, row_count, now));
        meter.update_bar(row_count, total);
        if self.output == Output::Log && now - meter.logged_at >= LOG_INTERVAL {
            let _span = spans::create_pipeline_span(&self.pipeline_stats[0].pipeline.name).entered();
            tracing::info!("scanned about {} keys: {}", HumanCount(total.scanned_key_count), meter.bar.message());
            meter.logged_at = now;
        }
    }
}

/// Computes the throughput and the remaining time of a pass.
struct PassMeter {
    /// With [`Output::Log`] the bar is hidden, and only estimates the remaining time.
    bar: ProgressBar,
    /// The number of rows that were read before the pass.
    initial_row_count: u64,
    logged_at: Instant,
}

impl PassMeter {
    fn new(output: Output, initial_row_count: u64, started_at: Instant) -> Self {
        let bar = match output {
            Output::Bar => {
                let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {wide_msg}");
                BARS.add(ProgressBar::no_length().with_style(style.expect("the template is valid")))
            }
            Output::Log => ProgressBar::hidden(),
        };
        Self { bar, initial_row_count, logged_at: started_at }
    }

    fn update_bar(&self, total_row_count: u64, pass: PassProgress) {
        let row_count = total_row_count - self.initial_row_count;
        let rows_per_second = row_count as f64 / (self.bar.elapsed() + UPDATE_INTERVAL).as_secs_f64();
        let mut message = format!("{} rows, {} per second", HumanCount(row_count), HumanCount(rows_per_second as u64));
        if let Some(total_key_count) = pass.total_key_count {
            self.bar.set_length(total_key_count);
            self.bar.set_position(total_key_count.min(pass.scanned_key_count));
            message += &format!(", about {} left", HumanDuration(self.bar.eta()));
        }
        self.bar.set_message(message);
    }
}

impl Drop for PassMeter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        BARS.remove(&self.bar);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};

    use super::*;
    use crate::job::{self, Overrides};

    #[test]
    fn the_progress_log_line_names_its_pipeline_and_is_written_only_during_a_pass() {
        let text = "env { job.name = shop }\nsource { Redis { host = h, keys = k, data_type = string } }\n\
                    sink { Console {} }";
        let job = job::parse_job(text, &Overrides::default()).unwrap();
        let stats = Stats::new(&job.pipelines[0]);
        let mut reporter = Reporter::new(Output::Log, vec![stats.clone()]);
        let mut log_file = tempfile::tempfile().unwrap();
        let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(log_file.try_clone().unwrap()).finish();
        tracing::subscriber::with_default(subscriber, || {
            let started_at = Instant::now();
            stats.begin_pass(None);
            stats.add_scanned_keys(1200);
            reporter.report_progress(started_at);
            reporter.report_progress(started_at + LOG_INTERVAL);
            stats.end_pass();
            reporter.report_progress(started_at + 2 * LOG_INTERVAL);
        });

        let mut log = String::new();
        log_file.rewind().unwrap();
        log_file.read_to_string(&mut log).unwrap();
        assert_eq!(log.lines().count(), 1, "{log}");
        assert!(log.contains(&format!("pipeline{{id={}}}", job.pipelines[0].name)), "{log}");
        assert!(log.contains("scanned about 1,200 keys: 0 rows"), "{log}");
    }
}
