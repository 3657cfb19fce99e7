//! An in-memory schema registry that is private to one test.

use std::ops::Deref;

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value;

use super::{ReservedPort, Server, wait_until_ok};

pub struct SchemaRegistry(Server);

/// Provides `kill`, `suspend` and `resume`.
impl Deref for SchemaRegistry {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl SchemaRegistry {
    pub fn start() -> Self {
        let registry = Self(Server::launch("registry", ReservedPort::reserve(), Vec::new()));
        registry.wait_until_listening();
        registry.get_json("/subjects");
        registry
    }

    /// Returns the base URL of the Confluent-compatible API.
    pub fn get_url(&self) -> String {
        format!("http://{}/apis/ccompat/v6", self.port.get_address())
    }

    /// Retries `GET <base URL><path>` until it succeeds, and parses the response.
    pub fn get_json(&self, path: &str) -> serde_json::Value {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let body = wait_until_ok(path, || agent.get(self.get_url() + path).call()?.body_mut().read_to_string());
        serde_json::from_str(&body).unwrap()
    }

    /// Decodes a key or value in the Confluent wire format, using the schema that its ID refers to.
    pub fn decode_record(&self, framed: &[u8]) -> Value {
        let Some(([0, id_bytes @ ..], datum)) = framed.split_first_chunk::<5>() else {
            panic!("the record is not in the Confluent wire format: {framed:?}")
        };
        let response = self.get_json(&format!("/schemas/ids/{}", u32::from_be_bytes(*id_bytes)));
        decode_avro(response["schema"].as_str().unwrap(), datum)
    }
}

/// Decodes an unframed Avro datum with the Apache Avro library.
pub fn decode_avro(schema: &str, mut datum: &[u8]) -> Value {
    let schema = Schema::parse_str(schema).unwrap();
    let value = GenericDatumReader::builder(&schema).build().unwrap().read_value(&mut datum).unwrap();
    assert!(datum.is_empty(), "{} trailing bytes follow the datum", datum.len());
    value
}
