//! Builds RESP replies for unit tests.

use crate::redis::Replies;

pub const NIL: &str = "$-1\r\n";

pub fn encode_string(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

pub fn encode_integer(number: i64) -> String {
    format!(":{number}\r\n")
}

pub fn encode_error(message: &str) -> String {
    format!("-{message}\r\n")
}

/// Encodes an array of `elements` that are already encoded.
pub fn encode_array(elements: &[String]) -> String {
    format!("*{}\r\n{}", elements.len(), elements.concat())
}

pub fn encode_strings(texts: &[&str]) -> String {
    encode_array(&texts.iter().map(|text| encode_string(text)).collect::<Vec<_>>())
}

/// Encodes an `XRANGE` reply in which each entry has the single field `name` with `value`.
pub fn encode_stream_entries(ids: &[&str], value: &str) -> String {
    let encode_entry = |id: &&str| encode_array(&[encode_string(id), encode_strings(&["name", value])]);
    encode_array(&ids.iter().map(encode_entry).collect::<Vec<_>>())
}

pub fn parse_replies(encoded_replies: &[String]) -> Replies {
    Replies::parse(encoded_replies.concat().as_bytes(), encoded_replies.len())
}
