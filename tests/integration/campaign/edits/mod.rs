//! The edit model test: seeded sequences of Redis writes, job edits, operator actions and crashes.
//!
//! Redis does not change while a command runs, so the oracle can judge each record that the command writes.
//! `scripts/campaign --edits` runs more sequences.

mod definition;
mod executor;
mod expected;
mod fixture;
mod job_generator;
mod oracle;
mod runner;
mod sequence;
mod topic_model;
mod topic_operations;
mod write;

use std::env;

use self::oracle::ViolationKind;
use self::runner::Runner;
use super::{get_failpoints, get_seeds};

#[test]
fn random_edit_sequences_keep_the_invariant() {
    let failures = Runner::new(&get_failpoints(), env::var_os("CAMPAIGN_SHRINK").is_some()).run_seeds(get_seeds(12));
    let failed_seeds: Vec<_> = failures.iter().map(|failure| (failure.sequence.seed, failure.violation.kind)).collect();
    assert!(failures.is_empty(), "{} sequences failed: {failed_seeds:?}", failures.len());
}

#[test]
fn the_edit_oracle_detects_a_wrong_topic_without_the_rebuild() {
    let failures = Runner::new("no-rebuild", false).run_seeds(1..9);
    let kinds: Vec<_> = failures.iter().map(|failure| failure.violation.kind).collect();
    for expected_kind in [ViolationKind::Orphaned, ViolationKind::Repeated] {
        assert!(kinds.contains(&expected_kind), "no violation is {expected_kind:?}: {kinds:?}");
    }
}
