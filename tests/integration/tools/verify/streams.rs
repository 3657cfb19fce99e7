//! Redis stream entries that were sent under an earlier schema.

use serde_json::json;

use super::{assert_no_differences, assert_single_note, duplicate_last_record, get_report, list_differences};
use crate::support::{Deployment, Job, Record, Redis, SchemaRegistry, Table};

fn add_entries(redis: &Redis, entry_numbers: std::ops::RangeInclusive<u32>) {
    let commands: Vec<_> = entry_numbers.map(|number| format!("XADD stream:1 {number}-0 n {number}")).collect();
    redis.run_commands(&commands);
}

fn add_column(job: Job) -> Job {
    job.with_table_option("schema", json!({ "fields": { "entry_id": "string", "n": "bigint", "added": "string" } }))
}

fn format_entry_key(entry_number: u32) -> String {
    json!({ "key": "stream:1", "member": format!("{entry_number}-0") }).to_string()
}

#[test]
fn a_schema_change_hides_no_missing_stale_or_repeated_entry() {
    let redis = Redis::start();
    add_entries(&redis, 1..=3);
    let job = Job::new_incremental(&redis, &[Table::Streams]);
    job.run(&[]).assert_exit_code(0);
    add_entries(&redis, 4..=5);
    let job = add_column(job);
    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("stream").sent_count, 2);
    assert_single_note(&get_report(&job, &[], 0), &["3 entries", "earlier schema"]);

    add_entries(&redis, 6..=6);
    // This copy has the earlier schema, but follows the schema change.
    duplicate_last_record(&job, Table::Streams, &format_entry_key(1));
    duplicate_last_record(&job, Table::Streams, &format_entry_key(4));
    let record = job.read_history(Table::Streams).into_iter().find(|record| record.key_as_str() == format_entry_key(5));
    job.kafka.produce_records(&job.get_topic("stream"), &[Record { value: Some(b"{}".into()), ..record.unwrap() }]);
    let expected_differences = [
        r#"missing "stream:1", member "6-0""#,
        r#"stale "stream:1", member "1-0""#,
        r#"stale "stream:1", member "5-0""#,
        r#"repeated "stream:1", member "4-0""#,
    ];
    assert_eq!(list_differences(&job, 1), expected_differences);
}

#[test]
fn an_entry_is_found_under_the_record_key_of_an_earlier_format() {
    let registry = SchemaRegistry::start();
    let redis = Redis::start();
    let json_job = Job::new_incremental(&redis, &[Table::Streams]).with_sink_option("topic.partitions", 3);
    let avro_job =
        json_job.clone().with_sink_option("format", "avro").with_sink_option("schema.registry.url", registry.get_url());
    for job in [&json_job, &avro_job, &json_job] {
        redis.run_command("XADD stream:1 * n 1");
        job.run(&[]).assert_exit_code(0);
        assert_no_differences(job);
    }
    redis.run_command("XADD stream:1 * n 1");
    assert_eq!(get_report(&json_job, &[], 1)["tables"][0]["missing"], 1);
}

#[test]
fn a_schema_change_hides_no_missing_entry_if_record_keys_are_built_from_columns() {
    let redis = Redis::start();
    add_entries(&redis, 1..=4);
    let job = Job::new_incremental(&redis, &[Table::Streams]).with_sink_option("partition_key_fields", ["n"]);
    job.run(&[]).assert_exit_code(0);
    let job = add_column(job);
    job.run(&[]).assert_exit_code(0);
    assert_single_note(&get_report(&job, &[], 0), &["4 entries", "earlier schema"]);

    // Every historic record is accounted for by one of the first four entries.
    add_entries(&redis, 5..=5);
    assert_eq!(list_differences(&job, 1), [r#"missing "stream:1""#]);

    // The records of the trimmed entries do not account for an entry after one that has a record.
    job.run(&[]).assert_exit_code(0);
    redis.run_command("XTRIM stream:1 MAXLEN 3");
    assert_no_differences(&job);
    add_entries(&redis, 6..=6);
    assert_eq!(list_differences(&job, 1), [r#"missing "stream:1""#]);
    assert!(get_report(&job, &[], 1)["notes"].to_string().contains("`keyferry run --full --table`"));
}
