//! Reads a split's partition of the state topic.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::Message;

use super::client::KafkaClient;
use super::manifest_records::{MAX_STATE_KEY_BYTES, ManifestAssembler};
use super::reader::{OffsetRange, ReadUntil, TopicReader};
use super::topic::MIN_STATE_RECORD_BYTES;
use crate::error::{Error, Result};
use crate::failpoint;
use crate::ledger::manifest::Manifest;
use crate::ledger::{Ledger, build_corrupt_state_error};

const CHANGELOG_KEY_PREFIX: &str = "entries/";

/// The search for the last manifest reads this many offsets first, and multiplies that count on each further try.
const INITIAL_WINDOW_OFFSET_COUNT: i64 = 4;
const WINDOW_GROWTH_FACTOR: i64 = 8;

pub fn format_changelog_key(sequence_number: u64) -> Vec<u8> {
    format!("{CHANGELOG_KEY_PREFIX}{sequence_number}").into_bytes()
}

fn parse_changelog_key(key: &[u8]) -> Option<u64> {
    str::from_utf8(key).ok()?.strip_prefix(CHANGELOG_KEY_PREFIX)?.parse().ok()
}

pub struct StateReader {
    kafka: Arc<KafkaClient>,
    reader: TopicReader,
    topic: String,
}

impl StateReader {
    pub fn new(kafka: &Arc<KafkaClient>) -> Result<Self> {
        Self::with_topic(kafka, &kafka.sink().state_topic)
    }

    /// Creates a reader for the state topic of another pipeline or definition of the job.
    pub fn with_topic(kafka: &Arc<KafkaClient>, topic: &str) -> Result<Self> {
        Ok(Self { kafka: kafka.clone(), reader: TopicReader::new(kafka)?, topic: topic.to_owned() })
    }

    /// Connects and fetches the partition leaders, so that the first read is faster.
    pub fn prefetch_metadata(&self) -> Result<()> {
        self.reader.prefetch_metadata(&self.topic)
    }

    /// Returns the size limit of the value of a changelog record.
    pub fn fetch_max_value_bytes(&self) -> Result<usize> {
        Ok(self.kafka.fetch_max_record_bytes(&self.topic)?.max(MIN_STATE_RECORD_BYTES) - MAX_STATE_KEY_BYTES)
    }

    pub fn fetch_end_offset(&self, split_index: usize) -> Result<i64> {
        Ok(self.kafka.fetch_end_offsets(&self.topic, [split_index as i32])?[0])
    }

    /// Returns the last manifest, without fencing the split's owner or waiting for an open transaction.
    pub fn peek_manifest(&self, split_index: usize) -> Result<Option<Manifest>> {
        self.read_manifest(split_index, self.fetch_end_offset(split_index)?, ReadUntil::OpenTransaction)
    }

    /// Returns the last committed manifest before `end_offset`, or `None` if the split has never committed.
    ///
    /// A manifest is the last record of its transaction, so the search goes backwards, past aborted transactions.
    pub fn read_manifest(&self, split_index: usize, end_offset: i64, until: ReadUntil) -> Result<Option<Manifest>> {
        let topic = &self.topic;
        let partition = split_index as i32;
        let mut log_start_offset = 0;
        let mut window_offset_count = INITIAL_WINDOW_OFFSET_COUNT;
        loop {
            let start = (end_offset - window_offset_count).max(log_start_offset);
            let records = self.read_manifest_records(OffsetRange { partition, start, end: end_offset }, until)?;
            if let Some(manifest) = records.get_manifest() {
                return Manifest::decode(manifest).map(Some);
            }
            if end_offset > 0 {
                log_start_offset = self.reader.fetch_start_offset(topic, partition)?;
            }
            if start <= log_start_offset {
                if log_start_offset == 0 && records.is_incomplete() {
                    return Err(build_corrupt_state_error(format_args!(
                        "a fragment of a manifest in {topic} is missing"
                    )));
                }
                break;
            }
            window_offset_count *= WINDOW_GROWTH_FACTOR;
        }
        // Deleted state must not be treated as empty state, or every row would be sent again.
        if log_start_offset != 0 {
            return Err(self.build_deletion_error(split_index, log_start_offset));
        }
        Ok(None)
    }

    /// With [`ReadUntil::EndOffset`], fails if the last committed record in `range` does not end a manifest.
    fn read_manifest_records(&self, range: OffsetRange, until: ReadUntil) -> Result<ManifestAssembler> {
        let topic = &self.topic;
        let mut assembler = ManifestAssembler::default();
        let mut has_later_record = false;
        self.reader.read(topic, &[range], until, |message| {
            has_later_record = !assembler.add_record(message.key().unwrap_or_default(), message.payload());
            Ok(())
        })?;
        // If the owner has not been fenced, the range may end inside a transaction that has committed since. The
        // records after the last manifest are then not an error.
        if has_later_record && until == ReadUntil::EndOffset {
            return Err(build_corrupt_state_error(format_args!("the last record of {topic} is not a manifest")));
        }
        Ok(assembler)
    }

    fn build_deletion_error(&self, split_index: usize, log_start_offset: i64) -> Error {
        Error::fatal(format!(
            "the job's state is corrupt: the records of {} have been deleted up to offset {log_start_offset} of \
             partition {split_index}, by retention or kafka-delete-records. Delete that topic, so that an incremental or \
             streaming job rebuilds its state from its other topics, or run `keyferry reset` to send every row again",
            self.topic
        ))
    }

    /// Fails if live changelog records of `manifest` have been deleted from the start of the partition.
    pub fn check_changelog_start(&self, split_index: usize, manifest: &Manifest, end_offset: i64) -> Result<()> {
        let range = manifest.changelog_range;
        if !range.has_records() {
            return Ok(());
        }
        let partition = split_index as i32;
        let start = self.reader.fetch_start_offset(&self.topic, partition)?;
        if start <= range.first_offset {
            return Ok(());
        }
        // `first_offset` is only a lower bound, so the deleted records may all have been obsolete.
        let mut has_first_record = false;
        let first_key = format_changelog_key(range.first);
        self.reader.read(
            &self.topic,
            &[OffsetRange { partition, start, end: end_offset }],
            ReadUntil::EndOffset,
            |message| {
                has_first_record |= message.key() == Some(&first_key);
                Ok(())
            },
        )?;
        if has_first_record { Ok(()) } else { Err(self.build_deletion_error(split_index, start)) }
    }

    /// Replays the live changelog records into `ledger`, which was created for `manifest`, the last manifest before
    /// `end_offset`. `on_record` is called after each record.
    pub fn replay_changelog(
        &self,
        split_index: usize,
        manifest: &Manifest,
        end_offset: i64,
        ledger: &mut Ledger,
        mut on_record: impl FnMut(&Ledger) -> Result<()>,
    ) -> Result<()> {
        if manifest.changelog_range.has_records() {
            self.check_changelog_start(split_index, manifest, end_offset)?;
            if failpoint::is_set("slow-replay") {
                std::thread::sleep(Duration::from_secs(3));
            }
            let start = manifest.changelog_range.first_offset;
            let range = OffsetRange { partition: split_index as i32, start, end: end_offset };
            self.reader.read(&self.topic, &[range], ReadUntil::EndOffset, |message| {
                let Some(sequence_number) = message.key().and_then(parse_changelog_key) else { return Ok(()) };
                ledger.replay(sequence_number, message.payload())?;
                on_record(ledger)
            })?;
        }
        ledger.finish_replay()
    }

    /// Returns the keys whose last record is not a tombstone. It decodes nothing, so it also works on corrupt state.
    pub fn read_live_keys(&self, split_index: usize, end_offset: i64) -> Result<BTreeSet<Vec<u8>>> {
        let partition = split_index as i32;
        let start = self.reader.fetch_start_offset(&self.topic, partition)?;
        let range = OffsetRange { partition, start, end: end_offset };
        let mut live_keys = BTreeSet::new();
        self.reader.read(&self.topic, &[range], ReadUntil::EndOffset, |message| {
            let key = message.key().unwrap_or_default();
            if message.payload().is_some() {
                live_keys.insert(key.to_vec());
            } else {
                live_keys.remove(key);
            }
            Ok(())
        })?;
        Ok(live_keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sink::kafka::manifest_records::MANIFEST_KEY;

    #[test]
    fn a_changelog_key_holds_its_sequence_number() {
        assert_eq!(format_changelog_key(42), b"entries/42");
        assert_eq!(parse_changelog_key(b"entries/42"), Some(42));
        assert_eq!(parse_changelog_key(MANIFEST_KEY), None);
    }
}
