use super::*;

const HASH_ALL: RedisType = RedisType::Hash(HashMode::All);
const HASH_ENTRIES: RedisType = RedisType::Hash(HashMode::Entries);
const HASH_KV: RedisType = RedisType::Hash(HashMode::Unresolved);

const PERSON_JSON: &str = r#"{"name":"Ann","age":26}"#;

fn build_hash_field<'a>(name: &'a str, value: &'a str) -> RedisValue<'a> {
    RedisValue::HashField { name: name.as_bytes(), value: value.as_bytes() }
}

fn enable_read_key(table: TestTable) -> TestTable {
    table.with_row_spec(|row| row.read_key_enabled = true)
}

fn apply_projection(table: TestTable, pairs: &[(&str, &str)]) -> TestTable {
    table.with_row_spec(|row| row.projection = Some(pairs.iter().map(|&(from, to)| (from.into(), to.into())).collect()))
}

#[test]
fn value_fills_the_content_column_without_a_schema() {
    assert_eq!(build_table("").render_string(r#" {"a": 1}"#), r#"{"content":" {\"a\": 1}"}"#);
    assert_eq!(build_table("").with_text_input("#").render_string("200#ok"), r#"{"content":"200#ok"}"#);
    assert_eq!(
        build_table("").with_redis_type(HASH_ALL).render_hash(&[("b", "1"), ("a", "x")]),
        r#"{"content":"{\"a\":\"x\",\"b\":\"1\"}"}"#
    );
    assert_eq!(
        build_table("").with_redis_type(HASH_ENTRIES).render_value(build_hash_field("a", "x")),
        r#"{"content":"{\"a\":\"x\"}"}"#
    );
    let named_field_table =
        enable_read_key(build_table("")).with_row_spec(|row| row.single_field_name = Some("v".into()));
    assert_eq!(named_field_table.render_string("x"), r#"{"key":"user:7","v":"x"}"#);
    assert_starts_with(build_table("").render_string(b"\xff"), "content: not a valid string: it is not UTF-8");
    assert_eq!(build_table("").with_redis_type(HASH_ALL).row.get_required_hash_fields(), None);
}

#[test]
fn redis_key_fills_the_key_column_which_is_added_if_undeclared() {
    let added_column_table = enable_read_key(build_table("n=int"));
    assert_eq!(added_column_table.render_string("42"), r#"{"key":"user:7","n":42}"#);
    assert!(!added_column_table.row.resolve_columns().unwrap()[0].nullable);
    let declared_column_table = enable_read_key(build_table("a=int, id=string, b=int"))
        .with_row_spec(|row| row.key_field_name = Some("id".into()));
    assert_eq!(declared_column_table.render_string(r#"{"a":1,"id":"other","b":2}"#), r#"{"a":1,"id":"user:7","b":2}"#);
    assert_eq!(declared_column_table.with_text_input(",").render_string("1,2"), r#"{"a":1,"id":"user:7","b":2}"#);
    assert_eq!(build_table("key=string, n=int").render_string(r#"{"key":"own"}"#), r#"{"key":"own","n":null}"#);
}

#[test]
fn whole_hash_is_one_row_and_json_fields_fill_nested_columns() {
    let table =
        build_table("hash_key=string, 001={name=string, age=int}, 002={name=string}, n=int").with_redis_type(HASH_ALL);
    let expected = r#"{"hash_key":"user:7","001":{"name":"Ann","age":26},"002":null,"n":5}"#;
    assert_eq!(table.render_hash(&[("N", " 5"), ("other", "{"), ("001", PERSON_JSON), ("002", "null")]), expected);
    assert_eq!(table.row.get_required_hash_fields(), Some(to_strings(&["001", "002", "n"])));
    assert_starts_with(table.render_hash(&[("001", "{")]), "001: invalid JSON");
}

#[test]
fn entries_mode_fills_the_first_column_with_the_field_name() {
    let table = build_table("hash_key=string, name=string, age=int").with_redis_type(HASH_ENTRIES);
    assert_eq!(table.render_value(build_hash_field("001", PERSON_JSON)), r#"{"hash_key":"001","name":"Ann","age":26}"#);
    assert_eq!(table.row.get_required_hash_fields(), None);
    assert_eq!(
        table.with_text_input("|").render_value(build_hash_field("001", "Ann|26")),
        r#"{"hash_key":"001","name":"Ann","age":26}"#
    );
    let counter_table = enable_read_key(build_table("key=string, day=date, hits=int")).with_redis_type(HASH_ENTRIES);
    assert_eq!(
        counter_table.render_value(build_hash_field("20240305", "9")),
        r#"{"key":"user:7","day":"2024-03-05","hits":9}"#
    );
}

#[test]
fn kv_mode_is_inferred_from_the_first_hash_and_a_mismatch_is_a_bad_row() {
    let table = build_table("hash_key=string, name=string, age=int").with_redis_type(HASH_KV);
    assert_eq!(table.row.infer_hash_mode([&b"x"[..], b"Name"]), HashMode::All);
    assert_eq!(table.row.infer_hash_mode([&b"001"[..]]), HashMode::Entries);
    assert_eq!(table.render_hash(&[("age", "26")]), r#"{"hash_key":"user:7","name":null,"age":26}"#);
    assert_eq!(table.render_value(build_hash_field("001", PERSON_JSON)), r#"{"hash_key":"001","name":"Ann","age":26}"#);
    assert!(table.render_hash(&[("001", PERSON_JSON)]).contains("set hash_key_parse_mode"));
    assert!(table.render_value(build_hash_field("age", "26")).contains("set hash_key_parse_mode"));

    let resolved_table = enable_read_key(build_table("age=int")).with_redis_type(HASH_ALL);
    assert_eq!(resolved_table.row.infer_hash_mode([&b"001"[..]]), HashMode::All);
    assert_eq!(resolved_table.render_hash(&[("001", PERSON_JSON)]), r#"{"key":"user:7","age":null}"#);
    assert_eq!(
        apply_projection(table, &[("age", "age")]).row.get_required_hash_fields(),
        Some(to_strings(&["hash_key", "name", "age"]))
    );
}

#[test]
fn score_output_does_not_depend_on_the_redis_number_format() {
    let render_score = |type_name: &str, score: &str| {
        let table = build_table(&format!("player=string, score={type_name}")).with_redis_type(RedisType::SortedSet);
        let row = table.render_value(RedisValue::ScoredMember { member: b"ann", score: score.as_bytes() });
        row.replace(r#"{"player":"ann","score":"#, "").replace('}', "")
    };
    for (type_name, score_texts, expected) in [
        ("double", ["0.10000000000000001", "0.1"], "0.1"),
        ("decimal(4,2)", ["19.989999999999998", "19.99"], "19.99"),
        ("string", ["1.0000000000000001e-05", "1e-5"], r#""0.00001""#),
        ("bigint", ["1.152921504606847e+18", "1152921504606846976"], "1152921504606846976"),
        ("double", ["-0", "0"], "0.0"),
        ("double", ["inf", "+inf"], r#""Infinity""#),
        ("timestamp", ["1709622489.1199999", "1709622489.12"], r#""2024-03-05T07:08:09.12""#),
    ] {
        assert_eq!(score_texts.map(|score_text| render_score(type_name, score_text)), [expected; 2]);
    }
    assert_starts_with(render_score("int", "-inf"), "score: not a valid int");
}

#[test]
fn score_column_is_added_only_with_score_field_name() {
    let member = RedisValue::ScoredMember { member: b"ann", score: b"3" };
    let table = build_table("").with_redis_type(RedisType::SortedSet);
    assert_eq!(table.render_value(member), r#"{"content":"ann"}"#);
    let named_field_table = table.with_row_spec(|row| row.score_field_name = Some("points".into()));
    assert_eq!(named_field_table.render_value(member), r#"{"content":"ann","points":3.0}"#);
}

#[test]
fn expiry_column_is_a_timestamp_or_epoch_milliseconds() {
    let build_expiry_table =
        |declarations| build_table(declarations).with_row_spec(|row| row.expires_at_field_name = Some("until".into()));
    let render_with_expiry = |table: &TestTable, expires_at| {
        table.render_row(StoredRow { expires_at, ..build_stored_row(RedisValue::String(b"1")) })
    };
    let added_column_table =
        build_expiry_table("n=int").with_row_spec(|row| row.time_zone = TimeZone::fixed(jiff::tz::offset(8)));
    assert_eq!(
        render_with_expiry(&added_column_table, Some(1_709_622_489_120)),
        r#"{"n":1,"until":"2024-03-05T15:08:09.12"}"#
    );
    assert_eq!(
        render_with_expiry(&added_column_table, Some(32_503_680_000_000)),
        r#"{"n":1,"until":"3000-01-01T08:00:00"}"#
    );
    assert_eq!(render_with_expiry(&added_column_table, None), r#"{"n":1,"until":null}"#);
    assert_starts_with(render_with_expiry(&added_column_table, Some(i64::MAX)), "until: not a valid timestamp");
    assert_eq!(render_with_expiry(&build_expiry_table("until=bigint, n=int"), Some(1234)), r#"{"until":1234,"n":1}"#);
    assert_starts_with(
        build_expiry_table("until=int").get_spec_error(),
        "expires_at_field_name: the column `until` must be",
    );
}

#[test]
fn stream_entry_is_parsed_as_a_hash_with_an_entry_id() {
    let entry =
        RedisValue::StreamEntry { id: b"1-0", fields: &to_byte_pairs(&[("n", "1"), ("entry_id", "own"), ("n", "2")]) };
    assert_eq!(
        build_table("entry_id=string, n=int").with_redis_type(RedisType::Stream).render_value(entry),
        r#"{"entry_id":"1-0","n":2}"#
    );
    assert_eq!(to_utf8_string(&entry.to_bytes()), r#"{"entry_id":"own","n":"1","n":"2"}"#);
}

#[test]
fn key_template_fills_typed_columns_and_rejects_a_non_matching_key() {
    let build_template_table = |declarations, text| {
        build_table(declarations).with_row_spec(|row| row.key_template = Some(parse_template(text)))
    };
    let table = build_template_table("id=int, page=string, n=int", "user:{id}:{page}:visits");
    let render_with_key =
        |key: &str| table.render_row(StoredRow { key: key.as_bytes(), ..build_stored_row(RedisValue::String(b"3")) });
    assert_eq!(render_with_key("user:7:a:visits:b:visits"), r#"{"id":7,"page":"a:visits:b","n":3}"#);
    for key in ["order:7:a:visits", "user:7:a:visits2", "user:7:visits", "user::a:visits"] {
        assert_eq!(render_with_key(key), "row: the key does not match key_template `user:{id}:{page}:visits`");
    }
    assert_starts_with(render_with_key("user:x:a:visits"), "id: not a valid int");
    assert_eq!(build_template_table("", "user:{id}").render_string("x"), r#"{"id":"7","content":"x"}"#);
    assert_starts_with(
        build_template_table("a=int, b=int", "{a}{b}").get_spec_error(),
        "key_template: `{b}` directly follows another placeholder",
    );
    assert_eq!(
        build_template_table("user_id=int", "{userid}").get_spec_error(),
        "key_template: there is no column `userid`; did you mean `user_id`?"
    );
    assert_starts_with(
        enable_read_key(build_template_table("key=string", "{key}")).get_spec_error(),
        "key_template: the column `key` is already filled",
    );
}

#[test]
fn column_removed_by_the_projection_is_neither_fetched_nor_converted() {
    let full_table =
        enable_read_key(build_table("a=int, b=int, c=string")).with_column(1, |column| column.nullable = false);
    let table = apply_projection(full_table.clone(), &[("c", "third"), ("key", "key"), ("a", "a")]);
    let expected = r#"{"third":"x","key":"user:7","a":1}"#;
    assert_eq!(table.render_string(r#"{"a":1,"b":"no number","c":"x"}"#), expected);
    assert_eq!(table.clone().with_text_input(",").render_string("1,no number,x"), expected);
    assert_eq!(table.row.resolve_columns().unwrap(), table.build_codec().get_value_columns());
    assert_eq!(table.with_redis_type(HASH_ALL).row.get_required_hash_fields(), Some(to_strings(&["a", "c"])));
    assert_starts_with(
        apply_projection(full_table.clone(), &[("A", "a")]).get_spec_error(),
        "transform: there is no column `A`",
    );
    assert_starts_with(
        apply_projection(full_table, &[("a", "x"), ("b", "x")]).get_spec_error(),
        "transform: the column `x` appears twice",
    );
}
