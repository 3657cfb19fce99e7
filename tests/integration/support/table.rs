//! Predefined tables, one for each mapping from a Redis type to rows, and their expected records.
//!
//! All values are integers, so the expected records can be computed from Redis without any of keyferry's code.

use std::collections::HashMap;
use std::fmt::Display;

use redis::{FromRedisValue, Value};
use serde_json::json;

use super::{Deployment, Redis, Rows};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Strings,
    Hashes,
    /// One row for each field of a hash.
    Entries,
    Lists,
    Sets,
    SortedSets,
    Streams,
}

impl Table {
    /// The tables that have an upsert topic, which receives tombstones for deleted rows.
    pub const UPSERT: [Self; 6] =
        [Self::Strings, Self::Hashes, Self::Entries, Self::Lists, Self::Sets, Self::SortedSets];
    pub const ALL: [Self; 7] =
        [Self::Strings, Self::Hashes, Self::Entries, Self::Lists, Self::Sets, Self::SortedSets, Self::Streams];

    /// Returns the table name, which is also the prefix of its keys.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Strings => "string",
            Self::Hashes => "hash",
            Self::Entries => "entries",
            Self::Lists => "list",
            Self::Sets => "set",
            Self::SortedSets => "zset",
            Self::Streams => "stream",
        }
    }

    fn get_redis_type(self) -> &'static str {
        if self == Self::Entries { "hash" } else { self.get_name() }
    }

    pub fn format_key(self, id: impl Display) -> String {
        format!("{}:{id}", self.get_name())
    }

    /// Returns the table's entry for `tables_configs`.
    pub fn build_config(self) -> serde_json::Value {
        let fields = match self {
            Self::Entries => json!({ "field": "string", "n": "bigint" }),
            Self::SortedSets => json!({ "n": "bigint", "score": "bigint" }),
            Self::Streams => json!({ "entry_id": "string", "n": "bigint" }),
            Self::Strings | Self::Hashes | Self::Lists | Self::Sets => json!({ "n": "bigint" }),
        };
        let mut config =
            json!({ "keys": self.format_key("*"), "data_type": self.get_redis_type(), "schema": { "fields": fields } });
        if self == Self::Entries {
            config["hash_key_parse_mode"] = json!("entries");
        }
        config
    }

    /// Returns a command that creates `key`. A collection gets three rows, with the members 0, 1 and 2. A Redis
    /// stream gets one entry.
    pub fn build_create_command(self, key: &str, value: u64) -> String {
        match self {
            Self::Strings => format!("SET {key} {value}"),
            Self::Hashes => format!("HSET {key} n {value} undeclared x"),
            Self::Entries => format!("HSET {key} 0 {value} 1 {value} 2 {value}"),
            Self::Lists => format!("RPUSH {key} 0 1 2"),
            Self::Sets => format!("SADD {key} 0 1 2"),
            Self::SortedSets => format!("ZADD {key} {value} 0 {value} 1 {value} 2"),
            Self::Streams => format!("XADD {key} * n {value}"),
        }
    }

    /// Reads the table's keys from `source`, and returns the records that a job should produce for them.
    pub fn read_expected_rows(self, source: &dyn Deployment) -> Rows {
        let mut rows = Rows::new();
        for primary in source.get_primaries() {
            let keys = self.scan_keys(primary);
            let commands: Vec<_> = keys.iter().map(|key| self.build_read_command(key)).collect();
            for (key, reply) in keys.iter().zip(primary.run_pipeline(&commands)) {
                self.insert_rows(&mut rows, key, reply);
            }
        }
        rows
    }

    fn scan_keys(self, server: &Redis) -> Vec<String> {
        let pattern = self.format_key("*");
        let mut keys = Vec::new();
        let mut cursor = 0;
        loop {
            let command = format!("SCAN {cursor} MATCH {pattern} COUNT 10000 TYPE {}", self.get_redis_type());
            let (next_cursor, page_keys): (u64, Vec<String>) = server.query(&command);
            keys.extend(page_keys);
            if next_cursor == 0 {
                return keys;
            }
            cursor = next_cursor;
        }
    }

    fn build_read_command(self, key: &str) -> String {
        match self {
            Self::Strings => format!("GET {key}"),
            Self::Hashes => format!("HGET {key} n"),
            Self::Entries => format!("HGETALL {key}"),
            Self::Lists => format!("LRANGE {key} 0 -1"),
            Self::Sets => format!("SMEMBERS {key}"),
            Self::SortedSets => format!("ZRANGE {key} 0 -1 WITHSCORES"),
            Self::Streams => format!("XRANGE {key} - +"),
        }
    }

    /// Adds the rows of `key` to `rows`. `reply` is the reply to the command from [`Self::build_read_command`].
    fn insert_rows(self, rows: &mut Rows, key: &str, reply: Value) {
        let mut insert_row = |record_key: String, row: serde_json::Value| {
            rows.insert(record_key, row.to_string());
        };
        match self {
            Self::Strings | Self::Hashes => {
                if let Some(value) = parse_reply::<Option<u64>>(reply) {
                    insert_row(key.to_owned(), json!({ "n": value }));
                }
            }
            Self::Entries => {
                for (field, value) in parse_reply::<Vec<(String, u64)>>(reply) {
                    insert_row(format_composite_key(key, &field), json!({ "field": field, "n": value }));
                }
            }
            Self::Lists => {
                let mut occurrence_counts = HashMap::new();
                for element in parse_reply::<Vec<u64>>(reply) {
                    let occurrence = occurrence_counts.entry(element).or_insert(0);
                    *occurrence += 1;
                    let record_key = json!({ "key": key, "member": element.to_string(), "n": occurrence });
                    insert_row(record_key.to_string(), json!({ "n": element }));
                }
            }
            Self::Sets => {
                for member in parse_reply::<Vec<u64>>(reply) {
                    insert_row(format_composite_key(key, member), json!({ "n": member }));
                }
            }
            Self::SortedSets => {
                for (member, score) in parse_reply::<Vec<(u64, u64)>>(reply) {
                    insert_row(format_composite_key(key, member), json!({ "n": member, "score": score }));
                }
            }
            Self::Streams => {
                for entry in parse_reply::<Vec<Value>>(reply) {
                    let (entry_id, (_field, value)): (String, (String, u64)) = parse_reply(entry);
                    insert_row(format_composite_key(key, &entry_id), json!({ "entry_id": entry_id, "n": value }));
                }
            }
        }
    }
}

fn parse_reply<T: FromRedisValue>(reply: Value) -> T {
    redis::from_redis_value(reply).unwrap()
}

fn format_composite_key(key: &str, member: impl Display) -> String {
    json!({ "key": key, "member": member.to_string() }).to_string()
}
