//! A fixture's files, and the servers and commands that its job runs with.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::record_file::TopicRecord;
use crate::support::{KafkaClient, Keyferry, Redis, SchemaRegistry};

/// Starts the lines of `setup.redis` that run the job. Only the recorder executes them.
pub const DIRECTIVE_PREFIX: char = '>';

/// How a successful run of a fixture's job ends.
#[derive(Clone, Copy)]
pub enum Completion {
    /// A batch job exits with this code.
    Exit(i32),
    /// A streaming job logs `caught up`, and is then stopped.
    CaughtUp,
}

/// A directory `tests/fixtures/<format>/<name>`. Its job name is fixed, so the tests that use it run one at a time.
pub struct Fixture {
    pub directory: PathBuf,
    /// `<format>.<name>`. The name of each of the job's topics contains it, followed by a dot.
    job_name: String,
    pub completion: Completion,
}

impl Fixture {
    pub fn new(format: &str, name: &str, completion: Completion) -> Self {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(format).join(name);
        Self { directory, job_name: format!("{format}.{name}"), completion }
    }

    /// Reads the fixture's own file, or else the one of that name in the format's `shared` directory.
    fn read_file(&self, file_name: &str) -> String {
        let path = self.directory.join(file_name);
        fs::read_to_string(&path)
            .or_else(|_| fs::read_to_string(self.directory.with_file_name("shared").join(file_name)))
            .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
    }

    /// Returns the lines of a file, without comments and empty lines.
    pub fn read_lines(&self, file_name: &str) -> Vec<String> {
        let text = self.read_file(file_name);
        text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned).collect()
    }

    pub fn read_json_lines(&self, file_name: &str) -> Vec<Value> {
        self.read_lines(file_name).iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn read_records(&self, file_name: &str) -> Vec<TopicRecord> {
        self.read_json_lines(file_name).iter().map(TopicRecord::from_json).collect()
    }
}

/// Waits until no other test uses the topics of `job_name`.
fn lock_job_name(job_name: &str) -> MutexGuard<'static, ()> {
    static LOCKS: Mutex<BTreeMap<String, &Mutex<()>>> = Mutex::new(BTreeMap::new());
    let job_lock = *LOCKS.lock().entry(job_name.to_owned()).or_insert_with(|| Box::leak(Box::default()));
    job_lock.lock()
}

/// The servers for one fixture's job.
pub struct Environment<'a> {
    pub fixture: &'a Fixture,
    pub kafka: KafkaClient,
    pub redis: Redis,
    pub registry: Option<SchemaRegistry>,
    edited_job_file: Option<NamedTempFile>,
    _job_name_guard: MutexGuard<'static, ()>,
}

impl<'a> Environment<'a> {
    /// Starts an empty Redis and, if the job uses one, an empty registry. Deletes the job's topics from the broker.
    pub fn start(fixture: &'a Fixture) -> Self {
        let registry = fixture.read_file("job.conf").contains("REGISTRY_URL").then(SchemaRegistry::start);
        let environment = Self {
            fixture,
            kafka: KafkaClient::get_shared(),
            redis: Redis::start(),
            registry,
            edited_job_file: None,
            _job_name_guard: lock_job_name(&fixture.job_name),
        };
        for topic in environment.list_topics() {
            environment.kafka.delete_topic(&topic);
        }
        environment
    }

    /// Executes the Redis commands of a file, and skips its directives.
    pub fn execute_redis_commands(&self, file_name: &str) {
        for line in self.fixture.read_lines(file_name) {
            if !line.starts_with(DIRECTIVE_PREFIX) {
                self.redis.run_command(&line);
            }
        }
    }

    /// Makes later commands use a copy of `job.conf` with `edit` applied to its lines. The file must have no includes.
    pub fn edit_job_file(&mut self, edit: impl FnOnce(&mut Vec<String>)) {
        let mut lines = self.fixture.read_lines("job.conf");
        edit(&mut lines);
        let file = self.edited_job_file.insert(NamedTempFile::new().unwrap());
        fs::write(file, lines.join("\n")).unwrap();
    }

    /// Starts `keyferry run` for the job. `command` is the binary, without arguments.
    pub fn start_job(&self, command: Command, args: &[&str]) -> Keyferry {
        self.start_command(command, "run", args)
    }

    pub fn start_command(&self, mut command: Command, subcommand: &str, args: &[&str]) -> Keyferry {
        let recorded_path = self.fixture.directory.join("job.conf");
        let job_path = self.edited_job_file.as_ref().map_or(&*recorded_path, NamedTempFile::path);
        command.arg(subcommand).arg(job_path).args(args);
        command.env("JOB_NAME", &self.fixture.job_name);
        command.env("REDIS_PORT", self.redis.get_port().to_string());
        command.env("KAFKA_SERVERS", &self.kafka.bootstrap_servers);
        if let Some(registry) = &self.registry {
            command.env("REGISTRY_URL", registry.get_url());
        }
        Keyferry::spawn(command)
    }

    /// Runs the job until it has sent everything, and asserts that it ends as the fixture's [`Completion`] says.
    #[track_caller]
    pub fn complete_job(&self, command: Command, args: &[&str]) {
        let process = self.start_job(command, args);
        match self.fixture.completion {
            Completion::Exit(code) => {
                process.wait_for_exit().assert_exit_code(code);
            }
            Completion::CaughtUp => {
                process.wait_for_log("caught up");
                process.stop().assert_exit_code(0);
            }
        }
    }

    pub fn list_topics(&self) -> Vec<String> {
        self.kafka.list_topics(&format!("{}.", self.fixture.job_name))
    }

    pub fn read_state_records(&self) -> Vec<TopicRecord> {
        self.read_topics(|topic| topic.ends_with(".state"))
    }

    /// Returns the committed rows, tombstones and dead letters, ordered by topic, partition and offset.
    pub fn read_output_records(&self) -> Vec<TopicRecord> {
        self.read_topics(|topic| !topic.ends_with(".state"))
    }

    fn read_topics(&self, is_selected: impl Fn(&str) -> bool) -> Vec<TopicRecord> {
        let mut records = Vec::new();
        for topic in self.list_topics().into_iter().filter(|topic| is_selected(topic)) {
            let history = self.kafka.read_history(&topic);
            records.extend(history.into_iter().map(|record| TopicRecord { topic: topic.clone(), record }));
        }
        records
    }
}
