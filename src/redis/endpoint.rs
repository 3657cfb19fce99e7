//! The address and credentials of one Redis node, and the conversion of its failures to [`Error`].

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::RedisError;
use secrecy::ExposeSecret;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::error_code::{ErrorCode, strip_echoed_arguments};
use super::tls::TlsContext;
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::job::{Address, Credentials, RedisConfig};
use crate::text::escape;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// A node is unavailable if it sends no byte for this long while a reply is pending.
pub const READ_TIMEOUT: Duration = Duration::from_secs(6);

/// A TCP or TLS stream.
pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

#[derive(Clone)]
pub struct Endpoint {
    pub address: Address,
    credentials: Credentials,
    pub(super) db: u32,
    tls: Option<Arc<TlsContext>>,
    /// Whether a node of the deployment has responded, which shows that the TLS settings are right.
    has_responded: Arc<AtomicBool>,
}

/// The arguments of AUTH. The password is empty for an ACL user that has none.
pub struct AuthArguments<'a> {
    pub user: Option<&'a str>,
    pub password: &'a str,
}

impl Endpoint {
    /// Returns the endpoint of the deployment's first seed.
    pub fn new(config: &RedisConfig) -> Result<Self> {
        let tls = config.tls.as_ref().map(|tls| TlsContext::new(tls, &config.seeds).map(Arc::new)).transpose()?;
        Ok(Self {
            address: config.seeds[0].clone(),
            credentials: config.credentials.clone(),
            db: config.db,
            tls,
            has_responded: Arc::default(),
        })
    }

    /// Returns the endpoint of another node of the same deployment.
    pub fn with_address(&self, address: Address) -> Self {
        Self { address, ..self.clone() }
    }

    /// Returns the endpoint of a sentinel, which has its own credentials and no databases.
    pub(super) fn to_sentinel(&self, address: Address, credentials: Credentials) -> Self {
        Self { address, credentials, db: 0, ..self.clone() }
    }

    /// Returns `None` if connections do not authenticate.
    pub(super) fn get_auth_arguments(&self) -> Option<AuthArguments<'_>> {
        let Credentials { user, password } = &self.credentials;
        if user.is_none() && password.is_none() {
            return None;
        }
        let password = password.as_ref().map_or("", ExposeSecret::expose_secret);
        Some(AuthArguments { user: user.as_deref(), password })
    }

    pub(super) fn mark_responded(&self) {
        self.has_responded.store(true, Ordering::Relaxed);
    }

    pub(super) async fn open_transport(&self) -> Result<Box<dyn Transport>> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let Some(tls) = &self.tls else { return Ok(Box::new(self.connect_socket(deadline).await?)) };
        let names = tls.list_names(&self.address.host);
        let mut reason = String::new();
        for name in &names {
            match timeout_at(deadline, tls.connect(name, self.connect_socket(deadline).await?)).await {
                Ok(Ok(tls_stream)) => return Ok(Box::new(tls_stream)),
                Ok(Err(error)) => reason = error.to_string(),
                Err(_) => {
                    let reason = format_args!("no handshake within {CONNECT_TIMEOUT:?}");
                    return Err(self.build_error_with_tls_advice(reason, "check that this port uses TLS"));
                }
            }
        }
        if is_disconnection(&reason) {
            // A server at its client limit cannot send its error reply before the handshake, and only disconnects.
            let reason = "it closed the connection during the handshake, as it does at its client limit";
            return Err(self.build_error_with_tls_advice(reason, "otherwise check that this port uses TLS"));
        }
        Err(self.build_unavailable_error(format_args!("TLS failed for the name {}: {reason}", names.join(" or "))))
    }

    async fn connect_socket(&self, deadline: Instant) -> Result<TcpStream> {
        let Address { host, port } = &self.address;
        let socket = timeout_at(deadline, TcpStream::connect((host.as_str(), *port)))
            .await
            .map_err(|_| self.build_unavailable_error(format_args!("no connection within {CONNECT_TIMEOUT:?}")))?
            .map_err(|error| self.build_unavailable_error(error))?;
        socket.set_nodelay(true).map_err(|error| self.build_unavailable_error(error))?;
        Ok(socket)
    }

    pub fn build_unavailable_error(&self, reason: impl Display) -> Error {
        Error::unavailable(format!("cannot reach Redis at {}: {reason}", self.address))
    }

    pub(super) fn build_timeout_error(&self) -> Error {
        self.build_unavailable_error(format_args!("it has not responded for {READ_TIMEOUT:?}"))
    }

    pub(super) fn build_closed_error(&self, reason: impl Display) -> Error {
        // In TLS 1.3 the server verifies the client's certificate only after the client's handshake has succeeded.
        let advice = match self.tls {
            None => "if it requires TLS, use a rediss:// url or a tls block",
            Some(_) => "if it requires a client certificate, check tls.cert_file",
        };
        self.build_error_with_tls_advice(reason, advice)
    }

    fn build_error_with_tls_advice(&self, reason: impl Display, advice: &str) -> Error {
        if self.has_responded.load(Ordering::Relaxed) {
            self.build_unavailable_error(reason)
        } else {
            self.build_unavailable_error(format_args!("{reason} ({advice})"))
        }
    }

    /// `description` completes the sentence "Redis at ADDRESS …".
    pub fn build_transient_error(&self, description: impl Display) -> Error {
        Error::transient(format!("Redis at {} {description}", self.address))
    }

    /// Converts an error of the redis crate.
    pub fn convert_error(&self, error: &RedisError) -> Error {
        match error.code() {
            Some(code) => self.convert_error_reply(format!("{code} {}", error.detail().unwrap_or_default()).as_bytes()),
            None if error.is_timeout() => self.build_timeout_error(),
            None if error.is_io_error() => self.build_unavailable_error(error),
            None => self.convert_error_reply(error.to_string().as_bytes()),
        }
    }

    /// Converts the text of an error reply. Only redirections and [`ErrorCode::NotReady`] are retriable.
    pub fn convert_error_reply(&self, reply: &[u8]) -> Error {
        let build_error = |kind, description: &str| {
            let text = escape(strip_echoed_arguments(reply));
            Error::new(kind, format!("Redis at {} {description} ({text})", self.address))
        };
        match ErrorCode::from_reply(reply) {
            ErrorCode::Ask | ErrorCode::Moved | ErrorCode::NotReady => {
                build_error(ErrorKind::Transient, "is not ready")
            }
            ErrorCode::WrongPassword => {
                build_error(ErrorKind::Fatal, "rejected the credentials: wrong user or password")
            }
            ErrorCode::NoAuth => {
                build_error(ErrorKind::Fatal, "needs a password: set `auth`, and `user` for an ACL user")
                    .with_cause(Cause::RedisAuthRequired)
            }
            ErrorCode::NoPermission => build_error(ErrorKind::Fatal, "denies this user a permission"),
            ErrorCode::NoDatabase => {
                build_error(ErrorKind::Fatal, &format!("has no database {}: correct `db_num`", self.db))
            }
            ErrorCode::Denied | ErrorCode::Other => build_error(ErrorKind::Fatal, "rejected a command"),
        }
    }
}

/// Returns whether a handshake has failed without a TLS alert. native-tls exposes that only in the text of its error.
fn is_disconnection(handshake_error: &str) -> bool {
    let text = handshake_error.to_lowercase();
    ["unexpected eof", "reset by peer", "broken pipe"].iter().any(|fragment| text.contains(fragment))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_endpoint(url: &str) -> Endpoint {
        Endpoint::new(&RedisConfig::from_url(url).unwrap()).unwrap()
    }

    #[test]
    fn auth_is_sent_if_a_user_or_a_password_is_set() {
        for (url, expected) in [
            ("redis://localhost", None),
            ("redis://:secret@localhost", Some((None, "secret"))),
            ("redis://ann@localhost", Some((Some("ann"), ""))),
            ("redis://ann:secret@localhost", Some((Some("ann"), "secret"))),
        ] {
            let endpoint = build_endpoint(url);
            assert_eq!(endpoint.get_auth_arguments().map(|auth| (auth.user, auth.password)), expected, "{url}");
        }
    }

    #[test]
    fn an_error_reply_determines_the_kind_and_the_cause_of_the_error() {
        let endpoint = build_endpoint("redis://localhost");
        for (reply, kind, cause) in [
            ("ASK 1 localhost:1", ErrorKind::Transient, None),
            ("MOVED 1 localhost:1", ErrorKind::Transient, None),
            ("LOADING", ErrorKind::Transient, None),
            ("NOAUTH Authentication required.", ErrorKind::Fatal, Some(Cause::RedisAuthRequired)),
            ("WRONGPASS", ErrorKind::Fatal, None),
            ("NOPERM", ErrorKind::Fatal, None),
            ("WRONGTYPE", ErrorKind::Fatal, None),
        ] {
            let error = endpoint.convert_error_reply(reply.as_bytes());
            assert_eq!((error.kind, error.cause), (kind, cause), "{reply}");
        }
    }

    #[test]
    fn the_message_omits_echoed_arguments_and_escapes_control_characters() {
        let reply = b"ERR unknown command '\x1bAUTH', with args beginning with: 'secret'";
        assert_eq!(
            build_endpoint("redis://localhost").convert_error_reply(reply).to_string(),
            "Redis at localhost:6379 rejected a command (ERR unknown command '\\u{1b}AUTH')"
        );
    }
}
