//! Tables that forward no deletes: Redis streams, and tables with `deletes = ignore` or `partition_key_fields`.

use std::collections::HashMap;

use serde_json::json;

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, PARTITION_COUNT, STRINGS, Scenario, Writes};
use crate::support::{Job, Table};

for_each_mode!(a_redis_stream_continues_after_its_last_sent_entry_across_a_state_loss);

fn with_ignored_deletes(job: Job) -> Job {
    job.with_table_option("deletes", "ignore")
}

/// Returns a scenario with 3 hashes, two of which have the same `kind`, and with `kind` as the record key.
fn start_key_column_scenario() -> Scenario {
    let scenario = Scenario::new(Mode::Incremental, &[]).configure_job(|job| {
        let schema = json!({ "fields": { "kind": "string", "n": "int" } });
        job.with_table_config(json!({ "keys": "event:*", "data_type": "hash", "deletes": "ignore", "schema": schema }))
            .with_sink_option("partition_key_fields", ["kind"])
    });
    scenario.run_redis_commands(&["HSET event:1 kind a n 1", "HSET event:2 kind a n 2", "HSET event:3 kind b n 3"]);
    scenario.complete_first_run()
}

fn a_redis_stream_continues_after_its_last_sent_entry_across_a_state_loss(mode: Mode) {
    let scenario = Scenario::new(mode, &[]).configure_job(|job| job.with_tables(&[Table::Streams]));
    // The IDs cross a power of ten, so their text order differs from their numeric order.
    for name in ["unchanged", "appended", "trimmed", "recreated", "deleted"] {
        for id in 1..=12 {
            scenario.redis.run_command(&format!("XADD stream:{name} {id}-0 n {id}"));
        }
    }
    let scenario = scenario.complete_first_run();
    scenario.job.delete_state_topics();
    scenario.run_redis_commands(&[
        "XADD stream:appended 12-1 n 13",
        "XADD stream:trimmed MAXLEN 3 13-0 n 13",
        "DEL stream:recreated stream:deleted",
        "XADD stream:recreated 1-1 n 100",
        "XADD stream:new 1-0 n 1",
    ]);

    scenario.assert_run_writes(&scenario.job, Writes::new(4, 0));

    let audit = scenario.job.audit_topics(&scenario.redis);
    assert!(audit.lost.is_empty() && audit.duplicated.is_empty(), "{audit}");
    scenario.assert_state_is_current(&scenario.job);
}

#[test]
fn a_redis_stream_with_a_non_utf8_key_is_not_resent_after_a_state_loss() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Streams]);
    let append_entry = |scenario: &Scenario| scenario.redis.run_args(&[&b"XADD"[..], b"stream:\xff", b"*", b"n", b"1"]);
    append_entry(&scenario);
    let scenario = scenario.complete_first_run();
    scenario.job.delete_state_topics();
    append_entry(&scenario);

    scenario.assert_run_writes(&scenario.job, Writes::new(1, 0));

    scenario.assert_state_is_current(&scenario.job);
}

#[test]
fn a_changed_schema_does_not_resend_the_entries_of_a_redis_stream() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Streams]).complete_first_run();
    let edited_job = scenario.job.clone().with_table_option("read_key_enabled", true);
    scenario.redis.run_command("XADD stream:1 * n 1000");

    scenario.assert_run_writes(&edited_job, Writes::new(1, 0));

    scenario.assert_state_is_current(&edited_job);
}

#[test]
fn added_partitions_neither_move_nor_resend_append_only_rows() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Streams])
        .configure_job(with_ignored_deletes)
        .complete_first_run();
    let job = &scenario.job;
    for table_name in ["string", "stream"] {
        job.kafka.increase_partitions(&job.get_topic(table_name), PARTITION_COUNT + 2);
    }
    scenario.assert_run_writes(job, Writes::NONE);
    scenario.increment_all_strings();
    scenario.redis.run_command("XADD stream:1 * n 1000");
    scenario.assert_run_writes(job, Writes::new(KEY_COUNT + 1, 0));

    let mut partitions = HashMap::new();
    for record in job.read_history(Table::Strings) {
        assert_eq!(*partitions.entry(record.key).or_insert(record.partition), record.partition);
    }
    job.delete_state_topics();
    scenario.assert_run_writes(job, Writes::NONE);
    scenario.assert_in_sync(job);
}

#[test]
fn retention_does_not_cause_a_resend_of_append_only_rows() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Streams])
        .configure_job(with_ignored_deletes)
        .complete_first_run();
    for table_name in ["string", "stream"] {
        scenario.job.kafka.delete_records_before(&scenario.job.get_topic(table_name), 0, 20);
    }

    scenario.assert_run_writes(&scenario.job, Writes::NONE);
}

#[test]
fn a_table_that_ignores_deletes_gets_no_tombstone_and_no_resend_after_a_state_loss() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).configure_job(with_ignored_deletes).complete_first_run();
    scenario.job.delete_state_topics();
    scenario.run_redis_commands(&["DEL string:1", "SET string:2 1000"]);

    scenario.assert_run_writes(&scenario.job, Writes::new(1, 0));

    scenario.assert_repair_writes(&scenario.job, Writes::NONE);
    scenario.assert_state_is_current(&scenario.job);
}

#[test]
fn a_delete_that_was_ignored_is_forwarded_once_the_table_forwards_deletes() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    scenario.redis.run_command("DEL string:1");

    scenario.assert_run_writes(&with_ignored_deletes(scenario.job.clone()), Writes::NONE);
    scenario.assert_run_writes(&scenario.job, Writes::new(0, 1));

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn rows_that_share_a_record_key_are_not_resent_after_an_edit() {
    let scenario = start_key_column_scenario();
    // With this many rows, each split has several that are not the last of their record key.
    for id in 10..30 {
        scenario.redis.run_command(&format!("HSET event:{id} kind a n {id}"));
    }
    scenario.assert_run_writes(&scenario.job, Writes::new(20, 0));
    let edited_job = scenario.job.clone().with_source_option("splits", 2);
    scenario.run_redis_commands(&["HSET event:3 n 4", "HSET event:5 kind b n 5"]);

    scenario.assert_run_writes(&edited_job, Writes::new(2, 0));

    scenario.assert_state_is_current(&edited_job);
}

#[test]
fn of_the_rows_that_share_a_record_key_only_the_last_is_recognized_after_a_state_loss() {
    let scenario = start_key_column_scenario();
    scenario.job.delete_state_topics();

    scenario.assert_run_writes(&scenario.job, Writes::new(1, 0));

    scenario.assert_state_is_current(&scenario.job);
}

#[test]
fn changed_key_columns_replace_the_records_of_the_previous_record_keys() {
    let scenario = start_key_column_scenario();
    let edited_job = scenario.job.clone().with_sink_option("partition_key_fields", ["n"]);

    scenario.assert_run_writes(&edited_job, Writes::new(3, 2));

    scenario.assert_equals_first_run(&edited_job, "event");
}

#[test]
fn records_with_key_columns_are_tombstoned_when_their_table_starts_to_forward_deletes() {
    let scenario = start_key_column_scenario();
    let edited_job =
        scenario.job.clone().with_sink_option("partition_key_fields", ()).with_table_option("deletes", "forward");

    scenario.assert_run_writes(&edited_job, Writes::new(3, 2));

    scenario.assert_equals_first_run(&edited_job, "event");
}

#[test]
fn a_table_that_ignores_deletes_keeps_the_rows_of_its_earlier_redis_type() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).configure_job(with_ignored_deletes).complete_first_run();

    scenario.assert_run_writes(&scenario.job.clone().with_table_option("data_type", "set"), Writes::NONE);
}
