//! Failpoints crash the process at a chosen point or disable a safeguard, so that tests can show that the safeguard is
//! necessary.
//!
//! Without the `failpoints` feature they compile to nothing. With it, `KEYFERRY_FAILPOINTS` is a comma-separated list
//! of `crash-before-commit=N`, `crash-after-commit=N`, `no-fencing`, `no-fingerprint`, `no-ledger`, `no-transactions`,
//! `no-rebuild`, `no-record-check`, `short-lists` and `slow-replay`.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

static ENABLED_NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| std::env::var("KEYFERRY_FAILPOINTS").unwrap_or_default().split(',').map(String::from).collect());

#[inline]
pub fn is_set(name: &str) -> bool {
    cfg!(feature = "failpoints") && ENABLED_NAMES.iter().any(|enabled_name| enabled_name == name)
}

pub struct CrashPoint {
    name: &'static str,
    hit_count: AtomicU64,
}

pub static BEFORE_COMMIT: CrashPoint = CrashPoint { name: "crash-before-commit", hit_count: AtomicU64::new(0) };
pub static AFTER_COMMIT: CrashPoint = CrashPoint { name: "crash-after-commit", hit_count: AtomicU64::new(0) };

impl CrashPoint {
    /// Aborts the process on the Nth call, if the failpoint `NAME=N` is set.
    pub fn trigger(&self) {
        if cfg!(feature = "failpoints") {
            let hit_count = self.hit_count.fetch_add(1, Ordering::Relaxed) + 1;
            if is_set(&format!("{}={hit_count}", self.name)) {
                std::process::abort();
            }
        }
    }
}
