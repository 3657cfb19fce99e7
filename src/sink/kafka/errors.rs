//! Converts Kafka's error codes to [`Error`]. No I/O.

use std::fmt::Display;

use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use crate::error::{Cause, Error, ErrorKind};
use crate::job::KafkaSink;
use crate::text::escape;

pub fn get_error_code(error: &KafkaError) -> RDKafkaErrorCode {
    match error {
        KafkaError::AdminOp(code) => *code,
        _ => error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown),
    }
}

/// Builds the error "`action` Kafka at SERVERS: `detail`", followed by advice.
///
/// Every code that is not known to be permanent is retriable. That includes a fenced producer, because a transaction
/// timeout has the same code as a newer owner. `get_connection_advice` is called only for a retriable code.
pub fn build_error(
    sink: &KafkaSink,
    action: &str,
    code: RDKafkaErrorCode,
    detail: &dyn Display,
    get_connection_advice: impl FnOnce() -> String,
) -> Error {
    let (kind, advice) = match get_fatal_advice(code, sink) {
        Some(advice) => (ErrorKind::Fatal, advice),
        None => (ErrorKind::Unavailable, get_connection_advice()),
    };
    let detail = escape(detail.to_string());
    let error = Error::new(kind, format!("{action} Kafka at {}: {detail}{advice}", sink.bootstrap_servers));
    if code == RDKafkaErrorCode::InvalidTopic { error.with_cause(Cause::InvalidTopic) } else { error }
}

/// Returns the advice for a fatal code, which may be empty, or `None` for a retriable code.
fn get_fatal_advice(code: RDKafkaErrorCode, sink: &KafkaSink) -> Option<String> {
    match code {
        RDKafkaErrorCode::TopicAuthorizationFailed | RDKafkaErrorCode::ClusterAuthorizationFailed => {
            Some("; `keyferry check --offline` lists the ACLs that the job needs".to_owned())
        }
        RDKafkaErrorCode::TransactionalIdAuthorizationFailed => {
            Some(format!("; allow Write and Describe on the transactional ids {}.*", sink.transaction_prefix))
        }
        RDKafkaErrorCode::GroupAuthorizationFailed => Some(format!("; allow Read on the group {}", sink.group_id)),
        RDKafkaErrorCode::InvalidConfig => Some("; check `topic.config` and `state_topic.config`".to_owned()),
        RDKafkaErrorCode::PolicyViolation => Some(
            "; change `topic.config`, `state_topic.config`, `topic.partitions` or `topic.replication_factor`, or create \
             the topic yourself"
                .to_owned(),
        ),
        RDKafkaErrorCode::InvalidTransactionTimeout => {
            Some("; lower `transaction.timeout.ms` in kafka.config".to_owned())
        }
        RDKafkaErrorCode::GroupMaxSizeReached => {
            Some("; run fewer instances, or raise the brokers' group.max.size".to_owned())
        }
        RDKafkaErrorCode::InconsistentGroupProtocol => {
            Some(format!("; another application uses the group {}, so stop it or change `job.name`", sink.group_id))
        }
        RDKafkaErrorCode::InvalidSessionTimeout => Some(
            "; set `session.timeout.ms` in kafka.config to a value from the brokers' group.min.session.timeout.ms to \
             their group.max.session.timeout.ms"
                .to_owned(),
        ),
        RDKafkaErrorCode::InvalidTopic
        | RDKafkaErrorCode::InvalidRecord
        | RDKafkaErrorCode::InvalidTimestamp
        | RDKafkaErrorCode::InvalidRequest
        | RDKafkaErrorCode::InvalidReplicationFactor
        | RDKafkaErrorCode::InvalidPartitions
        | RDKafkaErrorCode::MessageBatchTooLarge
        | RDKafkaErrorCode::UnsupportedCompressionType
        | RDKafkaErrorCode::UnsupportedVersion => Some(String::new()),
        _ => None,
    }
}

/// Converts the failure to create a client.
pub fn convert_creation_error(error: &KafkaError) -> Error {
    let reason = match error {
        // The text of this error includes the value, which may be a password.
        KafkaError::ClientConfig(_, _, name, _) => format!("librdkafka rejected the property {name}"),
        _ => error.to_string(),
    };
    Error::usage(format!("kafka.config cannot be used: {reason}"))
}

#[cfg(test)]
mod tests {
    use rdkafka::types::RDKafkaConfRes;

    use super::*;
    use crate::sink::kafka::config::build_test_sink;

    fn convert_code(code: RDKafkaErrorCode) -> Error {
        build_error(&build_test_sink(&[]), "cannot write to", code, &"failure", || " (connection)".to_owned())
    }

    #[test]
    fn timeouts_leader_changes_and_fencing_are_retriable_and_show_the_connection_error() {
        for code in [
            RDKafkaErrorCode::OperationTimedOut,
            RDKafkaErrorCode::NotLeaderForPartition,
            RDKafkaErrorCode::Fenced,
            RDKafkaErrorCode::MessageSizeTooLarge,
            RDKafkaErrorCode::Unknown,
        ] {
            let error = convert_code(code);
            assert_eq!(error.kind, ErrorKind::Unavailable, "{code}");
            assert_eq!(error.to_string(), "cannot write to Kafka at localhost:9092: failure (connection)");
        }
    }

    #[test]
    fn authorization_and_validation_errors_are_fatal_and_show_their_own_advice() {
        for (code, expected_suffix) in [
            (RDKafkaErrorCode::TopicAuthorizationFailed, "lists the ACLs that the job needs"),
            (RDKafkaErrorCode::TransactionalIdAuthorizationFailed, "transactional ids keyferry.shop.*"),
            (RDKafkaErrorCode::GroupAuthorizationFailed, "the group keyferry.shop"),
            (RDKafkaErrorCode::InvalidConfig, "`state_topic.config`"),
            (RDKafkaErrorCode::PolicyViolation, "create the topic yourself"),
            (RDKafkaErrorCode::InvalidRecord, ": failure"),
        ] {
            let error = convert_code(code);
            assert_eq!((error.kind, error.cause), (ErrorKind::Fatal, None), "{code}");
            assert!(error.to_string().ends_with(expected_suffix), "{error}");
        }
    }

    #[test]
    fn an_invalid_topic_in_an_admin_request_has_a_typed_cause() {
        let code = get_error_code(&KafkaError::AdminOp(RDKafkaErrorCode::InvalidTopic));
        assert_eq!(convert_code(code).cause, Some(Cause::InvalidTopic));
    }

    #[test]
    fn a_rejected_property_is_named_without_its_value() {
        let result = RDKafkaConfRes::RD_KAFKA_CONF_INVALID;
        let error = KafkaError::ClientConfig(result, "invalid secret".into(), "sasl.password".into(), "secret".into());
        let message = convert_creation_error(&error).to_string();
        assert!(message.contains("sasl.password") && !message.contains("secret"), "{message}");
    }
}
