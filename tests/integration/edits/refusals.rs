//! A job that is refused must not fence the instance that is running.

use serde_json::Value;

use super::scenario::{Mode, STRINGS, Scenario, Writes, with_pattern};
use crate::support::Record;

#[test]
fn a_batch_is_refused_while_its_streaming_job_runs() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS);
    let process = scenario.job.start_until_caught_up();
    let batch_job = scenario.job.clone().with_env_option("job.mode", ()).with_env_option("snapshot", "incremental");
    let count_state_records = || scenario.job.kafka.read_history(&scenario.job.get_state_topic()).len();
    let state_record_count = count_state_records();

    scenario.assert_run_is_refused(&batch_job, "is running: stop it first");
    assert!(batch_job.run_command("check", &[]).assert_exit_code(1).stdout.contains("is running"));

    assert_eq!(count_state_records(), state_record_count);
    assert!(!process.stop().assert_exit_code(0).stderr.contains("WARN"));
    scenario.assert_run_writes(&batch_job, Writes::NONE);
}

#[test]
fn state_of_a_later_format_is_refused_without_fencing_its_writer() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let (job, state_topic) = (&scenario.job, scenario.job.get_state_topic());
    let last_record = job.kafka.read_history(&state_topic).pop().unwrap();
    let mut manifest: Value = serde_json::from_str(last_record.value_as_str().unwrap()).unwrap();
    manifest["version"] = 99.into();
    let record = Record::new("manifest", &manifest.to_string());
    job.kafka.produce_records(&state_topic, std::slice::from_ref(&record));
    let transaction = job.kafka.open_transaction(&format!("keyferry.{}.0", job.name), &state_topic, &record);

    scenario.assert_run_is_refused(job, "upgrade keyferry");

    transaction.commit();
}

#[test]
fn a_narrowed_pattern_counts_the_excluded_rows_of_all_splits() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).configure_job(|job| job.with_source_option("splits", 3));
    let scenario = scenario.complete_first_run();

    scenario.assert_run_is_refused(&with_pattern(&scenario.job, "string:??*"), "excludes 10 sent row(s)");
}
