//! Restarts and edits that leave the stored ledger valid, so that the job must not read its topics.

use super::for_each_mode;
use super::scenario::{Mode, STRINGS, Scenario, Writes, assert_no_rebuild};
use crate::support::{Record, Table};

for_each_mode!(an_ordinary_restart_does_not_rebuild_the_ledger);

fn an_ordinary_restart_does_not_rebuild_the_ledger(mode: Mode) {
    let scenario = Scenario::new(mode, &[Table::Strings, Table::Streams])
        .configure_job(|job| job.with_source_option("splits", 3))
        .complete_first_run();

    // Each run writes to one split, so the records of the other splits follow a split's checkpoint.
    for id in 0..3 {
        scenario.run_redis_commands(&[&format!("DEL string:{id}"), &format!("XADD stream:{id} * n 1000")]);
        assert_no_rebuild(&scenario.assert_run_writes(&scenario.job, Writes::new(1, 1)));
    }

    scenario.redis.restart_with_data();
    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn a_restart_after_a_crash_does_not_rebuild_the_ledger() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();

    for failpoint in ["crash-before-commit=2", "crash-after-commit=2"] {
        scenario.increment_all_strings();
        scenario.job.with_failpoints(failpoint).with_rate_limit(100).run(&[]).assert_crashed();
        assert_no_rebuild(scenario.job.run(&[]).assert_exit_code(0));
    }

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn edits_that_cannot_affect_the_records_do_not_rebuild_the_ledger() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Hashes]).complete_first_run();
    let edited_job = (scenario.job.clone().with_tables(&[Table::Hashes, Table::Strings]))
        .with_table_option("batch_size", 50)
        .with_env_option("checkpoint.interval", 200)
        .with_sink_option("kafka.config", serde_json::json!({ "linger.ms": 1 }));

    scenario.assert_state_is_current(&edited_job);
    scenario
        .assert_state_is_current(&edited_job.with_env_option("snapshot", ()).with_env_option("job.mode", "STREAMING"));
}

#[test]
fn the_records_of_another_job_after_the_checkpoint_do_not_rebuild_the_ledger() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Hashes]).with_shared_topic();
    let string_job = scenario.job.clone().with_tables(STRINGS);
    let hash_job = scenario.job.clone_with_new_name().with_tables(&[Table::Hashes]);
    string_job.run(&[]).assert_exit_code(0);
    hash_job.run(&[]).assert_exit_code(0);
    scenario.redis.run_command("DEL hash:1");
    scenario.assert_run_writes(&hash_job, Writes::new(0, 1));

    scenario.assert_state_is_current(&string_job);
}

#[test]
fn an_open_transaction_of_another_writer_delays_only_a_run_whose_later_records_it_hides() {
    let scenario =
        Scenario::new(Mode::Incremental, STRINGS).configure_job(|job| job.with_sink_option("topic.partitions", 1));
    let scenario = scenario.complete_first_run();
    let (job, topic) = (&scenario.job, scenario.job.get_topic("string"));
    let owned_records = job.kafka.read_history(&topic).into_iter().take(2);
    let tombstones: Vec<_> = owned_records.map(|record| Record { value: None, ..record }).collect();
    let transaction = job.kafka.open_transaction(&format!("{}-other", job.name), &topic, &Record::new("other", "{}"));
    assert_no_rebuild(job.run(&[]).assert_exit_code(0));

    job.kafka.produce_records(&topic, &tombstones);
    let process = job.start(&[]);
    process.wait_for_log("a transaction is open");
    transaction.abort();

    assert_eq!(process.wait_for_exit().assert_exit_code(0).get_summary("string").sent_count, 2);
}
