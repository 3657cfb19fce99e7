//! The options of the Kafka sink.

use std::ptr;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_msg_partitioner_murmur2;
use serde_json::json;

use super::{
    build_table_config, collect_keys, describe_records, read_records, start_redis_with_commands, with_dead_letters,
};
use crate::support::{Deployment, Job, Proxy, Redis, Table};

const STRINGS: &[Table] = &[Table::Strings];

fn start_redis_with_events() -> Redis {
    start_redis_with_commands(&[
        "HSET event:1 id 1 kind click note a,b",
        "HSET event:2 id 2 kind view",
        "HSET event:3 id 3 kind click note ü",
    ])
}

fn create_event_job(redis: &Redis) -> Job {
    let table_config = build_table_config("event", "hash", json!({ "id": "int", "kind": "string", "note": "string" }));
    Job::new_batch(redis, &[]).with_table_config(table_config)
}

/// Creates a job that routes each event to the topic that its `kind` column names.
fn create_routed_job(redis: &Redis) -> Job {
    let job = create_event_job(redis);
    let topic = job.get_topic("${kind}");
    job.with_sink_option("topic", topic).with_env_option("retry.timeout", "5s")
}

pub fn compute_librdkafka_partition(key: &[u8], partition_count: i32) -> i32 {
    let null_pointer = ptr::null_mut();
    // SAFETY: this partitioner reads only the key. It dereferences neither the topic nor the opaque pointers.
    unsafe {
        rd_kafka_msg_partitioner_murmur2(
            ptr::null(),
            key.as_ptr().cast(),
            key.len(),
            partition_count,
            null_pointer,
            null_pointer,
        )
    }
}

#[test]
fn arbitrary_keys_get_the_same_partition_as_with_the_murmur2_partitioner_of_librdkafka() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let key: Vec<_> = (0..rng.usize(..40)).map(|_| rng.u8(..)).collect();
        let partition_count = rng.u32(1..1_000);
        let partition = keyferry::sink::kafka::compute_partition_hash(&key) % partition_count;
        assert_eq!(partition as i32, compute_librdkafka_partition(&key, partition_count as i32), "{key:?}");
    }
}

#[test]
fn text_records_join_their_fields_and_quote_those_that_contain_the_delimiter() {
    let redis = start_redis_with_events();
    let [comma_records, pipe_records] = [None, Some("|")].map(|delimiter| {
        let job =
            create_event_job(&redis).with_sink_option("format", "text").with_sink_option("field_delimiter", delimiter);
        job.run(&[]).assert_exit_code(0);
        describe_records(&read_records(&job, "event"))
    });

    assert_eq!(comma_records, [r#"event:1=1,click,"a,b""#, "event:2=2,view,", "event:3=3,click,ü"]);
    assert_eq!(pipe_records, ["event:1=1|click|a,b", "event:2=2|view|", "event:3=3|click|ü"]);
}

#[test]
fn key_fields_form_the_record_key_in_the_value_format_and_determine_the_partition() {
    let redis = start_redis_with_events();
    let export_view_key = |format: &str| {
        let job = create_event_job(&redis)
            .with_sink_option("format", format)
            .with_sink_option("partition_key_fields", ["kind", "id"]);
        let job = job.with_sink_option("topic.partitions", 7);
        job.run(&[]).assert_exit_code(0);
        let records = read_records(&job, "event");
        assert!(records.iter().all(|record| record.partition == compute_librdkafka_partition(&record.key, 7)));
        records.into_iter().map(|record| record.key).find(|key| key.contains(&b'w')).unwrap()
    };

    assert_eq!(export_view_key("json"), br#"{"kind":"view","id":2}"#);
    assert_eq!(export_view_key("text"), b"view,2");
    assert_eq!(export_view_key("avro"), b"\x02\x08view\x02\x04");
}

#[test]
fn a_fixed_partition_receives_rows_and_tombstones_and_a_nonexistent_one_is_reported() {
    let redis = start_redis_with_events();
    let job = create_event_job(&redis).with_env_option("snapshot", "incremental").with_sink_option("partition", 2);
    job.run(&[]).assert_exit_code(0);
    redis.run_command("DEL event:2");
    job.run(&[]).assert_exit_code(0);
    assert_eq!(read_records(&job, "event").iter().map(|record| record.partition).collect::<Vec<_>>(), [2; 4]);

    let job = create_event_job(&redis).with_sink_option("partition", 2);
    job.kafka.create_topic(&job.get_topic("event"), 2, &[]);
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("has 2 partitions");
}

#[test]
fn header_columns_are_removed_from_the_value_and_a_header_only_change_is_sent() {
    let redis = start_redis_with_events();
    let job = create_event_job(&redis)
        .with_env_option("snapshot", "incremental")
        .with_sink_option("kafka_headers_fields", ["note", "id"]);
    job.run(&[]).assert_exit_code(0);
    redis.run_args(&["HSET", "event:2", "note", "two\nlines"]);
    job.run(&[]).assert_exit_code(0);

    let records = read_records(&job, "event");
    let updated_records: Vec<_> = records.iter().filter(|record| record.key_as_str() == "event:2").collect();
    let build_headers =
        |note: Option<&str>| vec![("note".to_owned(), note.map(Vec::from)), ("id".to_owned(), Some("2".into()))];
    assert_eq!(records.len(), 4);
    assert_eq!(updated_records[0].value_as_str(), Some(r#"{"kind":"view"}"#));
    assert_eq!(
        [&updated_records[0].headers, &updated_records[1].headers],
        [&build_headers(None), &build_headers(Some("two\nlines"))]
    );
}

#[test]
fn a_topic_template_routes_rows_by_a_column() {
    let redis = start_redis_with_events();
    let job = create_routed_job(&redis);

    job.run(&[]).assert_exit_code(0);

    assert_eq!(collect_keys(&read_records(&job, "click")), ["event:1", "event:3"]);
    assert_eq!(collect_keys(&read_records(&job, "view")), ["event:2"]);
}

#[test]
fn a_row_whose_topic_is_null_invalid_or_the_dead_letter_topic_is_a_bad_row() {
    let redis = start_redis_with_events();
    redis.run_command("HSET event:null id 4");
    redis.run_command("HSET event:slash kind a/b");
    redis.run_command(&format!("HSET event:long kind {}", "x".repeat(250)));
    redis.run_command("HSET event:own kind dead");
    let job = with_dead_letters(create_routed_job(&redis));

    job.run(&[]).assert_exit_code(3);

    assert_eq!(collect_keys(&read_records(&job, "dead")), ["event:long", "event:null", "event:own", "event:slash"]);
    assert_eq!(read_records(&job, "click").len() + read_records(&job, "view").len(), 3);
}

#[test]
fn a_row_whose_topic_name_collides_with_an_existing_topic_is_a_bad_row() {
    let redis = start_redis_with_events();
    redis.run_command("HSET event:4 kind a_b");
    let job = with_dead_letters(create_routed_job(&redis));
    // Kafka rejects a topic name that differs from an existing one only in `.` and `_`.
    job.kafka.create_topic(&job.get_topic("a.b"), 1, &[]);

    job.run(&[]).assert_exit_code(3);

    assert_eq!(collect_keys(&read_records(&job, "dead")), ["event:4"]);
}

#[test]
fn a_fixed_partition_that_a_routed_topic_does_not_have_is_reported() {
    let redis = start_redis_with_events();
    let job = create_routed_job(&redis).with_sink_option("partition", 2);
    job.kafka.create_topic(&job.get_topic("view"), 2, &[]);

    job.run(&[]).assert_exit_code(1).assert_stderr_contains("has 2 partitions");
}

#[test]
fn routing_to_a_topic_with_a_small_size_limit_late_in_a_run_causes_no_loss_or_duplicates() {
    let redis = Redis::start();
    let build_push_command =
        |id| format!(r#"RPUSH event:all {{"id":{id},"kind":"{}"}}"#, if id < 2_500 { "click" } else { "small" });
    redis.run_commands(&(0..3_000).map(build_push_command).collect::<Vec<_>>());
    for semantics in ["EXACTLY_ONCE", "NON"] {
        let job =
            create_routed_job(&redis).with_table_option("data_type", "list").with_sink_option("semantics", semantics);
        job.kafka.create_topic(&job.get_topic("small"), 1, &[("max.message.bytes", "1000")]);

        job.run(&[]).assert_exit_code(0);

        let sent_records = [read_records(&job, "click"), read_records(&job, "small")].concat();
        assert_eq!(sent_records.len(), 3_000, "{semantics}");
        assert!(
            sent_records.iter().map(|record| record.parse_json()["id"].as_u64().unwrap()).eq(0..3_000),
            "{semantics}"
        );
    }
}

#[test]
fn a_batch_without_exactly_once_keeps_no_state_and_opens_no_transaction() {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 100);
    for semantics in ["NON", "at_least_once"] {
        let job = Job::new_batch(&redis, STRINGS).with_sink_option("semantics", semantics);

        job.run(&[]).assert_exit_code(0);

        job.audit_topics(&redis).assert_clean();
        assert_eq!(job.kafka.get_partition_count(&job.get_state_topic()), 0);
        assert_eq!(job.kafka.get_end_offset(&job.get_topic("string")), 100);
    }
}

#[test]
fn a_record_that_the_broker_rejects_fails_the_run_with_and_without_exactly_once() {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 10);
    for semantics in ["NON", "EXACTLY_ONCE"] {
        let job = Job::new_batch(&redis, STRINGS)
            .with_sink_option("semantics", semantics)
            .with_env_option("retry.timeout", "2s");
        // With the delay below, every record exceeds this maximum age when it reaches the broker.
        let topic_config = [("message.timestamp.before.max.ms", "0")];
        job.kafka.create_topic(&job.get_topic("string"), 1, &topic_config);
        let delaying_proxy = Proxy::for_kafka(&job.kafka);
        delaying_proxy.delay_replies(Duration::from_millis(5));

        let outcome = job.clone().with_kafka_proxy(&delaying_proxy).run(&[]);

        outcome.assert_exit_code(1).assert_stderr_contains(&job.get_topic("string")).assert_stderr_contains("Broker: ");
        assert!(!outcome.stderr.contains("trying again"), "{}", outcome.stderr);
    }
}

#[test]
fn missing_topics_are_created_with_the_configured_settings_and_existing_ones_are_unchanged() {
    let redis = Redis::start();
    let tables = [Table::Strings, Table::Sets];
    let job = Job::new_incremental(&redis, &tables)
        .with_sink_option("topic.partitions", 3)
        .with_sink_option("topic.replication_factor", 1);
    let job = job.with_sink_option("topic.config", json!({ "segment.ms": 123_456 }));
    let state_topic = job.get_topic("own-state");
    let created_topic = job.get_topic("string");
    let existing_topic = job.get_topic("set");
    job.kafka.create_topic(&existing_topic, 2, &[]);
    let job = job.with_sink_option("state_topic", &state_topic).with_sink_option("transaction_prefix", &state_topic);

    job.run(&[]).assert_exit_code(0).assert_stderr_contains(&format!("the topic {existing_topic} would expire"));

    let kafka = &job.kafka;
    assert_eq!(
        [&created_topic, &existing_topic, &state_topic, &job.get_state_topic()]
            .map(|topic| kafka.get_partition_count(topic)),
        [3, 2, 1, 0]
    );
    assert_eq!(kafka.get_topic_setting(&created_topic, "segment.ms"), "123456");
    assert_eq!(
        [&created_topic, &existing_topic].map(|topic| kafka.get_topic_setting(topic, "cleanup.policy")),
        ["compact", "delete"]
    );
}

#[test]
fn a_failure_to_create_a_topic_is_reported_with_the_reason_from_the_broker() {
    let redis = Redis::start();
    let job = Job::new_batch(&redis, STRINGS);

    job.clone()
        .with_sink_option("topic.replication_factor", 9)
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("replication factor");
    job.with_sink_option("topic.config", json!({ "retention.msec": 1 }))
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("topic.config");
}

#[test]
fn client_settings_take_effect_with_java_and_librdkafka_property_names() {
    let redis = start_redis_with_events();
    redis.run_command(&format!("HSET event:big note {}", "x".repeat(5_000)));
    let java_config = json!({
        "max.request.size": 4_000, "acks": "all", "buffer.memory": 33_554_432, "compression.type": "zstd",
        "batch.size": 16_384, "linger.ms": 1, "request.timeout.ms": 60_000, "client.id": "mine", "retries": 3,
        "key.serializer": "org.apache.kafka.common.serialization.StringSerializer",
    });
    let librdkafka_config =
        json!({ "message.max.bytes": 4_000, "compression.codec": "gzip", "queue.buffering.max.ms": 1 });
    for config in [java_config, librdkafka_config] {
        let job = with_dead_letters(create_event_job(&redis).with_sink_option("kafka.config", config));

        job.run(&[]).assert_exit_code(3);

        assert_eq!(read_records(&job, "event").len(), 3);
        assert_eq!(collect_keys(&read_records(&job, "dead")), ["event:big"]);
    }
    create_event_job(&redis)
        .with_sink_option("kafka.config", json!({ "acks": 1 }))
        .run(&[])
        .assert_exit_code(2)
        .assert_stderr_contains("`acks`");
}

#[test]
fn the_java_default_timeouts_and_a_long_linger_do_not_stop_a_job() {
    let redis = start_redis_with_events();
    for config in [
        json!({ "delivery.timeout.ms": 120_000, "request.timeout.ms": 30_000 }),
        json!({ "transaction.timeout.ms": 900_000 }),
        json!({ "linger.ms": 5_000, "max.request.size": 1_048_576, "receive.buffer.bytes": 32_768 }),
    ] {
        let job = create_event_job(&redis).with_sink_option("kafka.config", config);
        assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("event").sent_count, 3);
    }
}
