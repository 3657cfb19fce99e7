//! The records that a topic retains, with what the test knows about their origin.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::definition::{INITIAL_PARTITION_COUNT, TableDefinition};
use super::expected::parse_redis_key;
use crate::support::Record;

/// The writer of a record follows from the step that wrote it, not from its headers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writer {
    /// The job under test, as an incremental or streaming job.
    ThisJob,
    /// The job under test, as a full batch. Its records do not name their owner.
    FullBatch,
    OtherJob,
    /// Another tool, with a key that is never in Redis.
    ForeignRow,
    /// Another tool, with the key of one of the job's rows.
    Overwrite,
}

#[derive(Clone)]
pub struct TrackedRecord {
    pub record: Record,
    pub writer: Writer,
    pub redis_key: String,
    /// The table that last had this record as one of its rows.
    pub table: Option<TableDefinition>,
    /// Whether `reset` or `--full` has been used since the record was written.
    pub may_be_repeated: bool,
    /// Whether keyferry has named `keyferry repair` since the record was written.
    pub is_reported: bool,
    /// Whether the record's Redis key has been written since the record was.
    pub is_key_modified: bool,
    /// Whether a command has succeeded since the record was written.
    pub is_from_finished_run: bool,
}

impl TrackedRecord {
    pub fn new(record: Record, writer: Writer, table: Option<TableDefinition>) -> Self {
        Self {
            redis_key: parse_redis_key(record.key_as_str()),
            record,
            writer,
            table,
            may_be_repeated: false,
            is_reported: false,
            is_key_modified: false,
            is_from_finished_run: false,
        }
    }

    pub fn get_key(&self) -> &str {
        self.record.key_as_str()
    }

    pub fn is_live(&self) -> bool {
        self.record.value.is_some()
    }

    pub fn is_stream_entry(&self) -> bool {
        self.table.is_some_and(|table| table.is_stream())
    }

    pub fn has_same_content(&self, other: &Record) -> bool {
        self.record.value == other.value && self.record.headers == other.headers
    }
}

impl fmt::Display for TrackedRecord {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Record { partition, offset, .. } = self.record;
        write!(formatter, "{} at {partition}/{offset} by {:?}", format_record(&self.record), self.writer)
    }
}

pub fn format_record(record: &Record) -> String {
    let value = record.value.as_deref().map_or("tombstone".into(), String::from_utf8_lossy);
    let header_names: Vec<_> = record.headers.iter().map(|(name, _)| name).collect();
    format!("{} = {value:?} with headers {header_names:?}", record.key_as_str())
}

pub struct TopicModel {
    pub partition_count: usize,
    /// The records of each partition are in the order of their offsets.
    pub records: Vec<TrackedRecord>,
    /// The keys of the records that have been deleted from the head of a log.
    pub expired_keys: BTreeSet<String>,
}

impl Default for TopicModel {
    fn default() -> Self {
        Self { partition_count: INITIAL_PARTITION_COUNT, records: Vec::new(), expired_keys: BTreeSet::new() }
    }
}

impl TopicModel {
    /// Returns the records of `history` that follow the tracked ones.
    pub fn select_new_records(&self, mut history: Vec<Record>) -> Vec<Record> {
        let last_offsets: BTreeMap<_, _> =
            self.records.iter().map(|tracked| (tracked.record.partition, tracked.record.offset)).collect();
        history.retain(|record| last_offsets.get(&record.partition).is_none_or(|&offset| record.offset > offset));
        history
    }

    /// Removes the records that `history` lacks after a truncation, and returns their keys.
    pub fn remove_missing_records(&mut self, history: &[Record]) -> Vec<String> {
        let missing_records = self.records.extract_if(.., |tracked| !history.contains(&tracked.record));
        missing_records.map(|tracked| tracked.get_key().to_owned()).collect()
    }

    /// Returns the last record of each key in each partition, which may be a tombstone.
    pub fn list_last_records(&self) -> Vec<&TrackedRecord> {
        let records = self.records.iter().map(|tracked| ((tracked.get_key(), tracked.record.partition), tracked));
        records.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Returns the last record of `key` in each partition that has one.
    pub fn find_last_records(&self, key: &str) -> Vec<&TrackedRecord> {
        let records = self.records.iter().filter(|tracked| tracked.get_key() == key);
        records.map(|tracked| (tracked.record.partition, tracked)).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub fn format_history(&self, key: &str) -> String {
        let records = self.records.iter().filter(|tracked| tracked.get_key() == key);
        records.map(|tracked| format!("\n      {tracked}")).collect()
    }
}
