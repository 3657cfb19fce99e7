//! The common interface of a single Redis server, a cluster and a Sentinel group.

use redis::{RedisResult, Value};

use super::redis::parse_command;
use super::{Redis, Table};

/// Server arguments that preserve every write across `kill -9` and start a full resynchronization without delay.
pub const DURABILITY_ARGS: [&str; 6] =
    ["--appendonly", "yes", "--appendfsync", "no", "--repl-diskless-sync-delay", "0"];

/// Server arguments that the `notifications` change feed requires.
pub const KEYSPACE_EVENT_ARGS: [&str; 2] = ["--notify-keyspace-events", "KEA"];

pub trait Deployment: Sync {
    /// Returns the connection options for the source block of a job.
    fn get_source_options(&self) -> serde_json::Value;

    /// Returns all primaries and replicas.
    fn get_nodes(&self) -> Vec<&Redis>;

    fn get_primaries(&self) -> Vec<&Redis>;

    /// Runs `commands` in pipelines. Each command takes effect on the primary that owns its key.
    fn run_commands(&self, commands: &[String]) {
        let mut success_count = 0;
        for primary in self.get_primaries() {
            for reply in primary.run_pipeline(commands) {
                match reply {
                    Value::ServerError(error) => assert_eq!(error.code(), "MOVED", "{error}"),
                    _ => success_count += 1,
                }
            }
        }
        assert_eq!(success_count, commands.len(), "each command must succeed on exactly one primary");
    }

    /// Creates the keys `<table>:0` to `<table>:<key_count - 1>`.
    fn populate_table(&self, table: Table, key_count: u64) {
        let commands: Vec<_> = (0..key_count).map(|id| table.build_create_command(&table.format_key(id), id)).collect();
        self.run_commands(&commands);
    }

    /// Runs `command` on the first node that accepts it. Follows `ASK` redirections and skips unavailable nodes.
    fn try_write(&self, command: &str) -> RedisResult<()> {
        let nodes = self.get_nodes();
        let mut result = Ok(());
        for node in &nodes {
            result = node.try_query(command);
            let Err(error) = &result else { break };
            if error.code() == Some("ASK") {
                let (address, _) = error.redirect_node().unwrap();
                let target = nodes.iter().find(|node| node.get_address() == address).unwrap();
                return redis::pipe().cmd("ASKING").add_command(parse_command(command)).exec(&mut target.connect()?);
            }
        }
        result
    }
}
