//! The job files, topics and processes of one sequence.

use std::fs;

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{BaseProducer, Producer};
use redis::Connection;
use serde_json::json;
use tempfile::TempDir;

use super::definition::{INITIAL_PARTITION_COUNT, JobDefinition, Mode, TableDefinition};
use super::expected::ExpectedTable;
use super::write::{OTHER_JOB_DB, Write};
use crate::support::{KafkaClient, KafkaCluster, Keyferry, Outcome, Record, Redis, WAIT_TIMEOUT, wait_until};

/// Deletes its topics when it is dropped.
pub struct Fixture<'a> {
    pub job_name: String,
    pub kafka: KafkaClient,
    /// The cluster of `kafka`, if the sequence may restart it.
    pub private_cluster: Option<&'a KafkaCluster>,
    redis_port: u16,
    connection: Mutex<Connection>,
    /// The failpoints of every command of the job under test.
    failpoints: &'a str,
    directory: TempDir,
}

impl<'a> Fixture<'a> {
    /// Deletes all keys of `redis`.
    pub fn new(redis: &Redis, private_cluster: Option<&'a KafkaCluster>, failpoints: &'a str) -> Self {
        redis.run_command("FLUSHALL");
        Self {
            job_name: format!("edits-{:012x}", fastrand::u64(..1 << 48)),
            kafka: private_cluster.map_or_else(KafkaClient::get_shared, KafkaCluster::create_client),
            private_cluster,
            redis_port: redis.get_port(),
            connection: Mutex::new(redis.connect().unwrap()),
            failpoints,
            directory: TempDir::new().unwrap(),
        }
    }

    /// A write to a key of another type has no effect.
    pub fn apply_writes(&self, writes: &[Write]) {
        let mut pipeline = redis::pipe();
        for Write { db, command } in writes {
            let args: Vec<_> = command.split(' ').collect();
            pipeline.cmd("SELECT").arg(db).cmd(args[0]).arg(&args[1..]);
        }
        let replies: Vec<redis::Value> = pipeline.ignore_errors().query(&mut *self.connection.lock()).unwrap();
        for reply in replies {
            if let redis::Value::ServerError(error) = reply {
                assert_eq!(error.code(), "WRONGTYPE", "{error}");
            }
        }
    }

    pub fn read_expected_tables(&self, job: &JobDefinition) -> Vec<ExpectedTable> {
        let connection = &mut self.connection.lock();
        job.bind_tables().into_iter().map(|bound| ExpectedTable::read(connection, bound)).collect()
    }

    /// Prefixes `topic` with the job name.
    pub fn qualify_topic(&self, topic: &str) -> String {
        format!("{}.{topic}", self.job_name)
    }

    pub fn read_history(&self, topic: &str) -> Vec<Record> {
        self.kafka.read_history(&self.qualify_topic(topic))
    }

    fn spawn_keyferry(&self, job_file: &serde_json::Value, args: &[&str], failpoints: &str) -> Keyferry {
        let path = self.directory.path().join("job.json");
        fs::write(&path, job_file.to_string()).unwrap();
        let mut command = Keyferry::build_command(&[args[0], path.to_str().unwrap()]);
        command.args(&args[1..]).env("KEYFERRY_FAILPOINTS", failpoints);
        Keyferry::spawn(command)
    }

    /// Runs the subcommand `args[0]` on `job`. A streaming job is stopped when every pipeline has caught up.
    pub fn run_command(&self, job: &JobDefinition, args: &[&str], crash_failpoint: Option<&str>) -> Outcome {
        let mut job_file = job.build_job_file(&self.job_name, self.redis_port, &self.kafka.bootstrap_servers);
        if crash_failpoint.is_some() {
            // These options spread the rows over several commits.
            job_file["env"]["checkpoint.interval"] = json!(10);
            job_file["env"]["read_limit.rows_per_second"] = json!(200);
        }
        let failpoints = format!("{},{}", self.failpoints, crash_failpoint.unwrap_or_default());
        let process = self.spawn_keyferry(&job_file, args, &failpoints);
        if job.mode != Mode::Streaming || args[0] != "run" {
            return process.wait_for_exit();
        }
        wait_until("every pipeline has caught up", || {
            process.get_exit_status().is_some()
                || process.read_stderr().matches("caught up").count() >= job.count_pipelines()
        });
        process.stop()
    }

    /// Runs an incremental job whose name starts with that of the job under test, and whose pattern matches every key.
    pub fn run_other_job(&self, topic: &str, table: &TableDefinition) -> Outcome {
        let mut source = table.data_type.build_config();
        source["keys"] = json!("*");
        source["host"] = json!("127.0.0.1");
        source["port"] = json!(self.redis_port);
        source["db_num"] = json!(OTHER_JOB_DB);
        let job_file = json!({
            "env": { "job.name": format!("{}-other", self.job_name), "snapshot": "incremental", "parallelism": 1 },
            "source": { "Redis": source },
            "sink": { "Kafka": {
                "bootstrap.servers": self.kafka.bootstrap_servers,
                "topic": self.qualify_topic(topic),
                "topic.partitions": INITIAL_PARTITION_COUNT,
            } },
        });
        self.spawn_keyferry(&job_file, &["run"], "").wait_for_exit()
    }

    fn build_client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.kafka.bootstrap_servers);
        config
    }

    /// Aborts the transactions that a crashed run of `job` has left open, as the broker does after their timeout.
    pub fn abort_transactions(&self, job: &JobDefinition) {
        for transactional_id in job.list_transactional_ids(&self.job_name) {
            let mut config = self.build_client_config();
            config.set("transactional.id", transactional_id).set("retry.backoff.ms", "10");
            let producer: BaseProducer = config.create().unwrap();
            producer.init_transactions(WAIT_TIMEOUT).unwrap();
        }
    }

    pub fn list_state_topics(&self) -> Vec<String> {
        self.kafka.list_topics(&format!("keyferry.{}.", self.job_name))
    }
}

impl Drop for Fixture<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        // One request for all topics costs the broker much less than one for each.
        let topics = self.kafka.list_topics(&self.job_name);
        let topics: Vec<_> = topics.iter().map(String::as_str).collect();
        if !topics.is_empty() {
            let admin_client: AdminClient<DefaultClientContext> = self.build_client_config().create().unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(admin_client.delete_topics(&topics, &AdminOptions::new())).unwrap();
        }
    }
}
