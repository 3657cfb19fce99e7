//! Runs the instances of a streaming job, restarts those that exit, and deploys edits of the job.

use fastrand::Rng;
use parking_lot::Mutex;

use super::exit_monitor::ExitMonitor;
use super::scheduler::{FaultKind, sleep_random_duration};
use crate::support::{Job, Keyferry, Proxy};

pub struct Supervisor {
    instances: Vec<Instance>,
    pub exit_monitor: ExitMonitor,
}

struct Instance {
    /// Each instance has its own Kafka proxy, so that a network fault can affect a single instance.
    proxy: Proxy,
    state: Mutex<InstanceState>,
}

struct InstanceState {
    /// During a rolling update, the instances have different jobs.
    job: Job,
    process: Option<Keyferry>,
}

impl Instance {
    fn start(job: &Job) -> Self {
        let proxy = Proxy::for_kafka(&job.kafka);
        let job = job.clone().with_kafka_proxy(&proxy);
        Self { state: Mutex::new(InstanceState { process: Some(job.start_until_caught_up()), job }), proxy }
    }
}

impl Supervisor {
    pub fn start(job: &Job, instance_count: usize) -> Self {
        let instances = (0..instance_count).map(|_| Instance::start(job)).collect();
        Self { instances, exit_monitor: ExitMonitor::default() }
    }

    pub fn get_proxies(&self) -> impl Iterator<Item = &Proxy> {
        self.instances.iter().map(|instance| &instance.proxy)
    }

    pub fn restart_exited_instances(&self) {
        for instance in &self.instances {
            let InstanceState { job, process } = &mut *instance.state.lock();
            if let Some(exited_process) = process.take_if(|process| process.get_exit_status().is_some()) {
                self.exit_monitor.check_exit(&exited_process.wait_for_exit());
            }
            process.get_or_insert_with(|| job.start(&[]));
        }
    }

    fn stop_process(&self, process: &mut Option<Keyferry>) {
        if let Some(process) = process.take() {
            self.exit_monitor.check_exit(&process.stop());
        }
    }

    /// Restarts one instance at a time with `job`.
    pub fn deploy_rolling_update(&self, job: &Job, rng: &mut Rng) {
        for instance in &self.instances {
            let mut state = instance.state.lock();
            self.stop_process(&mut state.process);
            state.job = job.clone().with_kafka_proxy(&instance.proxy);
            drop(state);
            self.restart_exited_instances();
            sleep_random_duration(rng, 200..2_500);
        }
    }

    /// Stops all instances, calls `operation`, and starts them with `job`.
    pub fn restart_all_instances(&self, job: &Job, operation: impl FnOnce()) {
        let mut states: Vec<_> = self.instances.iter().map(|instance| instance.state.lock()).collect();
        for (instance, state) in self.instances.iter().zip(&mut states) {
            self.stop_process(&mut state.process);
            state.job = job.clone().with_kafka_proxy(&instance.proxy);
        }
        operation();
        drop(states);
        self.restart_exited_instances();
    }

    /// Kills, stops or suspends a random instance, and then restarts or resumes it.
    pub fn inject_process_fault(&self, rng: &mut Rng) -> Option<FaultKind> {
        self.restart_exited_instances();
        let mut state = self.instances[rng.usize(..self.instances.len())].state.lock();
        let suspend_process = |process: &Keyferry, rng: &mut Rng, range_ms| {
            process.suspend();
            sleep_random_duration(rng, range_ms);
            process.resume();
        };
        // The instance has no process if an operator action is about to restart it.
        let process = state.process.as_ref()?;
        let kind = match rng.u8(..10) {
            0..3 => {
                process.kill();
                state.process = None;
                "streaming job: kill -9"
            }
            3..6 => {
                self.stop_process(&mut state.process);
                "streaming job: SIGTERM"
            }
            6..9 => {
                suspend_process(process, rng, 200..2_000);
                "streaming job: suspended briefly"
            }
            _ => {
                suspend_process(process, rng, 8_000..14_000);
                "streaming job: suspended until it is replaced"
            }
        };
        drop(state);
        self.restart_exited_instances();
        Some(kind)
    }
}
