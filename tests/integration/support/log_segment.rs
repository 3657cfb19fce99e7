//! Truncates the log files of a partition while its broker is stopped.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The fields of a record batch header (magic 2) that determine where a log can be truncated.
struct BatchHeader {
    size_bytes: usize,
    next_offset: i64,
    producer_id: i64,
    is_transactional: bool,
    is_transaction_marker: bool,
}

impl BatchHeader {
    fn parse(batch: &[u8]) -> Self {
        let read_i32 = |index: usize| i32::from_be_bytes(*batch[index..].first_chunk().unwrap());
        let read_i64 = |index: usize| i64::from_be_bytes(*batch[index..].first_chunk().unwrap());
        assert_eq!(batch[16], 2, "the magic byte of a record batch");
        let attributes = batch[22];
        Self {
            size_bytes: 12 + read_i32(8) as usize,
            next_offset: read_i64(0) + i64::from(read_i32(23)) + 1,
            producer_id: read_i64(43),
            is_transactional: attributes & 0x10 != 0,
            is_transaction_marker: attributes & 0x20 != 0,
        }
    }
}

/// Truncates the log in `partition_directory` to the highest end offset that is at most `max_end_offset`, is a batch
/// boundary, and leaves no transaction open. The log must have one segment.
pub(super) fn truncate_log(partition_directory: &Path, max_end_offset: i64) {
    let [segment_path] = &list_files(partition_directory, &["log"])[..] else {
        panic!("{} does not have exactly one segment", partition_directory.display())
    };
    let segment = fs::read(segment_path).unwrap();
    fs::write(segment_path, &segment[..find_retained_size(&segment, max_end_offset)]).unwrap();
    // The broker rebuilds its indexes and its producer state from the segment.
    for path in list_files(partition_directory, &["index", "timeindex", "txnindex", "snapshot"]) {
        fs::remove_file(path).unwrap();
    }
}

fn find_retained_size(segment: &[u8], max_end_offset: i64) -> usize {
    let mut open_producer_ids = HashSet::new();
    let mut retained_bytes = 0;
    let mut parsed_bytes = 0;
    while parsed_bytes < segment.len() {
        let header = BatchHeader::parse(&segment[parsed_bytes..]);
        if header.next_offset > max_end_offset {
            break;
        }
        parsed_bytes += header.size_bytes;
        if header.is_transaction_marker {
            open_producer_ids.remove(&header.producer_id);
        } else if header.is_transactional {
            open_producer_ids.insert(header.producer_id);
        }
        if open_producer_ids.is_empty() {
            retained_bytes = parsed_bytes;
        }
    }
    retained_bytes
}

fn list_files(directory: &Path, extensions: &[&str]) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| extensions.iter().any(|extension| path.extension() == Some(extension.as_ref()))).collect()
}
