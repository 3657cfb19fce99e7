//! Faults of the servers and the connections. Each function reverts its fault before it returns.
//!
//! A Redis deployment has at most one fault at a time, and its replicas are in sync before a primary fails. Redis
//! therefore never loses a permanent row, and a tombstone for one is always a bug in keyferry.

use std::time::Duration;

use fastrand::Rng;

use super::scheduler::{FaultKind, sleep_random_duration};
use super::write_generator::WriteGenerator;
use crate::support::{KafkaCluster, Proxy, Redis, RedisCluster, SentinelGroup, Server, poll_until};

/// The labels of the network faults for one kind of server.
struct NetworkFaultKinds {
    closed: FaultKind,
    paused: FaultKind,
    delayed: FaultKind,
    rejected: FaultKind,
}

const KAFKA_NETWORK_FAULTS: NetworkFaultKinds = NetworkFaultKinds {
    closed: "Kafka: connections closed",
    paused: "Kafka: traffic paused",
    delayed: "Kafka: replies delayed",
    rejected: "Kafka: unreachable",
};

const REDIS_NETWORK_FAULTS: NetworkFaultKinds = NetworkFaultKinds {
    closed: "Redis: connections closed",
    paused: "Redis: traffic paused",
    delayed: "Redis: replies delayed",
    rejected: "Redis: unreachable",
};

fn suspend_server(server: &Server, rng: &mut Rng, max_duration_ms: u64) {
    server.suspend();
    sleep_random_duration(rng, 100..max_duration_ms);
    server.resume();
}

fn restart_redis(server: &Redis) -> FaultKind {
    server.restart();
    "Redis: killed and restarted"
}

fn inject_network_fault(proxy: &Proxy, rng: &mut Rng, kinds: &NetworkFaultKinds) -> FaultKind {
    let kind = match rng.usize(..7) {
        0..3 => {
            proxy.close_connections();
            return kinds.closed;
        }
        3..5 => {
            proxy.pause_traffic();
            kinds.paused
        }
        5 => {
            proxy.delay_replies(Duration::from_millis(rng.u64(20..200)));
            kinds.delayed
        }
        _ => {
            proxy.reject_connections();
            kinds.rejected
        }
    };
    sleep_random_duration(rng, 100..1_500);
    proxy.delay_replies(Duration::ZERO);
    proxy.resume_traffic();
    kind
}

pub fn inject_kafka_connection_fault(proxy: &Proxy, rng: &mut Rng) -> Option<FaultKind> {
    if rng.u8(..3) > 0 {
        return Some(inject_network_fault(proxy, rng, &KAFKA_NETWORK_FAULTS));
    }
    let initial_count = proxy.get_dropped_reply_count();
    proxy.drop_commit_reply();
    let was_dropped = poll_until(Duration::from_secs(1), || proxy.get_dropped_reply_count() > initial_count);
    proxy.drop_reply_to(|_| false);
    was_dropped.then_some("Kafka: commit reply dropped")
}

pub fn inject_broker_fault(kafka_cluster: &KafkaCluster, rng: &mut Rng) -> Option<FaultKind> {
    let broker = &kafka_cluster[rng.usize(..3)];
    let kind = if rng.bool() {
        broker.restart();
        "Kafka: broker killed and restarted"
    } else {
        suspend_server(broker, rng, 7_000);
        "Kafka: broker suspended"
    };
    kafka_cluster.create_client().wait_until_replicated();
    Some(kind)
}

/// Injects a fault that changes neither the data nor the role of `server`.
fn inject_transient_fault(server: &Redis, rng: &mut Rng) -> FaultKind {
    if rng.u8(..5) == 0 {
        suspend_server(server, rng, 1_500);
        return "Redis: suspended";
    }
    inject_network_fault(server.proxy(), rng, &REDIS_NETWORK_FAULTS)
}

pub fn inject_server_fault(server: &Redis, rng: &mut Rng) -> Option<FaultKind> {
    Some(match rng.u8(..12) {
        0..3 => restart_redis(server),
        3 => {
            server.proxy().blackhole_connections();
            "Redis: connections blackholed"
        }
        _ => inject_transient_fault(server, rng),
    })
}

pub fn inject_cluster_fault(cluster: &RedisCluster, writer: &WriteGenerator, rng: &mut Rng) -> Option<FaultKind> {
    let shard = rng.usize(..3);
    let replace_primary = |inject_fault: fn(&Redis), recover: fn(&Redis)| {
        writer.run_lossy_failover(|| {
            cluster.wait_until_stable();
            cluster.replace_primary(shard, inject_fault, recover);
        });
    };
    Some(match rng.u8(..20) {
        0..4 => {
            let slots = rng.choose_multiple(cluster.get_used_slots(shard), 40);
            let target_shard = (shard + rng.usize(1..3)) % 3;
            cluster.migrate_slots(&slots, shard, target_shard);
            "cluster: resharded"
        }
        4 => {
            cluster.wait_until_stable();
            cluster.fail_over(shard);
            "cluster: manual failover"
        }
        5 => {
            replace_primary(|primary| primary.kill(), Redis::restart);
            "cluster: failover from a killed primary"
        }
        6 => {
            replace_primary(|primary| primary.suspend(), |primary| primary.resume());
            "cluster: failover from a suspended primary"
        }
        choice @ 7..11 => {
            let kind = restart_redis(if choice == 7 { cluster.get_replica(shard) } else { cluster.get_primary(shard) });
            cluster.wait_until_stable();
            kind
        }
        _ => inject_transient_fault(cluster.get_primary(shard), rng),
    })
}

pub fn inject_sentinel_fault(group: &SentinelGroup, writer: &WriteGenerator, rng: &mut Rng) -> Option<FaultKind> {
    let sentinel = &group.sentinels[rng.usize(..3)];
    let replace_primary = |inject_fault: fn(&Redis), recover: fn(&Redis)| {
        writer.run_lossy_failover(|| {
            group.wait_until_stable();
            let primary = group.get_primary();
            inject_fault(primary);
            group.fail_over();
            recover(primary);
            group.wait_until_stable();
        });
    };
    Some(match rng.u8(..20) {
        0 => {
            replace_primary(|_| {}, |_| {});
            "Sentinel: failover from a running primary"
        }
        1 => {
            replace_primary(|primary| primary.kill(), Redis::restart);
            "Sentinel: failover from a killed primary"
        }
        2 => {
            replace_primary(|primary| primary.suspend(), |primary| primary.resume());
            "Sentinel: failover from a suspended primary"
        }
        choice @ 3..8 => {
            let kind = restart_redis(if choice == 3 { group.get_replica() } else { group.get_primary() });
            group.wait_until_stable();
            kind
        }
        8 => {
            sentinel.restart();
            "Sentinel: killed and restarted"
        }
        9 => {
            // A Sentinel that is suspended for two seconds enters TILT mode, and takes no action for 30 seconds.
            suspend_server(sentinel, rng, 1_000);
            "Sentinel: suspended"
        }
        _ => inject_transient_fault(group.get_primary(), rng),
    })
}
