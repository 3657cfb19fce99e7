//! The budget for all memory of the process that grows with the row count: the ledgers, what a rebuild holds, and what
//! the sources store per key. A job that would exceed it fails with an error message, instead of being killed by the
//! kernel.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::rebuild::TableRecovery;
use super::split::Split;
use crate::error::{Error, Result};
use crate::ledger::{Ledger, MAX_LEDGER_BYTES};
use crate::settings::BASE_MEMORY_BYTES;
use crate::source::SourceMemory;
use crate::text::format_size;

/// Ledgers of up to this size are always accepted, so a small job never has to query the system's memory.
const MIN_BUDGET_BYTES: u64 = 8 << 20;
/// The queues and read buffers of a pipeline. [`BASE_MEMORY_BYTES`] includes those of the first.
const PIPELINE_MEMORY_BYTES: u64 = 20 << 20;
/// Leaves capacity for the rows that a split adds between two checks.
const MAX_SPLIT_BYTES: u64 = MAX_LEDGER_BYTES as u64 / 16 * 15;
/// A running pipeline checks the budget at this interval, however long its transactions are.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The memory of the machine or of the process's cgroup, whichever is smaller.
static SYSTEM_MEMORY_BYTES: LazyLock<u64> = LazyLock::new(|| {
    let Ok(mut system) = System::new() else { return u64::MAX };
    system.refresh_memory();
    let cgroup_limits = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    cgroup_limits.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory())
});

#[derive(Clone, Copy, Debug, Default)]
pub struct LedgerSize {
    pub row_count: u64,
    pub size_bytes: u64,
}

impl From<&Ledger> for LedgerSize {
    fn from(ledger: &Ledger) -> Self {
        Self { row_count: ledger.row_count(), size_bytes: ledger.size_bytes() as u64 }
    }
}

pub struct MemoryBudget {
    /// The setting `memory.limit`.
    limit_bytes: Option<u64>,
    /// The memory that does not depend on the row count.
    fixed_bytes: u64,
    /// The sum of all reservations.
    total: Mutex<LedgerSize>,
}

impl MemoryBudget {
    pub fn new(limit_bytes: Option<u64>, pipeline_count: usize) -> Arc<Self> {
        let fixed_bytes = BASE_MEMORY_BYTES + pipeline_count.saturating_sub(1) as u64 * PIPELINE_MEMORY_BYTES;
        Arc::new(Self { limit_bytes, fixed_bytes, total: Mutex::default() })
    }

    /// Returns the memory that the process may use: `memory.limit`, but no more than the system has.
    fn get_process_limit(&self) -> u64 {
        self.limit_bytes.unwrap_or(u64::MAX).min(*SYSTEM_MEMORY_BYTES)
    }

    /// Returns the memory that the ledgers may use: the process's limit, less its fixed memory and a 10% margin.
    pub fn get_ledger_limit(&self) -> u64 {
        (self.get_process_limit().saturating_sub(self.fixed_bytes) / 10 * 9).max(MIN_BUDGET_BYTES)
    }

    /// Returns an empty reservation for the ledger of one split, or for one source.
    pub fn create_reservation(self: &Arc<Self>) -> MemoryReservation {
        MemoryReservation { budget: self.clone(), size: LedgerSize::default() }
    }

    fn replace_size(&self, previous: LedgerSize, current: LedgerSize) -> LedgerSize {
        let mut total = self.total.lock();
        total.row_count = total.row_count - previous.row_count + current.row_count;
        total.size_bytes = total.size_bytes - previous.size_bytes + current.size_bytes;
        *total
    }

    fn check_total(&self, total: LedgerSize) -> Result<()> {
        if total.size_bytes <= MIN_BUDGET_BYTES || total.size_bytes <= self.get_ledger_limit() {
            return Ok(());
        }
        let process_limit = self.get_process_limit();
        let remedy =
            if self.limit_bytes == Some(process_limit) { "raise memory.limit" } else { "give the process more memory" };
        Err(Error::fatal(format!(
            "{}, which is the maximum for {} of memory: {remedy}, or share the splits among more instances",
            describe_size(total),
            format_size(process_limit)
        )))
    }
}

/// One ledger's share of the budget. Dropping it releases the share.
pub struct MemoryReservation {
    budget: Arc<MemoryBudget>,
    size: LedgerSize,
}

impl MemoryReservation {
    /// Records the ledger's current size. Fails if it exceeds the capacity of a split, or all ledgers the budget.
    pub fn resize(&mut self, size: LedgerSize) -> Result<()> {
        let total = self.budget.replace_size(self.size, size);
        self.size = size;
        if size.size_bytes > MAX_SPLIT_BYTES {
            return Err(Error::fatal(format!(
                "{}, which is the maximum for one split: `reset` the job and give it more `splits`",
                describe_size(size)
            )));
        }
        self.budget.check_total(total)
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.budget.replace_size(self.size, LedgerSize::default());
    }
}

/// Keeps the reservations of a running pipeline up to date.
pub struct MemoryTracker {
    source_memory: Arc<SourceMemory>,
    source_reservation: MemoryReservation,
    updated_at: Instant,
}

impl MemoryTracker {
    pub fn new(budget: &Arc<MemoryBudget>, source_memory: &Arc<SourceMemory>) -> Self {
        let source_reservation = budget.create_reservation();
        Self { source_memory: source_memory.clone(), source_reservation, updated_at: Instant::now() }
    }

    /// Returns the total size of `splits` and their source. Fails like [`MemoryReservation::resize`].
    pub fn update_reservations(&mut self, splits: &mut [Split]) -> Result<LedgerSize> {
        self.updated_at = Instant::now();
        let mut total = LedgerSize { row_count: 0, size_bytes: self.source_memory.size_bytes() as u64 };
        self.source_reservation.resize(total)?;
        for split in splits {
            let mut size = LedgerSize::from(&split.ledger);
            size.size_bytes += split.recoveries.iter().flatten().map(TableRecovery::size_bytes).sum::<usize>() as u64;
            split.memory.resize(size)?;
            total.row_count += size.row_count;
            total.size_bytes += size.size_bytes;
        }
        Ok(total)
    }

    /// Updates the reservations if [`CHECK_INTERVAL`] has elapsed, and returns whether that failed.
    pub fn is_over_budget(&mut self, splits: &mut [Split]) -> bool {
        self.updated_at.elapsed() >= CHECK_INTERVAL && self.update_reservations(splits).is_err()
    }
}

fn describe_size(LedgerSize { row_count, size_bytes }: LedgerSize) -> String {
    let bytes_per_row = size_bytes / row_count.max(1);
    format!("the ledger has {row_count} rows in {}, about {bytes_per_row} bytes each", format_size(size_bytes))
}

/// Returns the memory of dropped ledgers to the operating system. glibc would otherwise keep it for the process.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes no pointer, locks the heap itself, and releases only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_size(size_bytes: u64) -> LedgerSize {
        LedgerSize { row_count: size_bytes / 50, size_bytes }
    }

    #[test]
    fn ledgers_that_exceed_the_system_memory_are_rejected_with_their_size_per_row() {
        let budget = MemoryBudget::new(None, 1);
        assert!(budget.check_total(create_size(budget.get_ledger_limit())).is_ok());
        let message = budget.check_total(create_size(budget.get_ledger_limit() * 2)).unwrap_err().to_string();
        assert!(message.contains("about 50 bytes each") && message.contains("more memory"), "{message}");
    }

    #[test]
    fn all_ledgers_share_one_budget_and_a_dropped_ledger_releases_its_share() {
        let budget = MemoryBudget::new(Some(184 << 20), 2);
        let mut first = budget.create_reservation();
        let mut second = budget.create_reservation();
        first.resize(create_size(50 << 20)).unwrap();
        first.resize(create_size(60 << 20)).unwrap();
        second.resize(create_size(30 << 20)).unwrap();

        let message = second.resize(create_size(31 << 20)).unwrap_err().to_string();
        assert!(message.contains("in 91.00 MiB") && message.contains("raise memory.limit"), "{message}");
        drop(first);
        second.resize(create_size(90 << 20)).unwrap();
    }

    #[test]
    fn a_ledger_that_exceeds_the_capacity_of_a_split_is_rejected() {
        let mut reservation = MemoryBudget::new(None, 1).create_reservation();
        let message = reservation.resize(create_size(MAX_SPLIT_BYTES + 1)).unwrap_err().to_string();
        assert!(message.contains("more `splits`"), "{message}");
    }
}
