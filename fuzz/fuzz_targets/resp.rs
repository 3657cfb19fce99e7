//! Frames any bytes as a RESP2 reply. The result must not depend on how the bytes are split into reads, and must equal
//! that of the redis crate's parser.

#![no_main]

use bytes::BytesMut;
use keyferry::redis::{Framer, Replies, Reply};
use libfuzzer_sys::fuzz_target;
use redis::Value;

/// Returns `None` for an invalid or incomplete reply.
fn frame_reply(wire: &[u8], chunk_bytes: usize) -> Option<Replies> {
    let mut framer = Framer::default();
    let mut buffer = BytesMut::new();
    for chunk in wire.chunks(chunk_bytes) {
        buffer.extend_from_slice(chunk);
        if let Some(replies) = framer.frame(&mut buffer, 1).ok()? {
            return Some(replies);
        }
    }
    None
}

fn list_items(replies: &Replies) -> Vec<Reply<'_>> {
    (0..replies.skip_item(0)).map(|index| replies.get(index)).collect()
}

fn assert_same_value(replies: &Replies, index: usize, expected: &Value) {
    match expected {
        Value::Nil => assert_eq!(replies.get(index), Reply::Nil),
        Value::BulkString(bytes) => assert_eq!(replies.get(index), Reply::String(bytes)),
        Value::Array(elements) => {
            assert_eq!(replies.get(index), Reply::Array(elements.len()));
            let mut element_index = index + 1;
            for element in elements {
                assert_same_value(replies, element_index, element);
                element_index = replies.skip_item(element_index);
            }
        }
        // The redis crate normalizes integers, status replies and errors.
        _ => assert!(matches!(replies.get(index), Reply::String(_) | Reply::Error(_))),
    }
}

fuzz_target!(|data: &[u8]| {
    let Some((&chunk_bytes, wire)) = data.split_first() else { return };
    let whole = frame_reply(wire, usize::MAX);
    let chunked = frame_reply(wire, usize::from(chunk_bytes) + 1);
    assert_eq!(whole.as_ref().map(list_items), chunked.as_ref().map(list_items));

    let Some(replies) = whole else { return };
    for index in 0..replies.skip_item(0) {
        assert!(replies.measure_bytes(index..replies.skip_item(index)) <= replies.size_bytes());
        assert!(replies.find_field(index, "a").is_none_or(|value_index| value_index > index));
    }
    if let Ok(expected) = redis::parse_redis_value(&wire[..replies.size_bytes()]) {
        assert_same_value(&replies, 0, &expected);
    }
});
