use super::*;

#[test]
fn delimiter_is_matched_literally() {
    let expected = r#"{"code":200,"data":"get success","success":true}"#;
    for delimiter in ["#", "|", "||", ".", "、", "\t"] {
        let table = build_table("code=int, data=string, success=boolean").with_text_input(delimiter);
        assert_eq!(table.render_string(["200", "get success", "true"].join(delimiter)), expected);
    }
    assert_starts_with(build_table("a=int").with_text_input("").get_spec_error(), "field_delimiter");
    assert_starts_with(build_table("a=int").with_text_output("\"").get_spec_error(), "field_delimiter");
}

#[test]
fn csv_quoting_bom_and_line_endings_do_not_change_the_row() {
    let table = build_table("a=int, b=boolean, c=string").with_text_input(",");
    for value in ["5,true,x", " 5 , true,x\n", "\u{feff}\"5\",\"TRUE\",\"x\"\r\n"] {
        assert_eq!(table.render_string(value), r#"{"a":5,"b":true,"c":"x"}"#);
    }
    assert_eq!(table.render_string("5,,\"a,\"\"b\"\"\nc\""), r#"{"a":5,"b":null,"c":"a,\"b\"\nc"}"#);
    assert_eq!(table.render_string("5,,6\" nail"), r#"{"a":5,"b":null,"c":"6\" nail"}"#);
}

#[test]
fn blank_strings_are_preserved_and_missing_fields_are_null() {
    let table = build_table("a=string, b=string, c=string, d=string").with_text_input(",");
    assert_eq!(table.render_string(", ,null"), r#"{"a":"","b":" ","c":"null","d":null}"#);
}

#[test]
fn malformed_text_or_excess_fields_are_a_bad_row() {
    let table = build_table("a=string, b={x=int}").with_text_input(",");
    assert_starts_with(table.render_string("a,1,"), "row: too many fields: expected 2");
    assert_starts_with(table.render_string("a,1\u{2}2"), "b: too many fields: expected 1");
    assert_starts_with(table.render_string("\"a,1"), "row: a quote is not closed");
    assert_starts_with(table.render_string("\"a\"b,1"), "row: a quoted field has text after");
    assert_starts_with(table.render_string(""), "row: the value is empty");
    assert!(
        build_table("a=int, b=int")
            .with_text_input(",")
            .render_string("1;2")
            .ends_with("the value has no field_delimiter `,`")
    );
}

#[test]
fn single_field_name_receives_unsplit_text() {
    let build_single_field_table = |declarations| {
        build_table(declarations).with_text_input(",").with_row_spec(|row| row.single_field_name = Some("b".into()))
    };
    assert_eq!(build_single_field_table("b=string").render_string("x, y"), r#"{"b":"x, y"}"#);
    assert_eq!(build_single_field_table("a=int, b=int").render_string("2"), r#"{"a":null,"b":2}"#);
    assert_eq!(build_single_field_table("a=int, b=int").render_string("1,2"), r#"{"a":1,"b":2}"#);
}

#[test]
fn nested_values_use_seatunnel_separators_in_input_and_output() {
    for (type_name, text, json) in [
        ("array<int>", "1\u{2}\u{2}3\u{2}", "[1,null,3,null]"),
        ("array<int>", "\"\"", "[]"),
        ("array<int>", "", "null"),
        ("array<string>", "\" \"", r#"[" "]"#),
        ("{a=int, b=array<string>}", "1\u{2}x\u{3}y", r#"{"a":1,"b":["x","y"]}"#),
        ("map<string,int>", "a\u{3}1\u{2}b", r#"{"a":1,"b":null}"#),
        ("map<string,array<int>>", "a\u{3}1\u{3}2\u{2}b\u{3}\u{2}c", r#"{"a":[1,2],"b":[],"c":null}"#),
    ] {
        let table = build_table(&format!("n=int, v={type_name}"));
        let text = format!("1,{text}");
        let json = format!(r#"{{"n":1,"v":{json}}}"#);
        assert_eq!(table.clone().with_text_input(",").render_string(&text), json);
        assert_eq!(table.with_text_output(",").render_string(&json), text);
    }
    assert_starts_with(
        build_table("v=array<int>").with_text_output(",").render_string("[null]"),
        "v: text cannot distinguish",
    );
}

#[test]
fn type_deeper_than_the_separator_levels_is_a_spec_error() {
    let build_array_table = |depth| build_table(&format!("v={}int{}", "array<".repeat(depth), ">".repeat(depth)));
    assert_eq!(build_array_table(6).with_text_output(",").render_string("[[[[[[1,2]]]]]]"), "1\u{7}2");
    assert_starts_with(
        build_array_table(7).with_text_output(",").get_spec_error(),
        "format: the column `v` nests deeper",
    );
    assert_starts_with(
        build_array_table(7).with_text_input(",").get_spec_error(),
        "format: the column `v` nests deeper",
    );
}

#[test]
fn text_output_preserves_fractional_digits_and_raw_bytes() {
    let table =
        build_table("a=time, b=timestamp, c=decimal(9,4), d=decimal(9,4), e=double, f=bytes").with_text_output(",");
    let value = br#"["07:08:09.12", "2024-03-05T07:08:09.12", "1.50", 1e2, "NaN", "aP8="]"#;
    assert_eq!(
        table.encode_value(RedisValue::String(value)).value,
        b"07:08:09.12,2024-03-05 07:08:09.12,1.50,100,NaN,h\xff"
    );
}

#[test]
fn ambiguous_output_field_is_quoted() {
    let string_table = build_table("a=string, b=string, c=string");
    for (delimiter, value, expected) in [
        (",", r#"["a,b", "", null]"#, r#""a,b","","#),
        (",", r#"["\"a\" \"\"", "é,", "a\nb"]"#, "\"\"\"a\"\" \"\"\"\"\",\"é,\",\"a\nb\""),
        ("||", r#"["a|", "|b", "c|d"]"#, r#""a|"|||b||c|d"#),
    ] {
        assert_eq!(string_table.clone().with_text_output(delimiter).render_string(value), expected);
    }
    assert_eq!(
        build_table("a=int, b=int, c=date").with_text_output("-").render_string("[1,-2,20240305]"),
        r#"1-"-2"-"2024-03-05""#
    );
}
