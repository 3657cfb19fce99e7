//! `reset` and `run --full`, which ask for every row to be sent again.

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, STRINGS, Scenario, Writes, with_pattern};
use crate::support::{Job, Table};

const TABLES: &[Table] = &[Table::Strings, Table::Hashes, Table::Streams];

for_each_mode!(
    the_run_after_a_reset_sends_every_row_once_and_still_finds_deletes,
    a_reset_of_one_table_resends_only_that_table,
    a_full_run_of_one_table_resends_only_that_table,
);

/// Asserts that the topics equal Redis and repeat exactly `repeat_count` records, and that the resend is over.
#[track_caller]
fn assert_resent(scenario: &Scenario, job: &Job, repeat_count: usize) {
    let audit = job.audit_topics(&scenario.redis);
    assert!(audit.has_converged() && audit.duplicated.len() == repeat_count, "{audit}");
    scenario.assert_state_is_current(job);
}

fn the_run_after_a_reset_sends_every_row_once_and_still_finds_deletes(mode: Mode) {
    let scenario = Scenario::new(mode, TABLES).complete_first_run();
    let job = &scenario.job;
    scenario.redis.run_command("DEL string:1");

    scenario.assert_command(|| job.run_command("reset", &["--yes"]), 0, Writes::NONE);
    scenario.redis.run_command("DEL hash:1");
    scenario.assert_run_writes(job, Writes::new(3 * KEY_COUNT - 2, 2));

    assert_resent(&scenario, job, 3 * KEY_COUNT - 2);
    job.run_command("verify", &[]).assert_exit_code(0);
}

fn a_reset_of_one_table_resends_only_that_table(mode: Mode) {
    let scenario =
        Scenario::new(mode, TABLES).configure_job(|job| job.with_source_option("splits", 2)).complete_first_run();
    let job = &scenario.job;
    scenario.redis.run_command("DEL string:1 hash:1");

    job.run_command("reset", &["--table", "absent", "--yes"]).assert_exit_code(2).assert_stderr_contains("absent");
    job.run_command("reset", &["--table", "hash", "--yes"]).assert_exit_code(0);
    let outcome = scenario.assert_run_writes(job, Writes::new(KEY_COUNT - 1, 2));

    assert_eq!(outcome.get_summary("hash").sent_count as usize, KEY_COUNT - 1);
    assert_resent(&scenario, job, KEY_COUNT - 1);
}

fn a_full_run_of_one_table_resends_only_that_table(mode: Mode) {
    let scenario = Scenario::new(mode, TABLES).complete_first_run();
    let job = &scenario.job;
    scenario.redis.run_command("DEL string:1 hash:1");
    let run_full = |table_name| job.run_until_complete(&["--full", "--table", table_name]);

    scenario.assert_command(|| run_full("absent"), 2, Writes::NONE).assert_stderr_contains("absent");
    let outcome = scenario.assert_command(|| run_full("hash"), 0, Writes::new(KEY_COUNT - 1, 2));

    assert_eq!(outcome.get_summary("hash").sent_count as usize, KEY_COUNT - 1);
    assert_resent(&scenario, job, KEY_COUNT - 1);
}

#[test]
fn a_resend_after_a_reset_that_crashes_is_completed_without_a_second_resend() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let job = &scenario.job;
    job.run_command("reset", &["--yes"]).assert_exit_code(0);
    scenario.redis.run_command("DEL string:1");

    let crash_and_finish = || {
        for failpoint in ["crash-before-commit=1", "crash-after-commit=1", "crash-after-commit=2"] {
            job.with_failpoints(failpoint).with_rate_limit(100).run(&[]).assert_crashed();
        }
        job.run(&[])
    };
    scenario.assert_command(crash_and_finish, 0, Writes::new(KEY_COUNT - 1, 1));

    assert_resent(&scenario, job, KEY_COUNT - 1);
}

#[test]
fn a_reset_also_applies_to_splits_that_are_added_afterwards() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    scenario.job.run_command("reset", &["--yes"]).assert_exit_code(0);
    scenario.redis.run_command("DEL string:1");

    let edited_job = scenario.job.clone().with_source_option("splits", 3);
    scenario.assert_run_writes(&edited_job, Writes::new(KEY_COUNT - 1, 1));

    assert_resent(&scenario, &edited_job, KEY_COUNT - 1);
}

#[test]
fn a_full_run_that_also_rebuilds_the_ledger_resends_every_row() {
    let scenario = Scenario::new(Mode::Incremental, TABLES).complete_first_run();
    scenario.job.delete_state_topics();
    scenario.redis.run_command("DEL string:1");

    scenario.assert_command(|| scenario.job.run(&["--full"]), 0, Writes::new(3 * KEY_COUNT - 1, 1));

    assert_resent(&scenario, &scenario.job, 3 * KEY_COUNT - 1);
}

#[test]
fn a_reset_does_not_confirm_the_deletion_of_rows_that_a_narrowed_pattern_excludes() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let narrowed_job = with_pattern(&scenario.job, "string:??*");

    narrowed_job.run_command("reset", &["--yes"]).assert_exit_code(0);

    scenario.assert_run_writes(&narrowed_job, Writes::new(KEY_COUNT - 10, 0)).assert_stderr_contains("keyferry repair");
}

#[test]
fn a_reset_without_a_state_topic_still_sends_every_row_again() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    scenario.job.delete_state_topics();

    scenario.job.run_command("reset", &["--yes"]).assert_exit_code(0);

    scenario.assert_run_writes(&scenario.job, Writes::new(KEY_COUNT, 0));
}

#[test]
fn a_reset_of_one_table_applies_to_a_job_file_that_has_not_run_yet() {
    let scenario = Scenario::new(Mode::Incremental, TABLES).with_shared_topic().complete_first_run();
    let job = &scenario.job;
    job.delete_state_topics();

    job.run_command("reset", &["--table", "hash", "--yes"]).assert_exit_code(0);

    scenario.assert_run_writes(job, Writes::new(KEY_COUNT, 0));
    scenario.assert_state_is_current(job);
}
