//! `verify --table`.

use serde_json::json;

use super::{get_report, start_redis_with_strings};
use crate::support::{Deployment, Job, Table};

#[test]
fn only_the_selected_tables_are_compared_and_reported() {
    let redis = start_redis_with_strings(5);
    redis.populate_table(Table::Hashes, 6);
    redis.populate_table(Table::Sets, 7);
    let create_job = || Job::new_incremental(&redis, &[Table::Strings, Table::Hashes, Table::Sets]);
    let shared_topic_job = create_job();
    let topic = shared_topic_job.get_topic("all");
    let jobs = [create_job(), shared_topic_job.with_sink_option("topic", topic)];
    for job in &jobs {
        job.run(&[]).assert_exit_code(0);
    }
    redis.run_commands(&["DEL string:1", "SET string:2 77"].map(String::from));
    for job in &jobs {
        let report = get_report(job, &["--table", "set", "--table", "hash"], 0);
        let tables = report["tables"].as_array().unwrap();
        let row_counts: Vec<_> = tables.iter().map(|table| json!([table["name"], table["rows"]])).collect();
        assert_eq!(row_counts, [json!(["hash", 6]), json!(["set", 21])]);
        assert_eq!(report["notes"], json!([]));

        let report = get_report(job, &["--table", "string"], 1);
        assert_eq!([&report["tables"][0]["extra"], &report["tables"][0]["stale"]], [1, 1]);
    }
    let outcome = jobs[0].spawn_command("verify", &["--table", "strnig"]).wait_for_exit();
    outcome.assert_exit_code(2).assert_stderr_contains("not a table of the job");
}

#[test]
fn the_rows_of_an_unselected_table_with_the_same_pattern_and_topic_are_not_extra() {
    let redis = start_redis_with_strings(5);
    redis.run_command("HSET string:hash n 1");
    let hash_table = json!({ "keys": "string:*", "data_type": "hash", "hash_key_parse_mode": "all",
        "schema": { "table": "hash", "fields": { "n": "int" } } });
    let job = Job::new_batch(&redis, &[Table::Strings]).with_table_config(hash_table);
    let topic = job.get_topic("all");
    let job = job.with_sink_option("topic", topic);
    job.run(&[]).assert_exit_code(0);
    for (table_name, row_count) in [("string", 5), ("hash", 1)] {
        assert_eq!(get_report(&job, &["--table", table_name], 0)["tables"][0]["rows"], row_count);
    }
}
