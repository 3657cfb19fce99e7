//! A pipeline's shared Kafka clients, and the factory for its other clients.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use backon::BlockingRetryable;
use parking_lot::{Mutex, MutexGuard};
use rdkafka::admin::AdminClient;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tracing::Span;

use super::backoff::build_constant_backoff;
use super::config::{ClientProperties, REQUEST_TIMEOUT};
use super::context::CallbackContext;
use super::error_log::ClientErrorLog;
use super::errors::{build_error, convert_creation_error, get_error_code};
use super::handle::ClientHandle;
use super::topic::Topic;
use crate::error::{Error, Result};
use crate::job::{KafkaSink, Pipeline, Sink};

pub(super) const RETRY_DELAY: Duration = Duration::from_millis(20);
/// The timeout of the first metadata request. It is short, so that a security failure is reported early.
const INITIAL_METADATA_TIMEOUT: Duration = Duration::from_millis(250);
/// The timeout of a poll for queued errors. With a timeout of zero, a poll would return at the first queued log line.
pub const ERROR_POLL_TIMEOUT: Duration = Duration::from_millis(10);

pub struct KafkaClient {
    pub pipeline: Arc<Pipeline>,
    /// Fetches metadata and offsets. It uses `read_uncommitted`, so its end offsets are past open transactions.
    pub(super) metadata_consumer: ClientHandle<BaseConsumer<CallbackContext>>,
    pub(super) admin: ClientHandle<AdminClient<CallbackContext>>,
    error_log: ClientErrorLog,
    /// The span that was current at creation, for the log lines of all clients.
    span: Span,
    routed_topics: Mutex<HashMap<String, Topic>>,
    /// The record size limit of each topic when it was last described.
    pub(super) record_limits: Mutex<HashMap<String, usize>>,
    logged_warnings: Mutex<HashSet<String>>,
    /// Whether a transaction coordinator has responded, so that its later absence is an outage.
    pub(super) has_found_coordinator: AtomicBool,
}

impl KafkaClient {
    /// Creates the clients, which connect on first use. The pipeline's sink must be Kafka.
    pub fn new(pipeline: &Arc<Pipeline>) -> Result<Arc<Self>> {
        let sink = get_kafka_sink(pipeline);
        let error_log = ClientErrorLog::default();
        let span = Span::current();
        let build_context = || CallbackContext { error_log: error_log.clone(), span: span.clone(), state: () };
        let consumer_properties = ClientProperties::default().with_override("isolation.level", "read_uncommitted");
        Ok(Arc::new(Self {
            pipeline: pipeline.clone(),
            metadata_consumer: create_client(sink, consumer_properties, build_context())?,
            admin: create_client(sink, ClientProperties::default(), build_context())?,
            error_log,
            span,
            routed_topics: Mutex::default(),
            record_limits: Mutex::default(),
            logged_warnings: Mutex::default(),
            has_found_coordinator: AtomicBool::new(false),
        }))
    }

    pub fn sink(&self) -> &KafkaSink {
        get_kafka_sink(&self.pipeline)
    }

    /// Creates another client that shares the error log and the span. Its callbacks have access to `state`.
    pub(super) fn create_client<State, T>(&self, properties: ClientProperties, state: State) -> Result<ClientHandle<T>>
    where
        State: Send + Sync,
        T: FromClientConfigAndContext<CallbackContext<State>> + Send,
    {
        let context = CallbackContext { error_log: self.error_log.clone(), span: self.span.clone(), state };
        create_client(self.sink(), properties, context)
    }

    /// Locks the topics that rows have named so far. The batches of the next producer must fit their size limits.
    pub fn lock_routed_topics(&self) -> MutexGuard<'_, HashMap<String, Topic>> {
        self.routed_topics.lock()
    }

    /// Logs `message` unless an earlier attempt has logged it.
    pub(super) fn warn_once(&self, message: String) {
        if self.logged_warnings.lock().insert(message.clone()) {
            tracing::warn!("{message}");
        }
    }

    /// Waits until a broker responds. Fails early if authentication or the TLS handshake fails.
    pub fn wait_for_broker(&self) -> Result<()> {
        let started_at = Instant::now();
        let mut timeout = INITIAL_METADATA_TIMEOUT;
        let connect = || {
            let result = self.connect_clients(timeout);
            timeout = (timeout * 2).min(REQUEST_TIMEOUT / 3);
            result
        };
        connect
            .retry(build_constant_backoff(RETRY_DELAY))
            .when(|_| !self.has_security_failure_since(started_at) && started_at.elapsed() <= REQUEST_TIMEOUT)
            .call()
    }

    /// Connects both clients concurrently, since each connection takes several round trips.
    fn connect_clients(&self, timeout: Duration) -> Result<()> {
        let topic = Some(self.sink().state_topic.as_str());
        let result = std::thread::scope(|scope| {
            scope.spawn(|| {
                // If this request fails, the admin client connects on its next one.
                let _ = self.admin.inner().fetch_metadata(topic, timeout);
            });
            self.metadata_consumer.fetch_metadata(topic, timeout)
        });
        result.map_err(|error| self.convert_error("cannot reach", &error))?;
        self.error_log.mark_connected();
        Ok(())
    }

    fn has_security_failure_since(&self, started_at: Instant) -> bool {
        let error = self.error_log.get_recent_error();
        error.is_some_and(|error| error.occurred_at > started_at && error.is_security_failure())
    }

    /// Returns the names of all topics that the user may describe.
    pub fn list_topic_names(&self) -> Result<Vec<String>> {
        let metadata = self.metadata_consumer.fetch_metadata(None, REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| self.convert_error("cannot list the topics of", &error))?;
        Ok(metadata.topics().iter().map(|topic| topic.name().to_owned()).collect())
    }

    /// `action`, such as "cannot reach", precedes the words "Kafka at SERVERS" in the message.
    pub fn convert_error(&self, action: &str, error: &KafkaError) -> Error {
        self.build_error(action, get_error_code(error), error)
    }

    /// Like [`Self::convert_error`], for a bare code.
    pub(super) fn convert_error_code(&self, action: &str, code: RDKafkaErrorCode) -> Error {
        self.build_error(action, code, &code)
    }

    pub(super) fn build_error(&self, action: &str, code: RDKafkaErrorCode, detail: &dyn Display) -> Error {
        build_error(self.sink(), action, code, detail, || {
            // Polling runs the queued callbacks, which update the error log.
            while self.metadata_consumer.poll(ERROR_POLL_TIMEOUT).is_some() {}
            self.error_log.format_advice()
        })
    }
}

fn get_kafka_sink(pipeline: &Pipeline) -> &KafkaSink {
    let Sink::Kafka(sink) = &pipeline.sink else { unreachable!("the pipeline of a KafkaClient has a Kafka sink") };
    sink
}

fn create_client<State, T>(
    sink: &KafkaSink,
    properties: ClientProperties,
    context: CallbackContext<State>,
) -> Result<ClientHandle<T>>
where
    State: Send + Sync,
    T: FromClientConfigAndContext<CallbackContext<State>> + Send,
{
    let client = properties.into_config(sink).create_with_context(context);
    client.map(ClientHandle::new).map_err(|error| convert_creation_error(&error))
}
