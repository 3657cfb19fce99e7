//! Kafka brokers that are private to one test, which can therefore kill them or change their settings.

use std::ops::Index;

use super::log_segment::truncate_log;
use super::{KafkaClient, ReservedPort, Server};

pub struct KafkaCluster {
    brokers: Vec<Server>,
    _controller_ports: Vec<ReservedPort>,
}

impl KafkaCluster {
    /// Starts one broker and passes `settings` to `scripts/servers kafka`. To add a listener, create a
    /// [`ReservedPort`] for it and use the placeholders `{port}` and `{controller_port}` in `listeners`.
    pub fn start_single_broker(settings: &[&str]) -> Self {
        Self::start(1, settings)
    }

    /// Starts three brokers with a replication factor of 3 and a broker session timeout of a few seconds.
    pub fn start_three_brokers() -> Self {
        Self::start(
            3,
            &[
                "default.replication.factor=3",
                "min.insync.replicas=2",
                "offsets.topic.replication.factor=3",
                "transaction.state.log.replication.factor=3",
                "transaction.state.log.min.isr=2",
                "broker.heartbeat.interval.ms=500",
                "broker.session.timeout.ms=4000",
            ],
        )
    }

    fn start(broker_count: usize, settings: &[&str]) -> Self {
        let controller_ports: Vec<_> = (0..broker_count).map(|_| ReservedPort::reserve()).collect();
        let voters: Vec<_> =
            (1..).zip(&controller_ports).map(|(node_id, port)| format!("{node_id}@{}", port.get_address())).collect();
        let mut brokers = Vec::new();
        for (node_id, controller_port) in (1..).zip(&controller_ports) {
            let port = ReservedPort::reserve();
            let mut args = vec![
                controller_port.number.to_string(),
                format!("node.id={node_id}"),
                format!("controller.quorum.voters={}", voters.join(",")),
            ];
            args.extend(settings.iter().map(|setting| {
                setting
                    .replace("{port}", &port.number.to_string())
                    .replace("{controller_port}", &controller_port.number.to_string())
            }));
            brokers.push(Server::launch("kafka", port, args));
        }
        for broker in &brokers {
            broker.wait_until_listening();
        }
        Self { brokers, _controller_ports: controller_ports }
    }

    pub fn create_client(&self) -> KafkaClient {
        let addresses: Vec<_> = self.brokers.iter().map(|broker| broker.port.get_address()).collect();
        KafkaClient::new(&addresses.join(","))
    }

    /// Discards the tail of a partition, as an unclean leader election does: the topic keeps its ID, and its end
    /// offset decreases. Kills and restarts every broker.
    ///
    /// The new end offset is the highest one up to `max_end_offset` that leaves no transaction open.
    pub fn truncate_partition(&self, topic: &str, partition: i32, max_end_offset: i64) {
        for broker in &self.brokers {
            broker.kill();
        }
        for broker in &self.brokers {
            truncate_log(&broker.directory.path().join(format!("data/{topic}-{partition}")), max_end_offset);
            broker.relaunch();
        }
        for broker in &self.brokers {
            broker.wait_until_listening();
        }
        // This waits until the partition has a leader.
        self.create_client().get_partition_end_offset(topic, partition);
    }
}

/// Gives access to one broker, as in `kafka_cluster[0].restart()`.
impl Index<usize> for KafkaCluster {
    type Output = Server;

    fn index(&self, index: usize) -> &Server {
        &self.brokers[index]
    }
}
