//! A node's fingerprint, which shows whether a scan of the node is still valid.
//!
//! The dataset ID and the digest are stored in the state topic, so the input of each hash is part of the state format.

use std::borrow::Cow;
use std::fmt::Display;

use redis::cmd;
use xxhash_rust::xxh3::xxh3_64;

use super::cluster::ClusterView;
use super::connection::Connection;
use super::endpoint::Endpoint;
use super::info::Info;
use super::resp::{Replies, Reply};
use crate::error::{Error, Result};
use crate::failpoint;
use crate::ledger::NodeStatus;
use crate::ledger::manifest::NodeDataset;
use crate::slots::SlotSet;

/// Before Redis 7, `INFO` takes only one section.
const INFO_SECTIONS: [&str; 6] = ["server", "replication", "commandstats", "persistence", "stats", "keyspace"];

#[derive(Clone, Debug)]
pub struct Fingerprint {
    /// Identifies the server process, its replication ID and the database. `None` if INFO is denied.
    pub dataset_id: Option<u64>,
    /// What the mass-delete guard needs to explain a new dataset ID. It does not affect the validity of a scan.
    pub status: Option<NodeStatus>,
    pub replication: Replication,
    /// The call count of SWAPDB, for all databases.
    pub swap_count: u64,
    /// Changes with each FLUSHDB or FLUSHALL. A flush does not invalidate a scan, but has no keyspace notification.
    pub flush_hash: u64,
    /// The call count of MIGRATE, for all databases.
    export_count: u64,
    /// The call count of RESTORE-ASKING, which the target of a MIGRATE in a cluster receives.
    import_count: u64,
    /// The node's epoch, slots and migration markers. It is empty outside a cluster.
    slot_assignment: String,
    pub cluster: Option<ClusterView>,
    /// Whether the server has the command `PEXPIRETIME`.
    pub has_pexpiretime: bool,
    /// Whether SWAPDB aborts the transactions that watch a key in a swapped database.
    pub swap_aborts_transactions: bool,
    /// Whether the server has TTLs on hash fields and finds the expired ones by sampling, as Valkey 9 does.
    pub samples_field_ttls: bool,
    /// False if the database is known to have no TTL that the server samples.
    pub may_have_ttls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replication {
    replication_id_hash: u64,
    pub is_primary: bool,
}

impl Replication {
    /// Parses `INFO replication`. Fails for a replica that is not in sync, since it returns nil for keys that exist.
    pub fn parse(info: &[u8], endpoint: &Endpoint) -> Result<Self> {
        let text = String::from_utf8_lossy(info);
        let info = Info(&text);
        if info.find_field("master_link_status").is_some_and(|status| status != "up") {
            return Err(endpoint.build_transient_error("is a replica whose link to its primary is down"));
        }
        Ok(Self {
            replication_id_hash: compute_hash(info.find_field("master_replid").unwrap_or_default()),
            is_primary: info.is_primary(),
        })
    }

    pub fn check_unchanged(self, other: Self, endpoint: &Endpoint) -> Result<()> {
        if self != other {
            return Err(endpoint.build_transient_error("has changed its role or its replication ID"));
        }
        Ok(())
    }
}

impl Fingerprint {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        for section in INFO_SECTIONS {
            connection.send(cmd("INFO").arg(section));
        }
        let replies = connection.read_replies(INFO_SECTIONS.len()).await?;
        let sections = (0..INFO_SECTIONS.len()).map(|index| get_info_section(connection, &replies, index));
        let text = sections.collect::<Result<Vec<_>>>()?.join("\n");
        let info = Info(&text);
        let mut replication = Replication::parse(text.as_bytes(), &connection.endpoint)?;
        let mut mode = info.find_field("redis_mode").or(info.find_field("server_mode"));
        let mut version = info.find_field("redis_version");
        let hello_reply;
        if mode.is_none() {
            // From Redis 6, every user may call HELLO.
            connection.send(cmd("HELLO").arg(2));
            hello_reply = connection.read_replies(1).await?;
            mode = find_hello_field(&hello_reply, "mode");
            version = find_hello_field(&hello_reply, "version");
            replication.is_primary = find_hello_field(&hello_reply, "role").is_none_or(|role| role == "master");
        }
        let cluster = match mode {
            Some("cluster") => Some(fetch_cluster_view(connection).await?),
            Some("sentinel") => {
                let address = &connection.endpoint.address;
                return Err(Error::fatal(format!("{address} is a sentinel: set `mode = sentinel` and `master_name`")));
            }
            _ => None,
        };
        Ok(Self::from_info(info, replication, version, cluster, connection.endpoint.db))
    }

    fn from_info(
        info: Info<'_>,
        replication: Replication,
        version: Option<&str>,
        cluster: Option<ClusterView>,
        db: u32,
    ) -> Self {
        let is_enabled = !failpoint::is_set("no-fingerprint");
        let count_calls = |command| if is_enabled { info.get_call_count(command) } else { 0 };
        let replication_id_hash = replication.replication_id_hash;
        let version = parse_version(version);
        Self {
            dataset_id: info
                .find_id("run_id")
                .map(|run_id| compute_hash(format_args!("{run_id} {replication_id_hash} {db}"))),
            status: info.parse_status(cluster.as_ref(), db),
            replication,
            swap_count: count_calls("swapdb"),
            flush_hash: compute_hash(format_args!("{} {}", count_calls("flushdb"), count_calls("flushall"))),
            export_count: count_calls("migrate"),
            import_count: count_calls("restore-asking"),
            slot_assignment: cluster.as_ref().filter(|_| is_enabled).map(format_slot_assignment).unwrap_or_default(),
            cluster,
            has_pexpiretime: version[..] >= [7][..],
            swap_aborts_transactions: version[..] >= [6, 2][..],
            samples_field_ttls: parse_version(info.find_field("valkey_version"))[..] >= [9][..],
            may_have_ttls: info.may_have_ttls(db),
        }
    }

    /// Fails if the node's dataset may have been replaced since `earlier`, which invalidates all earlier reads.
    /// A change of `swap_count` is left to the caller, because it may concern other databases.
    pub fn check_same_dataset(&self, earlier: &Self, endpoint: &Endpoint) -> Result<()> {
        self.replication.check_unchanged(earlier.replication, endpoint)?;
        if self.dataset_id != earlier.dataset_id {
            Err(endpoint.build_transient_error("has restarted"))
        } else if self.get_node_id() != earlier.get_node_id() {
            Err(endpoint.build_transient_error("is now another cluster node"))
        } else {
            Ok(())
        }
    }

    fn get_node_id(&self) -> Option<&str> {
        self.cluster.as_ref().map(|view| view.myself.id.as_str())
    }

    /// Returns false if keys may have moved between the cluster's nodes since `earlier`. Any other MIGRATE is only a
    /// delete on its source and a write on its target.
    pub fn has_same_topology(&self, earlier: &Self) -> bool {
        let Some(ClusterView { myself, .. }) = &self.cluster else { return true };
        let has_exported = self.export_count != earlier.export_count;
        let has_imported = self.import_count != earlier.import_count;
        let has_moved_keys = if myself.migrating_slots.is_empty() && myself.importing_slots.is_empty() {
            // A migration that was rolled back in between has left no marker.
            has_exported && has_imported
        } else {
            has_exported || has_imported
        };
        self.slot_assignment == earlier.slot_assignment && !has_moved_keys
    }

    /// Returns the hash that is stored with a SCAN cursor, or `None` if the fingerprint cannot validate a cursor.
    pub fn compute_digest(&self) -> Option<u64> {
        // Keys arrive in an importing slot without any change of the fingerprint.
        if !self.get_importing_slots().is_empty() {
            return None;
        }
        let swap_hash = compute_hash(format_args!("calls={}", self.swap_count));
        let topology_hash = compute_hash(format_args!("calls={} {}", self.export_count, self.slot_assignment));
        Some(compute_hash(format_args!("{} {swap_hash} {topology_hash}", self.dataset_id?)))
    }

    pub fn to_dataset(&self, endpoint: &Endpoint) -> NodeDataset {
        let node = endpoint.address.to_string();
        NodeDataset { node, slots: self.get_slots(), dataset_id: self.dataset_id, status: self.status }
    }

    pub fn get_slots(&self) -> SlotSet {
        self.cluster.as_ref().map_or_else(SlotSet::all, |view| view.myself.slots.clone())
    }

    pub fn get_migrating_slots(&self) -> SlotSet {
        self.cluster.as_ref().map(|view| view.myself.migrating_slots.clone()).unwrap_or_default()
    }

    pub fn get_importing_slots(&self) -> SlotSet {
        self.cluster.as_ref().map(|view| view.myself.importing_slots.clone()).unwrap_or_default()
    }
}

fn compute_hash(input: impl Display) -> u64 {
    if failpoint::is_set("no-fingerprint") { 0 } else { xxh3_64(input.to_string().as_bytes()) }
}

fn parse_version(text: Option<&str>) -> Vec<u32> {
    text.unwrap_or_default().split('.').map_while(|part| part.parse().ok()).collect()
}

fn find_hello_field<'a>(reply: &'a Replies, name: &str) -> Option<&'a str> {
    str::from_utf8(reply.get_bytes(reply.find_field(0, name)?)).ok()
}

/// Formats the epoch and the owned, migrating and importing slots of the node that sent `view`.
fn format_slot_assignment(view: &ClusterView) -> String {
    let node = &view.myself;
    let ranges = [&node.slots, &node.migrating_slots, &node.importing_slots].map(|slots| Vec::from(slots.clone()));
    format!("{} {}", node.epoch, serde_json::json!(ranges))
}

/// Returns the text of an INFO reply. It is empty if the command is denied or unknown.
fn get_info_section<'a>(connection: &Connection, replies: &'a Replies, index: usize) -> Result<Cow<'a, str>> {
    match connection.check_reply(replies, index) {
        Ok(()) => Ok(String::from_utf8_lossy(replies.get_bytes(index))),
        Err(error) if error.is_retriable() => Err(error),
        Err(_) => Ok("".into()),
    }
}

async fn fetch_cluster_view(connection: &mut Connection) -> Result<ClusterView> {
    let replies = connection.call(cmd("CLUSTER").arg("NODES")).await?;
    let Reply::String(text) = replies.get(0) else {
        return Err(connection.endpoint.convert_error_reply(b"the reply of CLUSTER NODES is not a string"));
    };
    ClusterView::parse(&String::from_utf8_lossy(text))
        .ok_or_else(|| connection.endpoint.convert_error_reply(b"the reply of CLUSTER NODES is malformed"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::RedisConfig;

    const SERVER_INFO: &str = "# Server\r\nredis_version:7.2.4\r\nredis_mode:standalone\r\nrun_id:5f2c1e0b9a8d7c6b5a4f3e2d1c0b9a8f7e6d5c4b\r\n";
    const REPLICATION_INFO: &str = "# Replication\r\nrole:master\r\n\
        master_replid:0123456789abcdef0123456789abcdef01234567\r\nmaster_replid2:0000000000000000000000000000000000000000\r\n";
    const COMMAND_STATS: &str = "# Commandstats\r\ncmdstat_swapdb:calls=2,usec=9\r\ncmdstat_flushall:calls=1,usec=70\r\n\
        cmdstat_migrate:calls=31,usec=800\r\n";
    const CLUSTER_NODES: &str = "aa 127.0.0.1:7000@17000 myself,master - 0 0 3 connected 0-99 200 [5->-bb]\n\
        bb 127.0.0.1:7001@17001 master - 0 1 2 connected 300-400\n";

    /// The inputs of a fingerprint. The default is a standalone server without command statistics.
    #[derive(Clone, Copy)]
    struct TestNode<'a> {
        server_info: &'a str,
        replication_info: &'a str,
        command_stats: &'a str,
        cluster_nodes: Option<&'a str>,
        db: u32,
    }

    const STANDALONE: TestNode = TestNode {
        server_info: SERVER_INFO,
        replication_info: REPLICATION_INFO,
        command_stats: "",
        cluster_nodes: None,
        db: 0,
    };
    const CLUSTER_PRIMARY: TestNode =
        TestNode { command_stats: COMMAND_STATS, cluster_nodes: Some(CLUSTER_NODES), ..STANDALONE };

    fn build_endpoint() -> Endpoint {
        Endpoint::new(&RedisConfig::from_url("redis://localhost").unwrap()).unwrap()
    }

    fn build_fingerprint(node: TestNode<'_>) -> Fingerprint {
        let text = [node.server_info, node.replication_info, node.command_stats].join("\n");
        let info = Info(&text);
        let replication = Replication::parse(text.as_bytes(), &build_endpoint()).unwrap();
        let cluster = node.cluster_nodes.map(|text| ClusterView::parse(text).unwrap());
        Fingerprint::from_info(info, replication, info.find_field("redis_version"), cluster, node.db)
    }

    /// If this test fails, stored cursors are discarded and the mass-delete guard treats every node as replaced.
    #[test]
    fn the_stored_hashes_match_state_format_1() {
        let with_statistics = TestNode { command_stats: COMMAND_STATS, db: 3, ..STANDALONE };
        for (node, dataset_id, digest) in [
            (STANDALONE, 15220195364536823521, 1043969301512479064),
            (with_statistics, 16013981021127912105, 14355051577099013411),
            (CLUSTER_PRIMARY, 15220195364536823521, 16957172151920575669),
        ] {
            let fingerprint = build_fingerprint(node);
            assert_eq!(fingerprint.dataset_id, Some(dataset_id));
            assert_eq!(fingerprint.compute_digest(), Some(digest));
        }
    }

    #[test]
    fn there_is_no_digest_while_a_slot_is_importing_or_without_a_run_id() {
        let importing_nodes = CLUSTER_NODES.replace("[5->-bb]", "[300-<-bb]");
        for node in [
            TestNode { cluster_nodes: Some(&importing_nodes), ..CLUSTER_PRIMARY },
            TestNode { server_info: "", ..STANDALONE },
            TestNode { server_info: "run_id:00000000", ..STANDALONE },
        ] {
            assert_eq!(build_fingerprint(node).compute_digest(), None);
        }
    }

    #[test]
    fn a_restart_or_a_failover_changes_the_dataset() {
        let earlier = build_fingerprint(STANDALONE);
        let demoted_info = REPLICATION_INFO.replace("role:master", "role:slave");
        for (node, expected) in [
            (TestNode { server_info: "run_id:other", ..STANDALONE }, "has restarted"),
            (TestNode { replication_info: "role:master\r\nmaster_replid:other", ..STANDALONE }, "replication ID"),
            (TestNode { replication_info: &demoted_info, ..STANDALONE }, "its role"),
            (CLUSTER_PRIMARY, "another cluster node"),
        ] {
            let error = build_fingerprint(node).check_same_dataset(&earlier, &build_endpoint()).unwrap_err();
            assert!(error.is_retriable() && error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn a_flush_changes_neither_the_dataset_nor_the_digest() {
        let earlier = build_fingerprint(STANDALONE);
        let flushed = build_fingerprint(TestNode { command_stats: "cmdstat_flushdb:calls=1,usec=4", ..STANDALONE });
        assert_ne!(flushed.flush_hash, earlier.flush_hash);
        assert!(flushed.check_same_dataset(&earlier, &build_endpoint()).is_ok());
        assert_eq!(flushed.compute_digest(), earlier.compute_digest());
    }

    #[test]
    fn only_the_slots_epoch_and_migrations_of_the_node_itself_change_its_topology() {
        let earlier = build_fingerprint(CLUSTER_PRIMARY);
        let has_same_topology_after = |old_text, new_text| {
            let command_stats = &COMMAND_STATS.replace(old_text, new_text);
            let cluster_nodes = &CLUSTER_NODES.replace(old_text, new_text);
            build_fingerprint(TestNode { command_stats, cluster_nodes: Some(cluster_nodes), ..STANDALONE })
                .has_same_topology(&earlier)
        };
        assert!(!has_same_topology_after("0-99", "0-98"));
        assert!(!has_same_topology_after("3 connected", "4 connected"));
        assert!(!has_same_topology_after(" [5->-bb]", ""));
        assert!(!has_same_topology_after("calls=31", "calls=32"));
        assert!(has_same_topology_after("300-400", "300-401"));
        assert!(has_same_topology_after("usec=800", "usec=900"));
    }

    #[test]
    fn without_a_migration_marker_only_keys_that_left_and_returned_change_the_topology() {
        let stable_nodes = CLUSTER_NODES.replace(" [5->-bb]", "");
        let has_same_topology_after = |cluster_nodes, command_stats| {
            let earlier = TestNode { cluster_nodes, ..STANDALONE };
            build_fingerprint(TestNode { command_stats, ..earlier }).has_same_topology(&build_fingerprint(earlier))
        };
        let [export, import] = ["cmdstat_migrate:calls=1", "cmdstat_restore-asking:calls=1"];
        let both = format!("{export}\r\n{import}");
        assert!(has_same_topology_after(None, &both));
        assert!(has_same_topology_after(Some(&stable_nodes), export));
        assert!(has_same_topology_after(Some(&stable_nodes), import));
        assert!(!has_same_topology_after(Some(&stable_nodes), &both));
        assert!(!has_same_topology_after(Some(CLUSTER_NODES), import));
    }

    #[test]
    fn a_replica_whose_link_is_down_is_a_transient_error() {
        let error = Replication::parse(b"role:slave\r\nmaster_link_status:down\r\n", &build_endpoint()).unwrap_err();
        assert!(error.is_retriable());
        assert!(!Replication::parse(b"role:slave\r\nmaster_link_status:up\r\n", &build_endpoint()).unwrap().is_primary);
    }
}
