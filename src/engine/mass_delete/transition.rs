//! Groups the guarded slots by their stored and their current node, and counts the rows that each group has lost.

use std::iter::Sum;
use std::mem::discriminant;

use xxhash_rust::xxh3::xxh3_64;

use crate::engine::split::Split;
use crate::job::Table;
use crate::ledger::RemovedKeys;
use crate::ledger::manifest::NodeDataset;
use crate::slots::{SLOT_COUNT, SlotSet, compute_slot};

/// Why the dataset ID of some slots is not that of the last complete pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The node has only changed its replication ID.
    SameServer,
    /// A node that still has its data has migrated the slots.
    Resharding,
    /// The node has replicated the data.
    Failover,
    /// The node has restarted with data, and has since expired or evicted keys.
    Restart(RemovedKeys),
    /// Any other new process or new owner of the slots.
    Replacement,
    /// The stored or the current dataset ID is unknown.
    Unknown,
}

impl Cause {
    pub fn may_lose_data(self) -> bool {
        matches!(self, Self::Restart(_) | Self::Replacement | Self::Unknown)
    }

    pub fn is_replacement(self) -> bool {
        matches!(self, Self::Failover | Self::Restart(_) | Self::Replacement)
    }
}

/// Counts the sent rows of one table or of several.
#[derive(Clone, Copy, Default)]
pub struct LossCounts {
    pub row_count: u64,
    pub missing_count: u64,
    /// The missing rows that neither expiry nor eviction explains.
    pub lost_count: u64,
}

impl LossCounts {
    /// Redis counts keys, not rows, and does not report their tables. So the counted rows are assumed to have all the
    /// lost keys, up to the number of their own missing keys.
    fn apply_discount(&mut self, missing_key_count: u64, lost_key_count: u64) {
        if lost_key_count < missing_key_count {
            self.lost_count = self.missing_count.saturating_mul(lost_key_count).div_ceil(missing_key_count);
        }
    }
}

impl Sum for LossCounts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |total, counts| Self {
            row_count: total.row_count + counts.row_count,
            missing_count: total.missing_count + counts.missing_count,
            lost_count: total.lost_count + counts.lost_count,
        })
    }
}

/// The guarded slots that have the same stored node, the same current node and the same cause.
pub struct Transition<'a> {
    /// `None` if no complete pass has read the slots.
    pub stored_node: Option<&'a str>,
    pub current_node: &'a str,
    pub cause: Cause,
    /// It includes the slots that other instances own.
    pub slots: SlotSet,
    /// One element per table.
    pub table_counts: Vec<LossCounts>,
    /// The guarded tables together.
    pub job_counts: LossCounts,
    /// For [`Cause::Restart`], the hashes of the keys of each table's missing rows.
    missing_key_hashes: Vec<Vec<u64>>,
}

impl Transition<'_> {
    /// Each split has its own stored status of a node. A restart is still one transition, so that its removed keys are
    /// discounted once.
    fn can_include(&self, stored_node: Option<&str>, current_node: &str, cause: Cause) -> bool {
        (self.stored_node, self.current_node, discriminant(&self.cause))
            == (stored_node, current_node, discriminant(&cause))
    }

    fn add_row(&mut self, table_index: usize, key: &[u8], is_missing: bool) {
        let counts = &mut self.table_counts[table_index];
        counts.row_count += 1;
        counts.missing_count += u64::from(is_missing);
        counts.lost_count += u64::from(is_missing);
        if is_missing && matches!(self.cause, Cause::Restart(_)) {
            self.missing_key_hashes[table_index].push(xxh3_64(key));
        }
    }

    /// Sums the counts of the job, and discounts the keys that Redis has expired or evicted.
    fn finish_counts(&mut self, tables: &[Table]) {
        let guarded_indexes = || (0..tables.len()).filter(|&index| is_guarded(&tables[index]));
        self.job_counts = guarded_indexes().map(|index| self.table_counts[index]).sum();
        let Cause::Restart(removed_keys) = self.cause else { return };
        let hashes = std::mem::take(&mut self.missing_key_hashes);
        let has_remaining_rows = self.table_counts.iter().any(|counts| counts.missing_count < counts.row_count);
        let lost_key_count = removed_keys.count_lost_keys(count_distinct_hashes(&hashes), has_remaining_rows);
        self.job_counts
            .apply_discount(count_distinct_hashes(guarded_indexes().map(|index| &hashes[index])), lost_key_count);
        for (counts, table_hashes) in self.table_counts.iter_mut().zip(&hashes) {
            counts.apply_discount(count_distinct_hashes([table_hashes]), lost_key_count);
        }
    }
}

/// Returns whether the lost rows of `table` can stop the job.
pub fn is_guarded(table: &Table) -> bool {
    table.forward_deletes && !table.allow_mass_delete
}

fn count_distinct_hashes<'a>(lists: impl IntoIterator<Item = &'a Vec<u64>>) -> u64 {
    let mut hashes: Vec<u64> = lists.into_iter().flatten().copied().collect();
    hashes.sort_unstable();
    hashes.dedup();
    hashes.len() as u64
}

/// Returns the transitions of the guarded slots of `splits`, from their stored datasets to `datasets`.
pub fn list_transitions<'a>(
    splits: &[&'a Split],
    tables: &[Table],
    datasets: &'a [NodeDataset],
) -> Vec<Transition<'a>> {
    let mut transitions: Vec<Transition<'_>> = Vec::new();
    for split in splits {
        let mut transition_indexes = vec![None; SLOT_COUNT];
        for (stored, current, slots) in divide_guarded_slots(split, datasets) {
            let stored_node = stored.map(|stored| stored.node.as_str());
            let current_node = current.node.as_str();
            let cause =
                stored.map_or(Cause::Unknown, |stored| find_cause(stored, current, &split.manifest.datasets, datasets));
            let existing_index =
                transitions.iter().position(|transition| transition.can_include(stored_node, current_node, cause));
            let index = existing_index.unwrap_or_else(|| {
                transitions.push(Transition {
                    stored_node,
                    current_node,
                    cause,
                    slots: SlotSet::default(),
                    table_counts: vec![LossCounts::default(); tables.len()],
                    job_counts: LossCounts::default(),
                    missing_key_hashes: vec![Vec::new(); tables.len()],
                });
                transitions.len() - 1
            });
            transitions[index].slots = transitions[index].slots.union(&slots);
            slots.iter().for_each(|slot| transition_indexes[usize::from(slot)] = Some(index));
        }
        for (table_index, table) in split.ledger.tables().iter().enumerate() {
            for (key, is_missing) in table.iter_sent_rows() {
                if let Some(index) = transition_indexes[usize::from(compute_slot(key))] {
                    transitions[index].add_row(table_index, key, is_missing);
                }
            }
        }
    }
    transitions.iter_mut().for_each(|transition| transition.finish_counts(tables));
    transitions
}

/// Returns each pair of a stored dataset, if there is one, and a current dataset, with their common guarded slots.
fn divide_guarded_slots<'a>(
    split: &'a Split,
    datasets: &'a [NodeDataset],
) -> Vec<(Option<&'a NodeDataset>, &'a NodeDataset, SlotSet)> {
    let mut parts = Vec::new();
    for current in datasets {
        let mut remaining_slots = current.slots.intersection(&split.guarded_slots);
        for stored in &split.manifest.datasets {
            parts.push((Some(stored), current, remaining_slots.intersection(&stored.slots)));
            remaining_slots = remaining_slots.difference(&stored.slots);
        }
        parts.push((None, current, remaining_slots));
    }
    parts.retain(|(_, _, slots)| !slots.is_empty());
    parts
}

/// Determines how slots of `stored`, which is one of `all_stored`, came to `current`, which is one of `all_current`.
fn find_cause(
    stored: &NodeDataset,
    current: &NodeDataset,
    all_stored: &[NodeDataset],
    all_current: &[NodeDataset],
) -> Cause {
    // If the former owner is gone, a migration cannot be told from `redis-cli --cluster fix` followed by a rebalance.
    let has_former_owner =
        || all_current.iter().any(|node| node.is_same_server(stored) || node.has_replicated_from(stored));
    if stored.dataset_id.is_none() || current.dataset_id.is_none() {
        Cause::Unknown
    } else if current.is_same_server(stored) {
        Cause::SameServer
    } else if current.has_replicated_from(stored) {
        Cause::Failover
    } else if has_former_owner() && current.has_imported_keys(all_stored) {
        Cause::Resharding
    } else {
        current.count_removed_keys(stored).map_or(Cause::Replacement, Cause::Restart)
    }
}
