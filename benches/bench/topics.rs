//! Reads topics of millions of records as a `read_committed` consumer, without buffering them.

use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::job::JOB_NAME_PREFIX;
use crate::support::{WAIT_TIMEOUT, wait_until, wait_until_ok};

const POLL_TIMEOUT: Duration = Duration::from_secs(30);

/// Each method that takes a `prefix` applies to all topics whose name starts with it.
pub struct TopicClient {
    config: ClientConfig,
    read_committed_consumer: BaseConsumer,
    read_uncommitted_consumer: BaseConsumer,
}

struct TopicPartition {
    topic: String,
    partition: i32,
}

impl TopicClient {
    pub fn new(bootstrap_servers: &str) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", bootstrap_servers);
        let create_consumer =
            |isolation_level| config.clone().set("isolation.level", isolation_level).create().unwrap();
        Self {
            read_committed_consumer: create_consumer("read_committed"),
            read_uncommitted_consumer: create_consumer("read_uncommitted"),
            config,
        }
    }

    fn list_partitions(&self, prefix: &str) -> Vec<TopicPartition> {
        let metadata =
            wait_until_ok("the Kafka metadata", || self.read_committed_consumer.fetch_metadata(None, WAIT_TIMEOUT));
        let mut partitions = Vec::new();
        for topic in metadata.topics().iter().filter(|topic| topic.name().starts_with(prefix)) {
            for partition in topic.partitions() {
                partitions.push(TopicPartition { topic: topic.name().to_owned(), partition: partition.id() });
            }
        }
        partitions
    }

    /// Returns the sum of the end offsets, which every record and every transaction marker increases.
    pub fn sum_end_offsets(&self, prefix: &str) -> i64 {
        self.sum_high_watermarks(&self.read_uncommitted_consumer, prefix)
    }

    /// Returns the sum of the offsets up to which a `read_committed` consumer can read.
    pub fn sum_last_stable_offsets(&self, prefix: &str) -> i64 {
        self.sum_high_watermarks(&self.read_committed_consumer, prefix)
    }

    fn sum_high_watermarks(&self, consumer: &BaseConsumer, prefix: &str) -> i64 {
        let mut sum = 0;
        for TopicPartition { topic, partition } in self.list_partitions(prefix) {
            let (_, high_watermark) =
                wait_until_ok(&topic, || consumer.fetch_watermarks(&topic, partition, WAIT_TIMEOUT));
            sum += high_watermark;
        }
        sum
    }

    /// Returns a `read_committed` consumer that is assigned every partition from offset 0.
    pub fn create_consumer(&self, prefix: &str) -> BaseConsumer {
        let mut config = self.config.clone();
        let consumer: BaseConsumer = config
            .set("group.id", "bench")
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "earliest")
            .set("isolation.level", "read_committed")
            .set("fetch.wait.max.ms", "100")
            .set("fetch.queue.backoff.ms", "5")
            .create()
            .unwrap();
        let mut assignment = TopicPartitionList::new();
        for TopicPartition { topic, partition } in self.list_partitions(prefix) {
            assignment.add_partition_offset(&topic, partition, Offset::Offset(0)).unwrap();
        }
        consumer.assign(&assignment).unwrap();
        consumer
    }

    /// Calls `handle_record` for every committed record, and returns the record count. No producer may be active.
    pub fn read_records(&self, prefix: &str, handle_record: impl FnMut(&BorrowedMessage)) -> u64 {
        // A commit returns before the broker has written the transaction markers.
        wait_until("no transaction is open", || self.sum_last_stable_offsets(prefix) == self.sum_end_offsets(prefix));
        self.consume_records(prefix, handle_record)
    }

    /// As [`Self::read_records`], but stops at a transaction that is still open.
    pub fn consume_records(&self, prefix: &str, mut handle_record: impl FnMut(&BorrowedMessage)) -> u64 {
        let consumer = self.create_consumer(prefix);
        let mut remaining_partition_count = consumer.assignment().unwrap().count();
        let mut record_count = 0;
        while remaining_partition_count > 0 {
            match consumer.poll(POLL_TIMEOUT) {
                Some(Ok(record)) => {
                    handle_record(&record);
                    record_count += 1;
                }
                Some(Err(KafkaError::PartitionEOF(_))) => remaining_partition_count -= 1,
                Some(Err(error)) => panic!("cannot read the topics {prefix}*: {error}"),
                None => panic!("cannot read the topics {prefix}*: no record within {POLL_TIMEOUT:?}"),
            }
        }
        record_count
    }

    /// Deletes the table topics and the state topics of every benchmark job.
    pub fn delete_job_topics(&self) {
        let partitions = self.list_partitions("");
        let mut topics: Vec<_> = partitions.iter().map(|partition| partition.topic.as_str()).collect();
        topics.retain(|topic| topic.contains(JOB_NAME_PREFIX));
        // The partitions of a topic are adjacent.
        topics.dedup();
        if !topics.is_empty() {
            let admin_client: AdminClient<DefaultClientContext> = self.config.create().unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(admin_client.delete_topics(&topics, &AdminOptions::new())).unwrap();
        }
    }
}
