//! Rows in other partitions than the job writes them to.

use super::{assert_no_differences, get_report, list_differences, run_repair, start_redis_with_strings};
use crate::support::{Deployment, Job, Record, Redis, SchemaRegistry, Table};

const PARTITION_COUNT: i32 = 3;

/// Returns a copy of `record` for the partition that is `distance` after its own.
fn shift_partition(record: &Record, distance: i32) -> Record {
    Record { partition: (record.partition + distance) % PARTITION_COUNT, ..record.clone() }
}

fn to_tombstone(record: &Record) -> Record {
    Record { value: None, ..record.clone() }
}

fn sum_counts(report: &serde_json::Value, field: &str) -> u64 {
    report["tables"].as_array().unwrap().iter().map(|table| table[field].as_u64().unwrap()).sum()
}

#[test]
fn a_row_is_a_difference_while_it_is_live_in_another_partition() {
    let redis = start_redis_with_strings(30);
    let job = Job::new_incremental(&redis, &[Table::Strings]).with_sink_option("topic.partitions", PARTITION_COUNT);
    job.run(&[]).assert_exit_code(0);
    let topic = job.get_topic("string");
    let records = job.read_history(Table::Strings);
    // Every row has a copy, so the copies are in partitions both before and after those of the originals.
    let copies: Vec<_> = records.iter().map(|record| shift_partition(record, 1)).collect();
    job.kafka.produce_records(&topic, &copies);
    let report = get_report(&job, &[], 1);
    assert_eq!(["misplaced", "repeated", "extra"].map(|field| sum_counts(&report, field)), [30, 0, 0]);

    job.kafka.produce_records(&topic, &copies.iter().map(to_tombstone).collect::<Vec<_>>());
    assert_no_differences(&job);

    let find_record = |key| records.iter().find(|record| record.key_as_str() == key).unwrap();
    let [moved, deleted] = ["string:1", "string:2"].map(find_record);
    redis.run_command("DEL string:2");
    let changes = [to_tombstone(moved), shift_partition(moved, 2), to_tombstone(deleted), shift_partition(deleted, 2)];
    job.kafka.produce_records(&topic, &changes);
    assert_eq!(list_differences(&job, 1), [r#"extra "string:2""#, r#"misplaced "string:1""#]);
}

#[test]
fn added_partitions_make_upsert_rows_misplaced_until_the_next_run() {
    let registry = SchemaRegistry::start();
    let redis = Redis::start();
    for table in Table::ALL {
        redis.populate_table(table, 20);
    }
    let json_job = Job::new_incremental(&redis, &Table::ALL);
    let avro_job = Job::new_incremental(&redis, &Table::ALL)
        .with_sink_option("format", "avro")
        .with_sink_option("schema.registry.url", registry.get_url());
    for job in [json_job, avro_job].map(|job| job.with_sink_option("topic.partitions", 2)) {
        job.run(&[]).assert_exit_code(0);
        assert_no_differences(&job);
        for table in Table::ALL {
            job.kafka.increase_partitions(&job.get_topic(table.get_name()), 5);
        }
        let report = get_report(&job, &[], 1);
        for table in report["tables"].as_array().unwrap() {
            assert_eq!(table["misplaced"] == 0, table["name"] == "stream", "{table}");
        }
        assert_eq!(["missing", "extra", "stale"].map(|field| sum_counts(&report, field)), [0; 3]);

        redis.run_commands(&(0..20).map(|id| format!("XADD stream:{id} * n 1")).collect::<Vec<_>>());
        job.run(&[]).assert_exit_code(0);
        assert_no_differences(&job);
    }
}

#[test]
fn a_changed_partition_option_makes_rows_misplaced_until_the_next_run() {
    let redis = start_redis_with_strings(5);
    redis.populate_table(Table::Streams, 5);
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Streams])
        .with_sink_option("topic.partitions", PARTITION_COUNT)
        .with_sink_option("partition", 2);
    job.run(&[]).assert_exit_code(0);
    assert_no_differences(&job);

    let edited_job = job.with_sink_option("partition", 0);
    assert_eq!(get_report(&edited_job, &[], 1)["tables"][0]["misplaced"], 5);
    edited_job.run(&[]).assert_exit_code(0);
    assert_no_differences(&edited_job);
}

#[test]
fn repair_removes_every_difference_from_a_topic_that_another_tool_has_filled() {
    let redis = start_redis_with_strings(12);
    redis.populate_table(Table::Sets, 4);
    redis.populate_table(Table::Streams, 12);
    let tables = [Table::Strings, Table::Sets, Table::Streams];
    // A full batch writes no owner header.
    let reference_job = Job::new_batch(&redis, &tables).with_sink_option("topic.partitions", PARTITION_COUNT);
    reference_job.run(&[]).assert_exit_code(0);
    let job = Job::new_incremental(&redis, &tables);
    for table in tables {
        let mut records = Vec::new();
        for (index, record) in reference_job.read_history(table).into_iter().enumerate() {
            match index % 3 {
                0 => records.extend([record.clone(), record]),
                1 => records.extend([shift_partition(&record, 1), record]),
                _ => records.extend([shift_partition(&record, 1), shift_partition(&record, 2)]),
            }
        }
        let topic = job.get_topic(table.get_name());
        job.kafka.create_topic(&topic, PARTITION_COUNT as usize, &[("cleanup.policy", "compact")]);
        job.kafka.produce_records(&topic, &records);
    }
    redis.run_commands(&["DEL string:1 set:1", "SET string:2 77", "SET string:new 1"].map(String::from));
    let report = get_report(&job, &[], 1);
    assert_eq!(["missing", "extra"].map(|field| sum_counts(&report, field)), [1, 4]);
    assert!(sum_counts(&report, "misplaced") > 0, "{report}");

    run_repair(&job);
    assert_no_differences(&job);
}

#[test]
fn the_tombstone_of_a_key_with_an_earlier_schema_id_does_not_delete_the_row() {
    let registry = SchemaRegistry::start();
    let redis = Redis::start();
    redis.run_command("SADD set:1 7");
    let job = Job::new_incremental(&redis, &[Table::Sets])
        .with_sink_option("format", "avro")
        .with_sink_option("schema.registry.url", registry.get_url());
    job.run(&[]).assert_exit_code(0);
    let mut earlier_record = job.read_history(Table::Sets).remove(0);
    // The schema ID is in bytes 1 to 4.
    earlier_record.key[1] = 0x7f;
    job.kafka.produce_records(&job.get_topic("set"), std::slice::from_ref(&earlier_record));
    assert_eq!(list_differences(&job, 1), [r#"extra "set:1", member "7""#]);

    job.kafka.produce_records(&job.get_topic("set"), &[to_tombstone(&earlier_record)]);
    assert_no_differences(&job);
}

#[test]
fn a_running_job_is_compared_with_the_partition_count_that_it_uses() {
    let redis = start_redis_with_strings(50);
    let job = Job::new_streaming(&redis, &[Table::Strings])
        .with_source_option("splits", 2)
        .with_sink_option("topic.partitions", 1);
    let process = job.start_until_caught_up();
    job.kafka.increase_partitions(&job.get_topic("string"), PARTITION_COUNT as usize);
    assert_no_differences(&job);
    process.stop().assert_exit_code(0);
    assert!(sum_counts(&get_report(&job, &[], 1), "misplaced") > 0);

    let _process = job.start_until_caught_up();
    assert_no_differences(&job);
}
