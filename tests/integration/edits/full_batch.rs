//! Edits of a full batch whose run is unfinished.

use std::collections::HashSet;

use serde_json::json;

use super::scenario::{KEY_COUNT, Mode, Scenario, Writes};
use crate::support::{Audit, Deployment, Job, Table, get_live_records};

const TABLES: &[Table] = &[Table::Strings, Table::Hashes];

/// Interrupts a full batch after it has sent some strings, and lets the resumed run stop at a bad row.
fn start_unfinished_batch() -> Scenario {
    let scenario = Scenario::new(Mode::Incremental, TABLES).configure_job(|job| job.with_env_option("snapshot", ()));
    let job = &scenario.job;
    job.clone().with_rate_limit(100).start_until_committed(&[], 20).stop().assert_exit_code(143);
    let sent_keys: HashSet<_> = job.read_history(Table::Strings).into_iter().map(|record| record.key).collect();
    let unsent_id = (0..KEY_COUNT).find(|id| !sent_keys.contains(format!("string:{id}").as_bytes())).unwrap();
    scenario.redis.run_command(&format!("SET string:{unsent_id} 1.5"));
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("bad row");
    scenario.redis.run_command(&format!("SET string:{unsent_id} {unsent_id}"));
    scenario
}

/// Runs `job`, and asserts that the last record of every string then has the value that `format_value` gives its ID.
#[track_caller]
fn assert_sends_all_strings(job: &Job, format_value: fn(usize) -> String) {
    let summary = job.run(&[]).assert_exit_code(0).get_summary("string");

    assert_eq!(summary.sent_count as usize, KEY_COUNT);
    let history = job.read_history(Table::Strings);
    let rows = (0..KEY_COUNT).map(|id| (format!("string:{id}"), format_value(id))).collect();
    Audit::from_upsert_topic(&history, &rows).assert_clean();
}

#[test]
fn a_changed_column_type_resends_its_table_and_no_other() {
    let scenario = start_unfinished_batch();
    let mut string_config = Table::Strings.build_config();
    string_config["schema"]["fields"]["n"] = json!("string");
    let edited_job = scenario.job.clone().with_tables(&[Table::Hashes]).with_table_config(string_config);

    assert_sends_all_strings(&edited_job, |id| format!(r#"{{"n":"{id}"}}"#));

    edited_job.audit_topics(&scenario.redis).assert_clean();
}

#[test]
fn a_changed_format_resends_the_table() {
    let scenario = start_unfinished_batch();

    assert_sends_all_strings(&scenario.job.clone().with_sink_option("format", "text"), |id| id.to_string());
}

#[test]
fn a_changed_database_resends_the_table() {
    let scenario = start_unfinished_batch();
    scenario.redis.run_command("SWAPDB 0 1");
    scenario.redis.run_commands(&Vec::from_iter((0..KEY_COUNT).map(|id| format!("SET string:{id} {}", id + 1000))));
    scenario.redis.run_command("SWAPDB 0 1");

    let edited_job = scenario.job.clone().with_source_option("db_num", 1);
    assert_sends_all_strings(&edited_job, |id| format!(r#"{{"n":{}}}"#, id + 1000));
}

#[test]
fn changed_splits_need_no_reset_and_lose_no_row() {
    let scenario = start_unfinished_batch();
    let edited_job = scenario.job.clone().with_source_option("splits", 3);

    edited_job.run(&[]).assert_exit_code(0);

    let audit = edited_job.audit_topics(&scenario.redis);
    assert!(audit.has_converged(), "{audit}");
}

#[test]
fn an_incremental_run_sends_only_the_rows_that_the_unfinished_batch_has_not_sent() {
    let scenario = start_unfinished_batch();
    let sent_count: usize = TABLES.iter().map(|&table| get_live_records(&scenario.job.read_history(table)).len()).sum();
    let edited_job = scenario.job.clone().with_env_option("snapshot", "incremental");

    scenario.assert_run_writes(&edited_job, Writes::new(2 * KEY_COUNT - sent_count, 0));

    scenario.assert_in_sync(&edited_job);
}
