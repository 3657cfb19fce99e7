use super::*;

#[test]
fn fields_are_matched_by_name_and_written_in_schema_order() {
    let table = build_table("code=int, data=string, success=boolean");
    let expected = r#"{"code":200,"data":"get success","success":true}"#;
    for value in [
        expected,
        r#"{"code":  200, "data":  "get success", "success":  true}"#,
        "\u{feff}{\r\n\t\"success\" : \"yes\",\r\n \"data\": \"get success\", \"code\": \"200\"\r\n}\r\n",
        r#"{"code":1,"more":[{"data":"}"}],"d\u0061ta":"get\u0020success","success":1,"code":200.0}"#,
        r#"{"CODE":200,"Data":"no","data":"get success","DATA":"no","Success":true}"#,
        r#"[200,"get success",true,"surplus"]"#,
    ] {
        assert_eq!(table.render_string(value), expected, "{value}");
    }
    assert_eq!(table.render_string(r#"{"data":null}"#), r#"{"code":null,"data":null,"success":null}"#);
    assert_eq!(table.render_string("[1]"), r#"{"code":1,"data":null,"success":null}"#);
}

#[test]
fn case_insensitive_match_applies_only_if_unambiguous() {
    assert_eq!(build_table("größe=int").render_string(r#"{"GRÖßE":1}"#), r#"{"größe":1}"#);
    assert_eq!(build_table("id=int, ID=int").render_string(r#"{"ID":1}"#), r#"{"id":null,"ID":1}"#);
    assert_starts_with(build_table("id=int").render_string(r#"{"ID":1,"Id":2}"#), "id: several fields");
    assert_eq!(build_table("id=int").render_string(r#"{"ID":1,"Id":2,"id":3}"#), r#"{"id":3}"#);
    assert!(is_equivalent_name("ÉTÉ".as_bytes(), "été") && !is_equivalent_name(b"\xff", "é"));
}

#[test]
fn invalid_json_or_a_non_row_value_is_a_bad_row() {
    let table = build_table("a=string, b=string");
    for (value, expected_reason) in [
        ("", "the value is empty"),
        (" \n", "the value is empty"),
        ("null", "the value is not a JSON object"),
        ("42", "the value is not a JSON object"),
        ("12 main st", "the value is not a JSON object"),
        (r#"[{"a":1},{"a":2}]"#, "an array of objects"),
        (r#"{"a":1} {"a":2}"#, "invalid JSON: expected the end of the input at byte 9"),
        (r#"{"a":1"#, "invalid JSON: expected `,` or `}` at the end"),
        (r#"{"a":1,}"#, "invalid JSON"),
        ("{'a':1}", "invalid JSON"),
        (r#"{"a":007}"#, "invalid JSON"),
        (r#"{"z":nan}"#, "invalid JSON"),
        (r#"{"z":"\x"}"#, "invalid JSON"),
        (r#"{"a":1 /* b */}"#, "invalid JSON"),
    ] {
        assert_starts_with(table.render_string(value), &format!("row: {expected_reason}"));
    }
}

#[test]
fn non_object_value_fills_the_single_column() {
    let single_column_table = build_table("v=string");
    for (value, expected) in [("hello", "hello"), ("1.50", "1.50"), (r#""a\u0020b""#, "a b"), (" x ", " x "), ("", "")]
    {
        assert_eq!(single_column_table.render_string(value), format!(r#"{{"v":"{expected}"}}"#));
    }
    assert_eq!(single_column_table.render_string(r#""a" b"#), r#"{"v":"\"a\" b"}"#);
    assert_eq!(single_column_table.render_string(r#"{"v":"inside"}"#), r#"{"v":"inside"}"#);
    assert_eq!(build_table("v=int").render_string("null"), r#"{"v":null}"#);
    assert_eq!(build_table("v=array<int>").render_string("[1, 2]"), r#"{"v":[1,2]}"#);
    assert_eq!(build_table("v=bytes").render_string(b"{\xff"), r#"{"v":"e/8="}"#);
    let named_field_table = build_table("a=int, b=int").with_row_spec(|row| row.single_field_name = Some("b".into()));
    assert_eq!(named_field_table.render_string("42"), r#"{"a":null,"b":42}"#);
    assert_eq!(named_field_table.render_string(r#"{"a":1}"#), r#"{"a":1,"b":null}"#);
}

/// Returns the JSON output, or the error, for the value `json` in a column of the type `type_name`.
pub(super) fn convert_json(type_name: &str, json: &str) -> String {
    let rendered = build_table(&format!("v={type_name}")).render_string(format!(r#"{{"v":{json}}}"#));
    rendered.strip_prefix(r#"{"v":"#).map_or(rendered.clone(), |rest| rest[..rest.len() - 1].into())
}

#[test]
fn string_column_preserves_the_stored_text() {
    for number in ["1.50", "12345678.9", "100.0", "1e2", "true"] {
        assert_eq!(convert_json("string", number), format!("\"{number}\""));
    }
    assert_eq!(convert_json("string", r#"{ "a b": [1.0, null] }"#), r#""{\"a b\":[1.0,null]}""#);
    assert_eq!(convert_json("string", "\"\\/\t\u{1f}\\ud83d\\ude00é\""), r#""/\t\u001F😀é""#);
    assert_starts_with(
        convert_json("string", r#""\ud83d""#),
        "v: not a valid string: a \\u escape is an unpaired surrogate",
    );
    assert_starts_with(
        build_table("v=string").render_string(b"{\"v\":\"\xff\"}"),
        "v: not a valid string: it is not UTF-8",
    );
    assert_eq!(build_table("v=int").render_string(b"{\"v\":1,\"other\":\"\xff\"}"), r#"{"v":1}"#);
}

#[test]
fn bytes_are_base64_in_json_and_raw_in_a_hash_field() {
    assert_eq!(convert_json("bytes", r#""aP8=""#), r#""aP8=""#);
    assert_eq!(convert_json("bytes", r#""aP8""#), r#""aP8=""#);
    assert_eq!(convert_json("bytes", r#""\/w==""#), r#""/w==""#);
    for invalid in ["1234", "[1]", r#""not base64""#] {
        assert_starts_with(convert_json("bytes", invalid), "v: not a valid bytes: expected a base64 string");
    }
    assert_eq!(build_table("v=bytes").render_value(RedisValue::Hash(&[(b"v", b"h\xff")])), r#"{"v":"aP8="}"#);
}

#[test]
fn non_finite_numbers_are_quoted() {
    assert_eq!(convert_json("array<double>", r#"["NaN","-inf",1e7]"#), r#"["NaN","-Infinity",1.0E7]"#);
    assert_eq!(convert_json("float", r#""Infinity""#), r#""Infinity""#);
}

#[test]
fn structure_mismatch_is_an_error_and_not_an_empty_value() {
    for (type_name, json) in [
        ("array<int>", "5"),
        ("array<int>", r#"{"a":1}"#),
        ("map<string,int>", "[1]"),
        ("map<string,int>", "5"),
        ("{a=int}", "5"),
        ("boolean", "{}"),
        ("int", "[1]"),
    ] {
        assert_starts_with(convert_json(type_name, json), "v: not a valid");
    }
    assert_eq!(convert_json("null", "[1]"), "null");
}

#[test]
fn nested_values_are_converted_recursively() {
    let type_name = "array<{n=int, m=map<date,array<decimal(4,2)>>}>";
    let json = r#"[{"M": {"2024/3/10": ["1.50"], "20240309": null}}, null, ["7"]]"#;
    let expected = r#"[{"n":null,"m":{"2024-03-09":null,"2024-03-10":[1.5]}},null,{"n":7,"m":null}]"#;
    assert_eq!(convert_json(type_name, json), expected);
    assert_eq!(convert_json("array<int>", r#""[1, \"2\"]""#), "[1,2]");
    assert_eq!(convert_json("array<int>", r#""""#), "null");
    assert_starts_with(
        convert_json(type_name, r#"[{}, {"m": {"2024-03-09": [1, 1.005]}}]"#),
        "v[1].m[2024-03-09][1]: not a valid decimal",
    );
}

#[test]
fn map_keys_are_sorted_and_never_merged_silently() {
    assert_eq!(convert_json("map<string,int>", r#"{"b":1,"a":2,"\u0062":3,"":4}"#), r#"{"":4,"a":2,"b":3}"#);
    assert_starts_with(convert_json("map<int,int>", r#"{"1":1,"01":2}"#), "v[1]: two of the map's keys");
    assert_starts_with(convert_json("map<int,int>", r#"{"":1}"#), "v: a map's key is empty");
    assert_starts_with(convert_json("map<int,int>", r#"{"x":1}"#), "v: not a valid int");
}

#[test]
fn default_fills_a_missing_field_and_a_non_nullable_column_rejects_null() {
    let table = build_table("a=int, b=array<int>")
        .with_column(0, |column| column.nullable = false)
        .with_column(1, |column| column.default = Some("[1]".into()));
    assert_eq!(table.render_string(r#"{"a":1}"#), r#"{"a":1,"b":[1]}"#);
    assert_eq!(table.render_string(r#"{"a":1,"b":null}"#), r#"{"a":1,"b":null}"#);
    assert_eq!(table.clone().with_text_input(",").render_string("1"), r#"{"a":1,"b":[1]}"#);
    for value in ["{}", r#"{"a":null}"#, r#"{"a":""}"#] {
        assert_starts_with(table.render_string(value), "a: it is null or missing");
    }
    let invalid_table = table.with_column(0, |column| column.default = Some("1.5".into()));
    assert_starts_with(invalid_table.get_spec_error(), "schema: the default `1.5` of the column `a`: not a valid int");
}

#[test]
fn bad_row_contains_an_excerpt_of_the_invalid_value() {
    let value = format!(r#"{{"a":1,"b":"{}"}}"#, "名".repeat(100));
    let bad_row = build_table("a=int, b=int")
        .encode(build_stored_row(RedisValue::String(value.as_bytes())), SchemaIds::default())
        .unwrap_err();
    assert_eq!((bad_row.column.as_deref(), bad_row.value), (Some("b"), "名".repeat(66) + "…"));
}

#[test]
fn values_over_the_depth_and_size_limits_are_rejected() {
    let build_nested_json = |depth: usize| format!(r#"{{"z":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    let table = build_table("a=int");
    assert_eq!(table.render_string(build_nested_json(MAX_VALUE_DEPTH)), r#"{"a":null}"#);
    for depth in [MAX_VALUE_DEPTH + 1, 1_000_000] {
        assert_starts_with(table.render_string(build_nested_json(depth)), "row: the JSON nests more than 128 levels");
    }
    let oversized_value = vec![0; MAX_VALUE_BYTES + 1];
    assert_starts_with(
        table.render_string(&oversized_value),
        "row: the value has 67108865 bytes, and the limit is 64 MiB",
    );
    assert_starts_with(
        table.render_value(RedisValue::Hash(&[(b"a", &oversized_value[1..])])),
        "row: the value has 67108865 bytes",
    );

    let wide_row_table = build_table(&format!("v=array<{{{}=int}}>", "n".repeat(1 << 16)));
    assert_starts_with(
        wide_row_table.render_string(format!("[{}{{}}]", "{},".repeat(1 << 20))),
        "v: the converted value exceeds the limit",
    );
}
