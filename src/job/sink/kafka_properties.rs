//! The Kafka client properties that `kafka.config` restricts, renames or ignores.

/// A property that keyferry sets itself.
pub struct ManagedProperty {
    pub names: &'static [&'static str],
    /// The values that are equivalent to keyferry's. If there are none, the property cannot be set.
    pub allowed_values: &'static [&'static str],
    /// Why no other value is allowed. It is shown in the error message.
    pub reason: &'static str,
}

pub const MANAGED_PROPERTIES: &[ManagedProperty] = &[
    ManagedProperty {
        names: &["acks", "request.required.acks"],
        allowed_values: &["all", "-1"],
        reason: "a row counts as sent only after all replicas acknowledge it",
    },
    ManagedProperty {
        names: &["enable.idempotence"],
        allowed_values: &["true"],
        reason: "without idempotence, a retry can duplicate or reorder rows",
    },
    ManagedProperty {
        names: &["transactional.id"],
        allowed_values: &[],
        reason: "each split has its own transactional ID; set `transaction_prefix`",
    },
    ManagedProperty {
        names: &["isolation.level"],
        allowed_values: &["read_committed"],
        reason: "the state must be read without aborted transactions",
    },
    ManagedProperty {
        names: &["partitioner"],
        allowed_values: &["murmur2_random", "murmur2"],
        reason: "a row must keep its partition, which Java's murmur2 partitioner selects",
    },
    ManagedProperty {
        names: &["partitioner.class"],
        allowed_values: &[],
        reason: "a row must keep its partition; see `partition_key_fields`",
    },
    ManagedProperty {
        names: &["partitioner.ignore.keys"],
        allowed_values: &["false"],
        reason: "a row must keep its partition",
    },
    ManagedProperty {
        names: &["group.id", "group.instance.id"],
        allowed_values: &[],
        reason: "the consumer group ID is derived from the job name",
    },
    ManagedProperty {
        names: &["group.protocol", "group.protocol.type", "partition.assignment.strategy"],
        allowed_values: &[],
        reason: "keyferry controls the assignment of splits",
    },
    ManagedProperty {
        names: &["allow.auto.create.topics"],
        allowed_values: &["false"],
        reason: "keyferry creates topics itself, with the configuration that they require",
    },
    ManagedProperty {
        names: &["delivery.report.only.error"],
        allowed_values: &["false"],
        reason: "every delivery report is checked",
    },
    ManagedProperty {
        names: &["enable.auto.commit", "auto.commit.enable"],
        allowed_values: &["false"],
        reason: "progress is stored in the state topic",
    },
    ManagedProperty {
        names: &["auto.offset.reset", "enable.partition.eof", "enable.auto.offset.store"],
        allowed_values: &[],
        reason: "the state is always read in full",
    },
    ManagedProperty { names: &["queuing.strategy"], allowed_values: &["fifo"], reason: "rows must stay in order" },
    ManagedProperty {
        names: &["enable.gapless.guarantee"],
        allowed_values: &["false"],
        reason: "transactions already prevent gaps",
    },
    ManagedProperty {
        names: &["topic.blacklist"],
        allowed_values: &[],
        reason: "keyferry needs the metadata of all its topics",
    },
    ManagedProperty {
        names: &["plugin.library.paths", "interceptor.classes"],
        allowed_values: &[],
        reason: "keyferry does not load client plugins",
    },
];

/// Pairs of a Java client name or librdkafka alias, and the librdkafka name that replaces it.
pub const RENAMED_PROPERTIES: &[(&str, &str)] = &[
    ("max.request.size", "message.max.bytes"),
    ("send.buffer.bytes", "socket.send.buffer.bytes"),
    ("receive.buffer.bytes", "socket.receive.buffer.bytes"),
    ("ssl.truststore.certificates", "ssl.ca.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
    // librdkafka has two names for each of these. Using only one makes the result independent of their order.
    ("sasl.mechanisms", "sasl.mechanism"),
    ("compression.codec", "compression.type"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("message.send.max.retries", "retries"),
    ("max.in.flight", "max.in.flight.requests.per.connection"),
];

/// Properties that are accepted with a warning and not passed to librdkafka.
pub const IGNORED_PROPERTIES: &[&str] = &[
    "bootstrap.servers",
    "metadata.broker.list",
    "key.serializer",
    "value.serializer",
    "max.block.ms",
    "metadata.max.idle.ms",
    "socket.connection.setup.timeout.max.ms",
    "metric.reporters",
    "metrics.num.samples",
    "metrics.recording.level",
    "metrics.sample.window.ms",
    "ssl.protocol",
    "ssl.enabled.protocols",
    "ssl.truststore.password",
];

/// Used only to suggest a name for an unknown property. librdkafka determines which properties exist.
pub const COMMON_PROPERTIES: &[&str] = &[
    "security.protocol",
    "sasl.username",
    "sasl.password",
    "sasl.jaas.config",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.key.password",
    "ssl.keystore.location",
    "ssl.keystore.password",
    "ssl.truststore.location",
    "client.id",
    "batch.size",
    "buffer.memory",
    "request.timeout.ms",
    "session.timeout.ms",
    "transaction.timeout.ms",
];
