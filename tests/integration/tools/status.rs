//! The `status` command.

use serde_json::{Value, json};

use super::build_record;
use crate::support::{Deployment, Job, Redis, Table, wait_until};

fn get_status(job: &Job) -> Value {
    job.spawn_command("status", &["--json"]).wait_for_exit().assert_exit_code(0).parse_json()["pipelines"][0].take()
}

/// Returns the value at the JSON `pointer` in each split of `status`.
fn get_split_fields(status: &Value, pointer: &str) -> Vec<Value> {
    status["splits"].as_array().unwrap().iter().map(|split| split.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn the_progress_of_each_split_of_a_batch_is_reported_without_redis() {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 100);
    let job = Job::new_incremental(&redis, &[Table::Strings]).with_source_option("splits", 2);
    assert_eq!(get_split_fields(&get_status(&job), "/progress"), ["not started"; 2]);
    assert_eq!(job.kafka.get_partition_count(&job.get_state_topic()), 0);

    let sent_count =
        job.run(&["--splits", "0", "--run-id", "night\u{1b}[2J"]).assert_exit_code(0).get_summary("string").sent_count;
    job.with_failpoints("crash-after-commit=1").with_rate_limit(200).run(&["--splits", "1"]).assert_crashed();
    redis.kill();
    let status = get_status(&job);
    assert_eq!(get_split_fields(&status, "/progress"), ["finished", "unfinished"]);
    let first_split = &status["splits"][0];
    let expected_table = json!({ "name": "string", "topic": job.get_topic("string"), "rows": sent_count, "sent": sent_count, "bad": 0, "reset": false });
    assert_eq!((&first_split["tables"], &first_split["run_id"]), (&json!([expected_table]), &json!("night\u{1b}[2J")));
    assert!(first_split["ledger_bytes"].as_u64() > Some(0) && first_split["last_commit_at"].is_string());
    let text_output = job.spawn_command("status", &[]).wait_for_exit().stdout;
    assert!(text_output.contains(r"finished    night\u{1b}[2J"), "{text_output}");
}

#[test]
fn status_reports_the_instances_of_a_streaming_job_a_reset_and_corrupt_state() {
    let redis = Redis::start();
    redis.populate_table(Table::Sets, 10);
    let job = Job::new_streaming(&redis, &[Table::Sets]);
    let process = job.start_until_caught_up();
    let status = get_status(&job);
    assert_eq!((&status["instances"], get_split_fields(&status, "/ledger_rows")), (&json!(1), vec![json!(30)]));
    assert_eq!(get_split_fields(&status, "/progress"), ["streaming"]);
    assert!(!process.stop().assert_exit_code(0).stderr.contains("WARN"));
    wait_until("the instance count is 0", || get_status(&job)["instances"] == 0);
    assert_eq!(get_split_fields(&get_status(&job), "/progress"), ["stopped"]);

    job.run_command("reset", &["--yes", "--table", "set"]).assert_exit_code(0);
    assert_eq!(get_split_fields(&get_status(&job), "/tables/0/reset"), [true]);
    assert!(job.run_command("status", &[]).stdout.contains("has been reset"));
    job.spawn_command("reset", &["--yes"]).wait_for_exit().assert_exit_code(0);
    assert_eq!(get_split_fields(&get_status(&job), "/progress"), ["reset"]);
    job.kafka.produce_records(&job.get_state_topic(), &[build_record("manifest", "invalid")]);
    assert!(job.spawn_command("status", &[]).wait_for_exit().assert_exit_code(1).stdout.contains("state is corrupt"));
}

#[test]
fn the_state_topics_of_an_earlier_job_file_are_listed() {
    let redis = Redis::start();
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    let two_sink_job = job.clone().with_pipeline(&job.clone().with_topic_prefix(&format!("{}-copy", job.name)));
    two_sink_job.run(&[]).assert_exit_code(0);
    let list_unused = |job: &Job| job.run_command("status", &["--json"]).parse_json()["unused_state_topics"].take();

    assert_eq!(list_unused(&two_sink_job), json!([]));
    let mut state_topics = job.kafka.list_topics(&format!("keyferry.{}.", job.name));
    state_topics.sort();
    assert_eq!((state_topics.len(), list_unused(&job)), (2, json!(state_topics)));
}
