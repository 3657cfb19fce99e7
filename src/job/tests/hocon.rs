use std::collections::HashMap;

use ::hocon::HoconValue;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::Value;

use super::support::*;
use crate::job::diagnostics::Diagnostics;
use crate::job::syntax::{FileAccess, Reader, Variables, resolve_references};
use crate::job::{Syntax, quote_hocon};

const MAX_GENERATED_DEPTH: usize = 3;

// These fragments use only what both dialects share: no dots in unquoted keys, and no references inside quotes.
const KEYS: &[&str] = &["a", "b", "c-d", "\"a\"", "\"x.y\"", "001", "键", "two words"];
/// A space alone is a valid separator only before an object.
const SEPARATORS: &[&str] = &[" ", "=", " = ", ": ", " :\t"];
const FIELD_TERMINATORS: &[&str] = &["\n", ", ", " ,\n", " # a \" {\n", " // }\n\n", "\r\n"];
const ITEM_TERMINATORS: &[&str] = &[",", "\n", " , "];
const LEAF_VALUES: &[&str] = &[
    "007",
    "1.10",
    "-5",
    "1e5",
    "true",
    "null",
    "127.0.0.1",
    "array<int>",
    "some  bare words",
    "\"\"",
    r##""#,{\"\\\n\u00e9\/""##,
    "\"a\" b\"c\"",
    "\"\"\"raw \\ \"\n text\"\"\"\"",
    "${text}",
    "x${text} y",
    "${row.n}",
    "${row}",
    "${list} [z]",
    "${row} { m = 2 }",
    "[1] [2]",
    "x${?unset}",
];

const SPECIAL_FRAGMENTS: &[&str] =
    &["${", "PATH", "}", "$", "\"", "\\", "\r", "\n", "\0", "\u{9b}", "\u{feff}", "😀", "->", "#", " ", "'", "“"];

fn parse_to_json(text: &str) -> Value {
    let diagnostics = Diagnostics::default();
    let result = Reader::new(&diagnostics, FileAccess::Disabled)
        .parse_root_file("j".as_ref(), text, Syntax::Hocon)
        .and_then(|raw| resolve_references(&raw, &Variables::default()));
    result.unwrap_or_else(|error| panic!("{error:?} in:\n{text}")).root.to_json()
}

/// Converts a result of the independent parser to JSON, with every scalar except null as a string.
fn convert_to_json(value: &HoconValue) -> Value {
    match value {
        HoconValue::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), convert_to_json(value))).collect(),
        HoconValue::Array(items) => items.iter().map(convert_to_json).collect(),
        HoconValue::Scalar(scalar) if scalar.raw == "null" => Value::Null,
        HoconValue::Scalar(scalar) => scalar.raw.as_str().into(),
        other => panic!("unresolved: {other:?}"),
    }
}

#[derive(Debug)]
struct GeneratedField {
    key: &'static str,
    is_object: bool,
    is_reference: bool,
    text: String,
}

fn generate_field(depth: usize) -> impl Strategy<Value = GeneratedField> {
    let parts = (select(KEYS), select(SEPARATORS), generate_value(depth), select(FIELD_TERMINATORS));
    parts.prop_map(|(key, separator, value, terminator)| {
        let separator = if separator == " " && !value.starts_with('{') { "=" } else { separator };
        GeneratedField {
            key: key.trim_matches('"'),
            is_object: value.starts_with('{') || value.starts_with("${row}"),
            is_reference: value.starts_with('$'),
            text: format!("{key}{separator}{value}{terminator}"),
        }
    })
}

/// Joins `fields`, without the duplicate keys that the independent parser merges differently: those that involve a
/// reference to an object and, in a nested object, an object after a value of another type. Separate tests cover both.
fn join_fields(fields: &[GeneratedField], depth: usize) -> String {
    let is_object_reference = |field: &GeneratedField| field.is_object && field.is_reference;
    let mut text = String::new();
    for (index, field) in fields.iter().enumerate() {
        let is_merged_differently = fields[..index].iter().filter(|earlier| earlier.key == field.key).any(|earlier| {
            is_object_reference(earlier)
                || is_object_reference(field)
                || (depth > 0 && !earlier.is_object && field.is_object)
        });
        if !is_merged_differently {
            text += &field.text;
        }
    }
    text
}

fn generate_fields(depth: usize) -> BoxedStrategy<String> {
    let fields = vec(generate_field(depth), MAX_GENERATED_DEPTH + 1 - depth);
    fields.prop_map(move |fields| join_fields(&fields, depth)).boxed()
}

fn generate_value(depth: usize) -> BoxedStrategy<String> {
    let leaf = select(LEAF_VALUES).prop_map(str::to_owned);
    if depth == MAX_GENERATED_DEPTH {
        return leaf.boxed();
    }
    let object = generate_fields(depth + 1).prop_map(|fields| format!("{{ {fields} }}"));
    let item = (generate_value(depth + 1), select(ITEM_TERMINATORS)).prop_map(|(value, terminator)| value + terminator);
    let list = vec(item, 0..3).prop_map(|items| format!("[{}]", items.concat()));
    prop_oneof![2 => leaf, 1 => object, 1 => list].boxed()
}

proptest! {
    #![proptest_config(build_proptest_config(1000))]

    #[test]
    fn parser_agrees_with_an_independent_implementation(fields in generate_fields(0)) {
        let text = format!("text = t\nroot {{ {fields} }}\nrow {{ n = 1 }}\nlist = [x, y]");
        let expected = ::hocon::parse_with_env(&text, &HashMap::new()).unwrap();
        prop_assert_eq!(&parse_to_json(&text)["root"], &convert_to_json(expected.get("root").unwrap()));
    }
}

proptest! {
    #![proptest_config(build_proptest_config(2000))]

    #[test]
    fn quoted_text_round_trips(fragments in vec(select(SPECIAL_FRAGMENTS), 0..8)) {
        let text = fragments.concat();
        let quoted = quote_hocon(&text);
        prop_assert!(!quoted.contains(char::is_control));
        prop_assert_eq!(parse_to_json(&format!("{quoted} = {quoted}")), serde_json::json!({ &text: text }));
    }
}

#[test]
fn referenced_object_is_merged_with_duplicate_keys() {
    for fields in
        ["a { m = 2 }, a = ${row}", "a { m = 2 }, a = ${row}, a = ${row}", "a = ${row}, a { m = 1 }, a { m = 2 }"]
    {
        let tree = parse_to_json(&format!("row {{ n = 1 }}, {fields}"));
        assert_eq!(tree["a"], serde_json::json!({ "m": "2", "n": "1" }), "{fields}");
    }
}

#[test]
fn scalar_between_two_objects_prevents_their_merge() {
    let tree = parse_to_json("x { a { m = 2 } }, x { a = 0, a { n = 1 } }");
    assert_eq!(tree["x"].to_string(), r#"{"a":{"n":"1"}}"#);
}

#[test]
fn quoted_reference_is_not_substituted() {
    let job = parse_valid_job(&format_source_only_job(&format!("auth = {}", quote_hocon("${PATH}"))));
    assert_eq!(get_password(&job), Some("${PATH}"));
}

#[test]
fn dots_are_part_of_a_key_and_arrows_separate_keys() {
    let text = "a.b = 1, a.b.c = 2, x->y = 3, l = [1], l += 2, p = a, p = ${p}b, t = [{ k = 1 } { k = 2 }]";
    let expected = r#"{"a.b":"1","a.b.c":"2","x":{"y":"3"},"l":["1","2"],"p":"ab","t":[{"k":"1"},{"k":"2"}]}"#;
    assert_eq!(parse_to_json(text).to_string(), expected);
}
