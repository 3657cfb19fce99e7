use serde_json::json;

use super::*;

/// Encodes `value` as the non-nullable first column of `table`, and decodes that column with apache-avro.
fn round_trip_avro(table: TestTable, value: &str) -> AvroValue {
    let table = table.with_output_format(UNFRAMED_AVRO).with_column(0, |column| column.nullable = false);
    let datum = table.encode_value(RedisValue::String(value.as_bytes())).value;
    let AvroValue::Record(mut fields) = read_avro(&table.build_codec().build_value_schema(), &datum) else {
        panic!("the datum is not a record")
    };
    fields.remove(0).1
}

#[test]
fn avro_schema_has_valid_names_and_nullable_unions() {
    let table = build_table("001={Int=int}, a-b=array<{int={x=date}}>, 名=null, id=bigint")
        .with_row_spec(|row| row.table_name = "string".into())
        .with_column(3, |column| column.nullable = false);
    let schema = table.build_codec().build_value_schema();
    Schema::parse_str(&schema).unwrap();
    let schema: serde_json::Value = serde_json::from_str(&schema).unwrap();
    assert_eq!([&schema["namespace"], &schema["name"]], ["keyferry", "string_"]);
    let inner_field = json!({"name": "Int", "type": ["null", "int"], "default": null});
    let nested_record =
        json!({"type": "record", "name": "_001", "namespace": "keyferry.string_", "fields": [inner_field]});
    assert_eq!(schema["fields"][0], json!({"name": "_001", "type": ["null", nested_record], "default": null}));
    assert_eq!(schema["fields"][1]["name"], "a_b");
    assert_eq!(schema["fields"][2], json!({"name": "_u540d", "type": "null", "default": null}));
    assert_eq!(schema["fields"][3], json!({"name": "id", "type": "long"}));
}

#[test]
fn colliding_avro_names_are_rejected_only_for_avro_output() {
    let table = build_table("v=array<{a-b=int, a_b=int}>");
    assert_eq!(table.render_string("[]"), r#"{"v":[]}"#);
    assert_starts_with(
        table.with_output_format(UNFRAMED_AVRO).get_spec_error(),
        "schema: the columns `a-b` and `a_b` would both be `a_b`",
    );
}

#[test]
fn timestamp_keeps_its_precision_or_the_error_suggests_a_type() {
    let microsecond_text = "2024-03-05T07:08:09.123456";
    assert_eq!(round_trip_avro(build_table("v=timestamp"), "1969-12-31T23:59:59.75"), AvroValue::TimestampMillis(-250));
    assert_eq!(
        round_trip_avro(build_table("v=timestamp(3)"), microsecond_text),
        AvroValue::TimestampMillis(1_709_622_489_123)
    );
    assert_eq!(
        round_trip_avro(build_table("v=timestamp(6)"), microsecond_text),
        AvroValue::TimestampMicros(1_709_622_489_123_456)
    );
    assert_eq!(
        round_trip_avro(build_table("v=timestamp(9)"), microsecond_text),
        AvroValue::TimestampNanos(1_709_622_489_123_456_000)
    );
    let error = build_table("v=timestamp").with_output_format(UNFRAMED_AVRO).render_string(microsecond_text);
    assert!(error.contains("\"timestamp(6)\"") && error.contains("\"timestamp(3)\""), "{error}");
    assert_starts_with(
        build_table("v=timestamp(9)").with_output_format(UNFRAMED_AVRO).render_string("2300-01-01"),
        "v: Avro's timestamp-nanos spans",
    );
    assert_starts_with(
        build_table("v=time").with_output_format(UNFRAMED_AVRO).render_string("07:08:09.1234"),
        "v: Avro's time-millis",
    );
}

#[test]
fn local_timestamp_is_converted_to_an_instant_in_the_time_zone() {
    let berlin_time_zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    let table = build_table("v=timestamp")
        .with_row_spec(|row| row.time_zone = berlin_time_zone)
        .with_output_format(UNFRAMED_AVRO);
    assert_eq!(round_trip_avro(table.clone(), "2024-03-05 08:08:09"), AvroValue::TimestampMillis(1_709_622_489_000));
    assert_eq!(
        round_trip_avro(table.clone(), "2024-10-27T02:30:00+01:00"),
        AvroValue::TimestampMillis(1_729_992_600_000)
    );
    assert_starts_with(table.render_string("2024-10-27T02:30:00"), "v: this local time is ambiguous in `time_zone`");
    assert_starts_with(table.render_string("2024-03-31T02:30:00"), "v: this local time does not exist in `time_zone`");
}

#[test]
fn generated_schema_parses_to_the_original_columns() {
    let declarations =
        "a=string, b=decimal(9,2), c=timestamp(6), d=map<string,array<{x=date, y=time}>>, e=null, f=bigint";
    let table = build_table(declarations).with_column(5, |column| column.nullable = false);
    let schema = format!("\u{feff}{}\r\n", table.build_codec().build_value_schema());
    assert_eq!(parse_avro_columns(&schema).ok(), table.row.schema);
}

fn build_record_schema(fields: serde_json::Value) -> String {
    json!({"type": "record", "name": "R", "fields": fields}).to_string()
}

#[test]
fn schema_file_defaults_and_named_types_are_preserved() {
    let build_logical_type = |base: &str, name: &str| json!({"type": base, "logicalType": name});
    let date_field = json!({"name": "since", "type": build_logical_type("int", "date")});
    let address_schema = json!({"type": "record", "name": "Address", "fields": [date_field]});
    let decimal_schema = json!({"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2});
    let schema = build_record_schema(json!([
        {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["NEW"]}, "default": "NEW"},
        {"name": "from", "type": address_schema, "default": {"since": 19787}},
        {"name": "to", "type": ["null", "Address"], "default": null},
        {"name": "price", "type": decimal_schema, "default": "\u{ff}\u{6a}"},
        {"name": "at", "type": build_logical_type("long", "timestamp-millis"), "default": 1500},
    ]));
    let table = build_table("").with_row_spec(|row| row.schema = Some(parse_avro_columns(&schema).unwrap()));
    let expected =
        r#"{"state":"NEW","from":{"since":"2024-03-05"},"to":null,"price":-1.5,"at":"1970-01-01T00:00:01.5"}"#;
    assert_eq!(table.render_string("{}"), expected);
    assert_starts_with(table.render_string(r#"{"to":{}}"#), "to.since: it is null or missing");
}

#[test]
fn arrays_and_maps_are_readable_with_the_original_schema_file() {
    let map_schema = json!({"type": "map", "values": {"type": "array", "items": "int"}});
    let schema = build_record_schema(json!([{"name": "v", "type": map_schema}]));
    let table = build_table("").with_row_spec(|row| row.schema = Some(parse_avro_columns(&schema).unwrap()));
    let datum =
        table.clone().with_output_format(UNFRAMED_AVRO).encode_value(RedisValue::String(br#"{"v":{"a":[42]}}"#)).value;
    let expected = AvroValue::Map([("a".to_owned(), AvroValue::Array(vec![AvroValue::Int(42)]))].into());
    assert_eq!(read_avro(&schema, &datum), AvroValue::Record(vec![("v".to_owned(), expected)]));
    assert_starts_with(table.render_string(r#"{"v":{"a":[null]}}"#), "v[a][0]: it is null or missing");
}

#[test]
fn invalid_or_unsupported_schema_file_is_rejected() {
    for (schema, expected_error) in [
        ("{".into(), "not JSON"),
        ("[".repeat(100_000), "not JSON"),
        (r#""int""#.into(), "the schema must be a record"),
        (build_record_schema(json!([{"name": "a", "type": "nothing"}])), "not an Avro schema"),
        (build_record_schema(json!([{"name": "a", "type": ["int", "string"]}])), "field `a`: a column has one type"),
        (build_record_schema(json!([{"name": "a", "type": ["null", "R"]}])), "field `a`: the type is recursive"),
    ] {
        assert_starts_with(parse_avro_columns(&schema).unwrap_err(), expected_error);
    }
}
