//! The connections to the primaries that the sink writes to. It detects when they have lost acknowledged writes.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use redis::cmd;
use tracing::Span;

use crate::error::{Error, Result};
use crate::job::RedisConfig;
use crate::ledger::manifest::NodeDataset;
use crate::redis::{Connection, Deployment, Primary, Replies, SentinelResponse, parse_replication_status};
use crate::slots::SlotSet;
use crate::spans;

/// A former primary accepts writes for about ten seconds after a failover, so the sentinels are asked at this interval.
const SENTINEL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The leader of a failover confirms the promotion within a second, and informs the other sentinels within two more.
const FAILOVER_PROPAGATION_TIME: Duration = Duration::from_secs(4);

pub struct RedisTarget {
    deployment: Deployment,
    /// Empty before the first write and after a failure.
    pub nodes: Vec<TargetNode>,
    /// The state of the nodes at the last disconnection.
    former_datasets: Vec<NodeDataset>,
    has_written: bool,
    /// Whether a reconnection has found that acknowledged writes may be gone.
    has_lost_writes: bool,
    sentinels_checked_at: Instant,
}

pub struct TargetNode {
    pub connection: Connection,
    /// Its replication position follows the last acknowledged write.
    pub dataset: NodeDataset,
    pub importing_slots: SlotSet,
    /// The number of connected replicas after the last write.
    replica_count: u64,
    /// Whether the pipeline's source reads what is written to this node. `None` until that is needed.
    pub is_source: Option<bool>,
}

/// An error and the span in which it is logged, which names the node if the error concerns only one.
pub struct WriteError {
    pub error: Error,
    pub span: Span,
}

impl From<Error> for WriteError {
    fn from(error: Error) -> Self {
        Self { error, span: Span::current() }
    }
}

impl RedisTarget {
    pub fn new(config: &RedisConfig) -> Result<Self> {
        Ok(Self {
            deployment: Deployment::new(config)?,
            nodes: Vec::new(),
            former_datasets: Vec::new(),
            has_written: false,
            has_lost_writes: false,
            sentinels_checked_at: Instant::now(),
        })
    }

    pub fn has_lost_writes(&self) -> bool {
        self.has_lost_writes
    }

    pub fn mark_written(&mut self) {
        self.has_written = true;
    }

    pub fn disconnect(&mut self) {
        self.former_datasets.extend(self.nodes.drain(..).map(|node| node.dataset));
    }

    /// Opens the connections, or checks that they are open and lead to the current primaries.
    pub async fn connect(&mut self) -> Result<(), WriteError> {
        if self.nodes.is_empty() {
            let primaries = self.deployment.connect_primaries(&SlotSet::all()).await?;
            self.nodes = primaries.into_iter().map(TargetNode::new).collect();
            let datasets: Vec<_> = self.nodes.iter().map(|node| &node.dataset).collect();
            let former_datasets = std::mem::take(&mut self.former_datasets);
            self.has_lost_writes |= self.has_written && !has_all_writes(&datasets, &former_datasets);
            return Ok(());
        }
        if self.sentinels_checked_at.elapsed() >= SENTINEL_CHECK_INTERVAL {
            self.check_sentinels().await?;
        }
        // An LPUSH cannot be retried, so a connection that the server has closed must be detected before it is sent.
        try_join_all(self.nodes.iter_mut().map(TargetNode::ping)).await?;
        Ok(())
    }

    /// Returns the replies to the buffered commands of each node, and updates its replication status.
    pub async fn read_replies(&mut self) -> Result<Vec<Replies>, WriteError> {
        try_join_all(self.nodes.iter_mut().map(TargetNode::read_pending_replies)).await
    }

    /// Checks, after the last write, that no failover has replaced a node that was written to.
    pub async fn confirm_primaries(&mut self) -> Result<(), WriteError> {
        if !self.deployment.has_sentinels() {
            self.disconnect();
            return self.connect().await;
        }
        self.connect().await?;
        self.read_replies().await?;
        let Some(mut response) = self.check_sentinels().await? else { return Ok(()) };
        // A missing replica may have been promoted by a sentinel that was not asked.
        if !response.is_failing_over && self.nodes[0].replica_count < response.replica_count {
            tokio::time::sleep(FAILOVER_PROPAGATION_TIME).await;
            response = self.check_sentinels().await?.unwrap_or(response);
        }
        if response.is_failing_over {
            return Err(self.nodes[0].connection.endpoint.build_transient_error("is being failed over").into());
        }
        Ok(())
    }

    async fn check_sentinels(&mut self) -> Result<Option<SentinelResponse>> {
        let response = self.deployment.check_sentinel_primary(&self.nodes[0].connection.endpoint).await;
        self.sentinels_checked_at = Instant::now();
        response
    }
}

impl TargetNode {
    fn new(primary: Primary) -> Self {
        Self {
            dataset: primary.fingerprint.to_dataset(primary.endpoint()),
            importing_slots: primary.fingerprint.get_importing_slots(),
            connection: primary.connection,
            replica_count: 0,
            is_source: None,
        }
    }

    async fn ping(&mut self) -> Result<(), WriteError> {
        self.connection.ping().await.map_err(|error| self.attach_span(error))
    }

    /// Also reads the replication status, whose reply follows the others.
    async fn read_pending_replies(&mut self) -> Result<Replies, WriteError> {
        let status_index = self.connection.pending_reply_count();
        if self.dataset.status.is_some() {
            self.connection.send(cmd("INFO").arg("replication"));
        }
        let result = self.connection.read_replies(self.connection.pending_reply_count()).await;
        let replies = result.map_err(|error| self.attach_span(error))?;
        if let Some(status) = &mut self.dataset.status
            && let Some(current) = parse_replication_status(replies.get_bytes(status_index), &self.connection.endpoint)
            // A demoted node that has synchronized reports the position of its successor.
            && (current.is_primary || current.position.id == status.replication.id)
        {
            status.replication = current.position;
            self.replica_count = current.replica_count;
        }
        Ok(replies)
    }

    pub fn attach_span(&self, error: Error) -> WriteError {
        WriteError { error, span: spans::create_node_span(&self.connection.endpoint.address) }
    }
}

/// Returns whether the `current` nodes have everything that the `former` nodes have acknowledged.
fn has_all_writes(current: &[&NodeDataset], former: &[NodeDataset]) -> bool {
    former.iter().all(|earlier| {
        // A resharding may have moved all slots of a node to others.
        let mut slot_owners = current.iter().filter(|node| node.slots.overlaps(&earlier.slots));
        current.iter().any(|node| is_successor(node, earlier)) || slot_owners.all(|node| node.has_imported_keys(former))
    })
}

fn is_successor(node: &NodeDataset, earlier: &NodeDataset) -> bool {
    // Without INFO, only another address reveals a failover.
    let has_own_data = node.status.is_none_or(|status| status.process.has_loaded_aof && !status.process.has_replicated);
    node.is_same_server(earlier) || node.has_replicated_from(earlier) || (node.node == earlier.node && has_own_data)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::{NodeStatus, ProcessHistory, ReplicationPosition};

    fn build_dataset(node: &str, id: u64, process: Option<ProcessHistory>) -> NodeDataset {
        let replication = ReplicationPosition { id, offset: 100 };
        let status = process.map(|process| NodeStatus { replication, process, ..NodeStatus::default() });
        NodeDataset { node: node.to_owned(), slots: SlotSet::all(), dataset_id: status.and(Some(id)), status }
    }

    #[test]
    fn writes_are_kept_by_the_same_process_a_replica_that_has_them_and_an_append_only_file() {
        let started = ProcessHistory::default();
        let promote_at = |offset| ProcessHistory {
            has_replicated: true,
            has_loaded_aof: true,
            previous_replication: Some(ReplicationPosition { id: 1, offset }),
            ..started
        };
        for (node, id, process, expected) in [
            ("a", 1, started, true),
            ("b", 2, promote_at(100), true),
            ("b", 2, promote_at(99), false),
            ("a", 2, promote_at(99), false),
            ("a", 2, ProcessHistory { has_loaded_aof: true, ..started }, true),
            ("a", 2, started, false),
        ] {
            let former = [build_dataset("a", 1, Some(started))];
            assert_eq!(has_all_writes(&[&build_dataset(node, id, Some(process))], &former), expected, "{process:?}");
        }
    }

    #[test]
    fn without_info_writes_are_kept_only_at_the_same_address() {
        let former = [build_dataset("a", 1, None)];
        assert_eq!(["a", "b"].map(|node| has_all_writes(&[&build_dataset(node, 1, None)], &former)), [true, false]);
    }
}
