//! Makes topics ready for a job. `run` and `check` take the same steps, and `check` takes them as a dry run.

use std::time::{Duration, Instant};

use backon::BlockingRetryable;
use rdkafka::admin::NewPartitions;
use rdkafka::error::RDKafkaErrorCode;

use super::admin::build_admin_options;
use super::backoff::build_constant_backoff;
use super::client::KafkaClient;
use super::config::REQUEST_TIMEOUT;
use super::native_admin::{self, AdminError};
use super::topic::Topic;
use super::topic_config::{NewTopic, list_upgrade_changes};
use super::topic_role::TopicRole;
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::text::escape;

const NEW_TOPIC_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// If a new topic has no configuration after this time, the user is assumed to lack the permission to read it.
const NEW_TOPIC_CONFIG_TIMEOUT: Duration = Duration::from_secs(1);

impl KafkaClient {
    /// Creates those of `required_topics` that are missing, and returns all of them with their configuration. Fails if
    /// the job cannot use one, and logs the settings that can lose records.
    pub fn ensure_topics(&self, required_topics: &[(&str, TopicRole)]) -> Result<Vec<Topic>> {
        let is_dry_run = false;
        let names: Vec<_> = required_topics.iter().map(|&(name, _)| name).collect();
        let mut topics = Vec::new();
        let mut missing_topics = Vec::new();
        for (&required_topic, topic) in required_topics.iter().zip(self.describe_topics(&names)?) {
            match topic {
                Some(topic) => topics.push(topic),
                None => missing_topics.push(required_topic),
            }
        }
        if !missing_topics.is_empty() {
            self.create_topics(&missing_topics, is_dry_run)?.into_iter().for_each(|note| tracing::info!("{note}"));
            topics = self.wait_for_topics(&names)?;
        }
        for (topic, &(_, role)) in topics.iter().zip(required_topics) {
            self.prepare_topic(topic, role, is_dry_run)?.into_iter().for_each(|warning| self.warn_once(warning));
        }
        Ok(topics)
    }

    /// Checks an existing topic and, if it is the state topic, updates it. Returns its warnings.
    pub fn prepare_topic(&self, topic: &Topic, role: TopicRole, is_dry_run: bool) -> Result<Vec<String>> {
        topic.check_config(self.sink(), role)?;
        if let TopicRole::State { split_count } = role
            && topic.partition_count < split_count
        {
            self.add_partitions(&topic.name, split_count as usize, is_dry_run)?;
            if !is_dry_run {
                let message = format!("adding a partition per split to the topic {}", topic.name);
                return Err(Error::transient(message).with_cause(Cause::PartitionsAdded));
            }
        }
        Ok(self.upgrade_config(topic.clone(), role, is_dry_run).list_warnings(self.sink(), role))
    }

    /// Returns `topic` without the settings that were replaced. If the brokers refuse, it keeps them for its warnings.
    fn upgrade_config(&self, mut topic: Topic, role: TopicRole, is_dry_run: bool) -> Topic {
        let changes = list_upgrade_changes(self.sink(), &topic, role);
        if changes.is_empty() {
            return topic;
        }
        match native_admin::alter_topic_config(self.admin.inner().native_client(), &topic.name, &changes, is_dry_run) {
            Ok(()) => {
                topic.config.retain(|name, _| changes.iter().all(|(changed_name, _)| changed_name != name));
                if !is_dry_run {
                    tracing::info!("updated the settings of the topic {}, which release 0.1.0 created", topic.name);
                }
            }
            Err(error) => tracing::debug!("cannot update the topic {}: {}", topic.name, escape(error.to_string())),
        }
        topic
    }

    /// A broker may receive a new topic later than the controller, and its configuration later still.
    fn wait_for_topics(&self, names: &[&str]) -> Result<Vec<Topic>> {
        let started_at = Instant::now();
        let require_topic = |(topic, name): (Option<Topic>, &&str)| match topic {
            Some(topic) if !topic.config.is_empty() || started_at.elapsed() >= NEW_TOPIC_CONFIG_TIMEOUT => Ok(topic),
            _ => Err(Error::transient(format!("the new topic {name} is not in the broker's metadata yet"))),
        };
        let describe_all = || self.describe_topics(names)?.into_iter().zip(names).map(require_topic).collect();
        std::thread::sleep(NEW_TOPIC_POLL_INTERVAL);
        describe_all
            .retry(build_constant_backoff(NEW_TOPIC_POLL_INTERVAL))
            // The error of a failed request is never `Transient`, so it is not retried here.
            .when(|error: &Error| error.kind == ErrorKind::Transient && started_at.elapsed() < REQUEST_TIMEOUT)
            .call()
    }

    /// Creates `topics`, and returns a note for each optional setting that the brokers have refused.
    pub fn create_topics(&self, topics: &[(&str, TopicRole)], is_dry_run: bool) -> Result<Vec<String>> {
        let mut new_topics: Vec<NewTopic<'_>> = Vec::new();
        for &(name, role) in topics {
            if new_topics.iter().all(|new_topic| new_topic.name != name) {
                new_topics.push(NewTopic::new(self.sink(), name, role));
            }
        }
        let mut notes = Vec::new();
        for (topic, mut result) in new_topics.iter().zip(self.request_topics(&new_topics, is_dry_run)?) {
            if result.as_ref().is_err_and(is_config_refusal) {
                let accepted_topic = self.remove_refused_settings(topic, &mut notes)?;
                result = self.request_topics(&[accepted_topic], is_dry_run)?.remove(0);
            }
            match result {
                Ok(()) if !is_dry_run => tracing::info!("created the topic {}", topic.name),
                Ok(()) | Err(AdminError { code: RDKafkaErrorCode::TopicAlreadyExists, .. }) => {}
                Err(error) => {
                    let action = format!("cannot create the topic {} in", topic.name);
                    return Err(self.build_error(&action, error.code, &error));
                }
            }
        }
        Ok(notes)
    }

    /// Returns `topic` with only the optional settings that the brokers accept, which dry runs determine. Managed
    /// services allow few settings, and their refusals have no common format from which to read the name.
    fn remove_refused_settings<'a>(&self, topic: &NewTopic<'a>, notes: &mut Vec<String>) -> Result<NewTopic<'a>> {
        let is_dry_run = true;
        let mut refused_names = Vec::new();
        for (index, &name) in topic.optional_names.iter().enumerate() {
            let omitted_names = [&refused_names[..], &topic.optional_names[index + 1..]].concat();
            let result = self.request_topics(&[topic.without_settings(&omitted_names)], is_dry_run)?.remove(0);
            if let Some(error) = result.err().filter(is_config_refusal) {
                refused_names.push(name);
                let reason = escape(error.to_string());
                notes.push(format!("the topic {} gets the brokers' default for {name} ({reason})", topic.name));
            }
        }
        Ok(topic.without_settings(&refused_names))
    }

    /// Returns one result per topic.
    fn request_topics(&self, topics: &[NewTopic<'_>], is_dry_run: bool) -> Result<Vec<Result<(), AdminError>>> {
        let mut results = native_admin::create_topics(self.admin.inner().native_client(), topics, is_dry_run)
            .map_err(|code| self.convert_error_code("cannot create topics in", code))?;
        let missing_result = || Err(RDKafkaErrorCode::BadMessage.into());
        Ok(topics.iter().map(|topic| results.remove(topic.name).unwrap_or_else(missing_result)).collect())
    }

    /// Increases the number of partitions of `topic` to `partition_count`.
    fn add_partitions(&self, topic: &str, partition_count: usize, is_dry_run: bool) -> Result<()> {
        let action = format!("cannot extend {topic} to {partition_count} partitions in");
        let request = [NewPartitions::new(topic, partition_count)];
        let mut results = crate::build_runtime()?
            .block_on(self.admin.create_partitions(&request, &build_admin_options().validate_only(is_dry_run)))
            .map_err(|error| self.convert_error(&action, &error))?;
        match results.pop() {
            // `InvalidPartitions` means that another instance has already added them.
            None | Some(Ok(_) | Err((_, RDKafkaErrorCode::InvalidPartitions))) => Ok(()),
            Some(Err((_, code))) => Err(self.convert_error_code(&action, code)),
        }
    }
}

fn is_config_refusal(error: &AdminError) -> bool {
    matches!(error.code, RDKafkaErrorCode::PolicyViolation | RDKafkaErrorCode::InvalidConfig)
}
