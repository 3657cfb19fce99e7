//! A Redis server that is private to one test.

use std::fs;
use std::ops::Deref;

use parking_lot::Mutex;
use redis::{Client, Cmd, Connection, FromRedisValue, Pipeline, RedisError, RedisResult, Value};
use serde_json::json;

use super::{Deployment, Proxy, ReservedPort, Server, WAIT_TIMEOUT, wait_until, wait_until_ok};

const MAX_PIPELINE_LENGTH: usize = 5_000;

pub struct Redis {
    server: Server,
    proxy: Option<Proxy>,
    pub(super) password: Option<String>,
    cached_connection: Mutex<Option<Connection>>,
}

/// Provides `kill`, `suspend` and `resume`.
impl Deref for Redis {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// Splits a command line such as `"SET a 1"` at whitespace.
pub(super) fn parse_command(line: &str) -> Cmd {
    let mut command = Cmd::new();
    command.arg(line.split_whitespace().collect::<Vec<_>>());
    command
}

impl Redis {
    pub fn start() -> Self {
        Self::with_args(&[])
    }

    /// Starts a server. If `args` contains `--requirepass`, the test's commands and jobs use that password.
    pub fn with_args(args: &[&str]) -> Self {
        Self::launch(ReservedPort::reserve(), None, args)
    }

    /// Starts a server that jobs connect to through [`Self::proxy`]. The test's commands bypass the proxy.
    pub fn with_proxy(args: &[&str]) -> Self {
        let port = ReservedPort::reserve();
        let proxy = Proxy::for_port(port.number);
        Self::launch(port, Some(proxy), args)
    }

    pub(super) fn launch(port: ReservedPort, proxy: Option<Proxy>, args: &[&str]) -> Self {
        let password = args.iter().skip_while(|arg| **arg != "--requirepass").nth(1).map(|arg| arg.to_string());
        let server = Server::launch("redis", port, args.iter().map(|arg| arg.to_string()).collect());
        server.wait_until_listening();
        Self { server, proxy, password, cached_connection: Mutex::new(None) }
    }

    /// Returns the port that jobs connect to, which is the proxy's if the server has one.
    pub fn get_port(&self) -> u16 {
        self.proxy.as_ref().map_or(self.server.port.number, Proxy::get_port)
    }

    /// Returns the address that jobs connect to.
    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.get_port())
    }

    pub fn proxy(&self) -> &Proxy {
        self.proxy.as_ref().expect("this server was started without a proxy")
    }

    /// Opens a dedicated connection, for commands with per-connection state such as `SELECT`.
    pub fn connect(&self) -> RedisResult<Connection> {
        let mut connection = Client::open(format!("redis://{}", self.server.port.get_address()))?.get_connection()?;
        connection.set_read_timeout(Some(WAIT_TIMEOUT))?;
        if let Some(password) = &self.password {
            redis::cmd("AUTH").arg(password).exec(&mut connection)?;
        }
        Ok(connection)
    }

    /// Runs `operation` on the cached connection. Reconnects and retries once after an I/O error, because a restart
    /// or a Sentinel closes the connection.
    fn run_on_connection<T>(&self, operation: impl Fn(&mut Connection) -> RedisResult<T>) -> RedisResult<T> {
        let mut cached_connection = self.cached_connection.lock();
        if let Some(connection) = cached_connection.as_mut() {
            let result = operation(connection);
            if !result.as_ref().is_err_and(RedisError::is_io_error) {
                return result;
            }
        }
        *cached_connection = None;
        operation(cached_connection.insert(self.connect()?))
    }

    pub fn try_send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.run_on_connection(|connection| command.query(connection))
    }

    pub fn try_query<T: FromRedisValue>(&self, line: &str) -> RedisResult<T> {
        self.try_send(&parse_command(line))
    }

    /// Runs `line`, split at whitespace, and returns the reply: `redis.query::<u64>("DBSIZE")`.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        match self.try_query(line) {
            Ok(reply) => reply,
            Err(error) => panic!("{line:.200}: {error}"),
        }
    }

    /// Runs `line`, split at whitespace, and discards the reply: `redis.run_command("SET a 1")`.
    #[track_caller]
    pub fn run_command(&self, line: &str) {
        self.query::<()>(line);
    }

    /// Runs a command whose arguments are binary or contain whitespace: `redis.run_args(&["SET", "a", "one two"])`.
    #[track_caller]
    pub fn run_args(&self, args: &[impl AsRef<[u8]>]) {
        let mut command = Cmd::new();
        for arg in args {
            command.arg(arg.as_ref());
        }
        self.try_send::<()>(&command).unwrap();
    }

    /// Returns one reply for each of `lines`. The reply to a rejected command is a [`Value::ServerError`].
    pub(super) fn run_pipeline(&self, lines: &[String]) -> Vec<Value> {
        let mut replies = Vec::new();
        for chunk in lines.chunks(MAX_PIPELINE_LENGTH) {
            let mut pipeline = Pipeline::new();
            pipeline.ignore_errors();
            for line in chunk {
                pipeline.add_command(parse_command(line));
            }
            replies.extend(self.run_on_connection(|connection| pipeline.query::<Vec<Value>>(connection)).unwrap());
        }
        replies
    }

    /// Returns a field of `INFO`, or `None` if the field is absent or the server is unavailable.
    pub fn get_info_field(&self, field: &str) -> Option<String> {
        let info: String = self.try_query("INFO everything").ok()?;
        info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).map(str::to_owned)
    }

    pub fn get_info_counter(&self, field: &str) -> u64 {
        self.get_info_field(field).unwrap_or_else(|| panic!("INFO has no field {field}")).parse().unwrap()
    }

    /// Returns how many times the server has run `command_name`, which must be in lower case.
    pub fn get_call_count(&self, command_name: &str) -> u64 {
        // The format is `calls=<count>,usec=...`.
        let statistics = self.get_info_field(&format!("cmdstat_{command_name}"));
        statistics.map_or(0, |statistics| statistics.split(['=', ',']).nth(1).unwrap().parse().unwrap())
    }

    /// Kills the server, restarts it, and waits until it has loaded the data on disk.
    pub fn restart(&self) {
        self.server.restart();
        wait_until_ok("Redis to load its data", || self.try_query::<()>("PING"));
    }

    pub fn restart_with_data(&self) {
        self.run_command("SAVE");
        self.restart();
    }

    pub fn restart_empty(&self) {
        self.kill();
        let rdb_file = self.directory.path().join("dump.rdb");
        if rdb_file.exists() {
            fs::remove_file(rdb_file).unwrap();
        }
        self.restart();
    }

    pub fn is_primary(&self) -> bool {
        self.has_info_value("role", "master")
    }

    /// Waits until this replica has reached the current replication offset of `primary`, and neither server has a
    /// pending AOF rewrite, so that both would keep the data across a restart.
    pub fn wait_until_synced_with(&self, primary: &Redis) {
        let primary_offset = primary.get_info_counter("master_repl_offset");
        wait_until(&format!("replica {} is in sync with primary {}", self.get_port(), primary.get_port()), || {
            self.has_info_value("master_link_status", "up")
                && self.get_info_field("master_replid") == primary.get_info_field("master_replid")
                && self.get_info_counter("master_repl_offset") >= primary_offset
                && self.is_aof_rewrite_idle()
                && primary.is_aof_rewrite_idle()
        });
    }

    fn is_aof_rewrite_idle(&self) -> bool {
        self.has_info_value("aof_rewrite_scheduled", "0") && self.has_info_value("aof_rewrite_in_progress", "0")
    }

    fn has_info_value(&self, field: &str, expected: &str) -> bool {
        self.get_info_field(field).as_deref() == Some(expected)
    }
}

impl Deployment for Redis {
    fn get_source_options(&self) -> serde_json::Value {
        json!({ "host": "127.0.0.1", "port": self.get_port() })
    }

    fn get_nodes(&self) -> Vec<&Redis> {
        vec![self]
    }

    fn get_primaries(&self) -> Vec<&Redis> {
        vec![self]
    }
}
