//! A full batch job without faults: its rows, topics and summary.

use std::collections::HashMap;

use apache_avro::types::Value as Avro;
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use super::{describe_records, start_populated_redis};
use crate::support::{Deployment, Job, Keyferry, Record, Redis, SchemaRegistry, Table, WAIT_TIMEOUT, decode_avro};

#[test]
fn every_data_type_is_written_to_its_own_topic() {
    let redis = start_populated_redis(&Table::ALL, 300);
    redis.run_command("RPUSH list:0 1 1 7");
    let job = Job::new_batch(&redis, &Table::ALL);

    let outcome = job.run(&[]);

    outcome.assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();
    for table in Table::ALL {
        let summary = outcome.get_summary(table.get_name());
        assert_eq!(summary.topic, Some(job.get_topic(table.get_name())));
        assert_eq!(summary.sent_count, table.read_expected_rows(&redis).len() as u64, "{table:?}");
        assert_eq!(
            [summary.key_count, summary.unchanged_count, summary.deleted_count, summary.bad_count],
            [300, 0, 0, 0],
            "{table:?}"
        );
    }
}

#[test]
fn one_scan_serves_all_tables_and_nothing_is_written_to_redis() {
    let redis = start_populated_redis(&Table::ALL, 300);
    let initial_write_count = redis.get_info_counter("rdb_changes_since_last_save");
    let page_count = redis.query::<u64>("DBSIZE") / 50;

    Job::new_batch(&redis, &Table::ALL).with_table_option("batch_size", 50).run(&[]).assert_exit_code(0);

    let scan_count = redis.get_call_count("scan");
    assert!((page_count / 2..page_count * 2).contains(&scan_count), "{scan_count} scans");
    assert_eq!(redis.get_info_counter("rdb_changes_since_last_save"), initial_write_count);
    assert_eq!(redis.get_call_count("config|set") + redis.get_call_count("keys"), 0);
}

#[test]
fn a_read_limit_throttles_redis_reads_as_well_as_records() {
    let redis = start_populated_redis(&[Table::Strings], 10_000);
    let job = Job::new_batch(&redis, &[Table::Strings]).with_rate_limit(100);

    job.start_until_committed(&[], 200).stop().assert_exit_code(143);

    let read_count = redis.get_info_counter("keyspace_hits");
    let sent_count = job.read_history(Table::Strings).len() as u64;
    assert!(read_count < sent_count + 300, "{read_count} keys were read to send {sent_count} rows");
}

#[test]
fn keys_of_another_type_are_skipped_and_counted() {
    let redis = start_populated_redis(&[Table::Strings, Table::Hashes], 10);
    redis.run_command("HSET string:odd n 1");
    redis.run_command("SET hash:odd 1");
    let job = Job::new_batch(&redis, &[Table::Strings, Table::Hashes]);

    let outcome = job.run(&[]);

    assert_eq!(outcome.assert_exit_code(0).get_summary("string").skipped_count, 1);
    assert_eq!(outcome.get_summary("hash").skipped_count, 1);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn a_job_authenticates_and_reads_the_configured_database() {
    let redis = Redis::with_args(&["--requirepass", "sesame"]);
    redis.run_commands(&["SET string:here 3", "MOVE string:here 3", "SET string:elsewhere 0"].map(String::from));
    redis.run_command("ACL SETUSER reader on >open ~* +@read +@connection");
    let job = Job::new_batch(&redis, &[Table::Strings])
        .with_source_option("user", "reader")
        .with_source_option("auth", "open")
        .with_source_option("db_num", 3);
    // In Redis 6, SELECT is in the ACL category `keyspace` instead of `connection`.
    if !redis.query::<Vec<String>>("ACL CAT connection").iter().any(|command| command == "select") {
        job.run(&[]).assert_exit_code(1).assert_stderr_contains("'select'");
        redis.run_command("ACL SETUSER reader +select");
    }

    job.run(&[]).assert_exit_code(0);

    assert_eq!(describe_records(&job.read_history(Table::Strings)), [r#"string:here={"n":3}"#]);
}

#[test]
fn a_row_goes_to_the_same_partition_as_with_the_java_partitioner() {
    let redis = start_populated_redis(&[Table::Strings, Table::Sets], 100);
    let job = Job::new_batch(&redis, &[Table::Strings, Table::Sets]).with_sink_option("topic.partitions", 5);
    job.run(&[]).assert_exit_code(0);
    let records = [job.read_history(Table::Strings), job.read_history(Table::Sets)].concat();

    let reference_topic = job.get_topic("reference");
    job.kafka.create_topic(&reference_topic, 5, &[]);
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &job.kafka.bootstrap_servers).set("partitioner", "murmur2");
    let producer: BaseProducer = config.create().unwrap();
    for record in &records {
        producer.send(BaseRecord::<_, ()>::to(&reference_topic).key(&record.key)).unwrap();
    }
    producer.flush(WAIT_TIMEOUT).unwrap();

    let map_keys_to_partitions = |records: Vec<Record>| -> HashMap<_, _> {
        records.into_iter().map(|record| (record.key, record.partition)).collect()
    };
    assert_eq!(records.len(), 400);
    assert_eq!(map_keys_to_partitions(records), map_keys_to_partitions(job.kafka.read_history(&reference_topic)));
}

#[test]
fn a_long_list_keeps_its_order_in_one_partition_with_or_without_the_watch_permission() {
    let redis = Redis::with_args(&["--user", "reader", "on", ">open", "~*", "+@read", "+@connection"]);
    let mut rng = fastrand::Rng::with_seed(1);
    let elements: Vec<_> = (0..5_000).map(|_| rng.u64(..100)).collect();
    redis.run_commands(&elements.iter().map(|element| format!("RPUSH list:long {element}")).collect::<Vec<_>>());
    let create_job = || Job::new_batch(&redis, &[Table::Lists]).with_sink_option("topic.partitions", 5);

    for job in [create_job(), create_job().with_source_option("user", "reader").with_source_option("auth", "open")] {
        job.run(&[]).assert_exit_code(0);

        let history = job.read_history(Table::Lists);
        assert!(history.iter().all(|record| record.partition == history[0].partition));
        let sent_elements: Vec<_> = history.iter().map(|record| record.parse_json()["n"].as_u64().unwrap()).collect();
        assert_eq!(sent_elements, elements);
        job.audit_topics(&redis).assert_clean();
    }
}

#[test]
fn every_column_type_is_written_as_compact_json_in_schema_order() {
    let redis = Redis::start();
    let value = r#"{"row": {"zip": "01234"}, "map": {"b": 2, "a": 1}, "list": [1, null], "at": "2024-03-05 07:08:09.120",
        "time": "07:08:09", "day": "2024/3/5", "raw": "aGk=", "price": "12.50", "double": 2.5, "float": 0.5,
        "big": 9007199254740993, "int": "7", "small": -300, "tiny": -1, "flag": "yes", "text": "naïve \"ü\"", "extra": 1}"#;
    redis.run_args(&["SET", "typed:1", value]);
    let fields = json!({
        "text": "string", "flag": "boolean", "tiny": "tinyint", "small": "smallint", "int": "int", "big": "bigint",
        "float": "float", "double": "double", "price": "decimal(10,1)", "raw": "bytes", "day": "date", "time": "time",
        "at": "timestamp", "list": "array<int>", "map": "map<string,int>", "row": { "zip": "string" }, "absent": "int",
    });
    let table =
        json!({ "keys": "typed:*", "data_type": "string", "read_key_enabled": true, "schema": { "fields": fields } });
    let job = Job::new_batch(&redis, &[]).with_table_config(table);

    job.run(&[]).assert_exit_code(0);

    let expected = concat!(
        r#"typed:1={"key":"typed:1","text":"naïve \"ü\"","flag":true,"tiny":-1,"small":-300,"int":7,"#,
        r#""big":9007199254740993,"float":0.5,"double":2.5,"price":12.5,"raw":"aGk=","day":"2024-03-05","#,
        r#""time":"07:08:09","at":"2024-03-05T07:08:09.12","list":[1,null],"map":{"a":1,"b":2},"#,
        r#""row":{"zip":"01234"},"absent":null}"#,
    );
    assert_eq!(describe_records(&job.kafka.read_history(&job.get_topic("typed"))), [expected]);
}

#[test]
fn text_values_fill_the_declared_columns() {
    let redis = Redis::start();
    redis.run_args(&["SET", "person:1", "Ann Lee|41"]);
    let schema = json!({ "fields": { "name": "string", "age": "int" } });
    let table = json!({
        "keys": "person:*", "data_type": "string", "format": "text", "field_delimiter": "|", "schema": schema,
    });
    let job = Job::new_batch(&redis, &[]).with_table_config(table);

    job.run(&[]).assert_exit_code(0);

    assert_eq!(
        describe_records(&job.kafka.read_history(&job.get_topic("person"))),
        [r#"person:1={"name":"Ann Lee","age":41}"#]
    );
}

#[test]
fn the_apache_library_decodes_avro_records_with_and_without_a_registry() {
    const SCHEMA: &str = r#"{"type": "record", "name": "order", "fields": [
        {"name": "id", "type": "long"},
        {"name": "note", "type": ["null", "string"], "default": null},
        {"name": "placed", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "items", "type": {"type": "array", "items": ["null", "string"]}}]}"#;
    let redis = Redis::start();
    redis.run_command(r#"SET order:1 {"id":-5,"placed":"1970-01-01T00:00:01.5","items":["tea","milk"]}"#);
    let non_null_string = |text: &str| Avro::Union(1, Box::new(text.into()));
    let expected = Avro::Record(vec![
        ("id".into(), Avro::Long(-5)),
        ("note".into(), Avro::Union(0, Box::new(Avro::Null))),
        ("placed".into(), Avro::TimestampMillis(1_500)),
        ("items".into(), Avro::Array(vec![non_null_string("tea"), non_null_string("milk")])),
    ]);
    let export_record = |registry_url: Option<String>| {
        let table = json!({ "keys": "order:*", "data_type": "string", "schema_file": "order.avsc" });
        let job = Job::new_batch(&redis, &[])
            .with_table_config(table)
            .with_sink_option("format", "avro")
            .with_sink_option("schema.registry.url", registry_url);
        job.write_file("order.avsc", SCHEMA);
        job.run(&[]).assert_exit_code(0);
        let [record] = job.kafka.read_history(&job.get_topic("order")).try_into().unwrap();
        assert_eq!(record.key_as_str(), "order:1");
        record.value.unwrap()
    };

    assert_eq!(decode_avro(SCHEMA, &export_record(None)), expected);
    let registry = SchemaRegistry::start();
    assert_eq!(registry.decode_record(&export_record(Some(registry.get_url()))), expected);
}

#[test]
fn a_standalone_redis_block_prints_its_rows_with_variables_and_overrides_applied() {
    let redis = start_populated_redis(&[Table::Strings], 2);
    let redis_block = r#"Redis { host = "127.0.0.1", port = ${port}, keys = "nothing:*", data_type = string }"#;
    let job = Job::new_batch(&redis, &[]);
    let job_file = job.write_file("bare.conf", redis_block);
    let port_variable = format!("port={}", redis.get_port());

    let outcome = Keyferry::run(&["run", &job_file, "-i", &port_variable, "--set", "source.Redis.keys=string:*"]);

    let mut lines: Vec<_> = outcome.assert_exit_code(0).stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, [r#"{"table":"string","row":{"content":"0"}}"#, r#"{"table":"string","row":{"content":"1"}}"#]);
}
