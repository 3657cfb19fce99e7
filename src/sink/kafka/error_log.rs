//! Keeps the most relevant recent connection error of a pipeline's Kafka clients.
//!
//! librdkafka reports such errors only to its callbacks. The call that needed the connection just times out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::error::RDKafkaErrorCode;

use super::config::REQUEST_TIMEOUT;
use crate::text::escape;

/// An older error is not reported as the cause of a failure.
const MAX_ERROR_AGE: Duration = REQUEST_TIMEOUT.saturating_mul(4);

#[derive(Clone, Default)]
pub struct ClientErrorLog(Arc<Mutex<LogState>>);

#[derive(Default)]
struct LogState {
    latest_error: Option<ClientError>,
    /// Whether a broker has responded, which proves that `security.protocol` is right.
    has_connected: bool,
}

#[derive(Clone)]
pub struct ClientError {
    code: RDKafkaErrorCode,
    reason: String,
    pub occurred_at: Instant,
}

impl ClientErrorLog {
    pub fn get_recent_error(&self) -> Option<ClientError> {
        self.0.lock().latest_error.clone().filter(|error| error.occurred_at.elapsed() < MAX_ERROR_AGE)
    }

    pub fn mark_connected(&self) {
        self.0.lock().has_connected = true;
    }

    /// Returns the text to append to the message of a failed request, which is empty without a recent error.
    pub fn format_advice(&self) -> String {
        let has_connected = self.0.lock().has_connected;
        self.get_recent_error().map(|error| error.format_advice(has_connected)).unwrap_or_default()
    }

    pub fn record_error(&self, code: RDKafkaErrorCode, reason: &str) {
        let error = ClientError { code, reason: escape(reason), occurred_at: Instant::now() };
        let latest_error = &mut self.0.lock().latest_error;
        if !latest_error.as_ref().is_some_and(|latest_error| latest_error.has_precedence_over(&error)) {
            *latest_error = Some(error);
        }
    }
}

impl ClientError {
    pub fn is_security_failure(&self) -> bool {
        matches!(self.code, RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL)
    }

    /// A host may have a second address without a listener, whose errors must not hide a recent security failure.
    fn has_precedence_over(&self, newer: &Self) -> bool {
        self.is_security_failure()
            && !newer.is_security_failure()
            && newer.occurred_at.duration_since(self.occurred_at) < REQUEST_TIMEOUT
    }

    fn format_advice(&self, has_connected: bool) -> String {
        let reason = &self.reason;
        match self.code {
            // A broker that stops also closes connections that are in their TLS or SASL handshake.
            _ if has_connected && is_disconnection(reason) => format!(" ({reason})"),
            RDKafkaErrorCode::Authentication => {
                format!("; authentication failed, so check the user, password and mechanism ({reason})")
            }
            RDKafkaErrorCode::SSL => format!("; TLS failed, so check the certificates ({reason})"),
            _ if is_disconnection(reason) => {
                format!(" ({reason}); if the listener needs SSL or SASL, set `security.protocol` in kafka.config")
            }
            _ => format!(" ({reason})"),
        }
    }
}

/// librdkafka has one code for all transport failures, so only its text identifies a closed connection.
fn is_disconnection(reason: &str) -> bool {
    reason.contains("closed by peer") || reason.contains("reset by peer")
}

#[cfg(test)]
mod tests {
    use RDKafkaErrorCode::{Authentication, BrokerTransportFailure, SSL};

    use super::*;

    fn get_retained_reason(codes: [RDKafkaErrorCode; 2]) -> String {
        let log = ClientErrorLog::default();
        log.record_error(codes[0], "first");
        log.record_error(codes[1], "second");
        log.get_recent_error().unwrap().reason
    }

    fn build_error(code: RDKafkaErrorCode, reason: &str) -> ClientError {
        ClientError { code, reason: reason.to_owned(), occurred_at: Instant::now() }
    }

    #[test]
    fn a_recent_security_failure_is_replaced_only_by_another_security_failure() {
        assert_eq!(get_retained_reason([Authentication, BrokerTransportFailure]), "first");
        assert_eq!(get_retained_reason([SSL, BrokerTransportFailure]), "first");
        assert_eq!(get_retained_reason([SSL, Authentication]), "second");
        assert_eq!(get_retained_reason([BrokerTransportFailure, SSL]), "second");
        assert_eq!(get_retained_reason([BrokerTransportFailure, BrokerTransportFailure]), "second");
    }

    #[test]
    fn a_security_failure_loses_its_precedence_after_the_request_timeout() {
        let older = build_error(Authentication, "");
        let occurred_at = older.occurred_at + REQUEST_TIMEOUT;
        assert!(!older.has_precedence_over(&ClientError { occurred_at, ..build_error(BrokerTransportFailure, "") }));
    }

    #[test]
    fn the_advice_names_the_setting_to_check() {
        for (code, reason, expected) in [
            (Authentication, "SASL error", "authentication failed"),
            (SSL, "handshake failed", "TLS failed"),
            (BrokerTransportFailure, "Disconnected: connection closed by peer", "`security.protocol`"),
            (BrokerTransportFailure, "Connection refused", " (Connection refused)"),
        ] {
            let advice = build_error(code, reason).format_advice(false);
            assert!(advice.contains(expected), "{advice}");
        }
    }

    #[test]
    fn after_a_first_connection_a_closed_one_is_not_blamed_on_the_security_settings() {
        let log = ClientErrorLog::default();
        log.mark_connected();
        for code in [BrokerTransportFailure, SSL] {
            log.record_error(code, "connection reset by peer");
            assert_eq!(log.format_advice(), " (connection reset by peer)");
        }
        log.record_error(SSL, "certificate verify failed");
        assert!(log.format_advice().contains("check the certificates"));
    }
}
