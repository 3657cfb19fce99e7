//! The actions of an operator on a running streaming job and its topics: edits, resets, and changes to the topics.

use fastrand::Rng;
use parking_lot::Mutex;

use super::history::{ActionLog, PartitionIncrease};
use super::scheduler::FaultKind;
use super::supervisor::Supervisor;
use crate::support::{Deployment, Job, KafkaCluster, Table, wait_until_ok};

/// The brokers of the job's topics.
#[derive(Default)]
pub struct Brokers<'a> {
    /// Held during each broker fault and each administrative request, because those requests are not retried.
    pub lock: Mutex<()>,
    /// The cluster, if the operator may restart all of its brokers to truncate the tail of a log.
    pub restartable_cluster: Option<&'a KafkaCluster>,
}

/// No edit changes a record's value, so the audit does not depend on the job's definition.
pub struct Operator<'a> {
    source: &'a dyn Deployment,
    supervisor: &'a Supervisor,
    brokers: &'a Brokers<'a>,
    log: &'a Mutex<ActionLog>,
    /// The job without its optional second pipeline.
    job: Job,
    tables: Vec<Table>,
    header_version: u32,
    has_second_pipeline: bool,
}

fn get_timestamp() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

impl<'a> Operator<'a> {
    pub fn new(
        source: &'a dyn Deployment,
        job: &Job,
        supervisor: &'a Supervisor,
        brokers: &'a Brokers<'a>,
        log: &'a Mutex<ActionLog>,
    ) -> Self {
        let tables = Table::ALL.to_vec();
        Self {
            source,
            supervisor,
            brokers,
            log,
            job: job.clone(),
            tables,
            header_version: 0,
            has_second_pipeline: false,
        }
    }

    pub fn perform_action(&mut self, rng: &mut Rng) -> FaultKind {
        match rng.u8(..12) {
            0..2 => self.rename_header(rng),
            2 => self.reorder_tables(rng),
            3 => self.remove_and_restore_table(rng),
            4 => self.change_splits(rng),
            5 => self.toggle_second_pipeline(rng),
            6 => self.reset_job(),
            7 => self.delete_state(),
            8..10 => self.add_partition(rng),
            _ => match self.brokers.restartable_cluster.filter(|_| rng.bool()) {
                Some(cluster) => self.truncate_tail(cluster, rng),
                None => self.truncate_head(rng),
            },
        }
    }

    fn get_header_name(&self) -> String {
        format!("key_{}", self.header_version)
    }

    fn build_job(&self, tables: &[Table]) -> Job {
        let mut job = self.job.clone().with_tables(tables);
        if self.header_version > 0 {
            job = job
                .with_table_option("read_key_enabled", true)
                .with_table_option("key_field_name", self.get_header_name())
                .with_sink_option("kafka_headers_fields", [self.get_header_name()]);
        }
        if !self.has_second_pipeline {
            return job;
        }
        let second_pipeline = Job::new_streaming(self.source, &[Table::Hashes]).with_kafka(&job.kafka);
        let topic_prefix = job.get_topic("second");
        job.with_pipeline(&second_pipeline.with_topic_prefix(&topic_prefix))
    }

    fn restart_job(&self, operation: impl FnOnce()) {
        self.supervisor.restart_all_instances(&self.build_job(&self.tables), operation);
    }

    /// Deploys an edit, usually as a rolling update.
    fn deploy_job(&self, rng: &mut Rng) {
        if rng.u8(..4) > 0 {
            self.supervisor.deploy_rolling_update(&self.build_job(&self.tables), rng);
        } else {
            self.restart_job(|| {});
        }
    }

    fn rename_header(&mut self, rng: &mut Rng) -> FaultKind {
        self.header_version += 1;
        self.log.lock().header_name = Some(self.get_header_name());
        self.deploy_job(rng);
        "operator: header renamed"
    }

    fn reorder_tables(&mut self, rng: &mut Rng) -> FaultKind {
        rng.shuffle(&mut self.tables);
        self.deploy_job(rng);
        "operator: tables reordered"
    }

    fn remove_and_restore_table(&self, rng: &mut Rng) -> FaultKind {
        let mut remaining_tables = self.tables.clone();
        remaining_tables.remove(rng.usize(..self.tables.len()));
        for tables in [&remaining_tables, &self.tables] {
            self.supervisor.deploy_rolling_update(&self.build_job(tables), rng);
        }
        "operator: table removed and restored"
    }

    fn change_splits(&mut self, rng: &mut Rng) -> FaultKind {
        self.job = self.job.clone().with_source_option("splits", rng.u8(2..=4));
        self.deploy_job(rng);
        "operator: splits changed"
    }

    fn toggle_second_pipeline(&mut self, rng: &mut Rng) -> FaultKind {
        self.has_second_pipeline ^= true;
        self.deploy_job(rng);
        "operator: second pipeline added or removed"
    }

    fn reset_job(&self) -> FaultKind {
        self.restart_job(|| {
            // A killed instance counts as running until its session in the consumer group times out.
            wait_until_ok("`reset` to succeed", || {
                let outcome = self.build_job(&self.tables).spawn_command("reset", &["--yes"]).wait_for_exit();
                if outcome.status.success() { Ok(()) } else { Err(outcome.stderr) }
            });
            self.log.lock().reset_timestamps.push(get_timestamp());
        });
        "operator: reset"
    }

    fn delete_state(&self) -> FaultKind {
        self.restart_job(|| {
            let _guard = self.brokers.lock.lock();
            // There is none if no instance has connected since the previous deletion.
            for topic in self.job.kafka.list_topics(&format!("keyferry.{}.", self.job.name)) {
                self.job.kafka.delete_topic(&topic);
            }
        });
        "operator: state topic deleted"
    }

    /// Adds the partition while the job is running.
    fn add_partition(&self, rng: &mut Rng) -> FaultKind {
        let table = self.tables[rng.usize(..self.tables.len())];
        let topic = self.job.get_topic(table.get_name());
        let _guard = self.brokers.lock.lock();
        let partition_count = self.job.kafka.get_partition_count(&topic) + 1;
        let increase = PartitionIncrease { table, partition_count, timestamp: get_timestamp() };
        self.log.lock().partition_increases.push(increase);
        self.job.kafka.increase_partitions(&topic, partition_count);
        "operator: partition added"
    }

    /// Excludes Redis streams, whose entries are not sent again when retention deletes them.
    fn truncate_head(&self, rng: &mut Rng) -> FaultKind {
        let table = Table::UPSERT[rng.usize(..Table::UPSERT.len())];
        let topic = self.job.get_topic(table.get_name());
        self.restart_job(|| {
            let _guard = self.brokers.lock.lock();
            let mut records = self.job.kafka.read_visible_records(&topic);
            let Some(last_deleted) = rng.choice(&records).cloned() else { return };
            records.retain(|record| record.partition == last_deleted.partition && record.offset <= last_deleted.offset);
            self.job.kafka.delete_records_before(&topic, last_deleted.partition, last_deleted.offset + 1);
            self.log.lock().deleted_segments.push((table, records));
        });
        "operator: head of a log deleted"
    }

    fn truncate_tail(&self, cluster: &KafkaCluster, rng: &mut Rng) -> FaultKind {
        // The new end must not precede the start of the log, so a topic whose head has been deleted is excluded.
        let mut tables = self.tables.clone();
        tables.retain(|&table| self.log.lock().iter_deleted_segments(table).next().is_none());
        let topic = self.job.get_topic(tables[rng.usize(..tables.len())].get_name());
        self.restart_job(|| {
            let _guard = self.brokers.lock.lock();
            let records = self.job.kafka.read_visible_records(&topic);
            let Some(first_deleted) = rng.choice(&records) else { return };
            cluster.truncate_partition(&topic, first_deleted.partition, first_deleted.offset);
            self.job.kafka.wait_until_replicated();
        });
        "operator: tail of a log truncated"
    }
}
