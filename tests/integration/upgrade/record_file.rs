//! Kafka records as lines of JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use crate::support::Record;

/// A record and its topic.
#[derive(Clone, PartialEq)]
pub struct TopicRecord {
    pub topic: String,
    pub record: Record,
}

impl TopicRecord {
    /// Parses a line of [`Self::to_json`] or [`Self::to_json_with_offset`]. A missing offset is 0.
    pub fn from_json(line: &Value) -> Self {
        let headers = line["headers"].as_array().into_iter().flatten();
        let record = Record {
            partition: line["partition"].as_i64().unwrap() as i32,
            offset: line["offset"].as_i64().unwrap_or(0),
            timestamp: 0,
            key: read_bytes(line, "key").unwrap(),
            value: read_bytes(line, "value"),
            headers: headers
                .map(|header| (header["name"].as_str().unwrap().to_owned(), read_bytes(header, "value")))
                .collect(),
            owner: None,
        };
        Self { topic: line["topic"].as_str().unwrap().to_owned(), record }
    }

    pub fn to_json(&self) -> Value {
        let mut line = Map::new();
        line.insert("topic".to_owned(), json!(self.topic));
        line.insert("partition".to_owned(), json!(self.record.partition));
        write_bytes(&mut line, "key", Some(&self.record.key));
        write_bytes(&mut line, "value", self.record.value.as_deref());
        if !self.record.headers.is_empty() {
            let headers = self.record.headers.iter().map(|(name, value)| {
                let mut header = Map::from_iter([("name".to_owned(), json!(name))]);
                write_bytes(&mut header, "value", value.as_deref());
                header
            });
            line.insert("headers".to_owned(), headers.collect());
        }
        line.into()
    }

    pub fn to_json_with_offset(&self) -> Value {
        let mut line = self.to_json();
        line.as_object_mut().unwrap().shift_insert(2, "offset".to_owned(), json!(self.record.offset));
        line
    }

    pub fn is_manifest(&self) -> bool {
        self.record.key == b"manifest"
    }
}

/// Stores `bytes` in the most readable form that is lossless: under `field` as a JSON object or a string, or else under
/// `<field>_base64`.
fn write_bytes(line: &mut Map<String, Value>, field: &str, bytes: Option<&[u8]>) {
    let Some(bytes) = bytes else {
        line.insert(field.to_owned(), Value::Null);
        return;
    };
    if let Ok(object @ Value::Object(_)) = serde_json::from_slice(bytes)
        && serde_json::to_vec(&object).unwrap() == bytes
    {
        line.insert(field.to_owned(), object);
    } else if let Ok(text) = str::from_utf8(bytes)
        && !text.contains(char::is_control)
    {
        line.insert(field.to_owned(), json!(text));
    } else {
        line.insert(format!("{field}_base64"), json!(BASE64_STANDARD.encode(bytes)));
    }
}

fn read_bytes(line: &Value, field: &str) -> Option<Vec<u8>> {
    if let Some(encoded) = line[format!("{field}_base64")].as_str() {
        return Some(BASE64_STANDARD.decode(encoded).unwrap());
    }
    match &line[field] {
        Value::Null => None,
        Value::String(text) => Some(text.clone().into_bytes()),
        object => Some(serde_json::to_vec(object).unwrap()),
    }
}
