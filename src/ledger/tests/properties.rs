//! Checks the ledger (the index of sent rows) against the simulation, for random sequences of operations.

use proptest::collection::vec;
use proptest::prelude::*;

use super::build_proptest_config;
use super::simulation::{Key, MULTI_ROW_TABLE, ReadOutcome, RowId, Simulation, TABLE_IDS};
use crate::ledger::DeleteAction;

#[derive(Clone, Debug)]
enum Operation {
    WriteRow { row_id: RowId, digest: u64 },
    DeleteRow(RowId),
    DeleteKey(Key),
    ReadKey(Key, ReadOutcome),
    DrainDeletes(DeleteAction),
    Commit,
    RunPass,
    Restart,
}

/// Generates one of 40 keys per table. They include the empty key, and keys whose length is encoded in three bytes.
fn generate_key() -> impl Strategy<Value = Key> {
    (0..TABLE_IDS.len(), 0..40_usize)
        .prop_map(|(table_index, length_factor)| Key { table_index, name: vec![b'k'; length_factor * 9] })
}

fn generate_row_id() -> impl Strategy<Value = RowId> {
    (generate_key(), 1..8_usize).prop_map(|(key, member_length)| {
        let member_id = if key.table_index == MULTI_ROW_TABLE { vec![b'm'; member_length] } else { Vec::new() };
        RowId { key, member_id }
    })
}

fn generate_operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        70 => (generate_row_id(), 2..6_u64).prop_map(|(row_id, digest)| Operation::WriteRow { row_id, digest }),
        20 => generate_row_id().prop_map(Operation::DeleteRow),
        10 => generate_key().prop_map(Operation::DeleteKey),
        60 => generate_key().prop_map(|key| Operation::ReadKey(key, ReadOutcome::Complete)),
        12 => generate_key().prop_map(|key| Operation::ReadKey(key, ReadOutcome::Interrupted)),
        8 => Just(Operation::DrainDeletes(DeleteAction::Apply)),
        4 => Just(Operation::DrainDeletes(DeleteAction::Defer)),
        12 => Just(Operation::Commit),
        3 => Just(Operation::RunPass),
        1 => Just(Operation::Restart),
    ]
}

fn apply_operations(simulation: &mut Simulation, operations: Vec<Operation>) {
    for operation in operations {
        match operation {
            Operation::WriteRow { row_id, digest } => {
                simulation.redis.insert(row_id, digest);
            }
            Operation::DeleteRow(row_id) => {
                simulation.redis.remove(&row_id);
            }
            Operation::DeleteKey(key) => simulation.redis.retain(|row_id, _| row_id.key != key),
            Operation::ReadKey(key, outcome) => simulation.read_key(&key, outcome),
            Operation::DrainDeletes(action) => simulation.drain_deletes(3, action),
            Operation::Commit => simulation.commit_transaction(),
            Operation::RunPass => run_checked_pass(simulation),
            Operation::Restart => simulation.restart_job(),
        }
    }
}

fn run_checked_pass(simulation: &mut Simulation) {
    simulation.run_pass();
    assert_eq!(simulation.topic, simulation.redis);
    assert_eq!(simulation.ledger.row_count(), simulation.redis.len() as u64);
}

/// Swaps the Redis types of the two tables in `operation`: it keeps the row IDs, but moves them to the other table.
fn swap_tables(mut operation: Operation) -> Operation {
    if let Operation::WriteRow { row_id: RowId { key, .. }, .. }
    | Operation::DeleteRow(RowId { key, .. })
    | Operation::DeleteKey(key)
    | Operation::ReadKey(key, _) = &mut operation
    {
        key.table_index = 1 - key.table_index;
    }
    operation
}

proptest! {
    #![proptest_config(build_proptest_config(20))]

    #[test]
    fn after_any_writes_reads_and_restarts_a_pass_makes_the_topic_equal_to_redis_without_duplicates(
        operations in vec(generate_operation(), 4000..4200),
        max_bytes in prop_oneof![Just(usize::MAX), 100_usize..1000],
    ) {
        let mut simulation = Simulation::new();
        simulation.max_bytes = max_bytes;
        apply_operations(&mut simulation, operations);
    }

    #[test]
    fn the_changelog_stays_valid_when_empty_tables_change_their_types_and_keep_their_ids(
        phases in vec(vec(generate_operation(), 0..300), 4),
    ) {
        let mut simulation = Simulation::new();
        for (phase_index, mut operations) in phases.into_iter().enumerate() {
            if phase_index % 2 == 1 {
                operations = operations.into_iter().map(swap_tables).collect();
            }
            apply_operations(&mut simulation, operations);
            simulation.restart_job();
            simulation.redis.clear();
            run_checked_pass(&mut simulation);
            simulation.restart_job();
        }
    }
}
