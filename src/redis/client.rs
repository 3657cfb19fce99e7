//! A connection of the redis crate, for commands with small replies and for RESP3 push messages.

use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, ProtocolVersion, RedisConnectionInfo, Value};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::endpoint::{Endpoint, READ_TIMEOUT};
use crate::error::Result;

/// The connection closes when the client is dropped.
pub struct Client {
    pub endpoint: Endpoint,
    connection: MultiplexedConnection,
    /// Dropping the set aborts the task that owns the socket.
    _driver: JoinSet<()>,
}

impl Endpoint {
    /// Opens a RESP2 connection.
    pub async fn open_client(&self) -> Result<Client> {
        Client::open(self, ProtocolVersion::RESP2, AsyncConnectionConfig::new()).await
    }

    /// Opens a RESP3 connection that passes its push messages to `push_sender`.
    pub async fn open_push_client(&self, push_sender: impl AsyncPushSender) -> Result<Client> {
        Client::open(self, ProtocolVersion::RESP3, AsyncConnectionConfig::new().set_push_sender(push_sender)).await
    }
}

impl Client {
    async fn open(endpoint: &Endpoint, protocol: ProtocolVersion, config: AsyncConnectionConfig) -> Result<Self> {
        let mut connection_info =
            RedisConnectionInfo::default().set_protocol(protocol).set_db(endpoint.db.into()).set_skip_set_lib_name();
        if let Some(auth) = endpoint.get_auth_arguments() {
            connection_info = connection_info.set_password(auth.password);
            if let Some(user) = auth.user {
                connection_info = connection_info.set_username(user);
            }
        }
        let config = config.set_response_timeout(Some(READ_TIMEOUT));
        let transport = endpoint.open_transport().await?;
        let handshake = MultiplexedConnection::new_with_config(&connection_info, transport, config);
        let result = timeout(READ_TIMEOUT, handshake).await.map_err(|_| endpoint.build_timeout_error())?;
        let (connection, driver_task) = result.map_err(|error| endpoint.convert_error(&error))?;
        let mut driver = JoinSet::new();
        driver.spawn(driver_task);
        Ok(Self { endpoint: endpoint.clone(), connection, _driver: driver })
    }

    pub async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        command.query_async(&mut self.connection).await.map_err(|error| self.endpoint.convert_error(&error))
    }

    /// Returns one reply per command. An error reply is a [`Value::ServerError`] among them.
    pub async fn query_pipeline(&mut self, commands: &Pipeline) -> Result<Vec<Value>> {
        let replies = self.connection.send_packed_commands(commands, 0, commands.len()).await;
        replies.map_err(|error| self.endpoint.convert_error(&error))
    }
}
