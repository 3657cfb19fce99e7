use super::support::*;
use crate::format::{KeySpec, ValueSpec};
use crate::job::{Job, RedisSink, RedisWriteMode, Sink};

fn format_redis_job(source: &str, sink: &str) -> String {
    format_job("", &format!("{USER_TABLE}, {source}"), "Redis", &format!("host = r, data_type = list, {sink}"))
}

fn get_redis_sink(job: &Job) -> &RedisSink {
    let Sink::Redis(sink) = &job.pipelines[0].sink else { panic!("not a Redis sink") };
    sink
}

#[test]
fn key_is_a_column_a_literal_or_a_template() {
    for (options, parts) in [
        ("key = id", &["<id>"][..]),
        ("key = \"u:{id}\"", &["u:{id}"]),
        ("key = \"${table_name}s\"", &["users"]),
        ("key = \"u:{id}:${name}:{other}\", support_custom_key = true", &["u:", "<id>", ":", "<name>", ":other"]),
        ("key = \"{{id}}:x\", support_custom_key = true", &["{", "<id>", "}:x"]),
    ] {
        let job = parse_valid_job(&format_redis_job("", options));
        assert_eq!(get_first_table(&job).record.key, KeySpec::Text(build_template(parts)), "{options}");
    }
    assert_rejected(&format_redis_job("", "key = \"u:${id}\""), "`support_custom_key = true`");
}

#[test]
fn values_and_hash_fields_come_from_columns() {
    let parse_sink_job = |options| parse_valid_job(&format_redis_job("", &format!("key = out, {options}")));

    let list_job = parse_sink_job("value_field = name, expire = 60");
    assert_eq!(get_redis_sink(&list_job).write_mode, RedisWriteMode::List);
    assert_eq!(get_redis_sink(&list_job).expire_seconds, Some(60));
    assert_eq!(get_first_table(&list_job).record.value, ValueSpec::Text(build_template(&["<name>"])));

    let hash_job = parse_sink_job("data_type = hash, expire = -1");
    assert_eq!(get_redis_sink(&hash_job).write_mode, RedisWriteMode::Hash);
    assert_eq!(get_redis_sink(&hash_job).expire_seconds, None);
    assert_eq!(get_first_table(&hash_job).record.headers, ["id", "name", "kind"]);

    let hash_field_job = parse_sink_job("data_type = hash, hash_key_field = id, hash_value_field = seen");
    let record = &get_first_table(&hash_field_job).record;
    assert_eq!(get_redis_sink(&hash_field_job).write_mode, RedisWriteMode::HashField);
    assert_eq!(record.route, Some(build_template(&["<id>"])));
    assert_eq!(record.value, ValueSpec::Text(build_template(&["seen"])));
}

#[test]
fn job_that_would_read_its_own_output_is_rejected() {
    let format_copy_job = |sink| {
        format_redis_job("read_key_enabled = true", &format!("data_type = string, support_custom_key = true, {sink}"))
    };
    for sink in ["key = \"user:all\"", "key = \"user:{id}\"", "key = \"{key}:copy\"", "key = key"] {
        assert_rejected(&format_copy_job(sink), "would read its own output");
    }
    for sink in ["key = \"copy:{key}\"", "key = key, db_num = 1", "key = key, port = 1", "key = key, data_type = set"] {
        assert_eq!(parse_valid_job(&format_copy_job(sink)).warnings, [""; 0]);
    }
    assert!(parse_valid_job(&format_copy_job("key = name")).warnings[0].contains("to avoid reading its own output"));
}

#[test]
fn redis_sink_is_rejected_in_a_streaming_job() {
    assert_rejected(&(format_redis_job("", "key = out") + "env.job.mode = STREAMING"), "supports only batch jobs");
}
