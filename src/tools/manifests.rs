//! Reads a pipeline's manifests without fencing its running instances.

use std::sync::Arc;

use crate::error::Result;
use crate::ledger::manifest::Manifest;
use crate::sink::kafka::{KafkaClient, StateReader};

/// Returns one element per partition of the state topic: the split's last manifest, or the error that makes it
/// unusable. A retired partition has an empty manifest. The list is empty if the topic does not exist. Fails on a retriable error.
pub fn fetch_manifests(kafka: &Arc<KafkaClient>) -> Result<Vec<Result<Manifest>>> {
    let Some(state_topic) = kafka.fetch_topics(&[&kafka.sink().state_topic])?.remove(0) else { return Ok(Vec::new()) };
    let reader = StateReader::new(kafka)?;
    let mut manifests = Vec::new();
    for split_index in 0..state_topic.partition_count as usize {
        match reader.peek_manifest(split_index) {
            Err(error) if error.is_retriable() => return Err(error),
            result => manifests
                .push(result.map(|manifest| manifest.filter(|manifest| !manifest.is_retired).unwrap_or_default())),
        }
    }
    Ok(manifests)
}
