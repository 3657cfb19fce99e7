//! Generates the Redis commands of a sequence.
//!
//! A key is a prefix and a number, as in `p:a7`. The number determines its initial type. Values and members come from
//! small ranges, so that a row often returns to a value that an outdated ledger has.

use std::fmt;

use fastrand::Rng;

use super::definition::{BoundTable, TableDefinition};
use super::job_generator::choose_value;

const KEY_PREFIXES: [&str; 4] = ["p:a", "p:b", "q:a", "q:b"];
/// The initial type of a key is the one at its number modulo the length.
const REDIS_TYPES: [&str; 6] = ["string", "hash", "list", "set", "zset", "stream"];
const KEYS_PER_PREFIX: usize = 2 * REDIS_TYPES.len();
/// The database that only the other job reads. Its keys match the same patterns, but have other numbers.
pub const OTHER_JOB_DB: u8 = 2;

#[derive(Clone)]
pub struct Write {
    pub db: u8,
    /// The command line. Its first argument is the key.
    pub command: String,
}

impl Write {
    pub fn get_key(&self) -> &str {
        self.command.split(' ').nth(1).unwrap()
    }
}

impl fmt::Display for Write {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "db{} {}", self.db, self.command)
    }
}

#[derive(Default)]
pub struct WriteFactory {
    entry_count: u64,
}

impl WriteFactory {
    pub fn generate_initial_data(&mut self, rng: &mut Rng) -> Vec<Write> {
        let mut writes = Vec::new();
        for (key_prefix, number) in
            KEY_PREFIXES.iter().flat_map(|prefix| (0..KEYS_PER_PREFIX).map(move |n| (prefix, n)))
        {
            let redis_type = REDIS_TYPES[number % REDIS_TYPES.len()];
            for db in [0, 1, 0, 1] {
                let command = self.generate_update(&format!("{key_prefix}{number}"), redis_type, rng);
                writes.extend(address_command(command, redis_type, db));
            }
        }
        writes
    }

    /// Updates, deletes or retypes a key whose initial type is that of `bound_table`, and which it may match.
    pub fn generate_write(&mut self, bound_table: &BoundTable, rng: &mut Rng) -> Vec<Write> {
        let redis_type = bound_table.table.get_redis_type();
        let type_index = REDIS_TYPES.iter().position(|&candidate| candidate == redis_type).unwrap();
        let number = type_index + REDIS_TYPES.len() * rng.usize(..2);
        let key = format!("{}:{}{number}", &bound_table.table.key_prefix[..1], choose_value(['a', 'b'], rng));
        let commands = match rng.u8(..12) {
            0..3 => vec![format!("DEL {key}")],
            3..6 => vec![generate_member_delete(&key, redis_type, rng)],
            6 => {
                let new_type = choose_value(["string", "hash", "list", "set", "zset"], rng);
                vec![format!("DEL {key}"), self.generate_update(&key, new_type, rng)]
            }
            _ => vec![self.generate_update(&key, redis_type, rng)],
        };
        commands.into_iter().flat_map(|command| address_command(command, redis_type, bound_table.db)).collect()
    }

    /// Returns writes to keys that `table` would match if they were in its database.
    pub fn generate_other_job_writes(&mut self, table: &TableDefinition, rng: &mut Rng) -> Vec<Write> {
        let mut commands = Vec::new();
        for number in 90..93 {
            let key = format!("{}{number}", table.key_prefix);
            commands.push(format!("DEL {key}"));
            if rng.u8(..4) > 0 {
                commands.push(self.generate_update(&key, table.get_redis_type(), rng));
            }
        }
        commands.into_iter().map(|command| Write { db: OTHER_JOB_DB, command }).collect()
    }

    /// Returns a command that creates `key`, or changes or adds one of its rows.
    fn generate_update(&mut self, key: &str, redis_type: &str, rng: &mut Rng) -> String {
        let (value, member) = (rng.u8(..3), rng.u8(..3));
        match redis_type {
            "string" => format!("SET {key} {value}"),
            "hash" => format!("HSET {key} n {value} {member} {value}"),
            "list" => format!("RPUSH {key} {member}"),
            "set" => format!("SADD {key} {member}"),
            "zset" => format!("ZADD {key} {value} {member}"),
            _ => {
                // The IDs increase as those from the clock do, but they depend only on the seed.
                self.entry_count += 1;
                format!("XADD {key} {}-0 n {value}", 1_700_000_000_000 + self.entry_count)
            }
        }
    }
}

fn generate_member_delete(key: &str, redis_type: &str, rng: &mut Rng) -> String {
    let member = rng.u8(..3);
    match redis_type {
        "string" => format!("DEL {key}"),
        "hash" => format!("HDEL {key} {member}"),
        "list" => format!("LPOP {key}"),
        "set" => format!("SREM {key} {member}"),
        "zset" => format!("ZREM {key} {member}"),
        _ => format!("XTRIM {key} MAXLEN {member}"),
    }
}

/// A Redis stream is the same in both databases. An offset cannot describe which entries of two different streams with
/// the same key have been sent, so nothing is guaranteed for a table that alternates between them.
fn address_command(command: String, initial_type: &str, db: u8) -> Vec<Write> {
    let databases = if initial_type == "stream" { 0..2 } else { db..db + 1 };
    databases.map(|db| Write { db, command: command.clone() }).collect()
}
