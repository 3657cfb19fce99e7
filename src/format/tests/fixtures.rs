//! Values that real serializers have written. See `tests/fixtures/values/README.md`.

use base64::prelude::{BASE64_STANDARD, Engine};

/// The columns of the order that every serializer has written.
pub const ORDER_COLUMNS: &str = "id=bigint, title=string, total=decimal(10,2), created=timestamp, tags=array<string>, \
    sizes=map<string,int>, lines=array<{sku=string, quantity=int}>, tier=string, note=int";

pub const ORDER_ROW: &str = concat!(
    r#"{"id":7,"title":"Lämp 😀","total":19.9,"created":"2024-03-05T07:08:09.12","tags":["gift","rush"],"#,
    r#""sizes":{"m":5},"lines":[{"sku":"A7","quantity":2}],"tier":"GOLD","note":null}"#
);

/// Returns the values whose names start with `prefix`, of which there must be at least one.
pub fn list_fixtures(prefix: &str) -> Vec<(&'static str, Vec<u8>)> {
    let lines = include_str!("../../../tests/fixtures/values/values.txt").lines();
    let entries = lines.filter(|line| line.starts_with(prefix)).map(|line| line.split_once(' ').unwrap());
    let fixtures: Vec<_> = entries.map(|(name, text)| (name, BASE64_STANDARD.decode(text).unwrap())).collect();
    assert!(!fixtures.is_empty(), "no fixture starts with {prefix}");
    fixtures
}

pub fn read_fixture(name: &str) -> Vec<u8> {
    list_fixtures(&format!("{name} ")).remove(0).1
}
