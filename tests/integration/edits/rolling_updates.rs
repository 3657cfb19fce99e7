//! Streaming instances with different versions of one job file.

use serde_json::json;

use super::scenario::{KEY_COUNT, Mode, STRINGS, Scenario, Writes, with_pattern};
use crate::support::{Deployment, Job, Keyferry, Table};

const SUPERSEDED_ERROR: &str = "has been superseded";

/// Returns a scenario whose job sends a column that [`remove_column`] removes.
fn create_two_column_scenario(split_count: usize) -> Scenario {
    Scenario::new(Mode::Streaming, &[Table::Hashes]).configure_job(|job| {
        job.with_table_option("schema", json!({ "fields": { "n": "bigint", "undeclared": "string" } }))
            .with_source_option("splits", split_count)
    })
}

fn remove_column(job: &Job) -> Job {
    job.clone().with_tables(&[Table::Hashes])
}

#[track_caller]
fn assert_is_superseded(process: Keyferry) {
    process.wait_for_exit().assert_exit_code(1).assert_stderr_contains(SUPERSEDED_ERROR);
}

/// Stops an instance that may already have exited because it was superseded.
#[track_caller]
fn stop_previous_instance(process: Keyferry) {
    let outcome = process.stop();
    if !outcome.status.success() {
        outcome.assert_exit_code(1).assert_stderr_contains(SUPERSEDED_ERROR);
    }
}

/// Starts `job` while the strings keep changing, and returns once the instance has caught up.
fn start_under_load(scenario: &Scenario, job: &Job) -> Keyferry {
    let process = job.start(&[]);
    process.wait_until("the new instance has caught up", || {
        scenario.increment_all_strings();
        process.read_stderr().contains("caught up")
    });
    process
}

/// Asserts that an instance of `new_job` makes the running instance of `previous_job` exit, and that their overlap
/// causes no duplicates.
#[track_caller]
fn assert_update_replaces_instance(scenario: &Scenario, previous_job: &Job, new_job: &Job) {
    let previous_process = previous_job.start_until_caught_up();
    let new_process = start_under_load(scenario, new_job);
    assert_is_superseded(previous_process);

    scenario.redis.run_command("DEL string:1");
    new_job.assert_converges(&scenario.redis);
    assert_is_superseded(previous_job.start(&[]));
    scenario.increment_all_strings();
    new_job.assert_converges(&scenario.redis);
    new_process.stop().assert_exit_code(0);
}

#[test]
fn an_added_table_is_completed_when_the_previous_instance_stops_and_a_restart_of_that_instance_fails() {
    let scenario = Scenario::new(Mode::Streaming, &[Table::Strings, Table::Streams])
        .configure_job(|job| job.with_source_option("splits", 4));
    let previous_job = scenario.job.clone().with_tables(STRINGS);
    let previous_process = previous_job.start_until_caught_up();

    let new_process = start_under_load(&scenario, &scenario.job);
    scenario.redis.run_command("DEL string:1");
    stop_previous_instance(previous_process);
    scenario.job.assert_converges(&scenario.redis);

    assert_is_superseded(previous_job.start(&[]));
    scenario.increment_all_strings();
    scenario.job.assert_converges(&scenario.redis);
    new_process.stop().assert_exit_code(0);
}

#[test]
fn an_update_that_changes_the_splits_replaces_the_previous_instance() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS);
    let with_splits = |split_count| scenario.job.clone().with_source_option("splits", split_count);

    assert_update_replaces_instance(&scenario, &with_splits(4), &with_splits(2));
}

#[test]
fn an_update_that_adds_a_sink_replaces_the_previous_instance() {
    let scenario = Scenario::new(Mode::Streaming, &[Table::Strings, Table::Streams]);
    let job = &scenario.job;
    let two_sink_job = job.clone().with_pipeline(&job.clone().with_topic_prefix(&job.get_topic("copy")));

    assert_update_replaces_instance(&scenario, job, &two_sink_job);
}

#[test]
fn an_update_that_removes_a_sink_replaces_the_previous_instance() {
    let scenario = Scenario::new(Mode::Streaming, &[Table::Strings, Table::Streams]);
    let job = &scenario.job;
    let two_sink_job = job.clone().with_topic_prefix(&job.get_topic("copy")).with_pipeline(job);

    assert_update_replaces_instance(&scenario, &two_sink_job, job);
}

#[test]
fn an_instance_with_the_previous_job_file_exits_instead_of_taking_a_split_from_a_newer_one() {
    // Each of three instances has two splits, so both remaining instances gain one when the third stops.
    let scenario = create_two_column_scenario(6);
    let new_job = remove_column(&scenario.job);
    let previous_process = scenario.job.start_until_caught_up();
    let [stopped_process, _new_process] = [new_job.start_until_caught_up(), new_job.start_until_caught_up()];

    stopped_process.stop().assert_exit_code(0);

    assert_is_superseded(previous_process);
    new_job.assert_converges(&scenario.redis);
    scenario.redis.run_command("DEL hash:1");
    new_job.assert_converges(&scenario.redis);
    assert_eq!(scenario.count_writes(), Writes::new(2 * KEY_COUNT, 1));
}

#[test]
fn a_job_with_one_split_is_updated_by_starting_the_new_instance_first() {
    let scenario = create_two_column_scenario(1);
    let new_job = remove_column(&scenario.job);
    let previous_process = scenario.job.start_until_caught_up();

    let new_process = new_job.start(&[]);
    new_process.wait_for_log("standing by");

    stop_previous_instance(previous_process);

    new_job.assert_converges(&scenario.redis);
    assert_eq!(scenario.count_writes(), Writes::new(2 * KEY_COUNT, 0));
}

#[test]
fn allow_rollback_makes_the_previous_job_file_replace_a_running_newer_one() {
    let scenario = create_two_column_scenario(2).complete_first_run();
    let new_job = remove_column(&scenario.job);
    let new_process = new_job.start_until_caught_up();

    let rollback_process = scenario.job.start(&["--allow-rollback"]);
    rollback_process.wait_for_log("caught up");
    stop_previous_instance(new_process);
    assert_is_superseded(new_job.start(&[]));
    rollback_process.wait_until("every row is sent again", || scenario.count_writes().row_count >= 3 * KEY_COUNT);
    // A second instance of the restored job file needs no flag.
    scenario.job.start_until_caught_up().stop().assert_exit_code(0);
    rollback_process.stop().assert_exit_code(0);
    assert_eq!(scenario.count_writes(), Writes::new(3 * KEY_COUNT, 0));
    scenario.assert_equals_first_run(&scenario.job, "hash");
}

#[test]
fn an_earlier_job_file_starts_without_a_flag_once_the_newer_instance_has_stopped_or_been_killed() {
    let scenario = create_two_column_scenario(2).complete_first_run();
    let new_job = remove_column(&scenario.job);

    scenario.assert_run_writes(&new_job, Writes::new(KEY_COUNT, 0));
    scenario.assert_run_writes(&scenario.job, Writes::new(KEY_COUNT, 0));
    new_job.start_until_caught_up().kill();
    scenario.assert_run_writes(&scenario.job, Writes::new(KEY_COUNT, 0));

    scenario.assert_equals_first_run(&scenario.job, "hash");
}

#[test]
fn instances_whose_job_files_differ_only_in_tuning_options_run_together() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS).configure_job(|job| job.with_source_option("splits", 2));
    let tuned_job =
        scenario.job.clone().with_env_option("checkpoint.interval", 200).with_table_option("batch_size", 50);
    let processes = [scenario.job.start_until_caught_up(), tuned_job.start_until_caught_up()];

    scenario.redis.populate_table(Table::Strings, 2 * KEY_COUNT as u64);

    scenario.job.assert_converges(&scenario.redis);
    for process in processes {
        process.stop().assert_exit_code(0);
    }
}

#[test]
fn an_update_that_is_refused_does_not_stop_the_running_instance() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS).configure_job(|job| job.with_source_option("splits", 2));
    let process = scenario.job.start_until_caught_up();

    scenario.assert_run_is_refused(&with_pattern(&scenario.job, "string:??*"), "keyferry repair");

    scenario.increment_all_strings();
    scenario.job.assert_converges(&scenario.redis);
    process.stop().assert_exit_code(0);
}
