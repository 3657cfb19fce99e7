//! Runs a full batch job repeatedly, and kills or suspends its processes during the runs.

use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use super::exit_monitor::ExitMonitor;
use super::scheduler::{Round, sleep_random_duration};
use super::write_generator::CONSTANT_KEY_PREFIX;
use crate::support::{Audit, Deployment, Job, Keyferry, Proxy, Table, poll_until};

pub struct BatchRunner {
    job: Job,
    pub proxy: Proxy,
    /// The end time of each run in milliseconds since the Unix epoch, for comparison with record timestamps.
    run_end_timestamps: Mutex<Vec<i64>>,
    exit_monitor: ExitMonitor,
}

impl BatchRunner {
    pub fn new(job: Job) -> Self {
        let proxy = Proxy::for_kafka(&job.kafka);
        Self {
            job: job.with_kafka_proxy(&proxy).with_rate_limit(400).with_env_option("checkpoint.interval", 300),
            proxy,
            run_end_timestamps: Mutex::default(),
            exit_monitor: ExitMonitor::default(),
        }
    }

    pub fn run_until_finished(&self, round: &Round, rng: &mut Rng) {
        for run_id in (1..).take_while(|_| !round.is_finished()) {
            let mut attempts = self.start_run_with_fault(run_id, round, rng);
            while !self.wait_for_any_success(attempts, round) {
                if self.exit_monitor.get_fatal_error().is_some() {
                    return;
                }
                assert!(!round.is_past_recovery_deadline(), "run {run_id} still fails after the faults have ended");
                attempts = vec![self.start_attempt(run_id)];
            }
            self.run_end_timestamps.lock().push(jiff::Timestamp::now().as_millisecond());
        }
    }

    fn start_attempt(&self, run_id: u32) -> Keyferry {
        self.job.start(&["--run-id", &run_id.to_string()])
    }

    /// Starts a run, and may kill or suspend its first attempt and start a second one. Returns the attempts that
    /// were not killed.
    fn start_run_with_fault(&self, run_id: u32, round: &Round, rng: &mut Rng) -> Vec<Keyferry> {
        let first_attempt = self.start_attempt(run_id);
        sleep_random_duration(rng, 500..3_000);
        if first_attempt.get_exit_status().is_some() {
            return vec![first_attempt];
        }
        match rng.u8(..3) {
            0 => {
                first_attempt.kill();
                round.count_fault("batch job: kill -9");
                vec![self.start_attempt(run_id)]
            }
            1 => {
                first_attempt.suspend();
                let successor = self.start_attempt(run_id);
                poll_until(Duration::from_millis(rng.u64(1_000..4_000)), || successor.get_exit_status().is_some());
                first_attempt.resume();
                round.count_fault("batch job: suspended while a successor starts");
                vec![first_attempt, successor]
            }
            _ => vec![first_attempt],
        }
    }

    /// Waits for all `attempts` to exit, and returns whether one of them succeeded. No timeout applies until the
    /// round has finished, because faults can delay an attempt indefinitely.
    fn wait_for_any_success(&self, attempts: Vec<Keyferry>, round: &Round) -> bool {
        let mut has_succeeded = false;
        for attempt in attempts {
            while !poll_until(Duration::from_secs(1), || attempt.get_exit_status().is_some() || round.is_finished()) {}
            let outcome = attempt.wait_for_exit();
            self.exit_monitor.check_exit(&outcome);
            has_succeeded |= outcome.status.success();
        }
        has_succeeded
    }

    /// Checks that each run contains every constant key, and no row twice.
    pub fn audit_runs(&self, source: &dyn Deployment) -> Audit {
        let mut constant_rows = Table::Strings.read_expected_rows(source);
        constant_rows.retain(|key, _| key.starts_with(CONSTANT_KEY_PREFIX));
        let mut history = self.job.read_history(Table::Strings);
        let mut run_audits = Vec::new();
        for &end_timestamp in self.run_end_timestamps.lock().iter() {
            let run_records: Vec<_> = history.extract_if(.., |record| record.timestamp <= end_timestamp).collect();
            let mut run_audit = Audit::from_full_batch(&run_records, &constant_rows);
            // A run also contains the keys that change, which are not in `constant_rows`.
            run_audit.orphaned.clear();
            run_audits.push(run_audit);
        }
        let mut audit: Audit = run_audits.into_iter().sum();
        audit.fatal_errors.extend(self.exit_monitor.get_fatal_error());
        audit
    }
}
