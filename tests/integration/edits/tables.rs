//! Edits of the list of tables, and of their patterns, topics and modes.

use serde_json::json;

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, STRINGS, Scenario, Writes, build_string_config, with_pattern};
use crate::support::{Audit, Job, Table};

for_each_mode!(
    a_table_that_is_removed_and_added_again_gets_only_its_changes,
    switching_to_another_topic_and_back_sends_only_the_changes,
    rows_that_a_narrowed_pattern_excludes_are_deleted_only_by_repair,
);

fn a_table_that_is_removed_and_added_again_gets_only_its_changes(mode: Mode) {
    let scenario = Scenario::new(mode, &[Table::Hashes, Table::Strings, Table::Streams]).complete_first_run();
    scenario.run_redis_commands(&["DEL string:1", "SET string:2 1000", "XADD stream:1 * n 1000"]);

    let reduced_job = scenario.job.clone().with_tables(&[Table::Hashes]);
    scenario.assert_run_writes(&reduced_job, Writes::NONE).assert_stderr_contains("is no longer in the job");
    scenario.assert_run_writes(&scenario.job, Writes::new(2, 1));

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn the_rows_of_a_removed_table_stay_in_a_shared_topic_even_after_a_later_rebuild() {
    let scenario =
        Scenario::new(Mode::Incremental, &[Table::Strings, Table::Sets]).with_shared_topic().complete_first_run();
    let reduced_job = scenario.job.clone().with_tables(STRINGS);
    scenario.assert_run_writes(&reduced_job, Writes::NONE).assert_stderr_contains("is no longer in the job");

    scenario.run_redis_commands(&["DEL string:1", "SREM set:1 0"]);
    scenario.assert_run_writes(&reduced_job.with_source_option("splits", 2), Writes::new(0, 1));
    scenario.assert_run_writes(&scenario.job, Writes::new(0, 1));

    scenario.audit_shared_topic(&[Table::Strings, Table::Sets]).assert_clean();
}

fn switching_to_another_topic_and_back_sends_only_the_changes(mode: Mode) {
    let scenario = Scenario::new(mode, &[Table::Strings, Table::Streams]).complete_first_run();
    let switched_job = scenario.job.clone().with_topic_prefix(&scenario.job.get_topic("other"));

    scenario.run_redis_commands(&["DEL string:1", "XADD stream:1 * n 1000"]);
    scenario.assert_run_writes(&switched_job, Writes::new(2 * KEY_COUNT, 0));
    switched_job.audit_topics(&scenario.redis).assert_clean();
    scenario.assert_run_writes(&scenario.job, Writes::new(1, 1));

    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn a_mistyped_pattern_that_renames_its_table_deletes_nothing_and_its_correction_sends_only_the_changes() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).with_shared_topic().complete_first_run();
    scenario.redis.run_command("DEL string:1");

    let mistyped_job = scenario.job.clone().with_table_option("keys", "strnig:*");
    scenario.assert_run_writes(&mistyped_job, Writes::NONE).assert_stderr_contains("keyferry repair");
    scenario.assert_run_writes(&scenario.job, Writes::new(0, 1));

    scenario.audit_shared_topic(STRINGS).assert_clean();
}

#[test]
fn a_mistyped_pattern_of_a_named_table_deletes_nothing_and_its_correction_sends_only_the_changes() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    scenario.redis.run_command("DEL string:1");

    let mistyped_job = with_pattern(&scenario.job, "strnig:*");
    scenario.assert_run_writes(&mistyped_job, Writes::NONE).assert_stderr_contains("keyferry repair");
    scenario.assert_run_writes(&scenario.job, Writes::new(0, 1));

    scenario.assert_in_sync(&scenario.job);
}

fn rows_that_a_narrowed_pattern_excludes_are_deleted_only_by_repair(mode: Mode) {
    const EXCLUDED_COUNT: usize = 10;
    let scenario = Scenario::new(mode, STRINGS).complete_first_run();
    let narrowed_job = with_pattern(&scenario.job, "string:??*");
    scenario.redis.run_command("SET string:20 1000");

    // A refused run must not store anything that lets the next run proceed.
    scenario.assert_run_is_refused(&narrowed_job, "keyferry repair");
    scenario.assert_run_is_refused(&narrowed_job, "keyferry repair");
    scenario.assert_repair_writes(&narrowed_job, Writes::new(1, EXCLUDED_COUNT));
    scenario.assert_equals_first_run(&narrowed_job, "string");

    scenario.assert_run_writes(&scenario.job, Writes::new(EXCLUDED_COUNT, 0));
    scenario.assert_in_sync(&scenario.job);
}

#[test]
fn a_narrowed_pattern_is_refused_before_any_other_table_or_pipeline_is_written() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Hashes, Table::Sets]);
    let set_pipeline = scenario.job.clone().with_tables(&[Table::Sets]);
    let build_job = |pattern: &str| {
        let string_pipeline = with_pattern(&scenario.job, pattern).with_table_config(Table::Hashes.build_config());
        set_pipeline.clone().with_pipeline(&string_pipeline)
    };
    build_job("string:*").run(&[]).assert_exit_code(0);
    scenario.run_redis_commands(&["DEL hash:1", "SREM set:1 0"]);

    scenario.assert_run_is_refused(&build_job("string:??*"), "keyferry repair");
}

#[test]
fn without_state_the_rows_that_a_narrowed_pattern_excludes_are_reported_and_left_to_repair() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let narrowed_job = with_pattern(&scenario.job, "string:??*");
    scenario.job.delete_state_topics();

    scenario.assert_run_writes(&narrowed_job, Writes::NONE).assert_stderr_contains("keyferry repair");
    scenario.assert_repair_writes(&narrowed_job, Writes::new(0, 10));

    scenario.assert_equals_first_run(&narrowed_job, "string");
}

#[test]
fn reordering_tables_with_the_same_derived_name_sends_only_the_changes() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS);
    // Both patterns derive the name `string`, so the second table is named `string_2`.
    let build_job = |tables: [(&str, &str); 2]| {
        tables.into_iter().fold(scenario.job.clone().with_tables(&[]), |job, (pattern, topic_suffix)| {
            let mut config = build_string_config(pattern);
            config["topic"] = json!(scenario.job.get_topic(topic_suffix));
            job.with_table_config(config)
        })
    };
    let [short_keys, long_keys] = [("string:?", "short"), ("string:??*", "long")];
    build_job([short_keys, long_keys]).run(&[]).assert_exit_code(0).assert_stderr_contains("string_2");
    scenario.redis.run_command("DEL string:1 string:100");

    let reordered_job = build_job([long_keys, short_keys]);
    scenario.assert_run_writes(&reordered_job, Writes::new(0, 2));

    let history = ["short", "long"].map(|suffix| scenario.job.kafka.read_history(&scenario.job.get_topic(suffix)));
    Audit::from_upsert_topic(&history.concat(), &Table::Strings.read_expected_rows(&scenario.redis)).assert_clean();
    scenario.assert_state_is_current(&reordered_job);
}

#[test]
fn dividing_reordering_and_merging_the_tables_of_a_topic_sends_only_the_changes() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).with_shared_topic().complete_first_run();
    let with_patterns = |patterns: &[&str]| -> Job {
        let configs = patterns.iter().map(|pattern| build_string_config(pattern));
        configs.fold(scenario.job.clone().with_tables(&[]), Job::with_table_config)
    };

    let edits: [&[&str]; 3] = [&["string:?", "string:??*"], &["string:??*", "string:?"], &["string:*"]];
    for (index, patterns) in edits.into_iter().enumerate() {
        scenario.redis.run_command(&format!("DEL string:{index} string:10{index}"));
        scenario.assert_run_writes(&with_patterns(patterns), Writes::new(0, 2));
        scenario.audit_shared_topic(STRINGS).assert_clean();
    }
    scenario.assert_state_is_current(&scenario.job);
}

#[test]
fn a_full_batch_between_incremental_runs_needs_no_reset_and_hides_no_earlier_delete() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let full_job = scenario.job.clone().with_env_option("snapshot", ());

    scenario.run_redis_commands(&["DEL string:1", "SET string:2 1000"]);
    scenario.assert_run_writes(&full_job, Writes::new(KEY_COUNT - 1, 0));
    // This is the value that the first run sent.
    scenario.redis.run_command("SET string:2 2");
    scenario.assert_run_writes(&scenario.job, Writes::new(1, 1));

    let audit = scenario.job.audit_topics(&scenario.redis);
    assert!(audit.has_converged(), "{audit}");
    scenario.assert_state_is_current(&scenario.job);
}

#[test]
fn switching_to_another_database_sends_the_difference_between_the_databases() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let copy_commands = (2..KEY_COUNT).map(|id| format!("COPY string:{id} string:{id} DB 1"));
    copy_commands.for_each(|command| scenario.redis.run_command(&command));
    scenario.run_redis_commands(&["SET string:1 1000", "MOVE string:1 1"]);

    let edited_job = scenario.job.clone().with_source_option("db_num", 1);
    scenario.assert_run_writes(&edited_job, Writes::new(1, 1));

    scenario.assert_equals_first_run(&edited_job, "string");
}
