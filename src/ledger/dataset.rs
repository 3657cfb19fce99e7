//! What the manifest stores about the Redis nodes of the last complete pass, and how a later node relates to them.

use serde::{Deserialize, Serialize};

use crate::slots::SlotSet;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeDataset {
    pub node: String,
    pub slots: SlotSet,
    /// A digest of the server's `run_id`, its `master_replid` and the database number. `None` if they cannot be read.
    #[serde(rename = "id")]
    pub dataset_id: Option<u64>,
    /// `None` without a dataset ID, and in state format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<NodeStatus>,
}

/// The fields of `INFO` that show what has happened to a node's data. Each ID also covers the database number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// The server's time, in Unix seconds.
    pub read_at: u64,
    /// A digest of the cluster node ID, which a restart keeps. It is the same for all servers outside a cluster.
    pub node_id: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_cluster_node: bool,
    /// Constant while one process remains a primary, even if its `master_replid` changes. `None` for a replica.
    pub primary_term_id: Option<u64>,
    pub replication: ReplicationPosition,
    pub key_count: u64,
    /// The number of keys without a TTL.
    pub persistent_key_count: u64,
    /// It increases when a slot migration sends keys to the process.
    pub import_command_count: u64,
    /// It is needed only of the current node, so it is not stored.
    #[serde(skip)]
    pub process: ProcessHistory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicationPosition {
    /// A digest of the replication ID.
    pub id: u64,
    pub offset: u64,
}

/// What a server process has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProcessHistory {
    /// The server's time, in Unix seconds.
    pub started_at: u64,
    /// The end of the previous replication history, which the current one continues.
    pub previous_replication: Option<ReplicationPosition>,
    /// Whether the process has been a replica, so that its data need not be what it loaded at startup.
    pub has_replicated: bool,
    /// Whether the process has run `CLUSTER MEET`, as the first process of a new cluster node does.
    pub has_joined_cluster: bool,
    /// The number of keys in the RDB data that the process has loaded, including expired ones.
    pub rdb_key_count: u64,
    /// Whether the process is known to have loaded an append-only file, whose key count Redis does not report.
    pub has_loaded_aof: bool,
    /// It includes the keys that had expired when they were loaded.
    pub expired_key_count: u64,
    pub evicted_key_count: u64,
}

/// Returns whether `datasets` are those of a cluster. State format 1 shows that only by their number.
pub fn is_cluster(datasets: &[NodeDataset]) -> bool {
    datasets.len() > 1 || datasets.iter().filter_map(|dataset| dataset.status).any(|status| status.is_cluster_node)
}

impl NodeDataset {
    pub fn has_same_id(&self, other: &Self) -> bool {
        self.dataset_id.is_some() && self.dataset_id == other.dataset_id
    }

    /// Returns whether this is the process of `earlier`, and no synchronization has replaced its data. A primary
    /// changes its replication ID when it creates or frees its backlog, as it does for `redis-cli --rdb`.
    pub fn is_same_server(&self, earlier: &Self) -> bool {
        self.has_same_id(earlier)
            || self.status.zip(earlier.status).is_some_and(|(status, earlier)| {
                status.primary_term_id.is_some()
                    && status.primary_term_id == earlier.primary_term_id
                    && status.process.previous_replication.is_none()
            })
    }

    /// Returns whether this node has replicated everything that `earlier` had when it was last observed.
    pub fn has_replicated_from(&self, earlier: &Self) -> bool {
        let Some((status, earlier)) = self.status.zip(earlier.status) else { return false };
        let mut positions = std::iter::once(status.replication).chain(status.process.previous_replication);
        status.process.has_replicated
            && positions
                .any(|position| position.id == earlier.replication.id && position.offset >= earlier.replication.offset)
    }

    /// Returns whether this node has imported keys since `stored` was read, and has not restarted since it did.
    pub fn has_imported_keys(&self, stored: &[Self]) -> bool {
        let Some(status) = self.status else { return false };
        if let Some(earlier) = stored.iter().find(|earlier| self.is_same_server(earlier)) {
            return earlier.status.is_some_and(|earlier| status.import_command_count > earlier.import_command_count);
        }
        let stored_statuses = || stored.iter().filter_map(|earlier| earlier.status);
        let was_running = stored_statuses().any(|earlier| status.process.started_at < earlier.read_at);
        let is_new_node =
            status.process.has_joined_cluster && stored_statuses().all(|earlier| earlier.node_id != status.node_id);
        status.import_command_count > 0 && (was_running || is_new_node)
    }

    /// Returns the keys that this node has expired or evicted, if it is `earlier` after a restart with its data. The
    /// counters of any other process say nothing about the keys of `earlier`.
    pub fn count_removed_keys(&self, earlier: &Self) -> Option<RemovedKeys> {
        let (status, earlier) = self.status.zip(earlier.status)?;
        let process = status.process;
        if status.node_id != earlier.node_id || process.started_at < earlier.read_at || process.has_replicated {
            return None;
        }
        let removed_count = process.expired_key_count.saturating_add(process.evicted_key_count);
        let key_count = if process.has_loaded_aof { removed_count } else { removed_count.min(process.rdb_key_count) };
        let remaining_persistent_count = status.persistent_key_count.saturating_add(process.evicted_key_count);
        (key_count > 0).then_some(RemovedKeys {
            key_count,
            missing_persistent_count: earlier.persistent_key_count.saturating_sub(remaining_persistent_count),
            imbalance_count: earlier.key_count.abs_diff(status.key_count.saturating_add(removed_count)),
        })
    }
}

/// The keys that a restarted node has expired or evicted. Redis counts them per server, so they may be any keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RemovedKeys {
    /// It does not exceed the number of keys that the node has loaded, if that is known.
    key_count: u64,
    /// The decrease of the number of keys without a TTL, beyond what eviction explains.
    missing_persistent_count: u64,
    /// The difference between the earlier key count and the sum of the current and the removed keys.
    imbalance_count: u64,
}

impl RemovedKeys {
    /// Returns how many of `missing_count` keys cannot have expired or been evicted.
    pub fn count_lost_keys(self, missing_count: u64, has_remaining_rows: bool) -> u64 {
        // A key without a TTL may have received one and then expired, which is accepted as far as the key counts add
        // up. Without any remaining row, the node may have loaded other data, so both measures must show no loss.
        let min_lost_count = if has_remaining_rows {
            self.missing_persistent_count.min(self.imbalance_count)
        } else {
            self.missing_persistent_count.max(self.imbalance_count)
        };
        missing_count.saturating_sub(self.key_count).max(min_lost_count).min(missing_count)
    }
}
