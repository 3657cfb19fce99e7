//! The options that locate and convert values: `root_path`, `path`, `null_values`, `epoch_unit` and `rounding`.

use super::*;
use crate::row::{EpochUnit, Rounding};

const HASH: RedisType = RedisType::Hash(HashMode::All);

fn with_root_path(table: TestTable, path: &str) -> TestTable {
    table.with_row_spec(|row| row.decoding.root_path = Some(path.parse().unwrap()))
}

fn with_column_path(table: TestTable, index: usize, path: &str) -> TestTable {
    table.with_column(index, |column| column.path = Some(path.parse().unwrap()))
}

#[test]
fn root_path_selects_the_row_in_an_envelope() {
    let table = with_root_path(build_table("id=int, name=string"), "data.rows[1]");
    let expected = r#"{"id":1,"name":"Ann"}"#;
    for value in [
        r#"{"id":9,"data":{"rows":[0,{"id":1,"name":"Ann"}]}}"#,
        r#"{"Data":"{\"rows\":[0,[1,\"Ann\"]]}","ttl":NaN}"#,
        r#"["a.Envelope",{"data":{"rows":["java.util.ArrayList",[0,["a.User",{"id":1,"name":"Ann"}]]]}}]"#,
    ] {
        assert_eq!(table.render_string(value), expected, "{value}");
    }
    for value in [r#"{"id":9}"#, r#"{"data":null}"#, r#"{"data":{"rows":[0]}}"#] {
        assert_eq!(table.render_string(value), "row: the value has nothing at root_path `data.rows[1]`");
    }
    assert_eq!(table.render_string(r#"{"data":5}"#), "row: expected an object with the field `rows`");

    let table = with_root_path(build_table("id=int, name=string"), "data").with_redis_type(HASH);
    assert_eq!(table.row.get_required_hash_fields(), Some(to_strings(&["data"])));
    assert_eq!(table.render_hash(&[("id", "9"), ("data", expected)]), expected);
    assert_eq!(table.render_hash(&[("data.id", "1"), ("data.name", "Ann")]), expected);
    assert_eq!(table.clone().with_text_input(",").render_hash(&[("data", "1,Ann")]), expected);
    assert_starts_with(table.with_redis_type(RedisType::Hash(HashMode::Unresolved)).get_spec_error(), "root_path: ");
    assert_eq!(with_root_path(build_table(""), "a").render_string(r#"{"a":[1, 2]}"#), r#"{"content":"[1,2]"}"#);
    assert_eq!(with_root_path(build_table("v=int"), "a").render_string(r#"{"a":5}"#), r#"{"v":5}"#);
}

#[test]
fn a_column_path_takes_a_nested_field() {
    let table = with_column_path(build_table("id=int, sku=string, customer={id=int}"), 0, "customer.id");
    let table =
        with_column_path(table, 1, "items[1].sku").with_column(1, |column| column.default = Some("none".into()));
    let expected = r#"{"id":5,"sku":"B9","customer":{"id":5}}"#;
    let items = r#"[{"sku":"A7"},{"SKU":"B9"}]"#;
    assert_eq!(table.render_string(format!(r#"{{"id":1,"customer":{{"id":5}},"items":{items}}}"#)), expected);
    assert_eq!(
        table.render_string(r#"{"id":1,"customer":null,"items":{}}"#),
        r#"{"id":null,"sku":"none","customer":null}"#
    );
    assert_eq!(table.render_string(r#"{"items":7}"#), "sku: expected an array with the item [1]");
    assert_starts_with(table.clone().with_text_input(",").get_spec_error(), "format: ");

    let table = table.with_redis_type(HASH);
    assert_eq!(table.row.get_required_hash_fields(), Some(to_strings(&["customer", "items"])));
    assert_eq!(table.render_hash(&[("customer", r#"{"id":5}"#), ("items", items)]), expected);
    assert_eq!(table.render_hash(&[("customer.id", "5"), ("items.[0].sku", "A7"), ("items.[1].sku", "B9")]), expected);

    let table = with_column_path(build_table("v=int"), 0, "[1]['a.b']");
    assert_eq!(table.render_string(r#"[{},{"a.b":3}]"#), r#"{"v":3}"#);
    assert_starts_with(
        table.with_row_spec(|row| row.single_field_name = Some("v".into())).get_spec_error(),
        "single_field_name: ",
    );
}

#[test]
fn a_dropped_column_is_neither_located_nor_decoded() {
    let project = |row: &mut RowSpec| row.projection = Some(vec![("a".into(), "a".into())]);
    let table = with_column_path(build_table("a=int, b=int, c=int"), 1, "a.b").with_row_spec(project);
    assert_eq!(table.render_string(r#"{"a":1}"#), r#"{"a":1}"#);
    let table =
        table.with_redis_type(HASH).with_row_spec(|row| row.decoding.hash_value_format = Some(Serialization::Json));
    assert_eq!(table.render_hash(&[("a", "1"), ("c", "not JSON")]), r#"{"a":1}"#);
}

#[test]
fn null_values_apply_to_stored_values_at_every_level_but_not_to_keys() {
    let table = build_table("a=int, b=string, c=map<string,int>, d=array<int>").with_row_spec(|row| {
        row.decoding.null_values = to_strings(&["n/a", "-1", "user:7"]);
        row.read_key_enabled = true;
    });
    assert_eq!(
        table.render_string(r#"{"a":-1,"b":"n\/a","c":{"n/a":" n/a"},"d":"n/a"}"#),
        r#"{"key":"user:7","a":null,"b":null,"c":{"n/a":null},"d":null}"#
    );
    assert_eq!(
        table.render_hash(&[("a", "-10"), ("b", " n/a"), ("d", "[1,-1]")]),
        r#"{"key":"user:7","a":-10,"b":" n/a","c":null,"d":[1,null]}"#
    );
}

#[test]
fn a_column_overrides_the_conversion_options_of_its_table() {
    let table = build_table("a=date, b=array<date>, c=int, d={e=decimal(3,1)}")
        .with_row_spec(|row| {
            row.decoding.conversion.epoch_unit = Some(EpochUnit::Seconds);
            row.decoding.conversion.rounding = Some(Rounding::HalfUp);
        })
        .with_column(1, |column| column.conversion.epoch_unit = Some(EpochUnit::Millis))
        .with_column(3, |column| column.conversion.rounding = Some(Rounding::Down));
    assert_eq!(
        table.render_string(r#"{"a":86400,"b":[86400000],"c":2.5,"d":{"e":0.19}}"#),
        r#"{"a":"1970-01-02","b":["1970-01-02"],"c":3,"d":{"e":0.1}}"#
    );
}

#[test]
fn a_geo_score_fills_the_position_and_any_other_score_is_a_bad_row() {
    let table = build_table("name=string").with_redis_type(RedisType::SortedSet).with_row_spec(|row| row.is_geo = true);
    let render_score =
        |score: &str| table.render_value(RedisValue::ScoredMember { member: b"a", score: score.as_bytes() });
    assert_starts_with(render_score("3479099956230698"), r#"{"name":"a","longitude":13.36138933"#);
    assert_eq!(render_score("3.479099956230698e+15"), render_score("3479099956230698"));
    for score in ["1.5", "-1", "4503599627370496", "inf"] {
        assert_starts_with(render_score(score), "row: the score is not a position");
    }
}
