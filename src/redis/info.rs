//! Parses the replies of `INFO`. No I/O.
//!
//! The IDs of a [`NodeStatus`] are stored in the state topic, so the input of each hash is part of the state format.

use xxhash_rust::xxh3::xxh3_64;

use super::cluster::ClusterView;
use super::endpoint::Endpoint;
use crate::ledger::{NodeStatus, ProcessHistory, ReplicationPosition};

const MICROS_PER_SECOND: u64 = 1_000_000;
const ROLE_COMMANDS: [&str; 3] = ["replicaof", "slaveof", "failover"];
/// What the target of a slot migration runs: for `MIGRATE`, and for the atomic migration of Redis 8.4.
const IMPORT_COMMANDS: [&str; 2] = ["restore-asking", "cluster|syncslots"];

/// The text of one or more sections of `INFO`. It is empty if the command is denied.
#[derive(Clone, Copy)]
pub struct Info<'a>(pub &'a str);

impl<'a> Info<'a> {
    pub fn find_field(self, name: &str) -> Option<&'a str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    /// Returns `None` also for an ID of only zeros, which identifies nothing.
    pub fn find_id(self, name: &str) -> Option<&'a str> {
        self.find_field(name).filter(|id| !id.trim_matches('0').is_empty())
    }

    fn find_number(self, name: &str) -> Option<u64> {
        self.find_field(name)?.parse().ok()
    }

    /// Returns 0 if the server does not report the counter.
    fn get_counter(self, name: &str) -> u64 {
        self.find_number(name).unwrap_or(0)
    }

    /// Returns a counter in a field such as `db0:keys=3,expires=1`, or 0 if there is none.
    fn get_nested_counter(self, field_name: &str, name: &str) -> u64 {
        let mut pairs = self.find_field(field_name).unwrap_or_default().split(',');
        pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok()).unwrap_or(0)
    }

    /// `INFO commandstats` omits the commands that were never called.
    pub fn get_call_count(self, command: &str) -> u64 {
        self.get_nested_counter(&format!("cmdstat_{command}"), "calls")
    }

    /// Returns false only if the text has the section `keyspace`, and shows no key with a TTL in `db`. On Valkey,
    /// a hash with a TTL on a field counts too.
    pub fn may_have_ttls(self, db: u32) -> bool {
        let has_keys = |counter_name| self.get_nested_counter(&format!("db{db}"), counter_name) > 0;
        !self.0.contains("# Keyspace") || has_keys("expires") || has_keys("keys_with_volatile_items")
    }

    /// Returns `None` if the server hides its `run_id`, its `master_replid` or its time.
    pub fn parse_status(self, cluster: Option<&ClusterView>, db: u32) -> Option<NodeStatus> {
        let run_id = self.find_id("run_id")?;
        let read_at = self.find_number("server_time_usec")? / MICROS_PER_SECOND;
        let (node_id, epoch) = cluster.map_or(("", 0), |view| (&view.myself.id, view.myself.epoch));
        // One of these changes if the process becomes a replica and then a primary again.
        let term = format!(
            "{} {} {epoch}",
            self.get_counter("total_net_repl_input_bytes"),
            self.sum_call_counts(&ROLE_COMMANDS)
        );
        let keyspace_field = format!("db{db}");
        let key_count = self.get_nested_counter(&keyspace_field, "keys");
        Some(NodeStatus {
            read_at,
            node_id: compute_id(node_id, db),
            is_cluster_node: cluster.is_some(),
            primary_term_id: self.is_primary().then(|| compute_id(&format!("{run_id} {term}"), db)),
            replication: self.parse_replication_position(db)?,
            key_count,
            persistent_key_count: key_count.saturating_sub(self.get_nested_counter(&keyspace_field, "expires")),
            import_command_count: self.sum_call_counts(&IMPORT_COMMANDS),
            process: self.parse_process_history(read_at, db),
        })
    }

    fn parse_replication_position(self, db: u32) -> Option<ReplicationPosition> {
        let id = compute_id(self.find_id("master_replid")?, db);
        Some(ReplicationPosition { id, offset: self.get_counter("master_repl_offset") })
    }

    fn parse_process_history(self, read_at: u64, db: u32) -> ProcessHistory {
        let previous_replication = self.find_id("master_replid2").map(|id| ReplicationPosition {
            id: compute_id(id, db),
            // The field is the offset of the first byte of the current history.
            offset: self.get_counter("second_repl_offset").saturating_sub(1),
        });
        // From Redis 7, a primary that loads an RDB file also has a previous replication ID.
        let has_received_data = match self.find_number("total_net_repl_input_bytes") {
            Some(size_bytes) => size_bytes > 0,
            None => previous_replication.is_some(),
        };
        // Before Redis 7, the keys in an RDB file are not reported.
        let expired_in_rdb_count = self.get_counter("rdb_last_load_keys_expired");
        ProcessHistory {
            started_at: self.find_number("uptime_in_seconds").map_or(0, |uptime| read_at.saturating_sub(uptime)),
            previous_replication,
            has_replicated: has_received_data || !self.is_primary(),
            has_joined_cluster: self.get_call_count("cluster|meet") > 0,
            rdb_key_count: self.get_counter("rdb_last_load_keys_loaded").saturating_add(expired_in_rdb_count),
            // The base size is 0 until a file is loaded or rewritten.
            has_loaded_aof: self.get_counter("aof_base_size") > 0
                && self.find_field("aof_last_rewrite_time_sec") == Some("-1"),
            expired_key_count: self.get_counter("expired_keys").saturating_add(expired_in_rdb_count),
            evicted_key_count: self.get_counter("evicted_keys"),
        }
    }

    pub fn is_primary(self) -> bool {
        self.find_field("role") != Some("slave")
    }

    fn sum_call_counts(self, commands: &[&str]) -> u64 {
        commands.iter().map(|command| self.get_call_count(command)).fold(0, u64::saturating_add)
    }
}

pub struct ReplicationStatus {
    pub position: ReplicationPosition,
    pub is_primary: bool,
    /// The number of connected replicas.
    pub replica_count: u64,
}

/// Parses the reply of `INFO replication`.
pub fn parse_replication_status(reply: &[u8], endpoint: &Endpoint) -> Option<ReplicationStatus> {
    let text = String::from_utf8_lossy(reply);
    let info = Info(&text);
    let position = info.parse_replication_position(endpoint.db)?;
    Some(ReplicationStatus {
        position,
        is_primary: info.is_primary(),
        replica_count: info.get_counter("connected_slaves"),
    })
}

/// Like [`Info::may_have_ttls`], for the reply of `INFO keyspace`.
pub fn may_have_ttls(reply: &[u8], db: u32) -> bool {
    Info(&String::from_utf8_lossy(reply)).may_have_ttls(db)
}

/// Returns the call count of `SWAPDB` in the reply of `INFO commandstats`.
pub fn parse_swap_count(reply: &[u8]) -> u64 {
    Info(&String::from_utf8_lossy(reply)).get_call_count("swapdb")
}

fn compute_id(name: &str, db: u32) -> u64 {
    xxh3_64(format!("{name} {db}").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fields of a Redis 7 primary that has restarted from an RDB file.
    const RESTARTED: &str = "run_id:5f2c\r\nserver_time_usec:1700000060250000\r\nuptime_in_seconds:60\r\n\
        role:master\r\nmaster_replid:0123\r\nmaster_replid2:4567\r\nmaster_repl_offset:900\r\n\
        second_repl_offset:801\r\nrdb_last_load_keys_expired:200\r\nrdb_last_load_keys_loaded:100\r\n\
        aof_last_rewrite_time_sec:-1\r\nexpired_keys:7\r\nevicted_keys:5\r\ntotal_net_repl_input_bytes:0\r\n\
        cmdstat_restore-asking:calls=12,usec=90\r\ndb0:keys=100,expires=40,avg_ttl=9\r\ndb1:keys=3,expires=0\r\n";

    fn parse_status(text: &str) -> NodeStatus {
        Info(text).parse_status(None, 0).unwrap()
    }

    /// If this test fails, the mass-delete guard treats a backup or a failover during the upgrade as a replacement.
    #[test]
    fn the_stored_form_of_a_status_is_stable() {
        let expected = concat!(
            r#"{"read_at":1700000060,"node_id":9517309340473546939,"primary_term_id":11039128008457892058,"#,
            r#""replication":{"id":625896353279195541,"offset":900},"key_count":100,"persistent_key_count":60,"#,
            r#""import_command_count":12}"#,
        );
        assert_eq!(serde_json::to_string(&parse_status(RESTARTED)).unwrap(), expected);
    }

    #[test]
    fn a_restart_from_an_rdb_file_is_not_replication_and_counts_the_keys_that_expired_in_the_file() {
        let expected = ProcessHistory {
            started_at: 1_700_000_000,
            previous_replication: Some(ReplicationPosition { id: compute_id("4567", 0), offset: 800 }),
            rdb_key_count: 300,
            expired_key_count: 207,
            evicted_key_count: 5,
            ..ProcessHistory::default()
        };
        assert_eq!(parse_status(RESTARTED).process, expected);
    }

    #[test]
    fn the_primary_term_survives_a_new_replication_id_but_not_a_role_change_or_another_database() {
        let expected = parse_status(RESTARTED).primary_term_id;
        assert_eq!(parse_status(&RESTARTED.replace("replid:0123", "replid:89ab")).primary_term_id, expected);
        assert_ne!(Info(RESTARTED).parse_status(None, 1).unwrap().primary_term_id, expected);
        for (old_text, new_text) in [
            ("run_id:5f2c", "run_id:5f2d"),
            ("role:master", "role:slave"),
            ("input_bytes:0", "input_bytes:88"),
            ("cmdstat_restore-asking", "cmdstat_slaveof"),
        ] {
            assert_ne!(parse_status(&RESTARTED.replace(old_text, new_text)).primary_term_id, expected, "{new_text}");
        }
    }

    #[test]
    fn an_append_only_file_counts_as_loaded_only_if_it_has_a_base_size_and_was_not_rewritten() {
        for (base_bytes, rewrite_seconds, expected) in [(88, -1, true), (0, -1, false), (88, 0, false)] {
            let text =
                format!("aof_base_size:{base_bytes}\r\naof_last_rewrite_time_sec:{rewrite_seconds}\r\n{RESTARTED}");
            assert_eq!(parse_status(&text).process.has_loaded_aof, expected, "{base_bytes} {rewrite_seconds}");
        }
    }

    #[test]
    fn a_database_may_have_ttls_unless_the_keyspace_section_shows_none() {
        let reply = b"# Keyspace\r\ndb0:keys=9,expires=0,avg_ttl=0\r\ndb1:keys=9,expires=1,avg_ttl=0\r\n";
        assert_eq!([0, 1, 2].map(|db| may_have_ttls(reply, db)), [false, true, false]);
        assert!(may_have_ttls(b"NOPERM", 0));
        assert!(may_have_ttls(b"# Keyspace\r\ndb0:keys=9,expires=0,avg_ttl=0,keys_with_volatile_items=1\r\n", 0));
    }

    #[test]
    fn a_server_that_hides_an_id_or_its_time_has_no_status() {
        for field in ["run_id:", "master_replid:", "server_time_usec:"] {
            assert_eq!(Info(&RESTARTED.replace(field, "other:")).parse_status(None, 0), None, "{field}");
        }
    }
}
