//! Kafka metadata that only the upgrade tests need.

use std::io::{Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

use crate::support::{KafkaClient, WAIT_TIMEOUT};

/// Returns the ID of an existing topic as manifests store it: standard base64 without padding.
///
/// The rdkafka crate has no safe call for topic IDs, so this sends a Metadata request itself.
pub fn fetch_topic_id(kafka: &KafkaClient, topic: &str) -> String {
    let request = build_metadata_request(topic);
    let mut connection = TcpStream::connect(&kafka.bootstrap_servers).unwrap();
    connection.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    connection.write_all(&(request.len() as u32).to_be_bytes()).unwrap();
    connection.write_all(&request).unwrap();

    let mut length = [0; 4];
    connection.read_exact(&mut length).unwrap();
    let mut response = vec![0; u32::from_be_bytes(length) as usize];
    connection.read_exact(&mut response).unwrap();

    // In the response, the topic's 16-byte ID follows its name.
    let id_offset = memchr::memmem::find(&response, topic.as_bytes()).unwrap() + topic.len();
    let id = &response[id_offset..id_offset + 16];
    assert_ne!(id, [0; 16], "the topic {topic} does not exist");
    BASE64_STANDARD_NO_PAD.encode(id)
}

/// Builds a Metadata request of version 12 for one topic, without the length prefix.
fn build_metadata_request(topic: &str) -> Vec<u8> {
    assert!(topic.len() < 127, "the length of the topic name {topic} does not fit a one-byte varint");
    let fields: [&[u8]; _] = [
        &3_i16.to_be_bytes(),     // API key
        &12_i16.to_be_bytes(),    // API version
        &0_i32.to_be_bytes(),     // correlation ID
        &(-1_i16).to_be_bytes(),  // null client ID
        &[0],                     // tagged fields of the header
        &[2],                     // topic count + 1
        &[0; 16],                 // null topic ID
        &[topic.len() as u8 + 1], // name length + 1
        topic.as_bytes(),         // name
        &[0],                     // tagged fields of the topic
        &[0],                     // allow_auto_topic_creation
        &[0],                     // include_topic_authorized_operations
        &[0],                     // tagged fields of the request
    ];
    fields.concat()
}
