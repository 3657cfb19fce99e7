//! Distributes the splits of a streaming job among its instances. The splits are the partitions of the state topic in
//! a consumer group.
//!
//! The group decides which instance should own a split, but only fencing decides which can write. So a stale
//! assignment causes a delay, and never a lost or duplicate row.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use backon::BlockingRetryable;
use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{Offset, TopicPartitionList};

use super::backoff::build_constant_backoff;
use super::client::{ERROR_POLL_TIMEOUT, KafkaClient, RETRY_DELAY};
use super::config::{ClientProperties, REQUEST_TIMEOUT, get_client_id, parse_numeric_property};
use super::context::CallbackContext;
use super::coordinators::GROUP_COORDINATOR;
use super::errors::get_error_code;
use super::handle::ClientHandle;
use super::session_timeout::{DEFAULT_SESSION_TIMEOUT_MILLIS, SessionBounds, choose_session_timeout};
use crate::error::{Error, Result};
use crate::job::KafkaSink;
use crate::spans;

const POLL_TIMEOUT: Duration = Duration::from_millis(200);
const OFFSET_FETCH_TIMEOUT: Duration = Duration::from_millis(250);
/// If a first assignment takes longer than this, the instance checks whether the group has a coordinator.
const COORDINATOR_CHECK_DELAY: Duration = Duration::from_secs(5);
/// librdkafka's default. It must not be shorter than the session timeout.
const DEFAULT_MAX_POLL_INTERVAL_MILLIS: usize = 300_000;

type GroupConsumer = BaseConsumer<CallbackContext<Membership>>;

struct Membership {
    split_count: usize,
    /// The assigned split indexes, or a fatal error. `None` before the first assignment, and after it was lost.
    assignment: Mutex<Result<Option<Vec<usize>>>>,
}

impl ConsumerContext for CallbackContext<Membership> {
    fn pre_rebalance(&self, consumer: &GroupConsumer, _: &Rebalance<'_>) {
        if consumer.assignment_lost() {
            *self.state.assignment.lock() = Ok(None);
        }
    }

    fn post_rebalance(&self, consumer: &GroupConsumer, rebalance: &Rebalance<'_>) {
        let Ok(partitions) = consumer.assignment() else { return };
        // Another consumer reads the records, after fencing.
        let _ = consumer.pause(&partitions);
        let mut split_indexes: Vec<_> =
            partitions.elements().iter().map(|element| element.partition() as usize).collect();
        split_indexes.retain(|&split_index| split_index < self.state.split_count);
        split_indexes.sort_unstable();
        // An empty assignment means standby only after `Assign`. After a revocation, the next one is not known yet.
        let is_known = matches!(rebalance, Rebalance::Assign(_)) || !split_indexes.is_empty();
        *self.state.assignment.lock() = Ok(is_known.then_some(split_indexes));
    }
}

impl KafkaClient {
    /// Returns the number of running instances of the streaming job, without joining the group.
    pub fn count_group_members(&self) -> Result<usize> {
        Ok(self.list_client_ids(&self.sink().group_id)?.len())
    }

    /// Returns the definition hashes of the members of `group_id`, which end their client IDs.
    pub fn list_member_definitions(&self, group_id: &str) -> Result<Vec<u64>> {
        let parse_hash = |client_id: &String| u64::from_str_radix(client_id.rsplit_once('.')?.1, 16).ok();
        Ok(self.list_client_ids(group_id)?.iter().filter_map(parse_hash).collect())
    }

    /// A group that the user may not describe is not listed, and so has no members.
    fn list_client_ids(&self, group_id: &str) -> Result<Vec<String>> {
        let fetch_group_list = || {
            let result = self.metadata_consumer.fetch_group_list(Some(group_id), REQUEST_TIMEOUT);
            result.map_err(|error| self.convert_error(&format!("cannot describe the group {group_id} in"), &error))
        };
        // A broker that has just become a coordinator refuses the request until it has loaded its groups.
        let started_at = Instant::now();
        let group_list = fetch_group_list
            .retry(build_constant_backoff(RETRY_DELAY))
            .when(|error| error.is_retriable() && started_at.elapsed() < REQUEST_TIMEOUT)
            .call()?;
        let members = group_list.groups().iter().flat_map(|group| group.members());
        Ok(members.map(|member| member.client_id().to_owned()).collect())
    }

    /// Returns the time for which a killed instance stays in the group.
    pub fn fetch_session_timeout(&self) -> Duration {
        let millis = choose_session_timeout(self.sink(), self.fetch_session_bounds(), &[]);
        Duration::from_millis(millis.unwrap_or(DEFAULT_SESSION_TIMEOUT_MILLIS) as u64)
    }

    fn fetch_session_bounds(&self) -> SessionBounds {
        let brokers = self.describe_brokers().ok()?;
        brokers.get_number("group.min.session.timeout.ms").zip(brokers.get_number("group.max.session.timeout.ms"))
    }

    /// Creates the consumer of a member. It joins the group only when it subscribes.
    fn create_group_consumer(&self, client_id: &str, session_millis: usize) -> Result<ClientHandle<GroupConsumer>> {
        let sink = self.sink();
        let membership =
            Membership { split_count: self.pipeline.source.splits.len(), assignment: Mutex::new(Ok(None)) };
        let max_poll_interval_millis =
            parse_numeric_property(sink, "max.poll.interval.ms").unwrap_or(DEFAULT_MAX_POLL_INTERVAL_MILLIS);
        // Only the classic protocol lets a member choose its session timeout.
        let properties = ClientProperties::default()
            .with_default("heartbeat.interval.ms", 500)
            .with_override("session.timeout.ms", session_millis)
            .with_override("max.poll.interval.ms", max_poll_interval_millis.max(session_millis))
            .with_override("client.id", client_id)
            .with_override("group.id", &sink.group_id)
            .with_override("group.protocol", "classic")
            .with_override("partition.assignment.strategy", "cooperative-sticky")
            .with_override("enable.auto.commit", false);
        self.create_client(properties, membership)
    }

    /// Fails if the group has no coordinator, or the user may not describe it. It does not join the group.
    pub fn check_group_access(&self) -> Result<()> {
        let KafkaSink { group_id, state_topic, .. } = self.sink();
        let consumer = self.create_group_consumer(get_client_id(self.sink()), DEFAULT_SESSION_TIMEOUT_MILLIS)?;
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition(state_topic, 0);
        let fetch_offsets = || {
            let Err(request_error) = consumer.committed_offsets(partitions.clone(), OFFSET_FETCH_TIMEOUT) else {
                return Ok(());
            };
            // A denied coordinator lookup is reported through the consumer's queue. The request only times out.
            let queued_error = consumer.poll(ERROR_POLL_TIMEOUT).and_then(Result::err);
            let action = format!("cannot look up the group {group_id} in");
            Err(self.convert_error(&action, &queued_error.unwrap_or(request_error)))
        };
        let started_at = Instant::now();
        // Each failed attempt has already waited for its timeouts, so no delay is added.
        fetch_offsets
            .retry(build_constant_backoff(Duration::ZERO))
            .when(|error| error.is_retriable() && started_at.elapsed() <= REQUEST_TIMEOUT)
            .call()
            .map_err(|error| self.explain_timeout(&GROUP_COORDINATOR, error))
    }
}

pub struct ConsumerGroup {
    member: Arc<Member>,
    poll_thread: JoinHandle<()>,
}

/// The part of a [`ConsumerGroup`] that its thread shares.
struct Member {
    kafka: Arc<KafkaClient>,
    client_id: String,
    /// It is replaced if the coordinator rejects its session timeout.
    consumer: Mutex<Arc<ClientHandle<GroupConsumer>>>,
    is_leaving: AtomicBool,
}

impl ConsumerGroup {
    pub fn join(kafka: &Arc<KafkaClient>, definition_hash: u64) -> Result<Self> {
        let client_id = format!("{}.{definition_hash:016x}", get_client_id(kafka.sink()));
        let session_millis = choose_session_timeout(kafka.sink(), None, &[]).unwrap_or(DEFAULT_SESSION_TIMEOUT_MILLIS);
        let consumer = Mutex::new(subscribe_consumer(kafka, &client_id, session_millis)?);
        let member = Arc::new(Member { kafka: kafka.clone(), client_id, consumer, is_leaving: AtomicBool::new(false) });
        let poll_thread = std::thread::spawn(spans::propagate_span({
            let member = member.clone();
            move || member.poll_until_leaving(session_millis)
        }));
        Ok(Self { member, poll_thread })
    }

    /// Returns the indexes of the splits that this instance should own, or `None` while it is not a member.
    pub fn get_assignment(&self) -> Result<Option<Vec<usize>>> {
        self.member.get_consumer().context().state.assignment.lock().clone()
    }

    /// Fails if the coordinator no longer counts this instance as a member.
    ///
    /// An instance that was suspended does not know yet that it has been removed. An offset commit is the only request
    /// that the coordinator rejects for a previous generation of the group.
    pub fn confirm_membership(&self, split_indexes: &[usize]) -> Result<()> {
        let kafka = &self.member.kafka;
        let state_topic = &kafka.sink().state_topic;
        let mut offsets = TopicPartitionList::new();
        for &split_index in split_indexes {
            offsets
                .add_partition_offset(state_topic, split_index as i32, Offset::Offset(0))
                .expect("offset 0 is valid");
        }
        self.member
            .get_consumer()
            .commit(&offsets, CommitMode::Sync)
            .map_err(|error| kafka.convert_error("cannot confirm the assigned splits with", &error))
    }

    /// Leaves the group, so that the other instances take over without waiting for the session timeout.
    pub fn leave(self) {
        self.member.is_leaving.store(true, Ordering::Relaxed);
        let _ = self.poll_thread.join();
        if let Some(consumer) =
            Arc::into_inner(self.member).and_then(|member| Arc::into_inner(member.consumer.into_inner()))
        {
            consumer.close();
        }
    }
}

impl Member {
    fn get_consumer(&self) -> Arc<ClientHandle<GroupConsumer>> {
        self.consumer.lock().clone()
    }

    /// Polls the consumer, which runs the rebalance callbacks. A fatal error replaces the assignment.
    fn poll_until_leaving(self: &Arc<Self>, initial_session_millis: usize) {
        let mut tried_session_millis = vec![initial_session_millis];
        let mut coordinator_check_at = Some(Instant::now() + COORDINATOR_CHECK_DELAY);
        while !self.is_leaving.load(Ordering::Relaxed) {
            let consumer = self.get_consumer();
            if let Some(Err(error)) = consumer.poll(POLL_TIMEOUT) {
                let is_session_rejected = get_error_code(&error) == RDKafkaErrorCode::InvalidSessionTimeout;
                let result = if is_session_rejected { self.rejoin(&mut tried_session_millis) } else { Ok(false) };
                match result {
                    Ok(true) => {}
                    Ok(false) => self.report_error(self.kafka.convert_error(&format_join_action(&self.kafka), &error)),
                    Err(error) => self.report_error(error),
                }
            }
            if !matches!(*consumer.context().state.assignment.lock(), Ok(None)) {
                coordinator_check_at = None;
            } else if coordinator_check_at.take_if(|check_at| Instant::now() >= *check_at).is_some() {
                self.start_coordinator_check();
            }
        }
    }

    /// Joins with a session timeout that is not in `tried_millis`. Returns whether there is one.
    fn rejoin(&self, tried_millis: &mut Vec<usize>) -> Result<bool> {
        let bounds = self.kafka.fetch_session_bounds();
        let Some(millis) = choose_session_timeout(self.kafka.sink(), bounds, tried_millis) else { return Ok(false) };
        tracing::info!("the brokers have rejected the group's session timeout; joining with {millis} ms");
        tried_millis.push(millis);
        let consumer = subscribe_consumer(&self.kafka, &self.client_id, millis)?;
        *self.consumer.lock() = consumer;
        Ok(true)
    }

    /// The check has its own thread, because it takes seconds, in which the consumer must be polled.
    fn start_coordinator_check(self: &Arc<Self>) {
        let (kafka, member) = (self.kafka.clone(), Arc::downgrade(self));
        std::thread::spawn(spans::propagate_span(move || {
            if let Some((error, member)) = kafka.check_group_access().err().zip(member.upgrade()) {
                member.report_error(error);
            }
        }));
    }

    /// librdkafka recovers from a retriable error itself.
    fn report_error(&self, error: Error) {
        if !error.is_retriable() {
            *self.get_consumer().context().state.assignment.lock() = Err(error);
        }
    }
}

fn subscribe_consumer(
    kafka: &KafkaClient,
    client_id: &str,
    session_millis: usize,
) -> Result<Arc<ClientHandle<GroupConsumer>>> {
    let consumer = kafka.create_group_consumer(client_id, session_millis)?;
    let result = consumer.subscribe(&[&kafka.sink().state_topic]);
    result.map_err(|error| kafka.convert_error(&format_join_action(kafka), &error))?;
    Ok(Arc::new(consumer))
}

fn format_join_action(kafka: &KafkaClient) -> String {
    format!("cannot join the group {} in", kafka.sink().group_id)
}
