//! Finds the broker settings under which a job can never start a transaction or join its group. librdkafka retries
//! such requests, and reports only a timeout.

use std::sync::atomic::Ordering;

use super::admin::Brokers;
use super::client::KafkaClient;
use super::producer_config::get_transaction_timeout_millis;
use crate::error::{Error, Result};

/// The default replication factor of both internal topics.
const DEFAULT_REPLICATION_FACTOR: usize = 3;

/// A role that a broker can have only after Kafka has created an internal topic, which it does on first use.
pub(super) struct Coordinator {
    description: &'static str,
    topic: &'static str,
    replication_setting: &'static str,
    /// The settings that a cluster of one broker needs.
    single_broker_config: &'static str,
}

pub(super) const TRANSACTION_COORDINATOR: Coordinator = Coordinator {
    description: "transaction coordinator",
    topic: "__transaction_state",
    replication_setting: "transaction.state.log.replication.factor",
    single_broker_config: "transaction.state.log.replication.factor=1 and transaction.state.log.min.isr=1",
};

pub(super) const GROUP_COORDINATOR: Coordinator = Coordinator {
    description: "group coordinator",
    topic: "__consumer_offsets",
    replication_setting: "offsets.topic.replication.factor",
    single_broker_config: "offsets.topic.replication.factor=1",
};

impl KafkaClient {
    /// Fails if the configuration of the brokers prevents the pipeline's transactions or its consumer group. Returns
    /// a note if that is likely but cannot be checked.
    pub fn check_coordinators(&self) -> Result<Option<String>> {
        let policy = self.pipeline.policy;
        if !policy.is_exactly_once() {
            return Ok(None);
        }
        // The broker that is asked may be failing, while the job can run on the others.
        let Ok(brokers) = self.describe_brokers() else { return Ok(None) };
        let coordinators = [(&TRANSACTION_COORDINATOR, true), (&GROUP_COORDINATOR, policy.is_streaming())];
        let mut causes = Vec::new();
        for (coordinator, _) in coordinators.into_iter().filter(|&(_, is_used)| is_used) {
            causes.extend(self.describe_missing_topic(coordinator, &brokers));
        }
        if !causes.is_empty() {
            let causes = causes.join(". Also, ");
            if brokers.config.is_empty() {
                return Ok(Some(format!("this user may not read the broker configuration, and {causes}")));
            }
            return Err(Error::fatal(causes));
        }
        let timeout_millis = get_transaction_timeout_millis(self.sink());
        match brokers.get_number("transaction.max.timeout.ms") {
            Some(max_millis) if max_millis < timeout_millis => Err(Error::fatal(format!(
                "the transaction timeout of {timeout_millis} ms exceeds the brokers' transaction.max.timeout.ms; set \
                 `transaction.timeout.ms` in kafka.config to {max_millis} or less"
            ))),
            _ => Ok(None),
        }
    }

    /// Makes the timeout of a request to `coordinator` fatal if the cluster is too small to have one.
    pub(super) fn explain_timeout(&self, coordinator: &Coordinator, error: Error) -> Error {
        if !error.is_retriable() || self.has_found_coordinator.load(Ordering::Relaxed) {
            return error;
        }
        match self.describe_brokers().ok().and_then(|brokers| self.describe_missing_topic(coordinator, &brokers)) {
            Some(cause) => Error::fatal(format!("{error}; {cause}")),
            None => error,
        }
    }

    /// Returns the cause and the remedy, unless the coordinator's topic is known to exist or can be created.
    fn describe_missing_topic(&self, coordinator: &Coordinator, brokers: &Brokers) -> Option<String> {
        let &Coordinator { description, topic, replication_setting, single_broker_config } = coordinator;
        let configured_factor = brokers.get_number(replication_setting);
        let factor = configured_factor.unwrap_or(DEFAULT_REPLICATION_FACTOR);
        if brokers.count >= factor {
            return None;
        }
        let setting = match (self.fetch_topics(&[topic]).as_deref(), configured_factor) {
            (Ok([None]), Some(_)) => format!("because {replication_setting} is {factor}"),
            (Ok([Some(_)]), _) | (_, Some(_)) => return None,
            (_, None) => format!("if {replication_setting} has its default of {factor}"),
        };
        Some(format!(
            "Kafka at {} has no {description} {setting}, while {} broker(s) are running. Start more brokers, or give a \
             single broker {single_broker_config}",
            self.sink().bootstrap_servers,
            brokers.count
        ))
    }
}
