//! Builds the commands that write a record to Redis. No I/O.

use crate::format::unpack_headers;
use crate::job::{RedisSink, RedisWriteMode};
use crate::sink::record::Record;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteStep {
    Value,
    /// This step is sent only after [`Self::Value`] has succeeded. Otherwise EXPIRE could apply to an unrelated key of
    /// the same name and another type.
    Expiry,
}

/// Returns whether keys need [`WriteStep::Expiry`]. For a string, SET includes the expiry.
pub fn has_expiry_step(sink: &RedisSink) -> bool {
    sink.expire_seconds.is_some() && sink.write_mode != RedisWriteMode::String
}

/// Calls `send` with the arguments of each command of `step`. A tombstone has no commands. `field_names` are the names
/// of the record's headers.
pub fn build_commands(
    sink: &RedisSink,
    field_names: &[String],
    record: &Record<'_>,
    step: WriteStep,
    mut send: impl FnMut(&[&[u8]]),
) {
    let Record { key, value: Some(value), .. } = *record else { return };
    let mut digits = itoa::Buffer::new();
    let seconds = digits.format(sink.expire_seconds.unwrap_or_default()).as_bytes();
    if step == WriteStep::Expiry {
        return send(&[b"EXPIRE", key, seconds]);
    }
    match sink.write_mode {
        RedisWriteMode::String if sink.expire_seconds.is_some() => send(&[b"SET", key, value, b"EX", seconds]),
        RedisWriteMode::String => send(&[b"SET", key, value]),
        RedisWriteMode::List => send(&[b"LPUSH", key, value]),
        RedisWriteMode::Set => send(&[b"SADD", key, value]),
        RedisWriteMode::SortedSet => send(&[b"ZADD", key, b"1", value]),
        RedisWriteMode::HashField => send(&[b"HSET", key, record.route, value]),
        RedisWriteMode::Hash => build_hash_commands(field_names, record, send),
    }
}

/// A hash cannot hold a null, so the field of a null column is deleted.
fn build_hash_commands(field_names: &[String], record: &Record<'_>, mut send: impl FnMut(&[&[u8]])) {
    let mut set_args = vec![b"HSET", record.key];
    let mut delete_args = vec![b"HDEL", record.key];
    for (name, value) in field_names.iter().zip(unpack_headers(record.headers)) {
        match value {
            Some(value) => set_args.extend([name.as_bytes(), value]),
            None => delete_args.push(name.as_bytes()),
        }
    }
    for args in [set_args, delete_args] {
        let has_fields = args.len() > 2;
        if has_fields {
            send(&args);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::RedisConfig;
    use crate::sink::record::Target;

    const PACKED_NULL: &[u8] = b"\xff\xff\xff\xff";
    const PACKED_X: &[u8] = b"\x01\0\0\0x";

    fn build_sink(write_mode: RedisWriteMode, expire_seconds: Option<u64>) -> RedisSink {
        RedisSink { redis: RedisConfig::from_url("redis://localhost").unwrap(), write_mode, expire_seconds }
    }

    fn build_record() -> Record<'static> {
        Record { route: b"field", ..Record::new(Target::Table(0), b"key", Some(b"value")) }
    }

    fn format_commands(sink: &RedisSink, record: Record<'_>, step: WriteStep) -> Vec<String> {
        let mut commands = Vec::new();
        build_commands(sink, &["a".to_owned(), "b".to_owned()], &record, step, |args| {
            commands.push(String::from_utf8(args.join(&b' ')).unwrap());
        });
        commands
    }

    #[test]
    fn each_write_mode_has_its_own_command() {
        for (write_mode, expected) in [
            (RedisWriteMode::String, "SET key value"),
            (RedisWriteMode::List, "LPUSH key value"),
            (RedisWriteMode::Set, "SADD key value"),
            (RedisWriteMode::SortedSet, "ZADD key 1 value"),
            (RedisWriteMode::HashField, "HSET key field value"),
        ] {
            let sink = build_sink(write_mode, None);
            assert_eq!(format_commands(&sink, build_record(), WriteStep::Value), [expected]);
            assert!(!has_expiry_step(&sink));
        }
    }

    #[test]
    fn the_hash_mode_sets_columns_with_values_and_deletes_null_columns() {
        let sink = build_sink(RedisWriteMode::Hash, None);
        for (headers, expected) in [
            ([PACKED_X, PACKED_X], &["HSET key a x b x"][..]),
            ([PACKED_NULL, PACKED_X], &["HSET key b x", "HDEL key a"]),
            ([PACKED_NULL, PACKED_NULL], &["HDEL key a b"]),
        ] {
            let record = Record { headers: &headers.concat(), ..build_record() };
            assert_eq!(format_commands(&sink, record, WriteStep::Value), expected);
        }
    }

    #[test]
    fn the_expiry_is_a_separate_step_except_for_a_string() {
        let string_sink = build_sink(RedisWriteMode::String, Some(60));
        assert!(!has_expiry_step(&string_sink));
        assert_eq!(format_commands(&string_sink, build_record(), WriteStep::Value), ["SET key value EX 60"]);

        let list_sink = build_sink(RedisWriteMode::List, Some(60));
        assert!(has_expiry_step(&list_sink));
        assert_eq!(format_commands(&list_sink, build_record(), WriteStep::Value), ["LPUSH key value"]);
        assert_eq!(format_commands(&list_sink, build_record(), WriteStep::Expiry), ["EXPIRE key 60"]);
    }

    #[test]
    fn a_tombstone_has_no_commands() {
        let tombstone = Record { value: None, ..build_record() };
        assert!(format_commands(&build_sink(RedisWriteMode::String, None), tombstone, WriteStep::Value).is_empty());
    }
}
