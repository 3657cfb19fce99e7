//! A Redis Cluster with operations for slot migration and failover.

use std::collections::BTreeSet;
use std::time::Duration;

use redis::Cmd;
use serde_json::json;

use super::{DURABILITY_ARGS, Deployment, Proxy, Redis, ReservedPort, poll_until, wait_until};

const SLOT_COUNT: usize = 16_384;
const INITIAL_SHARD_COUNT: usize = 3;

pub struct RedisCluster {
    /// The nodes of each shard. Any one of them can be the primary.
    shards: Vec<Vec<Redis>>,
    args: Vec<String>,
}

impl RedisCluster {
    /// Starts three shards with `replica_count` replicas each. Each shard owns a third of the slots, in order.
    pub fn start(replica_count: usize) -> Self {
        Self::with_args(replica_count, &[])
    }

    /// Like [`Self::start`], with extra server arguments. Each node announces the port of its [`Redis::proxy`] to
    /// clients and replicas.
    pub fn with_args(replica_count: usize, args: &[&str]) -> Self {
        let mut cluster = Self { shards: Vec::new(), args: args.iter().map(|arg| arg.to_string()).collect() };
        for shard in 0..INITIAL_SHARD_COUNT {
            let primary = cluster.start_node();
            let slot_range = shard * SLOT_COUNT / INITIAL_SHARD_COUNT..(shard + 1) * SLOT_COUNT / INITIAL_SHARD_COUNT;
            let slots: Vec<_> = slot_range.map(|slot| slot.to_string()).collect();
            primary.run_command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
            primary.run_command(&format!("CLUSTER SET-CONFIG-EPOCH {}", shard + 1));
            let mut nodes = vec![primary];
            nodes.extend((0..replica_count).map(|_| cluster.start_node()));
            cluster.shards.push(nodes);
        }
        cluster.connect_nodes();
        for nodes in &cluster.shards {
            for replica in &nodes[1..] {
                replica.run_command(&format!("CLUSTER REPLICATE {}", get_node_id(&nodes[0])));
            }
        }
        cluster.wait_until_stable();
        cluster
    }

    fn start_node(&self) -> Redis {
        let port = ReservedPort::reserve();
        let proxy = Proxy::for_port(port.number);
        // The node timeout is long enough that CPU load cannot cause a failover.
        let cluster_args = format!(
            "--cluster-enabled yes --cluster-node-timeout 6000 --cluster-allow-replica-migration no \
             --cluster-announce-ip 127.0.0.1 --cluster-announce-port {} --cluster-announce-bus-port {}",
            proxy.get_port(),
            port.get_cluster_bus_port(),
        );
        let mut args: Vec<_> = cluster_args.split(' ').collect();
        args.extend(DURABILITY_ARGS);
        args.extend(self.args.iter().map(String::as_str));
        Redis::launch(port, Some(proxy), &args)
    }

    /// Runs `CLUSTER MEET` for each pair of nodes, and waits until every node lists all nodes.
    fn connect_nodes(&self) {
        let nodes = self.get_nodes();
        for (index, node) in nodes.iter().enumerate() {
            for peer in &nodes[..index] {
                let bus_port = peer.port.get_cluster_bus_port();
                node.run_command(&format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", peer.get_port()));
            }
        }
        let node_ids: Vec<_> = nodes.iter().map(|node| get_node_id(node)).collect();
        wait_until("every node lists all nodes", || {
            nodes.iter().all(|node| {
                let node_list: String = node.query("CLUSTER NODES");
                node_ids.iter().all(|node_id| node_list.contains(node_id))
            })
        });
    }

    /// Adds a primary without slots, and returns the index of its shard.
    pub fn add_shard(&mut self) -> usize {
        self.shards.push(vec![self.start_node()]);
        self.connect_nodes();
        self.wait_until_stable();
        self.shards.len() - 1
    }

    /// Stops a shard that owns no slots. The index of each later shard decreases by one.
    pub fn remove_shard(&mut self, shard: usize) {
        for removed_node in self.shards.remove(shard) {
            let node_id = get_node_id(&removed_node);
            drop(removed_node);
            for node in self.get_nodes() {
                node.run_command(&format!("CLUSTER FORGET {node_id}"));
            }
        }
    }

    pub fn get_primary(&self, shard: usize) -> &Redis {
        self.shards[shard].iter().find(|node| node.is_primary()).expect("the shard has no primary")
    }

    pub fn get_replica(&self, shard: usize) -> &Redis {
        let primary_port = self.get_primary(shard).get_port();
        self.shards[shard].iter().find(|node| node.get_port() != primary_port).expect("the shard has no replica")
    }

    /// Waits until all nodes report the same topology and every replica is in sync with its primary.
    pub fn wait_until_stable(&self) {
        wait_until("all nodes report the same topology", || {
            let topologies: BTreeSet<_> = self.get_nodes().into_iter().map(read_topology).collect();
            topologies.len() == 1 && !topologies.contains(&None)
        });
        for (shard, nodes) in self.shards.iter().enumerate() {
            let primary = self.get_primary(shard);
            for replica in nodes.iter().filter(|node| node.get_port() != primary.get_port()) {
                replica.wait_until_synced_with(primary);
            }
        }
    }

    /// Returns the slots in which `shard` has keys, in ascending order.
    pub fn get_used_slots(&self, shard: usize) -> Vec<u16> {
        let primary = self.get_primary(shard);
        let keys: Vec<String> = primary.query("KEYS *");
        let commands: Vec<_> = keys.iter().map(|key| format!("CLUSTER KEYSLOT {key}")).collect();
        let replies = primary.run_pipeline(&commands);
        let slots: BTreeSet<u16> = replies.into_iter().map(|reply| redis::from_redis_value(reply).unwrap()).collect();
        slots.into_iter().collect()
    }

    /// Migrates `slots` and their keys one slot at a time, as `redis-cli --cluster reshard` does.
    pub fn migrate_slots(&self, slots: &[u16], source_shard: usize, target_shard: usize) {
        let source = self.get_primary(source_shard);
        let target = self.get_primary(target_shard);
        for &slot in slots {
            begin_migration(slot, source, target);
            while migrate_keys(slot, 100, source, target) > 0 {}
            end_migration(slot, source, target);
        }
        self.wait_until_stable();
    }

    /// Migrates `key_count` keys of `slot` and leaves the slot in the migrating state.
    /// [`Self::migrate_slots`] completes the migration.
    pub fn start_slot_migration(&self, slot: u16, key_count: usize, source_shard: usize, target_shard: usize) {
        let source = self.get_primary(source_shard);
        let target = self.get_primary(target_shard);
        begin_migration(slot, source, target);
        assert!(migrate_keys(slot, key_count, source, target) > 0, "slot {slot} has no keys");
    }

    /// Performs a manual failover. The replica synchronizes first, so no write is lost.
    pub fn fail_over(&self, shard: usize) {
        promote_replica(self.get_replica(shard), "CLUSTER FAILOVER");
        self.wait_until_stable();
    }

    /// Calls `inject_fault` on the primary, promotes its replica, and calls `recover` on the former primary.
    pub fn replace_primary(&self, shard: usize, inject_fault: impl FnOnce(&Redis), recover: impl FnOnce(&Redis)) {
        let primary = self.get_primary(shard);
        let replica = self.get_replica(shard);
        inject_fault(primary);
        promote_replica(replica, "CLUSTER FAILOVER TAKEOVER");
        recover(primary);
        self.wait_until_stable();
    }
}

fn get_node_id(node: &Redis) -> String {
    node.query("CLUSTER MYID")
}

/// Returns the topology that `node` reports, as one line per node: its ID, the ID of its primary, its epoch if it
/// is a primary, and its slots. Returns `None` if `node` is unavailable or reports a failure.
fn read_topology(node: &Redis) -> Option<BTreeSet<String>> {
    let cluster_info: String = node.try_query("CLUSTER INFO").ok()?;
    let node_list: String = node.try_query("CLUSTER NODES").ok()?;
    if !cluster_info.contains("cluster_state:ok") || node_list.contains("fail") {
        return None;
    }
    let describe_node = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let node_id = fields[0];
        let primary_id = fields[3];
        let epoch = if primary_id == "-" { fields[6] } else { "" };
        // Entries in brackets are slots that are being migrated.
        let slot_ranges: Vec<_> = fields[8..].iter().filter(|range| !range.starts_with('[')).collect();
        format!("{node_id} {primary_id} {epoch} {slot_ranges:?}")
    };
    Some(node_list.lines().map(describe_node).collect())
}

fn promote_replica(replica: &Redis, failover_command: &str) {
    // A manual failover times out after five seconds, so the command is retried.
    wait_until("the replica is promoted", || {
        let _ = replica.try_query::<()>(failover_command);
        poll_until(Duration::from_secs(6), || replica.is_primary())
    });
}

fn begin_migration(slot: u16, source: &Redis, target: &Redis) {
    target.run_command(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", get_node_id(source)));
    source.run_command(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", get_node_id(target)));
}

/// Migrates up to `max_key_count` keys of `slot`, and returns the number of migrated keys.
fn migrate_keys(slot: u16, max_key_count: usize, source: &Redis, target: &Redis) -> usize {
    let keys: Vec<String> = source.query(&format!("CLUSTER GETKEYSINSLOT {slot} {max_key_count}"));
    if keys.is_empty() {
        return 0;
    }
    let mut command = Cmd::new();
    command.arg("MIGRATE").arg("127.0.0.1").arg(target.port.number).arg("").arg(0).arg(60_000);
    if let Some(password) = &target.password {
        command.arg("AUTH").arg(password);
    }
    source.try_send::<()>(command.arg("KEYS").arg(&keys)).unwrap();
    keys.len()
}

fn end_migration(slot: u16, source: &Redis, target: &Redis) {
    let assign_command = format!("CLUSTER SETSLOT {slot} NODE {}", get_node_id(target));
    target.run_command(&assign_command);
    source.run_command(&assign_command);
}

impl Deployment for RedisCluster {
    fn get_source_options(&self) -> serde_json::Value {
        json!({ "mode": "cluster", "nodes": [self.shards[0][0].get_address()] })
    }

    fn get_nodes(&self) -> Vec<&Redis> {
        self.shards.iter().flatten().collect()
    }

    fn get_primaries(&self) -> Vec<&Redis> {
        (0..self.shards.len()).map(|shard| self.get_primary(shard)).collect()
    }
}
