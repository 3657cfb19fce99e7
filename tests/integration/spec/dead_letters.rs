//! Bad rows: each is dead-lettered once and does not affect other rows.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{
    build_table_config, collect_keys, collect_sorted, read_records, start_redis_with_commands, with_dead_letters,
};
use crate::support::{Deployment, Job, Record, Redis, Table};

const STRINGS: &[Table] = &[Table::Strings];

fn decode_stored_value(dead_letter: &Record) -> Vec<u8> {
    BASE64_STANDARD.decode(dead_letter.parse_json()["value_base64"].as_str().unwrap()).unwrap()
}

#[test]
fn a_dead_letter_describes_its_row_once_and_the_job_exits_3_until_the_row_is_fixed() {
    let redis = start_redis_with_commands(&["SET string:good 1", r#"SET string:bad {"n":1.9}"#]);
    let job = with_dead_letters(Job::new_incremental(&redis, STRINGS));

    for _ in 0..2 {
        assert_eq!(job.run(&[]).assert_exit_code(3).get_summary("string").bad_count, 1);
    }
    redis.run_command("SET string:bad 2");
    job.run(&[]).assert_exit_code(0);

    job.audit_topics(&redis).assert_clean();
    let [dead_letter] = &read_records(&job, "dead")[..] else { panic!("expected exactly one dead letter") };
    let body = dead_letter.parse_json();
    assert_eq!([&body["table"], &body["key"], &body["column"]], ["string", "string:bad", "n"]);
    assert!(body["reason"].as_str().unwrap().contains("fraction"), "{body}");
    assert_eq!(decode_stored_value(dead_letter), br#"{"n":1.9}"#);
}

#[test]
fn a_bad_member_affects_neither_its_collection_nor_other_keys() {
    let tables = [Table::Lists, Table::Sets, Table::SortedSets, Table::Entries, Table::Streams];
    let redis = Redis::start();
    for table in tables {
        redis.populate_table(table, 3);
    }
    let expected_counts = tables.map(|table| table.read_expected_rows(&redis).len() as u64);
    for invalid_write in
        ["LINSERT list:1 AFTER 0 x", "SADD set:1 x", "ZADD zset:1 1 x", "HSET entries:1 x x", "XADD stream:1 * n x"]
    {
        redis.run_command(invalid_write);
    }
    let job = with_dead_letters(Job::new_batch(&redis, &tables));

    let outcome = job.run(&[]);

    assert_eq!(tables.map(|table| outcome.assert_exit_code(3).get_summary(table.get_name()).bad_count), [1; 5]);
    assert_eq!(tables.map(|table| job.read_history(table).len() as u64), expected_counts);
    assert_eq!(collect_keys(&read_records(&job, "dead")), ["entries:1", "list:1", "set:1", "stream:1", "zset:1"]);
}

#[test]
fn dead_letters_commit_with_their_rows_so_a_crash_neither_loses_nor_duplicates_one() {
    let redis = Redis::start();
    let commands: Vec<_> = (0..400).map(|index| format!("SET string:{index} {}", ["1", "x"][index % 2])).collect();
    redis.run_commands(&commands);
    let job = with_dead_letters(Job::new_batch(&redis, STRINGS));
    for failpoint in ["crash-before-commit=2", "crash-after-commit=1"] {
        job.clone().with_rate_limit(400).with_failpoints(failpoint).run(&[]).assert_crashed();
    }

    assert_eq!(job.run(&[]).assert_exit_code(3).get_summary("string").bad_count, 200);

    assert_eq!(
        collect_keys(&read_records(&job, "dead")),
        collect_sorted((1..400).step_by(2).map(|index| format!("string:{index}")))
    );
    assert_eq!(job.read_history(Table::Strings).len(), 200);
}

#[test]
fn a_value_over_the_nesting_or_size_limit_is_one_bad_row() {
    let redis = start_redis_with_commands(&["SET string:good 1", &format!("SETRANGE string:huge {} x", 64 << 20)]);
    redis.run_command(&format!(r#"SET string:deep {{"n":1,"other":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000)));
    let job = with_dead_letters(Job::new_batch(&redis, STRINGS));

    job.run(&[]).assert_exit_code(3);

    assert_eq!(collect_keys(&job.read_history(Table::Strings)), ["string:good"]);
    let reasons = collect_sorted(
        read_records(&job, "dead")
            .iter()
            .map(|dead_letter| format!("{} {}", dead_letter.key_as_str(), dead_letter.parse_json()["reason"])),
    );
    assert!(reasons.len() == 2 && reasons[0].contains("128") && reasons[1].contains("64 MiB"), "{reasons:?}");
}

/// Sends random values with sizes just below and above `max_message_bytes`, together with small values. Asserts that
/// each value is either sent intact or dead-lettered as too large.
fn assert_sent_or_dead_lettered(max_message_bytes: usize, compression: &str) {
    let mut rng = fastrand::Rng::with_seed(max_message_bytes as u64);
    let margins = [0, 64, 100, 128, 150, 200, 300].map(|margin| margin + max_message_bytes / 4096);
    let safe_size_bytes = max_message_bytes * 9 / 10 - 150;
    let mut sizes = Vec::from(margins.map(|margin| max_message_bytes - margin));
    sizes.extend([safe_size_bytes, max_message_bytes + 1]);
    let mut random_bytes = vec![0; max_message_bytes + 1];
    rng.fill(&mut random_bytes);
    sizes.extend((0..200).map(|_| rng.usize(1..300)));
    let values: BTreeMap<_, _> =
        sizes.into_iter().enumerate().map(|(index, size)| (format!("blob:{index}"), &random_bytes[..size])).collect();
    let redis = Redis::start();
    for (key, value) in &values {
        redis.run_args(&[b"SET", key.as_bytes(), value]);
    }
    let table_config = build_table_config("blob", "string", json!({ "data": "bytes" }));
    let job = with_dead_letters(Job::new_batch(&redis, &[]).with_table_config(table_config))
        .with_table_option("format", "text")
        .with_table_option("single_field_name", "data")
        .with_env_option("retry.timeout", "3s")
        .with_sink_option("format", "avro")
        .with_sink_option("kafka.config", json!({ "compression.type": compression }));
    job.kafka.create_topic(&job.get_topic("blob"), 2, &[("max.message.bytes", &max_message_bytes.to_string())]);
    job.kafka.create_topic(
        &job.get_topic("dead"),
        1,
        &[("max.message.bytes", &max_message_bytes.min(50_000).to_string())],
    );

    job.run(&[]).assert_exit_code(3);

    let sent_records = read_records(&job, "blob");
    let dead_letters = read_records(&job, "dead");
    assert_eq!(
        collect_sorted([collect_keys(&sent_records), collect_keys(&dead_letters)].concat()),
        Vec::from_iter(values.keys())
    );
    assert!(sent_records.iter().all(|record| record.value.as_ref().unwrap().ends_with(values[record.key_as_str()])));
    for dead_letter in &dead_letters {
        let value = values[dead_letter.key_as_str()];
        let stored_prefix = decode_stored_value(dead_letter);
        assert!(value.len() > safe_size_bytes, "a value of {} bytes fits in {max_message_bytes}", value.len());
        assert!(stored_prefix.len() > 100 && value.starts_with(&stored_prefix));
        assert!(dead_letter.parse_json()["reason"].as_str().unwrap().contains("too large"));
    }
}

#[test]
fn values_near_a_small_limit_are_sent_or_dead_lettered() {
    assert_sent_or_dead_lettered(1_000, "lz4");
    assert_sent_or_dead_lettered(100_000, "none");
}

#[test]
fn values_near_a_limit_of_megabytes_are_sent_or_dead_lettered() {
    assert_sent_or_dead_lettered(1_048_588, "lz4");
    assert_sent_or_dead_lettered(5_000_000, "lz4");
}

#[test]
fn values_that_compression_enlarges_are_sent_or_dead_lettered() {
    for compression in ["snappy", "zstd", "gzip"] {
        assert_sent_or_dead_lettered(1_000, compression);
        assert_sent_or_dead_lettered(2_000_000, compression);
    }
}

#[test]
fn a_row_with_an_oversized_key_or_header_is_dead_lettered() {
    let redis =
        start_redis_with_commands(&["HSET page:good title a", &format!("HSET page:{} title a", "k".repeat(3_000))]);
    redis.run_command(&format!("HSET page:header title {}", "t".repeat(3_000)));
    let table_config = build_table_config("page", "hash", json!({ "title": "string", "body": "string" }));
    let job = Job::new_batch(&redis, &[]).with_table_config(table_config);
    let job = with_dead_letters(job).with_sink_option("kafka_headers_fields", ["title"]);
    let job = job.with_sink_option("topic.config", json!({ "max.message.bytes": 1_000 }));

    job.run(&[]).assert_exit_code(3);

    assert_eq!(collect_keys(&read_records(&job, "page")), ["page:good"]);
    assert_eq!(read_records(&job, "dead").len(), 2);
}

#[test]
fn without_a_dead_letter_topic_an_oversized_value_stops_even_a_stateless_job() {
    let redis = start_redis_with_commands(&[&format!("SET blob:1 {}", "x".repeat(2_000_000))]);
    let table_config = build_table_config("blob", "string", json!({ "data": "string" }));
    let job = Job::new_batch(&redis, &[]).with_table_config(table_config);

    job.with_sink_option("semantics", "NON")
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("blob:1")
        .assert_stderr_contains("too large");
}
