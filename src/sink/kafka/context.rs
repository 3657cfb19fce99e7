//! The receiver of librdkafka's callbacks, for every kind of client.

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tracing::Span;

use super::error_log::ClientErrorLog;
use crate::text::escape;

/// Forwards log lines to `tracing`, and errors to the [`ClientErrorLog`].
pub struct CallbackContext<State = ()> {
    pub error_log: ClientErrorLog,
    /// The span of the log lines. Callbacks may run on threads that librdkafka or the rdkafka crate has started.
    pub span: Span,
    /// The data of the delivery or rebalance callbacks.
    pub state: State,
}

impl<State: Send + Sync> ClientContext for CallbackContext<State> {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        self.span.in_scope(|| tracing::debug!("librdkafka {facility}: {}", escape(message)));
        // The only symptom of a wrong security protocol is a closed connection, which librdkafka only logs.
        if facility == "FAIL" {
            let reason = message.split_once("]: ").map_or(message, |(_thread_name, reason)| reason);
            self.error_log.record_error(RDKafkaErrorCode::BrokerTransportFailure, reason);
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown) {
            RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF => {}
            // A consumer with a manual assignment looks up the group coordinator, although it does not need one.
            RDKafkaErrorCode::GroupAuthorizationFailed => {}
            code => {
                self.span.in_scope(|| tracing::debug!("librdkafka: {}", escape(reason)));
                self.error_log.record_error(code, reason);
            }
        }
    }
}

impl ConsumerContext for CallbackContext {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_connection_failures_are_recorded() {
        let context = CallbackContext { error_log: ClientErrorLog::default(), span: Span::none(), state: () };
        context.log(RDKafkaLogLevel::Debug, "BROKER", "[thrd:main]: added a broker");
        context.error(KafkaError::Global(RDKafkaErrorCode::AllBrokersDown), "1/1 brokers are down");
        context.error(KafkaError::Global(RDKafkaErrorCode::GroupAuthorizationFailed), "no access");
        assert!(context.error_log.get_recent_error().is_none());

        context.log(RDKafkaLogLevel::Error, "FAIL", "[thrd:localhost:9092/1]: Connection refused");
        assert_eq!(context.error_log.format_advice(), " (Connection refused)");
    }
}
