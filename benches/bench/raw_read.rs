//! The raw read: a pipelined scan that discards the replies. It is the lower bound on the cost of reading a dataset.

use std::io::{BufRead, BufReader, Read, Write};
use std::mem;

use crate::dataset::{Dataset, Deployment, RedisType};

/// The cursor that starts and ends a scan.
const ZERO_CURSOR: &str = "0";

/// The command that reads the keys of a SCAN page.
struct ReadCommand<'a> {
    name: &'static str,
    arguments_after_key: Vec<&'a str>,
    /// The number of bulk strings that the reply has for each row.
    strings_per_row: usize,
}

impl<'a> ReadCommand<'a> {
    fn new(dataset: &Dataset, hash_fields: Option<&'a [String]>) -> Self {
        let build_command = |name, arguments_after_key| Self { name, arguments_after_key, strings_per_row: 1 };
        match dataset.redis_type {
            // In a cluster, all keys of an MGET must be in the same slot.
            RedisType::String if dataset.deployment == Deployment::Cluster => build_command("GET", vec![]),
            RedisType::String => build_command("MGET", vec![]),
            RedisType::Hash if let Some(fields) = hash_fields => Self {
                name: "HMGET",
                arguments_after_key: fields.iter().map(String::as_str).collect(),
                strings_per_row: fields.len(),
            },
            RedisType::Hash => {
                let field_count = dataset.build_columns().len() + 1;
                Self { name: "HGETALL", arguments_after_key: vec![], strings_per_row: 2 * field_count }
            }
            RedisType::List => build_command("LRANGE", vec!["0", "-1"]),
            RedisType::Set => build_command("SMEMBERS", vec![]),
            RedisType::Zset => build_command("ZRANGE", vec!["0", "-1"]),
        }
    }
}

/// Reads the dataset from one server and returns the row count. `hash_fields` selects the fields to read of a hash.
pub fn read_dataset(socket: impl Read + Write, dataset: &Dataset, hash_fields: Option<&[String]>) -> u64 {
    let mut connection = RespConnection::new(socket);
    match dataset.redis_type {
        RedisType::Set if dataset.rows_per_key > dataset.get_batch_row_count() => {
            scan_large_set(&mut connection, &dataset.format_key(0))
        }
        RedisType::String | RedisType::Hash | RedisType::List | RedisType::Set | RedisType::Zset => {
            scan_keys(&mut connection, &ReadCommand::new(dataset, hash_fields), dataset.get_batch_row_count())
        }
    }
}

/// Reads every key of every table with `command`, and returns the row count.
fn scan_keys(connection: &mut RespConnection<impl Read + Write>, command: &ReadCommand, page_key_count: u64) -> u64 {
    let mut command_prefix = Vec::new();
    encode_command(&mut command_prefix, &[command.name], 1 + command.arguments_after_key.len());
    let mut command_suffix = Vec::new();
    for argument in &command.arguments_after_key {
        encode_argument(&mut command_suffix, argument);
    }
    let count_argument = page_key_count.to_string();
    let encode_scan = |output: &mut Vec<u8>, cursor: &str| {
        encode_command(output, &["SCAN", cursor, "MATCH", "t*", "COUNT", &count_argument], 0);
    };

    let mut string_count = 0;
    let mut pending_reply_count = 0;
    encode_scan(&mut connection.write_buffer, ZERO_CURSOR);
    connection.flush();
    loop {
        let cursor = connection.read_cursor();
        // The next SCAN is sent before this page's reads, so that Redis executes them while its reply is in transit.
        if cursor != ZERO_CURSOR {
            encode_scan(&mut connection.write_buffer, &cursor);
        }
        let key_count = connection.read_length();
        let reply_count = if command.name == "MGET" && key_count > 0 {
            encode_command(&mut connection.write_buffer, &[command.name], key_count);
            for _ in 0..key_count {
                connection.copy_bulk_string();
            }
            1
        } else {
            for _ in 0..key_count {
                connection.write_buffer.extend(&command_prefix);
                connection.copy_bulk_string();
                connection.write_buffer.extend(&command_suffix);
            }
            key_count
        };
        connection.flush();
        string_count += connection.skip_replies(mem::replace(&mut pending_reply_count, reply_count));
        if cursor == ZERO_CURSOR {
            string_count += connection.skip_replies(pending_reply_count);
            return string_count / command.strings_per_row as u64;
        }
    }
}

/// Reads the set `key` with SSCAN, and returns the member count.
fn scan_large_set(connection: &mut RespConnection<impl Read + Write>, key: &str) -> u64 {
    let mut member_count = 0;
    encode_command(&mut connection.write_buffer, &["SSCAN", key, ZERO_CURSOR, "COUNT", "1000"], 0);
    connection.flush();
    loop {
        let cursor = connection.read_cursor();
        if cursor == ZERO_CURSOR {
            return member_count + connection.skip_replies(1);
        }
        encode_command(&mut connection.write_buffer, &["SSCAN", key, &cursor, "COUNT", "1000"], 0);
        connection.flush();
        member_count += connection.skip_replies(1);
    }
}

/// Encodes the start of a command. The caller must append `remaining_argument_count` more arguments.
fn encode_command(output: &mut Vec<u8>, arguments: &[&str], remaining_argument_count: usize) {
    write!(output, "*{}\r\n", arguments.len() + remaining_argument_count).unwrap();
    for argument in arguments {
        encode_argument(output, argument);
    }
}

fn encode_argument(output: &mut Vec<u8>, argument: &str) {
    write!(output, "${}\r\n{argument}\r\n", argument.len()).unwrap();
}

struct RespConnection<S> {
    reader: BufReader<S>,
    /// The line that `read_length` last read.
    header: Vec<u8>,
    write_buffer: Vec<u8>,
}

impl<S: Read + Write> RespConnection<S> {
    fn new(socket: S) -> Self {
        Self { reader: BufReader::with_capacity(1 << 18, socket), header: Vec::new(), write_buffer: Vec::new() }
    }

    fn flush(&mut self) {
        self.reader.get_mut().write_all(&self.write_buffer).unwrap();
        self.write_buffer.clear();
    }

    /// Reads the header of an array or a bulk string, and returns the length.
    fn read_length(&mut self) -> usize {
        self.header.clear();
        self.reader.read_until(b'\n', &mut self.header).unwrap();
        match &self.header[..] {
            [b'*' | b'$', digits @ .., b'\r', b'\n'] if digits[0] != b'-' => {
                digits.iter().fold(0, |length, digit| length * 10 + usize::from(digit - b'0'))
            }
            header => panic!("expected an array or a bulk string, got {:?}", String::from_utf8_lossy(header)),
        }
    }

    /// Reads the start of a SCAN or SSCAN reply: the array header, the header of the cursor, and the cursor.
    fn read_cursor(&mut self) -> String {
        self.read_length();
        self.read_length();
        let mut cursor = String::new();
        self.reader.read_line(&mut cursor).unwrap();
        cursor.trim_end().to_owned()
    }

    /// Copies the next bulk string to `write_buffer`. A reply and a command argument have the same encoding.
    fn copy_bulk_string(&mut self) {
        let length = self.read_length();
        self.write_buffer.extend(&self.header);
        let start_offset = self.write_buffer.len();
        self.write_buffer.resize(start_offset + length + 2, 0);
        self.reader.read_exact(&mut self.write_buffer[start_offset..]).unwrap();
    }

    /// Discards `reply_count` replies, and returns the number of bulk strings in them.
    fn skip_replies(&mut self, reply_count: usize) -> u64 {
        let mut string_count = 0;
        let mut remaining_value_count = reply_count;
        while remaining_value_count > 0 {
            remaining_value_count -= 1;
            let length = self.read_length();
            if self.header[0] == b'*' {
                remaining_value_count += length;
                continue;
            }
            string_count += 1;
            let mut remaining_bytes = length + 2;
            while remaining_bytes > 0 {
                let chunk_bytes = self.reader.fill_buf().unwrap().len().min(remaining_bytes);
                assert!(chunk_bytes > 0, "Redis closed the connection");
                self.reader.consume(chunk_bytes);
                remaining_bytes -= chunk_bytes;
            }
        }
        string_count
    }
}
