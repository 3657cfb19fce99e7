//! A job whose state topic has been deleted, and which therefore has only its data topics.

use serde_json::json;

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, REBUILD_LOG, STRINGS, Scenario, Writes};
use crate::support::{Deployment, Table, get_live_records, wait_until};

for_each_mode!(every_table_type_gets_only_its_changes);

fn every_table_type_gets_only_its_changes(mode: Mode) {
    let scenario = Scenario::new(mode, &Table::ALL);
    scenario.redis.run_command("RPUSH list:1 2 2");
    let scenario = scenario.complete_first_run();
    scenario.job.delete_state_topics();
    scenario.redis.run_commands(&Table::UPSERT.map(|table| format!("DEL {}", table.format_key(0))));
    scenario.run_redis_commands(&["HDEL entries:1 0", "RPOP list:1", "SREM set:1 0", "ZREM zset:1 0"]);
    scenario.run_redis_commands(&["INCR string:2", "HSET hash:2 n 1000", "HSET entries:2 0 1000", "RPUSH list:2 0"]);
    scenario.run_redis_commands(&["SADD set:2 1000", "ZADD zset:2 1000 0", "XADD stream:2 * n 1000"]);

    scenario.assert_run_writes(&scenario.job, Writes::new(7, 14 + 4)).assert_stderr_contains(REBUILD_LOG);

    scenario.assert_in_sync(&scenario.job);
}

/// Returns members that a composite key replaces with a hash, or must escape.
fn list_unusual_members() -> [Vec<u8>; 5] {
    [
        b"\xff\xfe".into(),
        "x".repeat(129).into(),
        "y".repeat(5_000).into(),
        format!("xxh3:{}", "0".repeat(32)).into(),
        "\"\\\n\0\u{e9}".into(),
    ]
}

#[test]
fn hashed_keys_and_members_get_only_their_changes() {
    assert_hashed_rows_get_only_their_changes(1);
}

#[test]
fn hashed_keys_and_members_get_only_their_changes_with_several_splits() {
    assert_hashed_rows_get_only_their_changes(3);
}

fn assert_hashed_rows_get_only_their_changes(split_count: usize) {
    const SET_KEYS: [&[u8]; 4] = [b"set:plain", b"set:\xff1", b"set:\xff2", b"set:\xff3"];
    let scenario = Scenario::new(Mode::Incremental, &[]).configure_job(|job| {
        let build_config = |name: &str| {
            json!({ "keys": format!("{name}:*"), "data_type": name, "format": "text", "single_field_name": "data",
                    "schema": { "fields": { "data": "bytes" } } })
        };
        let job = job.with_source_option("splits", split_count);
        ["string", "set", "list"].into_iter().fold(job, |job, name| job.with_table_config(build_config(name)))
    });
    let Scenario { redis, job } = &scenario;
    let members = list_unusual_members();
    for member in &members {
        for key in SET_KEYS {
            redis.run_args(&[b"SADD", key, member]);
        }
        redis.run_args(&[&b"RPUSH"[..], b"list:\xff", member, member]);
        redis.run_args(&[&b"SET"[..], &[b"string:", &member[..]].concat(), b"1"]);
    }
    scenario.assert_run_writes(job, Writes::new(7 * members.len(), 0));

    job.delete_state_topics();
    redis.run_args(&[b"DEL", SET_KEYS[1], b"string:\xff\xfe"]);
    redis.run_args(&[b"SREM", SET_KEYS[0], &members[0], &members[1]]);
    redis.run_args(&[b"SREM", SET_KEYS[2], &members[2]]);
    redis.run_args(&[&b"LREM"[..], b"list:\xff", b"1", &members[0]]);
    scenario.assert_run_writes(job, Writes::new(0, members.len() + 1 + 2 + 1 + 1));

    // The rebuilt ledger must yield the same record keys for later tombstones.
    redis.run_args(&[b"DEL", SET_KEYS[3]]);
    redis.run_args(&[b"SREM", SET_KEYS[0], &members[2], &members[3], &members[4]]);
    scenario.assert_run_writes(job, Writes::new(0, members.len() + 3));
    for table_name in ["string", "set", "list"] {
        scenario.assert_equals_first_run(job, table_name);
    }
}

#[test]
fn a_streaming_job_forwards_the_delete_of_a_hashed_key_from_a_rebuilt_ledger() {
    let scenario = Scenario::new(Mode::Streaming, &[Table::Sets]);
    scenario.redis.run_args(&[&b"SADD"[..], b"set:\xff", b"1", b"2"]);
    let scenario = scenario.complete_first_run();
    scenario.job.delete_state_topics();
    let _process = scenario.job.start_until_caught_up();

    scenario.redis.run_args(&[&b"DEL"[..], b"set:\xff"]);

    wait_until("both members have a tombstone", || scenario.count_writes().tombstone_count == 2);
    assert_eq!(scenario.count_writes().row_count, 3 * KEY_COUNT + 2);
    scenario.job.audit_topics(&scenario.redis).assert_clean();
}

#[test]
fn kv_hashes_get_only_their_changes_in_both_inferred_modes() {
    for table in [Table::Hashes, Table::Entries] {
        let scenario = Scenario::new(Mode::Incremental, &[table])
            .configure_job(|job| job.with_table_option("hash_key_parse_mode", "kv"))
            .complete_first_run();
        let rows_per_key = if table == Table::Entries { 3 } else { 1 };

        scenario.job.delete_state_topics();
        scenario.redis.run_command(&format!("DEL {}", table.format_key(1)));
        scenario.assert_run_writes(&scenario.job, Writes::new(0, rows_per_key));

        scenario.assert_in_sync(&scenario.job);
    }
}

#[test]
fn the_rows_of_kv_hashes_are_tombstoned_when_no_hash_remains_to_infer_the_mode_from() {
    for table in [Table::Hashes, Table::Entries] {
        let scenario = Scenario::new(Mode::Incremental, &[])
            .configure_job(|job| job.with_tables(&[table]).with_table_option("hash_key_parse_mode", "kv"));
        scenario.redis.populate_table(table, 2);
        let scenario = scenario.complete_first_run();
        let row_count = scenario.count_writes().row_count;

        scenario.job.delete_state_topics();
        scenario.redis.run_command("FLUSHDB");
        scenario.assert_run_writes(&scenario.job, Writes::new(0, row_count));

        scenario.assert_in_sync(&scenario.job);
    }
}

#[test]
fn a_row_that_has_become_a_bad_row_keeps_its_last_valid_record_until_it_is_deleted() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS)
        .configure_job(|job| job.clone().with_sink_option("dead_letter_topic", format!("dead.{}", job.name)))
        .complete_first_run();
    scenario.redis.run_command("SET string:1 invalid");
    scenario.job.delete_state_topics();

    scenario.assert_command(|| scenario.job.run(&[]), 3, Writes::NONE);
    scenario.redis.run_command("DEL string:1");
    scenario.assert_run_writes(&scenario.job, Writes::new(0, 1));

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn the_records_of_an_aborted_transaction_do_not_count_as_sent() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    scenario.increment_all_strings();

    let crash_and_finish = || {
        scenario.job.with_failpoints("crash-before-commit=1").run(&[]).assert_crashed();
        scenario.job.delete_state_topics();
        scenario.job.run(&[])
    };
    scenario.assert_command(crash_and_finish, 0, Writes::new(KEY_COUNT, 0));

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn a_rebuild_that_crashes_at_any_early_commit_is_completed_by_the_next_run() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Streams]).complete_first_run();

    let failpoints = ["crash-before-commit=1", "crash-after-commit=1", "crash-before-commit=2", "crash-after-commit=2"];
    for (index, failpoint) in failpoints.into_iter().enumerate() {
        scenario.job.delete_state_topics();
        for id in 20 * index..20 * (index + 1) {
            scenario.run_redis_commands(&[&format!("DEL string:{id}"), &format!("XADD stream:{id} * n 1000")]);
        }
        let crash_and_finish = || {
            scenario.job.with_failpoints(failpoint).with_rate_limit(20).run(&[]).assert_crashed();
            scenario.job.run(&[])
        };
        scenario.assert_command(crash_and_finish, 0, Writes::new(20, 20));
    }

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn a_state_topic_that_is_deleted_while_a_streaming_job_runs_causes_no_resend() {
    let scenario = Scenario::new(Mode::Streaming, &[Table::Strings, Table::Streams]);
    let process = scenario.job.start_until_caught_up();

    process.suspend();
    scenario.job.delete_state_topics();
    scenario.run_redis_commands(&["DEL string:1", "XADD stream:1 * n 1000"]);
    process.resume();

    scenario.job.assert_converges(&scenario.redis);
    assert_eq!(scenario.count_writes(), Writes::new(2 * KEY_COUNT + 1, 1));
}

#[test]
fn a_rebuild_does_not_bypass_the_mass_delete_guard() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    scenario.redis.restart_empty();

    scenario.assert_run_is_refused(&scenario.job.clone().with_source_option("splits", 2), "--allow-mass-delete");
    scenario.job.delete_state_topics();
    scenario.assert_run_is_refused(&scenario.job, "--allow-mass-delete");

    scenario.assert_command(|| scenario.job.run(&["--allow-mass-delete"]), 0, Writes::new(0, KEY_COUNT));
    assert_eq!(get_live_records(&scenario.job.read_history(Table::Strings)).len(), 0);
}
