//! Computes the records that a table should have, from Redis and without any of keyferry's code.

use std::collections::{BTreeMap, HashMap};

use redis::{Connection, FromRedisValue, Value};
use serde_json::json;

use super::definition::BoundTable;
use crate::campaign::partitioner::compute_partition;
use crate::support::{Record, Table};

pub struct ExpectedTable {
    pub bound: BoundTable,
    /// The records by record key. Only their keys, values and headers are set.
    pub records: BTreeMap<String, Record>,
}

/// A row without its key column.
struct Row {
    record_key: String,
    columns: Vec<(&'static str, Field)>,
}

enum Field {
    Text(String),
    Number(u64),
}

impl ExpectedTable {
    pub fn read(connection: &mut Connection, bound: BoundTable) -> Self {
        redis::cmd("SELECT").arg(bound.db).exec(connection).unwrap();
        let scan_args = ["0", "COUNT", "10000", "TYPE", bound.table.get_redis_type()];
        let (cursor, mut keys): (u64, Vec<String>) = redis::cmd("SCAN").arg(&scan_args).query(connection).unwrap();
        assert_eq!(cursor, 0, "the database must fit in one page");
        keys.retain(|key| bound.table.matches_key(key));

        let mut records = BTreeMap::new();
        for key in keys {
            for row in read_rows(connection, &bound, &key) {
                records.insert(row.record_key.clone(), encode_record(&bound, &key, row));
            }
        }
        Self { bound, records }
    }

    /// Returns the partition of a row of this table, in a topic with `partition_count` partitions.
    pub fn compute_partition(&self, record_key: &str, partition_count: usize) -> i32 {
        let is_ordered = matches!(self.bound.table.data_type, Table::Lists | Table::Streams);
        let partition_key = if is_ordered { parse_redis_key(record_key) } else { record_key.to_owned() };
        self.bound.sink.partition.unwrap_or_else(|| compute_partition(partition_key.as_bytes(), partition_count))
    }
}

pub fn is_composite_key(record_key: &str) -> bool {
    record_key.starts_with('{')
}

pub fn parse_redis_key(record_key: &str) -> String {
    if !is_composite_key(record_key) {
        return record_key.to_owned();
    }
    serde_json::from_str::<serde_json::Value>(record_key).unwrap()["key"].as_str().unwrap().to_owned()
}

pub fn format_composite_key(key: &str, member: impl ToString) -> String {
    json!({ "key": key, "member": member.to_string() }).to_string()
}

fn query<T: FromRedisValue>(connection: &mut Connection, args: &[&str]) -> T {
    redis::cmd(args[0]).arg(&args[1..]).query(connection).unwrap()
}

fn read_rows(connection: &mut Connection, bound: &BoundTable, key: &str) -> Vec<Row> {
    let build_column = |value: u64| match bound.table.column_type {
        "string" => ("n", Field::Text(value.to_string())),
        _ => ("n", Field::Number(value)),
    };
    let mut rows = Vec::new();
    let mut add_row = |record_key, columns| rows.push(Row { record_key, columns });
    match bound.table.data_type {
        Table::Strings => add_row(key.to_owned(), vec![build_column(query(connection, &["GET", key]))]),
        Table::Hashes => add_row(key.to_owned(), vec![build_column(query(connection, &["HGET", key, "n"]))]),
        Table::Entries => {
            for (field, value) in query::<Vec<(String, u64)>>(connection, &["HGETALL", key]) {
                add_row(format_composite_key(key, &field), vec![("field", Field::Text(field)), build_column(value)]);
            }
        }
        Table::Lists => {
            let mut occurrence_counts = HashMap::new();
            for element in query::<Vec<u64>>(connection, &["LRANGE", key, "0", "-1"]) {
                let occurrence = occurrence_counts.entry(element).and_modify(|count| *count += 1).or_insert(1);
                let record_key = json!({ "key": key, "member": element.to_string(), "n": occurrence });
                add_row(record_key.to_string(), vec![build_column(element)]);
            }
        }
        Table::Sets => {
            for member in query::<Vec<u64>>(connection, &["SMEMBERS", key]) {
                add_row(format_composite_key(key, member), vec![build_column(member)]);
            }
        }
        Table::SortedSets => {
            for (member, score) in query::<Vec<(u64, u64)>>(connection, &["ZRANGE", key, "0", "-1", "WITHSCORES"]) {
                add_row(format_composite_key(key, member), vec![build_column(member), ("score", Field::Number(score))]);
            }
        }
        Table::Streams => {
            for entry in query::<Vec<Value>>(connection, &["XRANGE", key, "-", "+"]) {
                let (id, (_field, value)): (String, (String, u64)) = redis::from_redis_value(entry).unwrap();
                add_row(format_composite_key(key, &id), vec![("entry_id", Field::Text(id)), build_column(value)]);
            }
        }
    }
    rows
}

fn encode_record(bound: &BoundTable, redis_key: &str, Row { record_key, mut columns }: Row) -> Record {
    let mut headers = Vec::new();
    if bound.sink.has_key_header {
        headers.push((bound.key_column.to_owned(), Some(redis_key.into())));
    } else {
        columns.insert(0, (bound.key_column, Field::Text(redis_key.to_owned())));
    }
    let value = match bound.sink.format {
        "json" => encode_json(&columns),
        "text" => encode_text(&columns),
        _ => encode_avro(&columns, bound.key_column),
    };
    Record { key: record_key.into(), value: Some(value), headers, ..Record::default() }
}

fn encode_json(columns: &[(&str, Field)]) -> Vec<u8> {
    let object = columns.iter().map(|(name, field)| match field {
        Field::Text(text) => (*name, json!(text)),
        Field::Number(number) => (*name, json!(number)),
    });
    serde_json::Value::from_iter(object).to_string().into()
}

/// No field contains a character that needs quotes.
fn encode_text(columns: &[(&str, Field)]) -> Vec<u8> {
    let fields = columns.iter().map(|(_, field)| match field {
        Field::Text(text) => text.clone(),
        Field::Number(number) => number.to_string(),
    });
    fields.collect::<Vec<_>>().join(",").into()
}

/// Every column except `key_column` is a union of null and its type.
fn encode_avro(columns: &[(&str, Field)], key_column: &str) -> Vec<u8> {
    let encode_long = |number: u64| {
        assert!(number < 64, "{number} needs more than one byte in the zigzag encoding");
        number as u8 * 2
    };
    let mut datum = Vec::new();
    for (name, field) in columns {
        if *name != key_column {
            datum.push(encode_long(1));
        }
        match field {
            Field::Text(text) => datum.extend([encode_long(text.len() as u64)].into_iter().chain(text.bytes())),
            Field::Number(number) => datum.push(encode_long(*number)),
        }
    }
    datum
}
