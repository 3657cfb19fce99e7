//! `run`, `check`, `preview` and `verify` report the same bad rows.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{Job, KafkaClient, Redis, ReservedPort, SchemaRegistry};

/// The commands truncate a long key to different lengths, so keys are compared by a prefix of this length.
const KEY_PREFIX_LENGTH: usize = 16;
/// The time for which `check` tries to reach Kafka.
const KAFKA_TIMEOUT: Duration = Duration::from_secs(8);

/// The reason of each bad row, by key prefix.
type BadRows = BTreeMap<String, String>;

/// Adds a table of JSON strings and a dead-letter topic.
fn with_item_table(job: Job) -> Job {
    let fields = json!({ "n": "int", "kind": "string", "text": "string" });
    let table = json!({ "keys": "item:*", "data_type": "string", "schema": { "table": "item", "fields": fields } });
    let dead_letter_topic = job.get_topic("dead");
    job.with_table_config(table).with_sink_option("dead_letter_topic", dead_letter_topic)
}

fn with_routed_topics(job: Job) -> Job {
    job.with_table_option("deletes", "ignore").with_sink_option("topic", "${kind}")
}

fn set_item(redis: &Redis, id: &str, value: Value) {
    redis.run_args(&["SET", &format!("item:{id}"), &value.to_string()]);
}

/// Starts a Redis with one item for each size. The item's ID is the size of its `text`.
fn start_redis_with_sizes(sizes: impl IntoIterator<Item = usize>) -> Redis {
    let redis = Redis::start();
    for size in sizes {
        set_item(&redis, &size.to_string(), json!({ "n": 1, "text": "x".repeat(size) }));
    }
    redis
}

fn truncate_key(key: &str) -> String {
    key.chars().take(KEY_PREFIX_LENGTH).collect()
}

/// Returns the key prefix of the first quoted key in `text`.
fn parse_quoted_key(text: &str) -> String {
    truncate_key(text.split('"').find(|part| part.starts_with("item:")).unwrap())
}

/// Runs the job, and returns its dead letters.
fn run_job(job: &Job) -> BadRows {
    let outcome = job.run(&[]);
    let mut bad_rows = BadRows::new();
    for record in job.kafka.read_history(&job.get_topic("dead")) {
        let reason = record.parse_json()["reason"].as_str().unwrap().to_owned();
        bad_rows.insert(truncate_key(record.key_as_str()), reason);
    }
    outcome.assert_exit_code(if bad_rows.is_empty() { 0 } else { 3 });
    bad_rows
}

/// Returns the lines of `preview` that describe bad rows, by key prefix. Asserts that it does not connect to Kafka.
fn run_preview(job: &Job) -> BTreeMap<String, String> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let job = job.clone().with_sink_option("bootstrap.servers", listener.local_addr().unwrap().to_string());
    let outcome = job.spawn_command("preview", &["--rows", "1000"]).wait_for_exit();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock, "preview connected to Kafka");
    let lines = outcome.assert_exit_code(0).stdout.lines().filter(|line| line.starts_with("bad row"));
    lines.map(|line| (parse_quoted_key(line), line.to_owned())).collect()
}

/// Returns the message of the finding of `check` about the rows.
fn run_check(job: &Job, expected_exit_code: i32) -> String {
    let report =
        job.spawn_command("check", &["--json"]).wait_for_exit().assert_exit_code(expected_exit_code).parse_json();
    let finding = report["findings"].as_array().unwrap().iter().find(|finding| finding["subject"] == "rows").unwrap();
    finding["message"].as_str().unwrap().to_owned()
}

/// Returns the table's entry in the report of `verify`.
fn run_verify(job: &Job) -> Value {
    job.spawn_command("verify", &["--json"]).wait_for_exit().parse_json()["tables"][0].take()
}

#[track_caller]
fn assert_check_reports(message: &str, expected: &BadRows) {
    if expected.is_empty() {
        assert!(message.ends_with("are valid"), "{message}");
        return;
    }
    assert!(message.starts_with(&format!("{} of ", expected.len())), "{message}");
    assert!(message.ends_with(&expected[&parse_quoted_key(message)]), "{message}");
}

#[track_caller]
fn assert_verify_reports(table: &Value, expected: &BadRows) {
    assert_eq!(table["bad"], expected.len(), "{table}");
    for example in table["examples"].as_array().unwrap().iter().filter(|example| example["kind"] == "bad") {
        assert!(expected.contains_key(&parse_quoted_key(example["row"].as_str().unwrap())), "{table}");
    }
}

#[track_caller]
fn assert_preview_reports(job: &Job, expected: &BadRows) {
    let lines = run_preview(job);
    assert_eq!(Vec::from_iter(lines.keys()), Vec::from_iter(expected.keys()));
    for (key, line) in lines {
        assert!(line.ends_with(&expected[&key]), "{line} does not end with {}", expected[&key]);
    }
}

/// Runs the job, and returns its bad rows. Asserts that `check` and `verify` report them before and after the run.
#[track_caller]
fn assert_check_and_verify_agree_with_run(job: &Job) -> BadRows {
    let count_partitions = || ["item", "dead"].map(|name| job.kafka.get_partition_count(&job.get_topic(name)));
    let initial_partition_counts = count_partitions();
    let initial_check = run_check(job, 0);
    let initial_verify = run_verify(job);
    assert_eq!(count_partitions(), initial_partition_counts, "a topic was created");

    let bad_rows = run_job(job);
    assert_check_reports(&initial_check, &bad_rows);
    assert_verify_reports(&initial_verify, &bad_rows);
    assert_check_reports(&run_check(job, 0), &bad_rows);
    let final_verify = run_verify(job);
    assert_verify_reports(&final_verify, &bad_rows);
    assert_eq!(final_verify["missing"], 0, "{final_verify}");
    bad_rows
}

/// Runs the job, and returns its bad rows. Asserts that the other three commands report them.
#[track_caller]
fn assert_all_commands_agree(job: &Job) -> BadRows {
    let bad_rows = assert_check_and_verify_agree_with_run(job);
    assert_preview_reports(job, &bad_rows);
    bad_rows
}

#[track_caller]
fn assert_bad_rows(bad_rows: &BadRows, expected_keys: &[&str], expected_reason: &str) {
    assert_eq!(Vec::from_iter(bad_rows.keys()), expected_keys);
    assert!(bad_rows.values().all(|reason| reason.contains(expected_reason)), "{bad_rows:?}");
}

#[test]
fn all_commands_report_conversion_errors() {
    let redis = Redis::start();
    set_item(&redis, "valid", json!({ "n": 1 }));
    set_item(&redis, "fraction", json!({ "n": 1.5 }));
    set_item(&redis, "word", json!({ "n": "one" }));

    let bad_rows = assert_all_commands_agree(&with_item_table(Job::new_incremental(&redis, &[])));

    assert_bad_rows(&bad_rows, &["item:fraction", "item:word"], "int");
}

#[test]
fn all_commands_report_a_long_key_in_an_incremental_job_and_accept_it_in_a_full_batch() {
    let redis = Redis::start();
    set_item(&redis, "valid", json!({ "n": 1 }));
    set_item(&redis, &"k".repeat(70_000), json!({ "n": 1 }));

    let bad_rows = assert_all_commands_agree(&with_item_table(Job::new_incremental(&redis, &[])));
    assert_bad_rows(&bad_rows, &["item:kkkkkkkkkkk"], "the key is longer than");

    assert_eq!(assert_all_commands_agree(&with_item_table(Job::new_batch(&redis, &[]))), BadRows::new());
}

#[test]
fn all_commands_apply_the_limit_of_topic_config_to_the_byte_including_framing_and_headers() {
    let registry = SchemaRegistry::start();
    let redis = start_redis_with_sizes(1_800..1_900);
    let job = with_item_table(Job::new_batch(&redis, &[]))
        .with_sink_option("format", "avro")
        .with_sink_option("schema.registry.url", registry.get_url())
        .with_sink_option("kafka_headers_fields", ["n"])
        .with_sink_option("topic.config", json!({ "max.message.bytes": 2_000 }));
    run_check(&job, 0);
    run_preview(&job);
    run_verify(&job);
    assert_eq!(registry.get_json("/subjects"), json!([]));

    let bad_rows = assert_all_commands_agree(&job);

    assert!(!bad_rows.contains_key("item:1800"));
    assert!(bad_rows["item:1899"].contains("too large"));
}

#[test]
fn all_commands_apply_the_limit_of_kafka_config_to_the_byte() {
    let redis = start_redis_with_sizes(19_780..19_880);
    let job = with_item_table(Job::new_batch(&redis, &[]))
        .with_sink_option("kafka.config", json!({ "message.max.bytes": 20_000 }));

    let bad_rows = assert_all_commands_agree(&job);

    assert!(!bad_rows.contains_key("item:19780"));
    assert!(bad_rows["item:19879"].contains("too large"));
}

#[test]
fn the_limit_of_an_existing_topic_overrides_topic_config_except_in_preview() {
    let redis = start_redis_with_sizes([10, 5_000]);
    let job = with_item_table(Job::new_batch(&redis, &[]))
        .with_sink_option("topic.config", json!({ "max.message.bytes": 20_000 }));
    job.kafka.create_topic(&job.get_topic("item"), 1, &[("max.message.bytes", "2000")]);

    assert_bad_rows(&assert_check_and_verify_agree_with_run(&job), &["item:5000"], "too large");
    assert_preview_reports(&job, &BadRows::new());
}

#[test]
fn a_missing_topic_has_the_default_limit_of_kafka_except_in_preview() {
    let redis = start_redis_with_sizes([1_000_000, 1_100_000]);
    let job = with_item_table(Job::new_batch(&redis, &[]));

    assert_bad_rows(&assert_check_and_verify_agree_with_run(&job), &["item:1100000"], "too large");
    assert_preview_reports(&job, &BadRows::new());
}

#[test]
fn all_commands_report_illegal_and_reserved_topic_names() {
    let redis = Redis::start();
    let job = with_routed_topics(with_item_table(Job::new_incremental(&redis, &[])));
    set_item(&redis, "valid", json!({ "kind": job.get_topic("item") }));
    set_item(&redis, "illegal", json!({ "kind": "a b" }));
    set_item(&redis, "dead", json!({ "kind": job.get_topic("dead") }));
    set_item(&redis, "state", json!({ "kind": job.get_state_topic() }));
    set_item(&redis, "internal", json!({ "kind": format!("__{}", job.name) }));

    let mut bad_rows = assert_all_commands_agree(&job);

    assert!(bad_rows.remove("item:illegal").unwrap().contains("not a legal name"));
    assert_bad_rows(&bad_rows, &["item:dead", "item:internal", "item:state"], "reserved");
}

#[test]
fn check_and_verify_report_the_size_limits_and_name_collisions_of_routed_topics() {
    let redis = Redis::start();
    let job = with_routed_topics(with_item_table(Job::new_batch(&redis, &[])));
    job.kafka.create_topic(&job.get_topic("a.b"), 1, &[("max.message.bytes", "2000")]);
    set_item(&redis, "valid", json!({ "kind": job.get_topic("item"), "text": "x".repeat(5_000) }));
    set_item(&redis, "large", json!({ "kind": job.get_topic("a.b"), "text": "x".repeat(5_000) }));
    set_item(&redis, "collision", json!({ "kind": job.get_topic("a_b") }));

    let mut bad_rows = assert_check_and_verify_agree_with_run(&job);

    assert!(bad_rows.remove("item:collision").unwrap().contains("collides"));
    assert_bad_rows(&bad_rows, &["item:large"], "too large");
}

#[test]
fn a_routed_topic_accepts_records_up_to_its_own_limit_if_that_exceeds_the_limits_of_all_other_topics() {
    for semantics in ["EXACTLY_ONCE", "NON"] {
        let redis = Redis::start();
        let job = with_routed_topics(with_item_table(Job::new_batch(&redis, &[])));
        // Replacing the producer is not an outage, so it needs no retry time.
        let job = job.with_sink_option("semantics", semantics).with_env_option("retry.timeout", 0);
        let topic = job.get_topic("large");
        job.kafka.create_topic(&topic, 1, &[("max.message.bytes", "8000000")]);
        set_item(&redis, "large", json!({ "kind": topic, "text": "x".repeat(6_000_000) }));

        assert_eq!(run_job(&job), BadRows::new());
        assert_eq!(job.kafka.read_history(&topic).len(), 1);
    }
}

#[test]
fn check_applies_the_limits_of_the_job_file_after_one_timeout_if_kafka_is_unreachable() {
    let redis = start_redis_with_sizes([10, 5_000]);
    let closed_port = ReservedPort::reserve();
    let job = with_item_table(Job::new_batch(&redis, &[]))
        .with_sink_option("topic.config", json!({ "max.message.bytes": 2_000 }))
        .with_kafka(&KafkaClient::new(&closed_port.get_address()));

    let started_at = Instant::now();
    let message = run_check(&job, 1);

    assert!(started_at.elapsed() < KAFKA_TIMEOUT * 2, "check took {:?}", started_at.elapsed());
    assert!(message.starts_with("1 of 2 sampled rows") && message.contains("too large"), "{message}");
}
