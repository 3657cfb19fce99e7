//! A primary and a replica that three Sentinels monitor.

use std::array;
use std::collections::HashMap;
use std::time::Duration;

use serde_json::json;

use super::{DURABILITY_ARGS, Deployment, Proxy, Redis, ReservedPort, wait_until, wait_until_ok};

const MASTER_NAME: &str = "shop";

pub struct SentinelGroup {
    pub sentinels: [Redis; 3],
    servers: [Redis; 2],
}

impl SentinelGroup {
    /// Starts a group that fails over when the primary has not responded for `down_after`. Each server announces the
    /// port of its [`Redis::proxy`].
    pub fn start(down_after: Duration) -> Self {
        let servers: [Redis; 2] = array::from_fn(|_| start_server());
        let [primary, replica] = &servers;
        configure_replica(replica, primary);
        let sentinels = array::from_fn(|_| start_sentinel(primary, down_after));
        let group = Self { sentinels, servers };
        group.wait_until_stable();
        group
    }

    /// Waits until all Sentinels report the same primary, and returns it.
    ///
    /// `SENTINEL GET-MASTER-ADDR-BY-NAME` reports a replica as soon as it is promoted, whereas `SENTINEL MASTER`
    /// reports the former primary until the failover ends. Both must agree, so the result is never a former primary.
    pub fn get_primary(&self) -> &Redis {
        wait_until_ok("the Sentinels to agree on the primary", || {
            let mut ports = Vec::new();
            for sentinel in &self.sentinels {
                ports.push(get_master_field(sentinel, "port").parse().unwrap());
                ports.push(get_advertised_port(sentinel));
            }
            let is_reported_by_all = |server: &&Redis| ports.iter().all(|&port| port == server.get_port());
            self.servers.iter().find(is_reported_by_all).ok_or(format!("they report the ports {ports:?}"))
        })
    }

    pub fn get_replica(&self) -> &Redis {
        let primary_port = self.get_primary().get_port();
        self.servers.iter().find(|server| server.get_port() != primary_port).unwrap()
    }

    /// Waits until each Sentinel has discovered the whole group and the replica is in sync with the primary.
    pub fn wait_until_stable(&self) {
        wait_until("each Sentinel has discovered the whole group", || {
            self.sentinels.iter().all(|sentinel| {
                get_master_field(sentinel, "flags") == "master"
                    && get_master_field(sentinel, "num-slaves") == "1"
                    && get_master_field(sentinel, "num-other-sentinels") == "2"
            })
        });
        // The Sentinels also demote a former primary, but only after about ten seconds.
        configure_replica(self.get_replica(), self.get_primary());
    }

    /// Promotes the replica, and waits until all Sentinels report it as the primary. A former primary that is still
    /// running accepts writes until [`Self::wait_until_stable`] demotes it.
    pub fn fail_over(&self) {
        let replica_port = self.get_replica().get_port();
        let leader = &self.sentinels[0];
        wait_until("the replica is promoted", || {
            let is_promoted = get_advertised_port(leader) == replica_port;
            if !is_promoted {
                // The Sentinel rejects this during another failover, and shortly after the replica has reconnected.
                let _ = leader.try_query::<()>(&format!("SENTINEL FAILOVER {MASTER_NAME}"));
            }
            is_promoted
        });
        wait_until("all Sentinels report the promoted replica", || self.get_primary().get_port() == replica_port);
    }
}

fn start_server() -> Redis {
    let port = ReservedPort::reserve();
    let proxy = Proxy::for_port(port.number);
    let announced_port = proxy.get_port().to_string();
    Redis::launch(port, Some(proxy), &[&DURABILITY_ARGS[..], &["--replica-announce-port", &announced_port]].concat())
}

fn start_sentinel(primary: &Redis, down_after: Duration) -> Redis {
    let sentinel = Redis::with_args(&["--sentinel"]);
    sentinel.run_command(&format!("SENTINEL MONITOR {MASTER_NAME} 127.0.0.1 {} 2", primary.get_port()));
    sentinel.run_command(&format!(
        "SENTINEL SET {MASTER_NAME} down-after-milliseconds {} failover-timeout 4000",
        down_after.as_millis()
    ));
    sentinel
}

/// Returns a field of the reply to `SENTINEL MASTER`.
fn get_master_field(sentinel: &Redis, field: &str) -> String {
    sentinel.query::<HashMap<String, String>>(&format!("SENTINEL MASTER {MASTER_NAME}")).remove(field).unwrap()
}

/// Returns the port of the primary that `sentinel` advertises to clients.
fn get_advertised_port(sentinel: &Redis) -> u16 {
    let (_host, port): (String, u16) = sentinel.query(&format!("SENTINEL GET-MASTER-ADDR-BY-NAME {MASTER_NAME}"));
    port
}

fn configure_replica(replica: &Redis, primary: &Redis) {
    replica.run_command(&format!("REPLICAOF 127.0.0.1 {}", primary.get_port()));
    replica.run_command("CONFIG REWRITE");
    replica.wait_until_synced_with(primary);
}

impl Deployment for SentinelGroup {
    fn get_source_options(&self) -> serde_json::Value {
        let addresses = self.sentinels.each_ref().map(Redis::get_address);
        json!({ "mode": "sentinel", "master_name": MASTER_NAME, "nodes": addresses })
    }

    fn get_nodes(&self) -> Vec<&Redis> {
        self.servers.iter().collect()
    }

    fn get_primaries(&self) -> Vec<&Redis> {
        vec![self.get_primary()]
    }
}
