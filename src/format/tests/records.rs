use std::collections::HashSet;

use super::*;

const SCHEMA_IDS: SchemaIds = SchemaIds { key: Some(1), value: Some(0x0102) };

fn build_member_id(value: RedisValue<'_>) -> Vec<u8> {
    let mut id = Vec::new();
    value.write_member_id(&mut id);
    id
}

#[test]
fn identity_key_consists_of_the_redis_key_and_the_member() {
    let table = build_table("");
    for (value, key) in [
        (RedisValue::String(b"x"), "user:7"),
        (RedisValue::Hash(&[]), "user:7"),
        (RedisValue::SetMember(b"a\"n"), r#"{"key":"user:7","member":"a\"n"}"#),
        (RedisValue::SetMember(b""), r#"{"key":"user:7","member":""}"#),
        (RedisValue::ScoredMember { member: b"ann", score: b"1" }, r#"{"key":"user:7","member":"ann"}"#),
        (RedisValue::HashField { name: b"f", value: b"x" }, r#"{"key":"user:7","member":"f"}"#),
        (RedisValue::StreamEntry { id: b"1-0", fields: &[] }, r#"{"key":"user:7","member":"1-0"}"#),
        (RedisValue::ListElement { element: b"x", occurrence: 2 }, r#"{"key":"user:7","member":"x","n":2}"#),
    ] {
        assert_eq!(to_utf8_string(&table.encode_value(value).key), key);
        let mut tombstone_key = Vec::new();
        table.build_codec().write_identity_key(
            b"user:7",
            &build_member_id(value),
            SchemaIds::default(),
            &mut tombstone_key,
        );
        assert_eq!(to_utf8_string(&tombstone_key), key);
    }
}

#[test]
fn long_or_binary_member_becomes_a_digest_that_cannot_collide_with_a_member() {
    let codec = build_table("").build_codec();
    let build_key_parts = |key: &[u8], member: &[u8]| {
        let member_id = build_member_id(RedisValue::ListElement { element: member, occurrence: 1 });
        let mut out = Vec::new();
        assert!(member_id.len() <= 140.min(member.len() + 5));
        codec.write_identity_key(key, &member_id, SchemaIds::default(), &mut out);
        let json: serde_json::Value = serde_json::from_slice(&out).unwrap();
        ["key", "member"].map(|name| json[name].as_str().unwrap().to_owned())
    };
    assert_eq!(build_key_parts(&[b'k'; 200], &[b'm'; 128]), ["k".repeat(200), "m".repeat(128)]);
    let [key, long_member] = build_key_parts(b"\xff", &[b'm'; 129]);
    assert_eq!(long_member, format!("xxh3:{:032x}", xxhash_rust::xxh3::xxh3_128(&[b'm'; 129])));
    let digests_of_digests = build_key_parts(key.as_bytes(), long_member.as_bytes());
    let digests: HashSet<String> =
        [key, long_member].into_iter().chain(digests_of_digests).chain(build_key_parts(b"\xfe", b"\xfd")).collect();
    assert_eq!(digests.len(), 6);
    assert!(digests.iter().all(|digest| digest.starts_with("xxh3:")));
}

#[test]
fn values_and_composite_keys_are_framed_avro_with_a_registry() {
    let table =
        build_table("").with_redis_type(RedisType::List).with_output_format(OutputFormat::Avro { registry: true });
    let record =
        table.encode(build_stored_row(RedisValue::ListElement { element: b"x", occurrence: 2 }), SCHEMA_IDS).unwrap();
    assert_eq!(record.value, b"\0\0\0\x01\x02\x02\x02x");
    assert_eq!(record.key[..FRAMING_BYTES], [0, 0, 0, 0, 1]);
    let key = read_avro(&table.build_codec().build_key_schema(false).unwrap(), &record.key[FRAMING_BYTES..]);
    assert_eq!(serde_json::Value::try_from(key).unwrap().to_string(), r#"{"key":"user:7","member":"x","n":2}"#);
    assert_eq!(table.build_codec().build_key_schema(true), None);
    assert_eq!(table.encode(build_stored_row(RedisValue::String(b"x")), SCHEMA_IDS).unwrap().key, b"user:7");

    let unframed_table = table.with_redis_type(RedisType::Set).with_output_format(UNFRAMED_AVRO);
    assert_eq!(unframed_table.build_codec().build_key_schema(false), None);
    assert_eq!(
        to_utf8_string(&unframed_table.encode_value(RedisValue::SetMember(b"x")).key),
        r#"{"key":"user:7","member":"x"}"#
    );
}

#[test]
fn key_columns_use_the_output_format_and_remain_in_the_value() {
    let table = build_table("a=string, id=int")
        .with_record_spec(|record| record.key = KeySpec::Columns(to_strings(&["id", "a"])));
    let value = RedisValue::String(br#"{"a":"x","id":7}"#);
    assert_eq!(to_utf8_string(&table.encode_value(value).key), r#"{"id":7,"a":"x"}"#);
    assert_eq!(table.render_value(value), r#"{"a":"x","id":7}"#);
    assert_eq!(table.clone().with_text_output(";").encode_value(value).key, b"7;x");
    let avro_table = table.with_output_format(UNFRAMED_AVRO);
    let key = read_avro(&avro_table.build_codec().build_key_schema(true).unwrap(), &avro_table.encode_value(value).key);
    assert_eq!(serde_json::Value::try_from(key).unwrap().to_string(), r#"{"id":7,"a":"x"}"#);
}

#[test]
fn header_columns_are_plain_text_and_are_removed_from_the_value() {
    let table = build_table("a=string, b=timestamp, c=array<string>, d=array<int>, e=string, n=int")
        .with_record_spec(|record| record.headers = to_strings(&["b", "a", "c", "d", "e"]));
    let record = table.encode_value(RedisValue::String(br#"["x\"y", 1709622489, ["z"], null, "", 1]"#));
    let expected = [Some("2024-03-05T07:08:09"), Some("x\"y"), Some(r#"["z"]"#), None, Some("")];
    assert_eq!(record.headers.iter().map(Option::as_deref).collect::<Vec<_>>(), expected);
    assert_eq!(to_utf8_string(&record.value), r#"{"n":1}"#);
    assert_eq!(table.build_codec().get_value_columns(), parse_columns("n=int"));
}

#[test]
fn templates_preserve_the_literal_text_around_columns() {
    let table = build_table("kind=string, id=int").with_record_spec(|record| {
        record.key = KeySpec::Text(parse_template("copy:{id}"));
        record.value = ValueSpec::Text(parse_template("{id}/{kind}"));
        record.route = Some(parse_template("app_{kind}"));
    });
    let record = table.encode_value(RedisValue::String(br#"["x", "07"]"#));
    assert_eq!([to_utf8_string(&record.key), to_utf8_string(&record.value), record.route], ["copy:7", "7/x", "app_x"]);
    assert_eq!(table.encode_value(RedisValue::String(br#"["x"]"#)).key, b"copy:");
    assert_starts_with(
        table.render_string("[null, 1]"),
        "kind: it is null, but the record's topic or hash field depends on it",
    );
}

#[test]
fn record_spec_with_unknown_or_duplicate_columns_is_rejected() {
    let get_error = |configure: fn(&mut RecordSpec)| {
        build_table("name=string, id=int").with_record_spec(configure).get_spec_error()
    };
    let expected = "there is no column `nmae`; did you mean `name`?";
    assert_eq!(get_error(|record| record.headers = to_strings(&["nmae"])), format!("kafka_headers_fields: {expected}"));
    assert_eq!(
        get_error(|record| record.key = KeySpec::Columns(to_strings(&["nmae"]))),
        format!("partition_key_fields: {expected}")
    );
    assert_eq!(get_error(|record| record.route = Some(parse_template("{nmae}"))), format!("topic: {expected}"));
    assert_starts_with(
        get_error(|record| record.headers = to_strings(&["id", "id"])),
        "kafka_headers_fields: the column `id` appears twice",
    );
    let overlap_error = get_error(|record| {
        record.headers = to_strings(&["id"]);
        record.key = KeySpec::Columns(to_strings(&["id"]));
    });
    assert_starts_with(overlap_error, "kafka_headers_fields: `id` is also in partition_key_fields");
}
