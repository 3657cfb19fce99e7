//! Kafka requests for which the rdkafka crate has no function.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::KafkaClient;

pub fn encode_kafka_string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

impl KafkaClient {
    /// Sends a request to the client's only broker, in a `version` without tagged fields. Returns the response body.
    pub fn send_raw_request(&self, api_key: u16, version: u16, body: &[u8]) -> Vec<u8> {
        const CORRELATION_ID: [u8; 4] = [0; 4];
        let client_id = encode_kafka_string("tests");
        let request = [&api_key.to_be_bytes()[..], &version.to_be_bytes(), &CORRELATION_ID, &client_id, body].concat();
        let mut connection = TcpStream::connect(&self.bootstrap_servers).unwrap();
        connection.write_all(&[&(request.len() as u32).to_be_bytes()[..], &request].concat()).unwrap();
        let mut length = [0; 4];
        connection.read_exact(&mut length).unwrap();
        let mut response = vec![0; u32::from_be_bytes(length) as usize];
        connection.read_exact(&mut response).unwrap();
        response.split_off(CORRELATION_ID.len())
    }

    /// Sets the `producer_byte_rate` of `client_id`.
    pub fn set_producer_quota(&self, client_id: &str, bytes_per_second: usize) {
        const ALTER_CLIENT_QUOTAS_API_KEY: u16 = 49;
        let array_of_one = 1_u32.to_be_bytes();
        let entity = [&array_of_one[..], &encode_kafka_string("client-id"), &encode_kafka_string(client_id)].concat();
        let (remove, validate_only) = ([0], [0]);
        let rate = (bytes_per_second as f64).to_be_bytes();
        let operations = [&array_of_one[..], &encode_kafka_string("producer_byte_rate"), &rate, &remove].concat();
        let body = [&array_of_one[..], &entity, &operations, &validate_only].concat();
        let response = self.send_raw_request(ALTER_CLIENT_QUOTAS_API_KEY, 0, &body);
        // The throttle time and the result count precede the error code.
        assert_eq!(response[8..10], [0, 0], "the broker rejected the quota");
    }
}
