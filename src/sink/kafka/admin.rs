//! Describes topics and brokers.

use std::collections::{BTreeSet, HashMap};

use rdkafka::admin::{AdminOptions, ConfigResource, OwnedResourceSpecifier, ResourceSpecifier};
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;

use super::client::KafkaClient;
use super::config::REQUEST_TIMEOUT;
use super::native_admin;
use super::topic::Topic;
use crate::error::Result;

/// The number of running brokers, and the configuration of one of them.
pub struct Brokers {
    pub count: usize,
    /// Empty if the user lacks DescribeConfigs on the cluster.
    pub(super) config: HashMap<String, String>,
}

impl Brokers {
    pub fn get_number(&self, name: &str) -> Option<usize> {
        self.config.get(name)?.parse().ok()
    }
}

impl KafkaClient {
    /// Returns the topic for each of `names`, without its configuration, or `None` if it does not exist.
    pub fn fetch_topics(&self, names: &[&str]) -> Result<Vec<Option<Topic>>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let distinct_names: BTreeSet<_> = names.iter().copied().collect();
        let client = self.metadata_consumer.client().native_client();
        let results = native_admin::describe_topics(client, distinct_names)
            .map_err(|code| self.convert_error_code("cannot look up topics in", code))?;
        let find_topic = |&name: &&str| match results.get(name) {
            Some(Ok(topic)) => Ok(Some(topic.clone())),
            None | Some(Err(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::UnknownTopic)) => Ok(None),
            Some(Err(code)) => Err(self.convert_error_code(&format!("cannot look up the topic {name} in"), *code)),
        };
        names.iter().map(find_topic).collect()
    }

    /// Like [`Self::fetch_topics`], but includes the configuration.
    pub fn describe_topics(&self, names: &[&str]) -> Result<Vec<Option<Topic>>> {
        let mut topics = self.fetch_topics(names)?;
        // Tables may share a topic, and librdkafka rejects a request that names one twice.
        let existing_names: BTreeSet<_> = topics.iter().flatten().map(|topic| topic.name.clone()).collect();
        if existing_names.is_empty() {
            return Ok(topics);
        }
        let specifiers: Vec<_> = existing_names.iter().map(|name| ResourceSpecifier::Topic(name)).collect();
        let results = crate::build_runtime()?
            .block_on(self.admin.describe_configs(&specifiers, &build_admin_options()))
            .map_err(|error| self.convert_error("cannot read the topic configuration in", &error))?;
        for resource in results.into_iter().flatten() {
            let OwnedResourceSpecifier::Topic(name) = &resource.specifier else { continue };
            for topic in topics.iter_mut().flatten().filter(|topic| topic.name == *name) {
                topic.config = collect_config(&resource);
            }
        }
        let limits = topics.iter().flatten().map(|topic| (topic.name.clone(), topic.get_max_record_bytes(self.sink())));
        self.record_limits.lock().extend(limits);
        Ok(topics)
    }

    /// Returns the size limit of a record in `topic`. It sends a request only if the topic has not been described.
    pub fn fetch_max_record_bytes(&self, topic: &str) -> Result<usize> {
        if let Some(&max_bytes) = self.record_limits.lock().get(topic) {
            return Ok(max_bytes);
        }
        let topic = self.describe_topics(&[topic])?.remove(0);
        Ok(topic.map_or(usize::MAX, |topic| topic.get_max_record_bytes(self.sink())))
    }

    pub fn describe_brokers(&self) -> Result<Brokers> {
        let convert_error = |error| self.convert_error("cannot read the broker configuration in", &error);
        let metadata = self.metadata_consumer.fetch_metadata(Some(&self.sink().state_topic), REQUEST_TIMEOUT);
        let metadata = metadata.map_err(convert_error)?;
        // The broker that has just responded is running, while another may have stopped since the metadata was updated.
        let broker_ids = metadata.brokers().iter().map(|broker| broker.id());
        let Some(broker_id) = broker_ids.max_by_key(|&id| id == metadata.orig_broker_id()) else {
            return Err(self.convert_error_code("cannot reach", RDKafkaErrorCode::BrokerNotAvailable));
        };
        let specifiers = [ResourceSpecifier::Broker(broker_id)];
        let request = self.admin.describe_configs(&specifiers, &build_admin_options());
        let resources = crate::build_runtime()?.block_on(request).map_err(convert_error)?;
        let config = resources.iter().flatten().flat_map(collect_config).collect();
        Ok(Brokers { count: metadata.brokers().len(), config })
    }
}

pub(super) fn build_admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT))
}

fn collect_config(resource: &ConfigResource) -> HashMap<String, String> {
    resource.entries.iter().filter_map(|entry| Some((entry.name.clone(), entry.value.clone()?))).collect()
}
