//! A transaction of another producer, which stays open until the test ends it.

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::{KafkaClient, Record, WAIT_TIMEOUT};

pub struct OpenTransaction(BaseProducer);

impl KafkaClient {
    /// Writes the key and the value of `record` to its partition of `topic`, without a commit.
    pub fn open_transaction(&self, transactional_id: &str, topic: &str, record: &Record) -> OpenTransaction {
        let producer: BaseProducer = ClientConfig::new()
            .set("bootstrap.servers", &self.bootstrap_servers)
            .set("transactional.id", transactional_id)
            .set("transaction.timeout.ms", "600000")
            .create()
            .unwrap();
        producer.init_transactions(WAIT_TIMEOUT).unwrap();
        producer.begin_transaction().unwrap();
        let message = BaseRecord::to(topic).partition(record.partition).key(&record.key);
        producer.send(BaseRecord { payload: record.value.as_ref(), ..message }).map_err(|(error, _)| error).unwrap();
        producer.flush(WAIT_TIMEOUT).unwrap();
        OpenTransaction(producer)
    }
}

impl OpenTransaction {
    /// Panics if the producer has been fenced.
    pub fn commit(self) {
        self.0.commit_transaction(WAIT_TIMEOUT).unwrap();
    }

    pub fn abort(self) {
        self.0.abort_transaction(WAIT_TIMEOUT).unwrap();
    }
}
