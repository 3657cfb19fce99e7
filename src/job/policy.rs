//! The delivery policy of a pipeline. Every decision that depends on the job mode or on the sink's guarantees reads it.

use crate::failpoint;

/// The value of `job.mode` and `snapshot` in the job's `env`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A batch job that sends every row.
    Full,
    /// A batch job that sends the changes since its previous run.
    Incremental,
    /// A job that sends changes until it is stopped.
    Streaming,
}

/// Where a pipeline keeps its ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LedgerStorage {
    /// In the state topic, committed in the same transaction as the rows.
    StateTopic,
    /// Only in memory, so each start sends every row. The console and Redis sinks use it.
    Memory,
    /// Nowhere: a full batch to Kafka with `semantics = NON` or `AT_LEAST_ONCE`.
    None,
}

/// What the ledger stores of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// Nothing. Every row that is read is sent.
    None,
    /// A hash of the row's identity, which is enough to send each row once.
    Deduplicate,
    /// The Redis key and the member ID, which are needed to send tombstones.
    Changes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeliveryPolicy {
    mode: Mode,
    ledger_storage: LedgerStorage,
}

impl DeliveryPolicy {
    pub fn new(mode: Mode, ledger_storage: LedgerStorage) -> Self {
        Self { mode, ledger_storage }
    }

    /// Returns whether the pipeline forwards changes until it is stopped. Otherwise it is a batch job.
    pub fn is_streaming(self) -> bool {
        self.mode == Mode::Streaming
    }

    /// Returns whether the pipeline sends only changes and deletes. Otherwise it is a full batch.
    pub fn tracks_keys(self) -> bool {
        self.mode != Mode::Full
    }

    /// Returns whether the pipeline has a state topic and uses transactions.
    pub fn is_exactly_once(self) -> bool {
        self.ledger_storage == LedgerStorage::StateTopic
    }

    pub fn get_tracking(self) -> Tracking {
        match self.ledger_storage {
            LedgerStorage::None => Tracking::None,
            LedgerStorage::StateTopic if failpoint::is_set("no-ledger") => Tracking::None,
            LedgerStorage::StateTopic | LedgerStorage::Memory if self.tracks_keys() => Tracking::Changes,
            LedgerStorage::StateTopic | LedgerStorage::Memory => Tracking::Deduplicate,
        }
    }
}
