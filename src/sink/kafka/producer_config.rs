//! Derives the librdkafka properties of a producer from the size limits of its topics. No I/O.

use super::config::{ClientProperties, parse_numeric_property};
use crate::job::KafkaSink;

/// How long a crashed producer blocks `read_committed` consumers, unless the next owner of the split fences it first.
const DEFAULT_TRANSACTION_TIMEOUT_MILLIS: usize = 40_000;

/// The producers of a pipeline share this queue capacity equally.
const TOTAL_QUEUE_BYTES: usize = 10 << 20;
const TOTAL_QUEUE_RECORD_COUNT: usize = 48_000;
const MIN_QUEUE_RECORD_COUNT: usize = 2000;

/// A connection has at most five requests of one batch each in flight, so a distant broker needs large batches.
const DEFAULT_BATCH_BYTES: usize = 1 << 20;
const MIN_BATCH_BYTES: usize = 1024;

/// Unless `message.max.bytes` is set, a producer's record size limit is its largest topic limit, within these bounds.
const MIN_RECORD_LIMIT_BYTES: usize = 4 << 20;
const MAX_RECORD_LIMIT_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProducerLimits {
    /// The producer can write to every topic whose `max.message.bytes` is at least this size.
    pub max_batch_bytes: usize,
    /// The largest record that fits in the producer's queue.
    pub max_record_bytes: usize,
}

impl ProducerLimits {
    /// `topic_limits` are the `max.message.bytes` of the producer's topics. Kafka applies that limit to a whole batch.
    pub fn new(sink: &KafkaSink, topic_limits: &[usize]) -> Self {
        let batch_bytes =
            parse_numeric_property(sink, "batch.size").unwrap_or(DEFAULT_BATCH_BYTES).max(MIN_BATCH_BYTES);
        let smallest_limit = topic_limits.iter().copied().min().unwrap_or(usize::MAX);
        let largest_limit = topic_limits.iter().copied().max().unwrap_or(0);
        Self {
            max_batch_bytes: batch_bytes.min(smallest_limit),
            max_record_bytes: parse_numeric_property(sink, "message.max.bytes")
                .unwrap_or(largest_limit.clamp(MIN_RECORD_LIMIT_BYTES, MAX_RECORD_LIMIT_BYTES)),
        }
    }

    /// Returns the limits of a producer for the topics of both `self` and `other`.
    pub fn merge(self, other: Self) -> Self {
        Self {
            max_batch_bytes: self.max_batch_bytes.min(other.max_batch_bytes),
            max_record_bytes: self.max_record_bytes.max(other.max_record_bytes),
        }
    }
}

/// Returns the size limit of a record's key, value and headers in a topic whose `max.message.bytes` is `topic_limit`.
pub fn compute_max_record_bytes(sink: &KafkaSink, topic_limit: usize) -> usize {
    let limit = topic_limit.min(parse_numeric_property(sink, "message.max.bytes").unwrap_or(MAX_RECORD_LIMIT_BYTES));
    limit.saturating_sub(compute_overhead_bytes(limit))
}

/// Returns an upper bound for the batch header, the record header and the compression frame of a batch of one record.
const fn compute_overhead_bytes(size_bytes: usize) -> usize {
    128 + size_bytes / 4096
}

pub fn get_transaction_timeout_millis(sink: &KafkaSink) -> usize {
    parse_numeric_property(sink, "transaction.timeout.ms").unwrap_or(DEFAULT_TRANSACTION_TIMEOUT_MILLIS)
}

/// Returns the properties of one of the `producer_count` producers that a pipeline has in this process.
pub fn build_producer_properties(
    sink: &KafkaSink,
    limits: ProducerLimits,
    producer_count: usize,
    transactional_id: Option<&str>,
) -> ClientProperties {
    let ProducerLimits { max_batch_bytes, max_record_bytes } = limits;
    let queue_bytes = parse_numeric_property(sink, "queue.buffering.max.kbytes")
        .map_or(TOTAL_QUEUE_BYTES / producer_count, |kibibytes| kibibytes << 10);
    let queue_record_count = (TOTAL_QUEUE_RECORD_COUNT / producer_count).max(MIN_QUEUE_RECORD_COUNT);
    let properties = ClientProperties::default()
        .with_default("compression.type", "lz4")
        .with_default("linger.ms", 30)
        .with_default("retry.backoff.ms", 10)
        .with_default("queue.buffering.max.messages", queue_record_count)
        .with_override("enable.idempotence", true)
        .with_override("batch.size", max_batch_bytes.saturating_sub(compute_overhead_bytes(max_batch_bytes)).max(1))
        .with_override("message.max.bytes", max_record_bytes + compute_overhead_bytes(max_record_bytes))
        .with_override("queue.buffering.max.kbytes", (queue_bytes.max(max_record_bytes) >> 10) + 1);
    let Some(transactional_id) = transactional_id else { return properties };

    let transaction_timeout_millis = get_transaction_timeout_millis(sink);
    // librdkafka rejects a delivery timeout above the transaction timeout. Java's default, which a job may have copied,
    // is above ours, and 0 means no limit.
    let delivery_timeout_millis = match parse_numeric_property(sink, "message.timeout.ms") {
        None | Some(0) => transaction_timeout_millis,
        Some(millis) => millis.min(transaction_timeout_millis),
    };
    // It rejects such a request timeout too, although the other clients accept it.
    let properties = match parse_numeric_property(sink, "socket.timeout.ms") {
        Some(millis) => properties.with_override("socket.timeout.ms", millis.min(transaction_timeout_millis)),
        None => properties,
    };
    properties
        .with_default("transaction.timeout.ms", transaction_timeout_millis)
        .with_override("message.timeout.ms", delivery_timeout_millis)
        .with_override("transactional.id", transactional_id)
}

#[cfg(test)]
mod tests {
    use rdkafka::ClientConfig;

    use super::*;
    use crate::sink::kafka::config::build_test_sink;

    fn build_config(properties: &[(&str, &str)], topic_limits: &[usize], producer_count: usize) -> ClientConfig {
        let sink = build_test_sink(properties);
        let limits = ProducerLimits::new(&sink, topic_limits);
        build_producer_properties(&sink, limits, producer_count, Some("keyferry.shop.0")).into_config(&sink)
    }

    fn get_number(config: &ClientConfig, name: &str) -> usize {
        config.get(name).unwrap().parse().unwrap()
    }

    #[test]
    fn a_transactional_producer_has_these_default_properties() {
        let config = build_config(&[], &[1_048_588, 2_097_152], 1);
        for (name, expected) in [
            ("enable.idempotence", "true"),
            ("transactional.id", "keyferry.shop.0"),
            ("transaction.timeout.ms", "40000"),
            ("message.timeout.ms", "40000"),
            ("compression.type", "lz4"),
            ("linger.ms", "30"),
            ("retry.backoff.ms", "10"),
            ("batch.size", "1048192"),
            ("message.max.bytes", "4195456"),
            ("queue.buffering.max.kbytes", "10241"),
            ("queue.buffering.max.messages", "48000"),
        ] {
            assert_eq!(config.get(name), Some(expected), "{name}");
        }
    }

    #[test]
    fn a_producer_without_a_transactional_id_is_only_idempotent() {
        let sink = build_test_sink(&[]);
        let config = build_producer_properties(&sink, ProducerLimits::new(&sink, &[]), 1, None).into_config(&sink);
        assert_eq!(config.get("enable.idempotence"), Some("true"));
        for name in ["transactional.id", "transaction.timeout.ms", "message.timeout.ms"] {
            assert_eq!(config.get(name), None, "{name}");
        }
    }

    #[test]
    fn batches_fit_the_smallest_topic_limit_even_if_batch_size_is_larger() {
        assert_eq!(
            get_number(&build_config(&[("batch.size", "500000")], &[100_000, 1 << 20], 1), "batch.size"),
            99_848
        );
        assert_eq!(get_number(&build_config(&[("batch.size", "0")], &[100_000], 1), "batch.size"), 896);
        assert_eq!(get_number(&build_config(&[], &[100], 1), "batch.size"), 1);
    }

    #[test]
    fn producers_share_the_queue_capacity_but_each_queue_fits_the_largest_record() {
        let config = build_config(&[], &[1 << 20], 2);
        assert_eq!(get_number(&config, "queue.buffering.max.kbytes"), 5121);
        assert_eq!(get_number(&config, "queue.buffering.max.messages"), 24_000);

        let config = build_config(&[("queue.buffering.max.kbytes", "64")], &[1 << 30], 64);
        assert_eq!(get_number(&config, "queue.buffering.max.kbytes"), (256 << 10) + 1);
        assert_eq!(get_number(&config, "queue.buffering.max.messages"), 2000);
    }

    #[test]
    fn the_delivery_timeout_never_exceeds_the_transaction_timeout() {
        for (configured_millis, expected) in [("120000", 20_000), ("0", 20_000), ("5000", 5000)] {
            let properties = [("transaction.timeout.ms", "20000"), ("message.timeout.ms", configured_millis)];
            assert_eq!(get_number(&build_config(&properties, &[], 1), "message.timeout.ms"), expected);
        }
    }

    #[test]
    fn the_record_limit_is_the_lower_of_the_topic_and_client_limits_minus_the_overhead() {
        assert_eq!(compute_max_record_bytes(&build_test_sink(&[]), 100_000), 99_848);
        assert_eq!(compute_max_record_bytes(&build_test_sink(&[("message.max.bytes", "4096")]), 100_000), 3967);
        assert_eq!(compute_max_record_bytes(&build_test_sink(&[]), 100), 0);
    }
}
