use std::ops::RangeInclusive;

use super::{INCREMENTAL, STRINGS, TestPipeline};
use crate::engine::mass_delete::{check_mass_delete, defer_deletes, release_deletes, update_node_status};
use crate::error::Result;
use crate::ledger::manifest::NodeDataset;
use crate::ledger::{NodeStatus, ProcessHistory, ReplicationPosition};
use crate::slots::{SlotSet, compute_slot};

const LAST_PASS_AT: u64 = 1000;
const ALL_SLOTS: RangeInclusive<u16> = 0..=16383;

/// Returns a primary that was running before the last pass. All its IDs are `id`.
fn create_node(id: u64, slots: RangeInclusive<u16>) -> NodeDataset {
    let status = NodeStatus {
        read_at: LAST_PASS_AT,
        node_id: id,
        primary_term_id: Some(id),
        replication: ReplicationPosition { id, offset: 500 },
        ..NodeStatus::default()
    };
    NodeDataset {
        node: format!("redis:{id}"),
        slots: SlotSet::from_iter([slots]),
        dataset_id: Some(id),
        status: Some(status),
    }
}

fn edit_status(mut node: NodeDataset, edit: impl FnOnce(&mut NodeStatus)) -> NodeDataset {
    edit(node.status.as_mut().unwrap());
    node
}

/// Returns a new process of `node`.
fn restart_node(node: &NodeDataset, process: ProcessHistory) -> NodeDataset {
    edit_status(NodeDataset { dataset_id: Some(99), ..node.clone() }, |status| {
        status.primary_term_id = Some(99);
        status.replication.id = 99;
        status.process = ProcessHistory { started_at: LAST_PASS_AT + 1, ..process };
    })
}

fn create_empty_restart() -> [NodeDataset; 1] {
    [restart_node(&create_node(1, ALL_SLOTS), ProcessHistory::default())]
}

/// A pipeline that has sent the keys `user:0` and so on, and the nodes that it has connected to since.
struct Scenario {
    test: TestPipeline,
    current: Vec<NodeDataset>,
}

impl Scenario {
    fn new(key_count: usize, stored: &[NodeDataset], current: &[NodeDataset]) -> Self {
        Self::with_table(STRINGS, &["1"], key_count, stored, current)
    }

    fn with_table(
        table: &str,
        values: &[&str],
        key_count: usize,
        stored: &[NodeDataset],
        current: &[NodeDataset],
    ) -> Self {
        let mut test = TestPipeline::new(INCREMENTAL, table);
        defer_deletes(test.get_split(), stored);
        for index in 0..key_count {
            test.process_key(&format!("user:{index}"), values).unwrap();
        }
        defer_deletes(test.get_split(), current);
        Self { test, current: current.to_vec() }
    }

    /// Returns the number of tombstones that are sent immediately.
    fn delete_keys(&mut self, indexes: impl IntoIterator<Item = usize>) -> usize {
        indexes.into_iter().map(|index| self.test.process_key(&format!("user:{index}"), &[]).unwrap().len()).sum()
    }

    fn check_slots(&self, owned_slots: &SlotSet, allows_mass_delete: bool) -> Result<Vec<String>> {
        let TestPipeline { assignment, pipeline, .. } = &self.test;
        check_mass_delete(&assignment.splits, owned_slots, pipeline, &self.current, allows_mass_delete)
    }

    fn delete_and_check(mut self, indexes: impl IntoIterator<Item = usize>) -> Result<Vec<String>> {
        self.delete_keys(indexes);
        self.check_slots(&SlotSet::all(), false)
    }
}

/// Returns the scenario in which a single server has restarted empty.
fn restart_empty(key_count: usize) -> Scenario {
    Scenario::new(key_count, &[create_node(1, ALL_SLOTS)], &create_empty_restart())
}

/// Returns the indexes of those of `key_count` keys that are in `slots`.
fn list_keys_in(slots: RangeInclusive<u16>, key_count: usize) -> Vec<usize> {
    (0..key_count).filter(|index| slots.contains(&compute_slot(format!("user:{index}").as_bytes()))).collect()
}

#[test]
fn deletes_in_the_same_dataset_are_sent_immediately() {
    let nodes = [create_node(1, ALL_SLOTS)];
    let mut scenario = Scenario::new(200, &nodes, &nodes);
    assert_eq!(scenario.delete_keys(0..200), 200);
    assert!(scenario.delete_and_check([]).unwrap().is_empty());
}

#[test]
fn deletes_in_a_changed_or_unknown_dataset_are_sent_when_they_are_released() {
    let unknown = [NodeDataset { dataset_id: None, status: None, ..create_node(1, ALL_SLOTS) }];
    for current in [create_empty_restart(), unknown] {
        let mut scenario = Scenario::new(10, &[create_node(1, ALL_SLOTS)], &current);
        assert_eq!(scenario.delete_keys(0..3), 0);
        release_deletes(scenario.test.get_split(), &current);
        assert_eq!(scenario.test.drain_records().len(), 3);
        assert_eq!(scenario.test.get_split().manifest.datasets, current);
    }
}

#[test]
fn a_deferred_delete_is_cancelled_if_the_row_is_restored() {
    let mut scenario = restart_empty(1);
    scenario.delete_keys([0]);
    scenario.test.assert_sends("user:0", &["1"], &[]);
    release_deletes(scenario.test.get_split(), &scenario.current);
    assert!(scenario.test.drain_records().is_empty());
}

#[test]
fn a_slot_stays_guarded_if_the_stored_node_returns_before_a_pass_is_complete() {
    let mut scenario = restart_empty(1);
    defer_deletes(scenario.test.get_split(), &[create_node(1, ALL_SLOTS)]);
    assert_eq!(scenario.delete_keys([0]), 0);
}

#[test]
fn a_mass_delete_is_more_than_half_of_the_rows_and_at_least_100_of_a_table_or_10_of_the_job() {
    for (row_count, missing_count, expected_subject) in [
        (9, 9, None),
        (20, 10, None),
        (19, 10, Some("the job")),
        (99, 99, Some("the job")),
        (200, 100, None),
        (199, 100, Some("the table")),
    ] {
        let result = restart_empty(row_count).delete_and_check(0..missing_count);
        assert_eq!(result.is_err(), expected_subject.is_some(), "{missing_count} of {row_count} rows");
        if let (Err(error), Some(subject)) = (result, expected_subject) {
            let expected = format!("lacks {missing_count} of the {row_count} rows of {subject}");
            assert!(error.to_string().contains(&expected), "{error}");
        }
    }
}

#[test]
fn an_instance_that_lost_all_its_rows_applies_its_share_of_the_threshold() {
    let half_of_the_slots = SlotSet::from(vec![(0, 8191)]);
    for (row_count, missing_count, is_mass_delete) in [(5, 5, true), (4, 4, false), (6, 5, false)] {
        let mut scenario = restart_empty(row_count);
        scenario.delete_keys(0..missing_count);
        let result = scenario.check_slots(&half_of_the_slots, false);
        assert_eq!(result.is_err(), is_mass_delete, "{missing_count} of {row_count} rows");
    }
}

#[test]
fn an_allowed_mass_delete_is_reported() {
    let stored = [create_node(1, ALL_SLOTS)];
    for (option, has_flag) in [("allow", false), ("stop", true)] {
        let table = format!("{STRINGS}, mass_delete = {option}");
        let mut scenario = Scenario::with_table(&table, &["1"], 200, &stored, &create_empty_restart());
        scenario.delete_keys(0..200);
        let [message] = scenario.check_slots(&SlotSet::all(), has_flag).unwrap().try_into().unwrap();
        assert!(message.contains("deleting 200 of the 200 rows of the table"), "{message}");
    }
}

#[test]
fn rows_without_a_stored_dataset_or_status_are_guarded() {
    let format_1 = NodeDataset { status: None, ..create_node(1, ALL_SLOTS) };
    for stored in [&[][..], &[format_1]] {
        assert!(Scenario::new(20, stored, &create_empty_restart()).delete_and_check(0..20).is_err());
    }
}

#[test]
fn a_new_replication_id_is_not_a_replacement_unless_the_server_has_been_a_replica() {
    let stored = [create_node(1, ALL_SLOTS)];
    let check = |edit: fn(&mut NodeStatus)| {
        let current = edit_status(NodeDataset { dataset_id: Some(2), ..stored[0].clone() }, |status| {
            status.replication.id = 2;
            edit(status);
        });
        Scenario::new(20, &stored, &[current]).delete_and_check(0..20)
    };
    assert!(check(|_| {}).unwrap().is_empty());
    assert!(check(|status| status.primary_term_id = None).is_err());
    assert!(check(|status| status.primary_term_id = Some(2)).is_err());
    assert!(check(|status| status.process.previous_replication = Some(ReplicationPosition::default())).is_err());
}

#[test]
fn a_promoted_replica_is_trusted_only_if_it_has_reached_the_last_observed_offset() {
    let primary = create_node(1, ALL_SLOTS);
    for (id, offset, has_replicated, is_trusted) in
        [(1, 600, true, true), (1, 599, true, false), (3, 600, true, false), (1, 600, false, false)]
    {
        let replica = edit_status(create_node(2, ALL_SLOTS), |status| {
            status.process.previous_replication = Some(ReplicationPosition { id, offset });
            status.process.has_replicated = has_replicated;
        });
        let mut scenario = Scenario::new(20, std::slice::from_ref(&primary), &[replica]);
        let observed = edit_status(primary.clone(), |status| status.replication.offset = 600);
        update_node_status(scenario.test.get_split(), &observed);
        let message_count = scenario.delete_and_check(0..20).ok().map(|messages| messages.len());
        assert_eq!(message_count, is_trusted.then_some(1), "{id} {offset} {has_replicated}");
    }
}

#[test]
fn a_new_status_alone_causes_no_commit() {
    let nodes = [create_node(1, ALL_SLOTS)];
    let mut scenario = Scenario::new(1, &nodes, &nodes);
    let split = scenario.test.get_split();
    split.is_modified = false;
    release_deletes(split, &[edit_status(create_node(1, ALL_SLOTS), |status| status.read_at += 1)]);
    assert!(!split.is_modified);
    release_deletes(split, &create_empty_restart());
    assert!(split.is_modified);
}

/// Returns three shards. The second owns the slots 5000 to 9999.
fn create_shards() -> [NodeDataset; 3] {
    [create_node(1, 0..=4999), create_node(2, 5000..=9999), create_node(3, 10000..=16383)]
}

#[test]
fn a_lost_shard_is_judged_by_its_own_slots_whatever_the_counters_of_their_new_owners() {
    let survivors = [create_node(1, 0..=7499), create_node(3, 7500..=16383)].map(|node| {
        edit_status(node, |status| {
            status.import_command_count = 1000;
            status.process = ProcessHistory { rdb_key_count: 1000, expired_key_count: 1000, ..status.process };
        })
    });
    let lost_keys = list_keys_in(5000..=9999, 60);
    let error = Scenario::new(60, &create_shards(), &survivors).delete_and_check(lost_keys.clone()).unwrap_err();
    let expected = format!("lacks {0} of the {0} rows of the job in the slots 5000-9999", lost_keys.len());
    assert!(error.to_string().starts_with("Redis at redis:2 ") && error.to_string().contains(&expected), "{error}");
}

#[test]
fn migrated_slots_are_trusted_if_their_new_owner_has_imported_keys_and_has_not_restarted() {
    let set_imports = |node| edit_status(node, |status| status.import_command_count = 1);
    let has_joined = ProcessHistory { has_joined_cluster: true, ..ProcessHistory::default() };
    let known_node = create_node(3, 6000..=16383);
    let new_node = create_node(4, 6000..=9999);
    for (case_index, (new_owner, is_trusted)) in [
        (set_imports(known_node.clone()), true),
        (known_node.clone(), false),
        (set_imports(restart_node(&known_node, has_joined)), false),
        (set_imports(new_node.clone()), true),
        (set_imports(restart_node(&new_node, has_joined)), true),
        (set_imports(restart_node(&new_node, ProcessHistory::default())), false),
    ]
    .into_iter()
    .enumerate()
    {
        let current = [create_node(1, 0..=4999), create_node(2, 5000..=5999), new_owner];
        let result = Scenario::new(100, &create_shards(), &current).delete_and_check(list_keys_in(6000..=9999, 100));
        assert_eq!(result.is_ok(), is_trusted, "case {case_index}");
    }
}

#[test]
fn the_small_losses_of_several_shards_add_up() {
    let restarted = create_shards().map(|node| restart_node(&node, ProcessHistory::default()));
    assert!(Scenario::new(12, &create_shards(), &restarted).delete_and_check(0..12).is_err());
}

/// Returns a server that has 300 keys with a TTL, and that server after a restart with `key_count` keys.
fn restart_sessions(key_count: u64, process: ProcessHistory) -> ([NodeDataset; 1], [NodeDataset; 1]) {
    let stored = edit_status(create_node(1, ALL_SLOTS), |status| status.key_count = 300);
    let current = edit_status(restart_node(&stored, process), |status| status.key_count = key_count);
    ([stored], [current])
}

#[test]
fn expired_and_evicted_keys_are_discounted_up_to_the_number_of_loaded_keys() {
    let expired = ProcessHistory { expired_key_count: 200, rdb_key_count: 300, ..ProcessHistory::default() };
    for (process, is_discounted) in [
        (expired, true),
        (ProcessHistory { expired_key_count: 0, evicted_key_count: 200, ..expired }, true),
        (ProcessHistory { rdb_key_count: 0, has_loaded_aof: true, ..expired }, true),
        (ProcessHistory { expired_key_count: 50, ..expired }, true),
        (ProcessHistory { expired_key_count: 49, ..expired }, false),
        (ProcessHistory { rdb_key_count: 49, ..expired }, false),
        (ProcessHistory { rdb_key_count: 0, ..expired }, false),
        (ProcessHistory { has_replicated: true, ..expired }, false),
    ] {
        let (stored, current) = restart_sessions(100, process);
        let result = Scenario::new(300, &stored, &current).delete_and_check(0..200);
        assert_eq!(result.is_ok(), is_discounted, "{process:?}");
    }
}

#[test]
fn the_counters_of_an_older_process_or_of_another_node_are_not_discounted() {
    let process = ProcessHistory { expired_key_count: 200, rdb_key_count: 300, ..ProcessHistory::default() };
    let edits: [fn(&mut NodeStatus); 2] =
        [|status| status.process.started_at = LAST_PASS_AT - 1, |status| status.node_id = 2];
    for edit in edits {
        let (stored, [current]) = restart_sessions(100, process);
        assert!(Scenario::new(300, &stored, &[edit_status(current, edit)]).delete_and_check(0..200).is_err());
    }
}

#[test]
fn keys_that_had_no_ttl_are_discounted_only_if_the_key_counts_add_up_and_rows_remain() {
    for (remaining_count, expired_key_count, is_discounted) in [(100, 200, true), (100, 1000, false), (0, 300, false)] {
        let process = ProcessHistory { expired_key_count, rdb_key_count: 2000, ..ProcessHistory::default() };
        let ([stored], [current]) = restart_sessions(remaining_count, process);
        let [stored, current] =
            [stored, current].map(|node| edit_status(node, |status| status.persistent_key_count = status.key_count));
        let result = Scenario::new(300, &[stored], &[current]).delete_and_check(remaining_count as usize..300);
        assert_eq!(result.is_ok(), is_discounted, "{remaining_count} remaining, {expired_key_count} expired");
    }
}

#[test]
fn the_expiry_of_every_row_is_discounted_only_if_the_key_counts_add_up() {
    for (expired_key_count, is_discounted) in [(300, true), (1000, false)] {
        let process = ProcessHistory { expired_key_count, has_loaded_aof: true, ..ProcessHistory::default() };
        let (stored, current) = restart_sessions(0, process);
        assert_eq!(Scenario::new(300, &stored, &current).delete_and_check(0..300).is_ok(), is_discounted);
    }
}

#[test]
fn an_expired_collection_discounts_all_its_rows() {
    let sets = r#"keys = "user:*", data_type = set, schema.fields { id = int }"#;
    for (expired_key_count, is_discounted) in [(20, true), (4, false)] {
        let process = ProcessHistory { expired_key_count, rdb_key_count: 300, ..ProcessHistory::default() };
        let (stored, current) = restart_sessions(10, process);
        let result =
            Scenario::with_table(sets, &["1", "2", "3", "4", "5"], 30, &stored, &current).delete_and_check(0..20);
        assert_eq!(result.is_ok(), is_discounted, "{expired_key_count} expired");
    }
}
