//! Finds the nodes to connect to: a single server, the primaries of a cluster, or the primary of a Sentinel group.

use futures_util::future::try_join_all;
use redis::cmd;

use super::cluster::{ClusterNode, EndpointType};
use super::endpoint::Endpoint;
use super::primary::Primary;
use super::seed::{KnownCluster, connect_first_seed, reconnect_seed};
use super::sentinel::{SentinelResponse, query_primary};
use crate::error::{Error, Result};
use crate::job::{Address, RedisConfig};
use crate::slots::SlotSet;
use crate::spans;

/// A server, a cluster or a Sentinel group.
#[derive(Clone)]
pub struct Deployment {
    config: RedisConfig,
    endpoint: Endpoint,
    known_cluster: Option<KnownCluster>,
}

impl Deployment {
    pub fn new(config: &RedisConfig) -> Result<Self> {
        Ok(Self { config: config.clone(), endpoint: Endpoint::new(config)?, known_cluster: None })
    }

    /// Connects to each node that has keys in `slots`.
    pub async fn connect_primaries(&mut self, slots: &SlotSet) -> Result<Vec<Primary>> {
        if let Some(response) = self.query_sentinels().await? {
            return Ok(vec![self.connect_sentinel_primary(response.primary_address).await?]);
        }
        let seed = match &self.known_cluster {
            None => connect_first_seed(&self.config, &self.endpoint, slots).await?,
            Some(known) => reconnect_seed(&self.config, &self.endpoint, known, slots).await?,
        };
        if seed.fingerprint.cluster.is_none() {
            return Ok(vec![seed]);
        }
        self.connect_cluster_primaries(seed, slots).await
    }

    pub fn has_sentinels(&self) -> bool {
        self.config.sentinel.is_some()
    }

    /// Fails if the sentinels report another primary than `endpoint`, since a replaced node may still report the
    /// primary role. While no sentinel responds, the node is assumed to be the primary, and the result is `None`.
    pub async fn check_sentinel_primary(&self, endpoint: &Endpoint) -> Result<Option<SentinelResponse>> {
        match self.query_sentinels().await {
            Ok(Some(SentinelResponse { primary_address, .. })) if primary_address != endpoint.address => {
                Err(endpoint.build_transient_error(format_args!("has been replaced by {primary_address}")))
            }
            Ok(response) => Ok(response),
            Err(error) => {
                spans::create_node_span(&endpoint.address).in_scope(|| tracing::debug!("{error}"));
                Ok(None)
            }
        }
    }

    /// Returns the newest configuration that the sentinels have, or `None` without Sentinel.
    async fn query_sentinels(&self) -> Result<Option<SentinelResponse>> {
        let Some(sentinel) = &self.config.sentinel else { return Ok(None) };
        query_primary(&self.config, sentinel, &self.endpoint).await.map(Some)
    }

    async fn connect_sentinel_primary(&self, address: Address) -> Result<Primary> {
        let primary = match Primary::open(self.endpoint.with_address(address)).await {
            // The sentinels have responded, so they will replace an unavailable primary.
            Err(error) if error.is_retriable() => return Err(Error::transient(error.to_string())),
            result => result?,
        };
        primary.check_role()?;
        Ok(primary)
    }

    async fn connect_cluster_primaries(&mut self, mut seed: Primary, slots: &SlotSet) -> Result<Vec<Primary>> {
        // `CLUSTER NODES` does not show the preferred endpoint type.
        seed.connection.send(cmd("CLUSTER").arg("SLOTS"));
        let endpoint_type = EndpointType::infer(&seed.connection.read_replies(1).await?);
        let seed_host = seed.endpoint().address.host.clone();
        let list_addresses = |node: &ClusterNode| node.list_addresses(endpoint_type, &seed_host);
        let view = seed.fingerprint.cluster.expect("the seed is in a cluster");
        let addresses = view.iter_nodes().filter(|node| node.port != 0).flat_map(list_addresses).collect();
        self.known_cluster = Some(KnownCluster { view: view.clone(), addresses });

        let mut unconnected_nodes: Vec<ClusterNode> = view.find_nodes_for_slots(slots).cloned().collect();
        let mut primaries = Vec::new();
        // Only the owner of a migrating slot reports the target, so each new primary may add nodes.
        while !unconnected_nodes.is_empty() {
            let attempts =
                unconnected_nodes.iter().map(|node| self.connect_cluster_node(list_addresses(node), &node.id));
            primaries.extend(try_join_all(attempts).await?);
            unconnected_nodes = find_unconnected_nodes(&primaries, slots);
        }
        primaries.sort_by(|left, right| left.endpoint().address.cmp(&right.endpoint().address));
        Ok(primaries)
    }

    /// Tries `addresses` in order. If none leads to the node, returns the error of the first.
    async fn connect_cluster_node(&self, addresses: Vec<Address>, expected_id: &str) -> Result<Primary> {
        let mut first_error = None;
        for address in addresses {
            match self.connect_node_at(address, expected_id).await {
                Ok(primary) => return Ok(primary),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.expect("a node has at least one address"))
    }

    async fn connect_node_at(&self, address: Address, expected_id: &str) -> Result<Primary> {
        let primary = Primary::open(self.endpoint.with_address(address)).await?;
        if !primary.has_node_id(expected_id) {
            return Err(primary.endpoint().build_transient_error("does not have the node ID that the cluster reports"));
        }
        primary.check_role()?;
        Ok(primary)
    }
}

/// Returns the nodes that have keys in `slots` according to one of `primaries`, and are not among them.
fn find_unconnected_nodes(primaries: &[Primary], slots: &SlotSet) -> Vec<ClusterNode> {
    let views = primaries.iter().filter_map(|primary| primary.fingerprint.cluster.as_ref());
    let mut nodes: Vec<_> = views
        .flat_map(|view| view.find_nodes_for_slots(slots))
        .filter(|node| !primaries.iter().any(|primary| primary.has_node_id(&node.id)))
        .cloned()
        .collect();
    nodes.sort_by(|left, right| left.id.cmp(&right.id));
    nodes.dedup_by(|left, right| left.id == right.id);
    nodes
}
