//! The invariant that must hold after any sequence of edits. It is checked against the records in the topics, without
//! reading the job's state. No I/O.

use std::collections::BTreeSet;

use super::definition::{Mode, TableDefinition};
use super::expected::{ExpectedTable, is_composite_key, parse_redis_key};
use super::topic_model::{TopicModel, TrackedRecord, Writer, format_record};
use crate::support::Record;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ViolationKind {
    /// A row of Redis is missing from the topic, or has another value there.
    Lost,
    /// A row is live in a partition although it is not in Redis, or belongs in another partition.
    Orphaned,
    /// As `Orphaned`, for a row that `run` may not delete, but must report.
    Unreported,
    Repeated,
    /// A row was not sent again after `reset` or with `--full`.
    NotResent,
    /// A record that is not a row of Redis was written.
    WrongRecord,
    WronglyDeleted,
    OtherWriterDeleted,
    /// A refusal has no reason, follows a write, names no command, or recurs after that command.
    InvalidRefusal,
    /// `check` predicted another result.
    WrongPrediction,
    /// An ordinary restart read a data topic.
    UnnecessaryRebuild,
    UnexpectedExit,
    Panic,
}

#[derive(Debug)]
pub struct Violation {
    pub kind: ViolationKind,
    pub message: String,
}

pub type Verdict<T = ()> = Result<T, Violation>;

#[derive(Clone, Copy, PartialEq)]
pub enum Subcommand {
    Run,
    /// Applies to all tables if `table_id` is `None`.
    Repair {
        table_id: Option<u32>,
    },
}

/// Checks one topic during one execution of `run` or `repair`. Redis does not change during it.
pub struct TopicOracle<'a> {
    pub topic: &'a str,
    /// The tables that write to the topic.
    pub tables: Vec<&'a ExpectedTable>,
    pub mode: Mode,
    pub subcommand: Subcommand,
    /// If a run has crashed, the Redis keys that have been written or truncated since. A resumed full batch need not
    /// send their rows.
    pub keys_changed_since_crash: Option<&'a BTreeSet<String>>,
}

impl TopicOracle<'_> {
    fn build_violation(&self, kind: ViolationKind, model: &TopicModel, key: &str, message: String) -> Violation {
        let message = format!("in {}, {message}\n    The key's records:{}", self.topic, model.format_history(key));
        Violation { kind, message }
    }

    fn find_row(&self, key: &str) -> Option<(&ExpectedTable, &Record)> {
        self.tables.iter().find_map(|&table| Some((table, table.records.get(key)?)))
    }

    fn iter_matching_tables(&self, redis_key: &str) -> impl Iterator<Item = TableDefinition> {
        self.tables.iter().map(|table| table.bound.table).filter(|table| table.matches_key(redis_key))
    }

    fn is_selected(&self, table: &TableDefinition) -> bool {
        !matches!(self.subcommand, Subcommand::Repair { table_id: Some(id) } if id != table.id)
    }

    fn is_repair(&self) -> bool {
        self.subcommand != Subcommand::Run
    }

    /// Returns whether Redis has a row with the key of `record` that may be live in its partition. A table that sends
    /// no tombstones cannot move a row to another partition.
    fn is_in_redis(&self, record: &Record, model: &TopicModel) -> bool {
        self.find_row(record.key_as_str()).is_some_and(|(table, _)| {
            !table.bound.table.forwards_deletes()
                || table.compute_partition(record.key_as_str(), model.partition_count) == record.partition
        })
    }

    /// Returns whether the record belongs to a table that sends no tombstones.
    fn is_append_only(&self, tracked: &TrackedRecord) -> bool {
        self.iter_matching_tables(&tracked.redis_key).any(|table| match table.is_stream() {
            true => tracked.is_stream_entry(),
            false => table.ignores_deletes && table.has_composite_key() == is_composite_key(tracked.get_key()),
        })
    }

    /// Checks a record that the command has written, whatever its exit status, and adds it to `model`.
    pub fn add_record(&self, model: &mut TopicModel, record: Record) -> Verdict {
        let writer = if self.mode == Mode::FullBatch { Writer::FullBatch } else { Writer::ThisJob };
        let table = self.find_row(record.key_as_str()).map(|(table, _)| table.bound.table);
        let tracked = TrackedRecord::new(record, writer, table);
        let result =
            if tracked.is_live() { self.check_row(model, &tracked) } else { self.check_tombstone(model, &tracked) };
        if let Err(kind) = result {
            let row = self.find_row(tracked.get_key()).map_or("no such row".to_owned(), |(_, row)| format_record(row));
            let message = format!("the command wrote {tracked}, and Redis has {row}");
            return Err(self.build_violation(kind, model, tracked.get_key(), message));
        }
        model.records.push(tracked);
        Ok(())
    }

    fn check_row(&self, model: &TopicModel, tracked: &TrackedRecord) -> Result<(), ViolationKind> {
        let key = tracked.get_key();
        let Some((expected_table, _)) = self.find_row(key).filter(|(_, row)| tracked.has_same_content(row)) else {
            return Err(ViolationKind::WrongRecord);
        };
        let table = expected_table.bound.table;
        let has_exact_partition =
            expected_table.bound.sink.partition.is_some() || (table.forwards_deletes() && self.mode != Mode::FullBatch);
        if has_exact_partition
            && tracked.record.partition != expected_table.compute_partition(key, model.partition_count)
        {
            return Err(ViolationKind::WrongRecord);
        }
        let last_records = model.find_last_records(key);
        let is_repeated = |previous: &&TrackedRecord| {
            let is_equal =
                previous.record.partition == tracked.record.partition && previous.has_same_content(&tracked.record);
            if self.mode == Mode::FullBatch {
                let is_from_this_run = matches!(previous.writer, Writer::FullBatch) && !previous.is_from_finished_run;
                self.keys_changed_since_crash.is_none() && is_from_this_run
            } else if previous.may_be_repeated {
                false
            } else if table.is_stream() {
                previous.is_live()
            } else if table.ignores_deletes {
                // Such a table does not deduplicate across a delete, and may have a newer record in another partition.
                is_equal && !previous.is_key_modified && last_records.len() == 1
            } else {
                is_equal
            }
        };
        if last_records.iter().any(is_repeated) { Err(ViolationKind::Repeated) } else { Ok(()) }
    }

    fn check_tombstone(&self, model: &TopicModel, tracked: &TrackedRecord) -> Result<(), ViolationKind> {
        if self.mode == Mode::FullBatch || self.is_in_redis(&tracked.record, model) {
            return Err(ViolationKind::WronglyDeleted);
        }
        let last_records = model.find_last_records(tracked.get_key());
        let Some(previous) = last_records.iter().find(|last| last.record.partition == tracked.record.partition) else {
            return Ok(());
        };
        let is_matched = self.iter_matching_tables(&tracked.redis_key).any(|table| !table.ignores_deletes);
        match previous.writer {
            Writer::OtherJob => Err(ViolationKind::OtherWriterDeleted),
            Writer::ForeignRow if !(self.is_repair() && is_matched) => Err(ViolationKind::OtherWriterDeleted),
            Writer::Overwrite => Ok(()),
            _ if !previous.is_live() => Err(ViolationKind::Repeated),
            // Only `repair` deletes a row that has left the patterns.
            _ if self.is_append_only(previous) || !(is_matched || self.is_repair()) => {
                Err(ViolationKind::WronglyDeleted)
            }
            _ => Ok(()),
        }
    }

    /// Checks the topic after the command has succeeded, and attributes its records to the current tables.
    pub fn finish_run(&self, model: &mut TopicModel) -> Verdict {
        for table in self.tables.iter().filter(|table| self.is_selected(&table.bound.table)) {
            for (key, row) in &table.records {
                if !self.is_row_delivered(model, table, row) {
                    let message = format!("table {} lacks {}", table.bound.table, format_record(row));
                    return Err(self.build_violation(ViolationKind::Lost, model, key, message));
                }
            }
        }
        for tracked in model.list_last_records() {
            if let Some(kind) = self.classify_extra_record(model, tracked) {
                return Err(self.build_violation(kind, model, tracked.get_key(), format!("{tracked} is still live")));
            }
        }
        for tracked in &mut model.records {
            // The job has left this row to `repair`. If Redis gets it again, that is a change, and the job adopts it.
            tracked.may_be_repeated |= self.mode != Mode::FullBatch
                && tracked.writer != Writer::ThisJob
                && self.find_row(tracked.get_key()).is_none();
            tracked.table = self.find_row(tracked.get_key()).map(|(table, _)| table.bound.table).or(tracked.table);
        }
        Ok(())
    }

    fn is_row_delivered(&self, model: &TopicModel, table: &ExpectedTable, row: &Record) -> bool {
        let key = row.key_as_str();
        let last_records = model.find_last_records(key);
        let mut equal_records = last_records.iter().filter(|last| last.has_same_content(row));
        if self.mode == Mode::FullBatch {
            self.keys_changed_since_crash.is_some_and(|keys| keys.contains(&parse_redis_key(key)))
                || equal_records.any(|last| last.writer == Writer::FullBatch && !last.is_from_finished_run)
        } else if !self.is_repair() && last_records.iter().any(|last| last.writer == Writer::Overwrite) {
            // Only `repair` is certain to read the topic.
            true
        } else if table.bound.table.forwards_deletes() {
            equal_records.any(|last| self.is_in_redis(&last.record, model))
        } else if table.bound.table.is_stream() {
            // An entry keeps the schema under which it was sent.
            model.expired_keys.contains(key) || last_records.iter().any(|last| last.is_live())
        } else {
            model.expired_keys.contains(key) || equal_records.next().is_some()
        }
    }

    /// Returns a violation if `tracked`, which is the last record of its key and partition, should have been deleted.
    fn classify_extra_record(&self, model: &TopicModel, tracked: &TrackedRecord) -> Option<ViolationKind> {
        if self.mode == Mode::FullBatch
            || !tracked.is_live()
            || tracked.is_stream_entry()
            || self.is_in_redis(&tracked.record, model)
            || self.is_append_only(tracked)
        {
            return None;
        }
        let is_responsible = |table: &TableDefinition| table.forwards_deletes() && self.is_selected(table);
        // A record with the other kind of key may belong to a removed table, whose rows stay.
        let is_matched = self.iter_matching_tables(&tracked.redis_key).filter(is_responsible).any(|table| {
            table.has_composite_key() == is_composite_key(tracked.get_key())
                || tracked.table.is_some_and(|previous| previous.id == table.id)
        });
        let is_excluded = self.iter_matching_tables(&tracked.redis_key).next().is_none()
            && self.tables.iter().map(|table| table.bound.table).filter(is_responsible).any(|table| {
                tracked.table.is_some_and(|previous| previous.id == table.id && previous.matches_key(table.key_prefix))
            });
        let must_be_reported = match tracked.writer {
            Writer::OtherJob => return None,
            Writer::ThisJob if is_matched => return Some(ViolationKind::Orphaned),
            Writer::ThisJob if is_excluded => true,
            Writer::FullBatch if is_matched => true,
            Writer::ForeignRow | Writer::Overwrite if is_matched => false,
            _ => return None,
        };
        if self.is_repair() {
            return Some(ViolationKind::Orphaned);
        }
        (must_be_reported && !tracked.is_reported).then_some(ViolationKind::Unreported)
    }

    /// Checks that every row of the tables with `table_ids` has been sent since the last successful command.
    pub fn check_resent(&self, model: &TopicModel, table_ids: &BTreeSet<u32>) -> Verdict {
        for table in self.tables.iter().filter(|table| table_ids.contains(&table.bound.table.id)) {
            for key in table.records.keys() {
                if model.find_last_records(key).iter().all(|last| last.is_from_finished_run) {
                    let message = format!("table {} did not send {key} again", table.bound.table);
                    return Err(self.build_violation(ViolationKind::NotResent, model, key, message));
                }
            }
        }
        Ok(())
    }

    /// Returns whether the topic has a row of the job that no pattern matches, which is a reason for a refusal.
    pub fn has_unmatched_row(&self, model: &TopicModel) -> bool {
        model.list_last_records().into_iter().any(|tracked| {
            tracked.is_live()
                && matches!(tracked.writer, Writer::ThisJob | Writer::FullBatch | Writer::Overwrite)
                && !self
                    .iter_matching_tables(&tracked.redis_key)
                    .any(|table| table.has_composite_key() == is_composite_key(tracked.get_key()))
        })
    }
}
