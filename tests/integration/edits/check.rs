//! `check` predicts what `run` does after an edit.

use serde_json::json;

use super::scenario::{KEY_COUNT, Mode, STRINGS, Scenario, Writes, build_foreign_record, with_pattern};
use crate::support::{Job, Table};

/// Runs `check`, asserts that it writes nothing, and returns the messages of its `state` findings.
#[track_caller]
fn list_state_findings(scenario: &Scenario, job: &Job, expected_code: i32) -> Vec<String> {
    let outcome = scenario.assert_command(|| job.run_command("check", &["--json"]), expected_code, Writes::NONE);
    let report = outcome.parse_json();
    let findings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["subject"] == "state");
    findings.map(|finding| finding["message"].as_str().unwrap().to_owned()).collect()
}

/// Parses `run will send N rows and delete M`.
fn parse_prediction(message: &str) -> Option<Writes> {
    let (_, prediction) = message.split_once("run will send ")?;
    let mut counts =
        prediction.split(|character: char| !character.is_ascii_digit()).filter_map(|word| word.parse().ok());
    Some(Writes::new(counts.next()?, counts.next()?))
}

/// Asserts that the predictions of all pipelines add up to the records that `run` then writes.
#[track_caller]
fn assert_prediction_holds(scenario: &Scenario, job: &Job) {
    let findings = list_state_findings(scenario, job, 0);
    let prediction = findings.iter().filter_map(|message| parse_prediction(message)).reduce(|total, writes| {
        Writes::new(total.row_count + writes.row_count, total.tombstone_count + writes.tombstone_count)
    });
    scenario.assert_run_writes(job, prediction.unwrap_or_else(|| panic!("no finding is a prediction: {findings:?}")));
}

#[test]
fn the_prediction_after_each_job_edit_equals_what_run_writes() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Streams]).complete_first_run();
    let edits: [fn(Job) -> Job; _] = [
        |job| job.with_source_option("splits", 2),
        |job| job.with_sink_option("format", "text"),
        |job| job.with_sink_option("partition", 1),
        |job| job.clone().with_pipeline(&job.clone().with_topic_prefix(&job.get_topic("copy"))),
    ];

    let mut job = scenario.job.clone();
    for (index, edit) in edits.into_iter().enumerate() {
        scenario.run_redis_commands(&[&format!("DEL string:{index}"), &format!("XADD stream:{index} * n 1000")]);
        job = edit(job);
        assert_prediction_holds(&scenario, &job);
    }
}

#[test]
fn the_prediction_after_each_operator_action_equals_what_run_writes() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Hashes]).complete_first_run();
    let actions: [fn(&Job); _] = [
        |job| {
            job.kafka.produce_records(&job.get_topic("string"), &[build_foreign_record("string:foreign", "1")]);
            job.delete_state_topics();
        },
        |job| job.kafka.delete_records_before(&job.get_topic("string"), 0, 20),
        |job| job.kafka.increase_partitions(&job.get_topic("string"), 5),
        |job| _ = job.run_command("reset", &["--table", "string", "--yes"]).assert_exit_code(0),
        |job| _ = job.run_command("reset", &["--yes"]).assert_exit_code(0),
    ];

    for (index, action) in actions.into_iter().enumerate() {
        action(&scenario.job);
        scenario.run_redis_commands(&[&format!("DEL string:{index} hash:{index}"), "INCR string:100"]);
        assert_prediction_holds(&scenario, &scenario.job);
    }
}

#[test]
fn a_run_that_would_be_refused_is_reported_with_its_remedy() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let narrowed_job = with_pattern(&scenario.job, "string:??*");

    let findings = list_state_findings(&scenario, &narrowed_job, 1);

    assert!(findings.iter().any(|message| message.contains("keyferry repair")), "{findings:?}");
    scenario.assert_run_is_refused(&narrowed_job, "keyferry repair");
}

#[test]
fn checking_an_edit_does_not_supersede_the_running_instance() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS);
    let process = scenario.job.start_until_caught_up();
    let edited_job = scenario.job.clone().with_table_option("schema", json!({ "fields": { "n": "string" } }));

    let findings = list_state_findings(&scenario, &edited_job, 0);

    assert_eq!(findings.iter().find_map(|message| parse_prediction(message)), Some(Writes::new(KEY_COUNT, 0)));
    scenario.redis.run_command("DEL string:1");
    scenario.job.assert_converges(&scenario.redis);
    let stderr = process.stop().assert_exit_code(0).stderr.clone();
    assert!(!stderr.contains("WARN"), "{stderr}");
}
