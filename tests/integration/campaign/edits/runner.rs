//! Runs sequences in parallel, and shrinks those that fail.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Instant;

use parking_lot::Mutex;

use super::executor::{EventCounts, Executor};
use super::fixture::Fixture;
use super::oracle::{Violation, ViolationKind};
use super::sequence::{Sequence, Step};
use crate::support::{KafkaCluster, Redis};

/// A sequence mostly waits for the broker, so the workers can outnumber the cores.
const WORKERS_PER_CORE: usize = 4;
const PROGRESS_INTERVAL: usize = 100;

pub struct Failure {
    /// The last step is the one that failed.
    pub sequence: Sequence,
    pub violation: Violation,
    last_command_log: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sequence, violation: Violation { kind, message }, last_command_log } = self;
        writeln!(formatter, "Seed {} failed with {kind:?}: {message}", sequence.seed)?;
        write!(formatter, "The steps:\n{sequence}The last command: {last_command_log}")
    }
}

pub struct Runner {
    failpoints: String,
    /// Whether a failed sequence is run again without each of its steps, to find those that the failure needs.
    shrinks_failures: bool,
    event_counts: Mutex<EventCounts>,
}

/// The servers of one worker.
struct Servers<'a> {
    redis: Redis,
    private_cluster: Option<&'a KafkaCluster>,
}

impl Runner {
    pub fn new(failpoints: &str, shrinks_failures: bool) -> Self {
        Self { failpoints: failpoints.to_owned(), shrinks_failures, event_counts: Mutex::default() }
    }

    /// Prints each failure when it occurs, and the number of steps of each kind at the end.
    pub fn run_seeds(&self, seeds: Range<u64>) -> Vec<Failure> {
        let started_at = Instant::now();
        let (restarting_sequences, other_sequences): (Vec<_>, Vec<_>) = seeds
            .clone()
            .map(Sequence::generate)
            .partition(|sequence| sequence.steps.iter().any(Step::is_tail_truncation));
        let worker_count = WORKERS_PER_CORE * thread::available_parallelism().unwrap().get();
        let mut failures = self.run_sequences(other_sequences, worker_count, None);
        if !restarting_sequences.is_empty() {
            // These run last and alone, because a broker starts too slowly while the other workers use every core.
            let private_cluster = KafkaCluster::start_single_broker(&[]);
            failures.extend(self.run_sequences(restarting_sequences, 1, Some(&private_cluster)));
        }
        let event_lines: String =
            self.event_counts.lock().iter().map(|(label, count)| format!("{count:>7} {label}\n")).collect();
        println!("Edit sequences, seeds {seeds:?}, {} s\n{event_lines}", started_at.elapsed().as_secs());
        failures
    }

    fn run_sequences(
        &self,
        sequences: Vec<Sequence>,
        worker_count: usize,
        private_cluster: Option<&KafkaCluster>,
    ) -> Vec<Failure> {
        let sequence_count = sequences.len();
        let remaining_sequences = Mutex::new(sequences.into_iter().enumerate());
        let take_sequence = || remaining_sequences.lock().next();
        let failures = Mutex::new(Vec::new());
        let run_worker = || {
            let servers = Servers { redis: Redis::start(), private_cluster };
            while let Some((index, sequence)) = take_sequence() {
                if index > 0 && index.is_multiple_of(PROGRESS_INTERVAL) {
                    println!("{index} of {sequence_count} sequences started");
                }
                if let Some(failure) = self.check_sequence(&servers, sequence) {
                    println!("{failure}");
                    failures.lock().push(failure);
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..worker_count.min(sequence_count) {
                scope.spawn(run_worker);
            }
        });
        failures.into_inner()
    }

    fn check_sequence(&self, servers: &Servers, sequence: Sequence) -> Option<Failure> {
        let (event_counts, failure) = self.run_sequence(servers, sequence);
        for (label, count) in event_counts {
            *self.event_counts.lock().entry(label).or_default() += count;
        }
        failure.map(|failure| if self.shrinks_failures { self.shrink_failure(servers, failure) } else { failure })
    }

    fn run_sequence(&self, servers: &Servers, mut sequence: Sequence) -> (EventCounts, Option<Failure>) {
        let fixture = Fixture::new(&servers.redis, servers.private_cluster, &self.failpoints);
        fixture.apply_writes(&sequence.initial_data);
        let mut executor = Executor::new(fixture, sequence.initial_job.clone());

        let failed_step = sequence.steps.iter().enumerate().find_map(|(index, step)| {
            let verdict = catch_unwind(AssertUnwindSafe(|| executor.execute_step(step))).unwrap_or_else(|payload| {
                let message = payload.downcast_ref::<String>().cloned().unwrap_or_default();
                Err(Violation { kind: ViolationKind::Panic, message })
            });
            Some((index, verdict.err()?))
        });
        let failure = failed_step.map(|(index, violation)| {
            sequence.steps.truncate(index + 1);
            Failure { sequence, violation, last_command_log: executor.last_command_log }
        });
        (executor.event_counts, failure)
    }

    /// Removes each step without which the same kind of violation still occurs.
    fn shrink_failure(&self, servers: &Servers, mut failure: Failure) -> Failure {
        for index in (0..failure.sequence.steps.len() - 1).rev() {
            if index + 1 >= failure.sequence.steps.len() {
                continue;
            }
            let mut candidate = failure.sequence.clone();
            candidate.steps.remove(index);
            if let (_, Some(smaller_failure)) = self.run_sequence(servers, candidate)
                && smaller_failure.violation.kind == failure.violation.kind
            {
                failure = smaller_failure;
            }
        }
        failure
    }
}
