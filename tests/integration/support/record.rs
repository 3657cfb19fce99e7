//! A Kafka record, as tests read and write it.

use rdkafka::Message;
use rdkafka::message::{Header, Headers, OwnedHeaders};

const OWNER_HEADER: &str = "keyferry.job";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    /// Milliseconds since the Unix epoch, by the producer's clock.
    pub timestamp: i64,
    pub key: Vec<u8>,
    /// `None` for a tombstone.
    pub value: Option<Vec<u8>>,
    /// All headers except `keyferry.job`.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    /// The value of the header `keyferry.job`.
    pub owner: Option<String>,
}

impl Record {
    /// Creates a record for partition 0 without headers, as another producer would write it.
    pub fn new(key: &str, value: &str) -> Self {
        Self { key: key.into(), value: Some(value.into()), ..Self::default() }
    }

    pub fn key_as_str(&self) -> &str {
        str::from_utf8(&self.key).unwrap()
    }

    pub fn value_as_str(&self) -> Option<&str> {
        self.value.as_deref().map(|value| str::from_utf8(value).unwrap())
    }

    /// Parses the value as JSON. Panics if the record is a tombstone.
    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_str(self.value_as_str().expect("the record is a tombstone")).unwrap()
    }

    pub(super) fn from_message(message: &impl Message) -> Self {
        let mut record = Self {
            partition: message.partition(),
            offset: message.offset(),
            timestamp: message.timestamp().to_millis().unwrap(),
            key: message.key().unwrap_or_default().to_vec(),
            value: message.payload().map(<[u8]>::to_vec),
            ..Self::default()
        };
        for header in message.headers().into_iter().flat_map(Headers::iter) {
            if header.key == OWNER_HEADER {
                record.owner = header.value.map(|value| String::from_utf8_lossy(value).into_owned());
            } else {
                record.headers.push((header.key.to_owned(), header.value.map(<[u8]>::to_vec)));
            }
        }
        record
    }

    /// Returns `headers`, followed by `keyferry.job` if the record has an owner.
    pub(super) fn build_kafka_headers(&self) -> OwnedHeaders {
        let headers = self.headers.iter().map(|(name, value)| Header { key: name, value: value.as_deref() });
        let owner_header = self.owner.iter().map(|owner| Header { key: OWNER_HEADER, value: Some(owner.as_bytes()) });
        headers.chain(owner_header).fold(OwnedHeaders::new(), OwnedHeaders::insert)
    }
}
