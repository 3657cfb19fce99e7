//! Changes of `splits` and `transaction_prefix`.

use serde_json::json;

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, STRINGS, Scenario, Writes};
use crate::support::{Keyferry, Table};

for_each_mode!(changing_the_splits_sends_only_the_changes, changing_the_transaction_prefix_sends_only_the_changes);

fn changing_the_splits_sends_only_the_changes(mode: Mode) {
    let scenario = Scenario::new(mode, &[Table::Strings, Table::Sets, Table::Streams]).complete_first_run();

    // The last edit returns to state partitions that have been unused since the first edit.
    let edits = [json!(4), json!(2), json!(["0-999", "1000-16383"]), json!(4)];
    for (index, splits) in edits.into_iter().enumerate() {
        scenario.redis.run_command(&format!("DEL string:{index} set:{index}"));
        scenario.redis.run_command(&format!("XADD stream:{index} * n 1000"));
        scenario.assert_run_writes(&scenario.job.clone().with_source_option("splits", splits), Writes::new(1, 4));
    }

    scenario.assert_in_sync(&scenario.job.clone().with_source_option("splits", 4));
}

#[test]
fn a_split_that_returns_does_not_use_its_outdated_ledger() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS)
        .configure_job(|job| job.with_source_option("splits", 4))
        .complete_first_run();
    let keys: Vec<_> = (0..20).map(|id| format!("string:{id}")).collect();
    scenario.redis.run_command(&format!("DEL {}", keys.join(" ")));
    scenario.assert_run_writes(&scenario.job.clone().with_source_option("splits", 1), Writes::new(0, keys.len()));

    for (id, key) in keys.iter().enumerate() {
        scenario.redis.run_command(&format!("SET {key} {id}"));
    }
    scenario.assert_run_writes(&scenario.job, Writes::new(keys.len(), 0));

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn batch_instances_rebuild_their_new_splits_separately() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Streams]).complete_first_run();
    let edited_job = scenario.job.clone().with_source_option("splits", 3);
    for id in 0..10 {
        scenario.run_redis_commands(&[&format!("DEL string:{id}"), &format!("XADD stream:{id} * n 1000")]);
    }

    let ((), writes) = scenario.measure_writes(|| {
        edited_job.run(&["--splits", "2"]).assert_exit_code(0);
        for outcome in ["0", "1"].map(|split| edited_job.start(&["--splits", split])).map(Keyferry::wait_for_exit) {
            outcome.assert_exit_code(0);
        }
    });

    assert_eq!(writes, Writes::new(10, 10));
    scenario.assert_in_sync(&edited_job);
}

#[test]
fn the_open_transaction_of_a_removed_split_is_aborted_and_its_rows_are_sent() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS)
        .configure_job(|job| job.with_source_option("splits", 4))
        .complete_first_run();
    scenario.increment_all_strings();
    let edited_job = scenario.job.clone().with_source_option("splits", 2);

    let crash_and_finish = || {
        scenario.job.with_failpoints("crash-before-commit=1").run(&["--splits", "3"]).assert_crashed();
        edited_job.run(&[])
    };
    scenario.assert_command(crash_and_finish, 0, Writes::new(KEY_COUNT, 0));

    scenario.assert_in_sync(&edited_job);
}

fn changing_the_transaction_prefix_sends_only_the_changes(mode: Mode) {
    let scenario = Scenario::new(mode, &[Table::Strings, Table::Streams]).complete_first_run();
    scenario.run_redis_commands(&["DEL string:1", "XADD stream:1 * n 1000"]);

    let edited_job = scenario.job.clone().with_sink_option("transaction_prefix", format!("new.{}", scenario.job.name));
    scenario.assert_run_writes(&edited_job, Writes::new(1, 1));

    scenario.assert_in_sync(&edited_job);
}

#[test]
fn a_suspended_run_with_the_previous_transaction_prefix_cannot_write_after_a_takeover() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS);
    let edited_job = scenario.job.clone().with_sink_option("transaction_prefix", format!("new.{}", scenario.job.name));
    let previous_process = scenario.job.clone().with_rate_limit(40).start_until_committed(&[], 1);
    previous_process.suspend();

    edited_job.run(&[]).assert_exit_code(0);
    previous_process.resume();

    previous_process.wait_for_exit().assert_exit_code(1);
    scenario.assert_in_sync(&edited_job);
}
