//! A Redis server with a job, and assertions on what each command writes to the job's topics.

use std::collections::BTreeMap;
use std::ops::Deref;

use serde_json::{Value, json};

use crate::support::{Audit, Deployment, Job, KafkaClient, Outcome, Record, Redis, Rows, Table, get_live_records};

pub const KEY_COUNT: usize = 200;
pub const PARTITION_COUNT: usize = 3;
pub const STRINGS: &[Table] = &[Table::Strings];
pub const REBUILD_LOG: &str = "rebuilding the ledger from the topic";

#[derive(Clone, Copy)]
pub enum Mode {
    Incremental,
    Streaming,
}

/// Numbers of committed records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Writes {
    pub row_count: usize,
    pub tombstone_count: usize,
}

impl Writes {
    pub const NONE: Self = Self::new(0, 0);

    pub const fn new(row_count: usize, tombstone_count: usize) -> Self {
        Self { row_count, tombstone_count }
    }
}

/// An [`Outcome`] whose exit code has been asserted, so that the caller may ignore it.
pub struct CheckedOutcome(Outcome);

impl Deref for CheckedOutcome {
    type Target = Outcome;

    fn deref(&self) -> &Outcome {
        &self.0
    }
}

pub struct Scenario {
    pub redis: Redis,
    /// The job before any edit. The names of all data topics of the scenario start with its name.
    pub job: Job,
}

impl Scenario {
    /// Starts Redis with [`KEY_COUNT`] keys for each table. The job has not run.
    pub fn new(mode: Mode, tables: &[Table]) -> Self {
        let redis = Redis::start();
        for &table in tables {
            redis.populate_table(table, KEY_COUNT as u64);
        }
        let job = match mode {
            Mode::Incremental => Job::new_incremental(&redis, tables),
            Mode::Streaming => Job::new_streaming(&redis, tables),
        };
        Self { redis, job: job.with_sink_option("topic.partitions", PARTITION_COUNT) }
    }

    pub fn configure_job(self, configure: impl FnOnce(Job) -> Job) -> Self {
        Self { job: configure(self.job), ..self }
    }

    pub fn with_kafka(self, kafka: &KafkaClient) -> Self {
        self.configure_job(|job| job.with_kafka(kafka))
    }

    /// Makes all tables write to the topic of [`Self::get_shared_topic`].
    pub fn with_shared_topic(self) -> Self {
        let topic = self.get_shared_topic();
        self.configure_job(|job| job.with_sink_option("topic", topic))
    }

    pub fn get_shared_topic(&self) -> String {
        self.job.get_topic("shared")
    }

    #[track_caller]
    pub fn complete_first_run(self) -> Self {
        self.job.run_until_complete(&[]).assert_exit_code(0);
        self
    }

    pub fn run_redis_commands(&self, commands: &[&str]) {
        for command in commands {
            self.redis.run_command(command);
        }
    }

    pub fn increment_all_strings(&self) {
        self.redis.run_commands(&(0..KEY_COUNT).map(|id| format!("INCR string:{id}")).collect::<Vec<_>>());
    }

    /// Counts the committed records of all data topics.
    pub fn count_writes(&self) -> Writes {
        let mut topics = self.job.kafka.list_topics(&self.job.name);
        topics.retain(|topic| topic.starts_with(&self.job.name));
        let records: Vec<_> = topics.iter().flat_map(|topic| self.job.kafka.read_history(topic)).collect();
        let tombstone_count = records.iter().filter(|record| record.value.is_none()).count();
        Writes::new(records.len() - tombstone_count, tombstone_count)
    }

    /// Calls `operation`, and returns its result and the records that were committed meanwhile.
    pub fn measure_writes<T>(&self, operation: impl FnOnce() -> T) -> (T, Writes) {
        let before = self.count_writes();
        let result = operation();
        let after = self.count_writes();
        (result, Writes::new(after.row_count - before.row_count, after.tombstone_count - before.tombstone_count))
    }

    /// Asserts that `command` exits with `expected_code` after it has written exactly `expected_writes`.
    #[track_caller]
    pub fn assert_command(
        &self,
        command: impl FnOnce() -> Outcome,
        expected_code: i32,
        expected_writes: Writes,
    ) -> CheckedOutcome {
        let (outcome, writes) = self.measure_writes(command);
        outcome.assert_exit_code(expected_code);
        assert_eq!(writes, expected_writes, "\n{}{}", outcome.stdout, outcome.stderr);
        CheckedOutcome(outcome)
    }

    #[track_caller]
    pub fn assert_run_writes(&self, job: &Job, expected: Writes) -> CheckedOutcome {
        self.assert_command(|| job.run_until_complete(&[]), 0, expected)
    }

    #[track_caller]
    pub fn assert_repair_writes(&self, job: &Job, expected: Writes) -> CheckedOutcome {
        self.assert_command(|| job.run_command("repair", &["--yes"]), 0, expected)
    }

    /// Asserts that a run exits with 1 before it writes, and that its error contains `remedy`.
    #[track_caller]
    pub fn assert_run_is_refused(&self, job: &Job, remedy: &str) -> CheckedOutcome {
        let outcome = self.assert_command(|| job.run_until_complete(&[]), 1, Writes::NONE);
        outcome.assert_stderr_contains(remedy);
        outcome
    }

    /// Asserts that another run writes nothing, and does so from its stored ledger.
    #[track_caller]
    pub fn assert_state_is_current(&self, job: &Job) {
        assert_no_rebuild(&self.assert_run_writes(job, Writes::NONE));
    }

    /// Asserts the invariant for a job whose tables are unmodified [`Table`]s with a topic each.
    #[track_caller]
    pub fn assert_in_sync(&self, job: &Job) {
        job.audit_topics(&self.redis).assert_clean();
        self.assert_state_is_current(job);
    }

    /// Compares the shared topic with the rows of `tables`.
    pub fn audit_shared_topic(&self, tables: &[Table]) -> Audit {
        let rows: Rows = tables.iter().flat_map(|table| table.read_expected_rows(&self.redis)).collect();
        Audit::from_upsert_topic(&self.job.kafka.read_history(&self.get_shared_topic()), &rows)
    }

    /// Asserts the invariant for a table with any definition. The expected records, with their partitions and headers,
    /// are those that a new job with the same definition writes to an empty topic.
    #[track_caller]
    pub fn assert_equals_first_run(&self, job: &Job, table_name: &str) {
        let topic = job.get_topic(table_name);
        let new_job = job.clone_with_new_name();
        let new_job = (new_job.clone().with_topic_prefix(&new_job.name))
            .with_env_option("job.mode", ())
            .with_env_option("snapshot", "incremental")
            .with_sink_option("topic.partitions", job.kafka.get_partition_count(&topic));
        new_job.run(&[]).assert_exit_code(0);
        let expected_history = job.kafka.read_history(&new_job.get_topic(table_name));
        let history = job.kafka.read_history(&topic);

        let rows: BTreeMap<_, _> =
            expected_history.iter().map(|record| (record.key.clone(), record.value.clone().unwrap())).collect();
        Audit::from_upsert_topic(&history, &rows).assert_clean();
        for (record, expected) in get_live_records(&history).into_iter().zip(get_live_records(&expected_history)) {
            let key = record.key.escape_ascii();
            assert_eq!((record.partition, &record.headers), (expected.partition, &expected.headers), "key {key}");
        }
        self.assert_state_is_current(job);
    }
}

#[track_caller]
pub fn assert_no_rebuild(outcome: &Outcome) {
    assert!(!outcome.stderr.contains(REBUILD_LOG), "the run read its topic:\n{}", outcome.stderr);
}

/// Returns an entry of `tables_configs` for the rows of [`Table::Strings`] whose keys match `pattern`.
pub fn build_string_config(pattern: &str) -> Value {
    let mut config = Table::Strings.build_config();
    config["keys"] = json!(pattern);
    config
}

/// Changes the pattern of the job's only table, [`Table::Strings`]. The table keeps its name and its topic.
pub fn with_pattern(job: &Job, pattern: &str) -> Job {
    let mut config = build_string_config(pattern);
    config["schema"]["table"] = json!("string");
    job.clone().with_tables(&[]).with_table_config(config)
}

/// Returns a record of another producer, in the partition that the default partitioner selects for `key`.
pub fn build_foreign_record(key: &str, value: &str) -> Record {
    let partition = crate::spec::kafka_sink::compute_librdkafka_partition(key.as_bytes(), PARTITION_COUNT as i32);
    Record { partition, ..Record::new(key, value) }
}
