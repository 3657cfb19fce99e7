//! Runs the write and fault tasks of a round concurrently, and counts the injected faults.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::support::{Audit, WAIT_TIMEOUT, poll_until};

/// The label of a kind of fault in the report.
pub type FaultKind = &'static str;

type Task<'a> = Box<dyn FnOnce(&Round, &mut Rng) + Send + 'a>;

/// Each task gets its own thread and random number generator. The faults of one task are sequential; those of
/// different tasks can overlap.
#[derive(Default)]
pub struct Scheduler<'a> {
    tasks: Vec<Task<'a>>,
}

impl<'a> Scheduler<'a> {
    pub fn add_task(&mut self, task: impl FnOnce(&Round, &mut Rng) + Send + 'a) {
        self.tasks.push(Box::new(task));
    }

    /// Adds a task that calls `inject_fault` repeatedly, each time after a random delay in `delay_range_ms`.
    /// `inject_fault` must revert its fault, and returns its kind, or `None` if the fault had no effect.
    pub fn add_fault_task(
        &mut self,
        delay_range_ms: Range<u64>,
        inject_fault: impl Fn(&mut Rng) -> Option<FaultKind> + Send + 'a,
    ) {
        self.add_task(move |round, rng| {
            while !poll_until(Duration::from_millis(rng.u64(delay_range_ms.clone())), || round.is_finished()) {
                if let Some(kind) = inject_fault(rng) {
                    round.count_fault(kind);
                }
            }
        });
    }

    /// As [`Self::add_fault_task`], but only for the first two thirds of the round. An operator's action often makes
    /// keyferry compare the topics with Redis, which would hide a row that an earlier fault has lost.
    pub fn add_operator_task(
        &mut self,
        delay_range_ms: Range<u64>,
        mut perform_action: impl FnMut(&mut Rng) -> FaultKind + Send + 'a,
    ) {
        self.add_task(move |round, rng| {
            let now = Instant::now();
            let deadline = now + round.ends_at.duration_since(now) * 2 / 3;
            let is_finished = || round.is_finished() || Instant::now() > deadline;
            while !poll_until(Duration::from_millis(rng.u64(delay_range_ms.clone())), is_finished) {
                round.count_fault(perform_action(rng));
            }
        });
    }

    /// Runs all tasks for `duration`, and returns when every task has ended.
    pub fn run_round(self, title: &str, seed: u64, duration: Duration) -> Round {
        let title = format!("{title}, seed {seed}, {} s", duration.as_secs());
        println!("{title}: started");
        let round = Round {
            title,
            ends_at: Instant::now() + duration,
            is_aborted: false.into(),
            fault_counts: Mutex::default(),
        };
        let mut root_rng = Rng::with_seed(seed);
        thread::scope(|scope| {
            for task in self.tasks {
                let round = &round;
                let mut rng = root_rng.fork();
                scope.spawn(move || {
                    let _guard = AbortOnPanic(round);
                    task(round, &mut rng);
                });
            }
        });
        round
    }
}

/// One execution of all tasks with one seed.
pub struct Round {
    title: String,
    ends_at: Instant,
    /// Set when a task panics, so that the other tasks end early.
    is_aborted: AtomicBool,
    fault_counts: Mutex<BTreeMap<FaultKind, usize>>,
}

impl Round {
    pub fn is_finished(&self) -> bool {
        Instant::now() > self.ends_at || self.is_aborted.load(Ordering::Relaxed)
    }

    /// Returns true if the round was aborted, or if the servers have had [`WAIT_TIMEOUT`] to recover since its end.
    pub fn is_past_recovery_deadline(&self) -> bool {
        Instant::now() >= self.ends_at + WAIT_TIMEOUT || self.is_aborted.load(Ordering::Relaxed)
    }

    pub fn count_fault(&self, kind: FaultKind) {
        *self.fault_counts.lock().entry(kind).or_default() += 1;
    }

    pub fn print_report(&self, audit: &Audit) {
        let fault_counts = self.fault_counts.lock();
        let total_count: usize = fault_counts.values().sum();
        let fault_lines: String = fault_counts.iter().map(|(kind, count)| format!("{count:>7} {kind}\n")).collect();
        println!("{}\n{total_count} faults injected\n{fault_lines}{audit}", self.title);
    }
}

/// Aborts the round if it is dropped during a panic.
struct AbortOnPanic<'a>(&'a Round);

impl Drop for AbortOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}: aborted", self.0.title);
            self.0.is_aborted.store(true, Ordering::Relaxed);
        }
    }
}

pub fn sleep_random_duration(rng: &mut Rng, range_ms: Range<u64>) {
    sleep(Duration::from_millis(rng.u64(range_ms)));
}
