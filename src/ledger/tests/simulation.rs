//! Runs a ledger between in-memory models of Redis and Kafka.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::ledger::{ChangelogRange, DeleteAction, Ledger};

pub const TABLE_IDS: [u32; 2] = [7, 3];
pub const SINGLE_ROW_TABLE: usize = 0;
pub const MULTI_ROW_TABLE: usize = 1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub table_index: usize,
    pub name: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId {
    pub key: Key,
    /// Empty for a single-row key.
    pub member_id: Vec<u8>,
}

impl RowId {
    pub fn new(table_index: usize, key: &str, member_id: &str) -> Self {
        Self { key: Key { table_index, name: key.into() }, member_id: member_id.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadOutcome {
    Complete,
    /// The read of a collection stops before its end.
    Interrupted,
}

pub struct Simulation {
    /// The size limit of a changelog record, and of a compaction's share of a transaction.
    pub max_bytes: usize,
    /// The digest of each row in Redis.
    pub redis: BTreeMap<RowId, u64>,
    pub ledger: Ledger,
    /// The records of the open transaction. A tombstone has no digest.
    pub uncommitted_records: Vec<(RowId, Option<u64>)>,
    /// The compacted content of the data topic.
    pub topic: BTreeMap<RowId, u64>,
    /// The committed changelog records, by number.
    pub state_topic: BTreeMap<u64, Vec<u8>>,
    pub committed_range: ChangelogRange,
}

impl Simulation {
    pub fn new() -> Self {
        Self {
            max_bytes: usize::MAX,
            redis: BTreeMap::new(),
            ledger: Ledger::new(TABLE_IDS, Some(ChangelogRange::default())),
            uncommitted_records: Vec::new(),
            topic: BTreeMap::new(),
            state_topic: BTreeMap::new(),
            committed_range: ChangelogRange::default(),
        }
    }

    /// Reads `key` from Redis in batches of one row, and sends the rows that changed.
    pub fn read_key(&mut self, key: &Key, outcome: ReadOutcome) {
        let rows: Vec<_> = self.redis.iter().filter(|(row_id, _)| row_id.key == *key).collect();
        let (table, changelog) = self.ledger.get_table_mut(key.table_index);
        if rows.is_empty() {
            table.mark_deleted(&key.name);
        }
        let mut last_collection = None;
        for (batch_index, (row_id, &digest)) in rows.into_iter().enumerate() {
            let row = if row_id.member_id.is_empty() {
                table.visit_row(&key.name)
            } else {
                let collection = table.begin_collection(&key.name, batch_index == 0);
                last_collection = Some(collection);
                table.visit_member(collection, &row_id.member_id)
            };
            if table.update_digest(row, digest, changelog) {
                self.uncommitted_records.push((row_id.clone(), Some(digest)));
            }
        }
        if let Some(collection) = last_collection
            && outcome == ReadOutcome::Complete
        {
            table.end_collection(collection);
        }
    }

    pub fn drain_deletes(&mut self, max_row_count: usize, action: DeleteAction) {
        for table_index in 0..TABLE_IDS.len() {
            let (table, changelog) = self.ledger.get_table_mut(table_index);
            table.drain_deletes(max_row_count, changelog, |key, member_id, _| {
                if action == DeleteAction::Apply {
                    let row_id = RowId { key: Key { table_index, name: key.to_vec() }, member_id: member_id.to_vec() };
                    self.uncommitted_records.push((row_id, None));
                }
                action
            });
        }
    }

    pub fn commit_transaction(&mut self) {
        self.ledger.set_max_record_bytes(self.max_bytes);
        let (changelog_records, range) = self.ledger.prepare_commit(self.max_bytes);
        self.committed_range = range;
        for (number, record) in changelog_records {
            match record {
                Some(record) => assert!(self.state_topic.insert(number, record).is_none()),
                None => assert!(self.state_topic.remove(&number).is_some()),
            }
        }
        for (row_id, digest) in self.uncommitted_records.drain(..) {
            let previous_digest = match digest {
                Some(digest) => self.topic.insert(row_id, digest),
                None => self.topic.remove(&row_id),
            };
            assert_ne!(previous_digest, digest, "a record duplicates the previous record of its row");
        }
        self.ledger.start_compaction_if_due(0);
    }

    pub fn restore_ledger(&self) -> Result<Ledger> {
        let mut ledger = Ledger::new(TABLE_IDS, Some(self.committed_range));
        for (&number, record) in &self.state_topic {
            ledger.replay(number, Some(record))?;
        }
        ledger.finish_replay()?;
        Ok(ledger)
    }

    /// Aborts the open transaction, and restores the ledger from the state topic.
    pub fn restart_job(&mut self) {
        self.uncommitted_records.clear();
        self.ledger = self.restore_ledger().unwrap();
    }

    /// Scans Redis, sweeps the ledger, sends all tombstones and commits.
    pub fn run_pass(&mut self) {
        self.ledger.begin_pass();
        let scanned_keys: BTreeSet<_> = self.redis.keys().map(|row_id| row_id.key.clone()).collect();
        for key in &scanned_keys {
            self.read_key(key, ReadOutcome::Complete);
        }
        while let Some((table_index, name)) = self.ledger.next_unseen_key() {
            let key = Key { table_index, name: name.to_vec() };
            assert!(!scanned_keys.contains(&key), "the sweep returned a key that the scan had read");
            self.read_key(&key, ReadOutcome::Complete);
        }
        for table_index in 0..TABLE_IDS.len() {
            let (table, _) = self.ledger.get_table_mut(table_index);
            table.release_deferred_deletes();
        }
        self.drain_deletes(usize::MAX, DeleteAction::Apply);
        self.commit_transaction();
    }
}
