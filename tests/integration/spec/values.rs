//! Values that frameworks write, in every command.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{build_table_config, describe_records, extract_rows, read_records, run_console_job, with_dead_letters};
use crate::support::{Job, Redis};

/// Returns a value of `tests/fixtures/values`.
pub fn read_fixture(name: &str) -> Vec<u8> {
    let mut entries = include_str!("../../fixtures/values/values.txt").lines().filter_map(|line| line.split_once(' '));
    BASE64_STANDARD.decode(entries.find(|&(entry_name, _)| entry_name == name).unwrap().1).unwrap()
}

#[test]
fn serialized_and_compressed_values_work_in_every_command() {
    let redis = Redis::start();
    let mut job = Job::new_incremental(&redis, &[]);
    let tables = [
        ("java", "java/order", "format"),
        ("pickle", "pickle/order-5", "format"),
        ("php", "php/order", "format"),
        ("msgpack", "msgpack/order", "format"),
        ("zstd", "zstd/plain", "compression"),
    ];
    for (name, fixture, option) in tables {
        redis.run_args(&[b"SET".to_vec(), format!("{name}:1").into(), read_fixture(fixture)]);
        let mut table = build_table_config(name, "string", json!({ "id": "int" }));
        table[option] = name.into();
        job = job.with_table_config(table);
    }

    for (command, args) in [("check", &[][..]), ("preview", &[]), ("run", &[]), ("repair", &["--yes"]), ("verify", &[])]
    {
        let outcome = job.run_command(command, args);
        assert!(!outcome.assert_exit_code(0).stdout.contains("bad row"), "{}", outcome.stdout);
    }

    for (name, ..) in tables {
        assert_eq!(describe_records(&read_records(&job, name)), [format!(r#"{name}:1={{"id":7}}"#)]);
    }
}

#[test]
fn a_wide_hash_is_read_with_equivalent_names_flattened_fields_and_paths() {
    let redis = Redis::start();
    let padding: String = (0..100).map(|index| format!(" other{index} 0")).collect();
    let tags: String = (0..30).map(|index| format!(" tags.[{index}] {index}")).collect();
    redis.run_command(&format!(r#"HSET user:1 UserName Ann address.city Oslo data {{"n":[4]}}{padding}"#));
    redis.run_command(&format!("HSET user:2{tags}{padding}"));

    let outcome = run_console_job(
        &redis,
        r#"keys = "user:*", data_type = hash, schema.columns = [
             { name = user_name, type = string }, { name = address, type = { city = string } }
             { name = n, type = int, path = "data.n[0]" }, { name = last_tag, type = int, path = "tags[29]" }]"#,
    );

    assert_eq!(
        extract_rows(&outcome),
        [
            r#"{"user_name":"Ann","address":{"city":"Oslo"},"n":4,"last_tag":null}"#,
            r#"{"user_name":null,"address":null,"n":null,"last_tag":29}"#
        ]
    );
}

#[test]
fn an_ambiguous_number_is_a_dead_letter_until_epoch_unit_is_set() {
    let redis = Redis::start();
    redis.run_command(r#"SET plan:1 {"until":253402214400000}"#);
    let table = build_table_config("plan", "string", json!({ "until": "date" }));
    let job = with_dead_letters(Job::new_incremental(&redis, &[]).with_table_config(table));

    job.run(&[]).assert_exit_code(3);
    let job = job.with_table_option("epoch_unit", "ms");
    job.run(&[]).assert_exit_code(0);

    assert!(describe_records(&read_records(&job, "dead"))[0].contains("set epoch_unit"));
    assert_eq!(describe_records(&read_records(&job, "plan")), [r#"plan:1={"until":"9999-12-31"}"#]);
}

#[test]
fn excluded_keys_are_ignored_by_scans_the_change_feed_and_verify() {
    let redis = Redis::start();
    redis.run_command("MSET user:1 1 user:1:lock x user:seq x");
    let table = build_table_config("user", "string", json!({ "n": "int" }));
    let job = Job::new_streaming(&redis, &[])
        .with_table_config(table)
        .with_table_option("exclude_keys", ["*:lock", "user:seq"]);
    let process = job.start_until_caught_up();

    redis.run_command("MSET user:2:lock x user:2 2");

    process.wait_until("the new key is sent", || read_records(&job, "user").len() >= 2);
    process.stop().assert_exit_code(0);
    assert_eq!(describe_records(&read_records(&job, "user")), [r#"user:1={"n":1}"#, r#"user:2={"n":2}"#]);
    job.run_command("verify", &[]).assert_exit_code(0);
}

#[test]
fn excluding_sent_keys_needs_repair_and_including_them_again_sends_them() {
    let redis = Redis::start();
    redis.run_command("MSET user:1 1 user:1:phantom 1");
    let job = Job::new_incremental(&redis, &[]).with_table_config(build_table_config(
        "user",
        "string",
        json!({ "n": "int" }),
    ));
    job.run(&[]).assert_exit_code(0);

    let job = job.with_table_option("exclude_keys", ["*:phantom"]);
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("excludes 1 sent row");
    job.run_command("repair", &["--yes"]).assert_exit_code(0);
    job.run(&[]).assert_exit_code(0);
    let job = job.with_table_option("exclude_keys", json!([]));
    job.run(&[]).assert_exit_code(0);

    let phantom_row = r#"user:1:phantom={"n":1}"#;
    assert_eq!(
        describe_records(&read_records(&job, "user")),
        ["user:1:phantom", phantom_row, phantom_row, r#"user:1={"n":1}"#]
    );
}

#[test]
fn geo_positions_equal_those_of_geopos() {
    let redis = Redis::start();
    redis.run_command("GEOADD places 10.7522 59.9139 oslo -70.6693 -33.4489 santiago 0 0 origin -180 -85.05 corner");

    let outcome = run_console_job(&redis, "keys = places, data_type = geo, schema.fields.name = string");

    let rows = extract_rows(&outcome);
    assert_eq!(rows.len(), 4);
    for row in rows.iter().map(|row| row.parse::<serde_json::Value>().unwrap()) {
        let positions: Vec<(f64, f64)> = redis.query(&format!("GEOPOS places {}", row["name"].as_str().unwrap()));
        for (column, expected) in [("longitude", positions[0].0), ("latitude", positions[0].1)] {
            assert!((row[column].as_f64().unwrap() - expected).abs() < 1e-12, "{row}, but {column} is {expected}");
        }
    }
}

pub fn serialize_java_string(text: &str) -> Vec<u8> {
    [b"\xac\xed\0\x05t\0", &[text.len() as u8][..], text.as_bytes()].concat()
}

#[test]
fn serialized_keys_are_matched_decoded_and_keep_their_bytes_as_record_keys() {
    let redis = Redis::start();
    let set_key = |name: &str| redis.run_args(&[b"SET".to_vec(), serialize_java_string(name), b"7".into()]);
    ["user:1", "user:1:lock", "other:1"].into_iter().for_each(set_key);
    redis.run_command("SET user:3 7");
    let job = Job::new_streaming(&redis, &[])
        .with_table_config(build_table_config("user", "string", json!({ "id": "int", "n": "int" })))
        .with_table_option("key_format", "java")
        .with_table_option("exclude_keys", ["*:lock"])
        .with_table_option("key_template", "user:{id}");
    let process = job.start_until_caught_up();

    set_key("user:2");
    process.wait_until("the new key is sent", || read_records(&job, "user").len() >= 2);
    redis.run_args(&[b"DEL".to_vec(), serialize_java_string("user:1")]);
    process.wait_until("the delete is sent", || read_records(&job, "user").len() >= 3);
    process.stop().assert_exit_code(0);
    job.delete_state_topics();
    for (command, args) in [("check", &[][..]), ("preview", &[]), ("repair", &["--yes"]), ("verify", &[])] {
        job.run_command(command, args).assert_exit_code(0);
    }

    let records = read_records(&job, "user");
    let mut actual: Vec<_> = records.iter().map(|record| (record.key.clone(), record.value_as_str())).collect();
    actual.sort();
    let expected = [("user:1", None), ("user:1", Some(r#"{"id":1,"n":7}"#)), ("user:2", Some(r#"{"id":2,"n":7}"#))];
    assert_eq!(actual, expected.map(|(key, value)| (serialize_java_string(key), value)));
}
