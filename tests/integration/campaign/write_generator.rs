//! Generates random writes whose effect on a topic's history can be verified afterwards.
//!
//! The rows that are loaded at the start are *permanent*: no write deletes one, and each write to one stores the next
//! sequence number. Other keys and members are temporary: they are created, deleted, renamed and expired at random.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use parking_lot::Mutex;

use super::scheduler::{Round, sleep_random_duration};
use crate::support::{Deployment, Rows, Table};

/// The number of keys of each table that receive updates.
const PERMANENT_KEY_COUNT: u64 = 60;
/// The number of strings that are never modified, and must therefore be in every run of a batch job.
const CONSTANT_KEY_COUNT: u64 = 1_000;
pub const CONSTANT_KEY_PREFIX: &str = "string:constant";

pub struct WriteGenerator<'a> {
    source: &'a dyn Deployment,
    permanent_rows: Rows,
    /// The sequence number of the write in progress.
    sequence_number: AtomicU64,
    /// The sequence numbers of the writes that a failover may have rolled back.
    failover_windows: Mutex<Vec<RangeInclusive<u64>>>,
}

impl<'a> WriteGenerator<'a> {
    /// Loads the permanent rows into `source`.
    pub fn new(source: &'a dyn Deployment) -> Self {
        for table in Table::ALL {
            source.populate_table(table, PERMANENT_KEY_COUNT);
        }
        let commands: Vec<_> =
            (0..CONSTANT_KEY_COUNT).map(|id| format!("SET {CONSTANT_KEY_PREFIX}{id} {id}")).collect();
        source.run_commands(&commands);
        Self {
            source,
            permanent_rows: Table::ALL.iter().flat_map(|table| table.read_expected_rows(source)).collect(),
            sequence_number: PERMANENT_KEY_COUNT.into(),
            failover_windows: Mutex::default(),
        }
    }

    pub fn write_until_finished(&self, round: &Round, rng: &mut Rng) {
        let mut write_count = 0;
        let mut success_count = 0;
        while !round.is_finished() {
            let sequence_number = self.sequence_number.fetch_add(1, Ordering::SeqCst) + 1;
            let table = Table::ALL[rng.usize(..Table::ALL.len())];
            let command = if table == Table::Streams || rng.bool() {
                build_permanent_key_command(table, sequence_number, rng)
            } else {
                build_temporary_key_command(table, sequence_number, rng)
            };
            write_count += 1;
            // A write fails if its server is unavailable, or if its key is missing or has another type.
            if self.source.try_write(&command).is_ok() {
                success_count += 1;
            }
            sleep_random_duration(rng, 0..10);
        }
        assert!(success_count * 4 > write_count, "only {success_count} of {write_count} writes succeeded");
    }

    /// Calls `failover` and records that concurrent writes may be lost, because Redis replicates asynchronously.
    /// All replicas must be in sync when `failover` begins and when it ends.
    pub fn run_lossy_failover(&self, failover: impl FnOnce()) {
        let first_number = self.sequence_number.load(Ordering::SeqCst);
        failover();
        let last_number = self.sequence_number.load(Ordering::SeqCst);
        self.failover_windows.lock().push(first_number..=last_number);
    }

    pub fn is_permanent_row(&self, record_key: &str) -> bool {
        self.permanent_rows.contains_key(record_key)
    }

    pub fn is_in_failover_window(&self, sequence_number: u64) -> bool {
        self.failover_windows.lock().iter().any(|window| window.contains(&sequence_number))
    }
}

/// Returns a write to a permanent key. In a collection, the members 0 to 2 are permanent and 3 to 5 are temporary.
fn build_permanent_key_command(table: Table, sequence_number: u64, rng: &mut Rng) -> String {
    // The minimum of two samples makes keys with low IDs more frequent.
    let key = table.format_key(rng.u64(..PERMANENT_KEY_COUNT).min(rng.u64(..PERMANENT_KEY_COUNT)));
    let member = rng.u8(..6);
    let temporary_member = rng.u8(3..6);
    match (table, rng.u8(..3)) {
        (Table::Strings, _) => format!("SET {key} {sequence_number}"),
        (Table::Hashes, 0) => format!("HSET {key} undeclared {sequence_number}"),
        (Table::Hashes, _) => format!("HSET {key} n {sequence_number}"),
        (Table::Entries, 0) => format!("HDEL {key} {temporary_member}"),
        (Table::Entries, _) => format!("HSET {key} {member} {sequence_number}"),
        (Table::Lists, 0) => format!("LPUSH {key} {temporary_member}"),
        (Table::Lists, _) => format!("LREM {key} 1 {temporary_member}"),
        (Table::Sets, 0) => format!("SREM {key} {temporary_member}"),
        (Table::Sets, _) => format!("SADD {key} {temporary_member}"),
        (Table::SortedSets, 0) => format!("ZREM {key} {temporary_member}"),
        (Table::SortedSets, _) => format!("ZADD {key} {sequence_number} {member}"),
        (Table::Streams, _) => format!("XADD {key} * n {sequence_number}"),
    }
}

/// Returns a write that creates or deletes one of a few temporary keys. Two keys share each hash tag, so that `RENAME`
/// works in a cluster.
fn build_temporary_key_command(table: Table, sequence_number: u64, rng: &mut Rng) -> String {
    let hash_tag = rng.u8(..6);
    let suffix = rng.u8(..2);
    let key = table.format_key(format!("{{{hash_tag}}}{suffix}"));
    match rng.u8(..10) {
        0 => format!("DEL {key}"),
        1 => format!("UNLINK {key}"),
        2 => format!("PEXPIRE {key} {}", rng.u32(1..500)),
        3 => format!("RENAME {key} {}", table.format_key(format!("{{{hash_tag}}}{}", 1 - suffix))),
        4 => format!("SET {key} {sequence_number} PX 2000"),
        _ => table.build_create_command(&key, sequence_number),
    }
}
