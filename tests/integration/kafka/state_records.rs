//! State that exceeds a size limit, and state records that have been deleted.

use serde_json::json;

use super::{STRINGS, start_redis_with_strings};
use crate::support::{Deployment, Job, Table};

#[test]
fn the_state_fits_a_low_limit_of_the_client_or_of_its_topic() {
    const LIMIT_BYTES: usize = 1000;
    let redis = start_redis_with_strings(3000);
    let long_key = format!("string:{}", "k".repeat(5000));
    redis.run_command(&format!("SET {long_key} 1"));
    // With seven tables, the manifest exceeds the limit too.
    let create_job = || Job::new_incremental(&redis, &Table::ALL);
    let client_job = create_job().with_sink_option("kafka.config", json!({ "max.request.size": LIMIT_BYTES }));
    let topic_job = create_job().with_sink_option("state_topic.config", json!({ "max.message.bytes": LIMIT_BYTES }));
    // The record of the long key exceeds the client's limit, so it is a bad row. Its ledger entry has the whole key.
    for (job, row_count) in [(client_job, 3000), (topic_job, 3001)] {
        let job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead"));
        let run_job = || {
            let outcome = job.run(&[]);
            assert!(
                matches!(outcome.status.code(), Some(0 | 3)) && !outcome.stderr.contains("again"),
                "{}",
                outcome.stderr
            );
            let summary = outcome.get_summary("string");
            (summary.sent_count, summary.deleted_count)
        };
        redis.populate_table(Table::Strings, 3000);
        job.check(0);
        assert_eq!(run_job(), (row_count, 0));

        redis.run_commands(&["DEL string:1", "INCR string:2"].map(String::from));
        assert_eq!(run_job(), (1, 1));
        job.run_command("reset", &["--yes", "--table", "string"]).assert_exit_code(0);
        assert_eq!(run_job(), (row_count - 1, 0));
        assert_eq!(run_job(), (0, 0));

        let records = job.kafka.read_history(&job.get_state_topic());
        assert!(records.iter().any(|record| record.key == b"manifest/2"));
        assert!(records.iter().all(|record| record.value.as_ref().map_or(0, Vec::len) < LIMIT_BYTES));
    }
}

#[test]
fn a_state_topic_that_is_too_small_for_any_fragment_is_reported() {
    let redis = start_redis_with_strings(1);
    let job = Job::new_streaming(&redis, STRINGS);
    job.kafka.create_topic(&job.get_state_topic(), 1, &[("cleanup.policy", "compact"), ("max.message.bytes", "200")]);

    job.check(1).assert_contains("problem topics", "max.message.bytes=200");
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("max.message.bytes=200");
}

#[test]
fn deleted_state_records_are_reported_by_check_and_run_and_both_remedies_work() {
    let redis = start_redis_with_strings(10);
    for (deletes_manifest, uses_reset) in [(true, true), (true, false), (false, true), (false, false)] {
        let job = Job::new_streaming(&redis, STRINGS);
        job.run_until_complete(&[]).assert_exit_code(0);
        let topic = job.get_state_topic();
        let last_manifest_offset = job.kafka.read_history(&topic).last().unwrap().offset;
        let start_offset = if deletes_manifest { job.kafka.get_end_offset(&topic) } else { last_manifest_offset };
        job.kafka.delete_records_before(&topic, 0, start_offset);
        let cause = format!("have been deleted up to offset {start_offset}");

        job.check(1).assert_contains("problem state", &cause);
        let outcome = job.run(&[]);
        outcome.assert_exit_code(1).assert_stderr_contains(&cause);
        assert!(!outcome.stderr.contains("broker is down"), "{}", outcome.stderr);

        if uses_reset {
            job.run_command("reset", &["--yes"]).assert_exit_code(0);
        } else {
            job.delete_state_topics();
        }
        job.run_until_complete(&[]).assert_exit_code(0);
        assert_eq!(job.read_history(Table::Strings).len(), if uses_reset { 20 } else { 10 });
    }
}

#[test]
fn deleting_only_obsolete_state_records_is_harmless() {
    let redis = start_redis_with_strings(10);
    let job = Job::new_incremental(&redis, STRINGS);
    job.run(&[]).assert_exit_code(0);
    let records = job.kafka.read_history(&job.get_state_topic());
    let first_live_offset = records.iter().find(|record| record.key == b"entries/0").unwrap().offset;
    assert!(first_live_offset > 0);
    job.kafka.delete_records_before(&job.get_state_topic(), 0, first_live_offset);

    job.check(0).assert_clean();
    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").unchanged_count, 10);
}
