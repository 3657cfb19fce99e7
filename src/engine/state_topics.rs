//! Finds the state topics of a job, and reads their manifests without fencing.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::job::{Job, Sink};
use crate::ledger::manifest::Manifest;
use crate::sink::kafka::{KafkaClient, ReadUntil, StateReader, Topic};

/// A state topic of the job, and the last manifest of each partition that has a readable one.
pub struct StateTopic {
    pub topic: Topic,
    pub manifests: Vec<(usize, Manifest)>,
    /// The end offset of each partition when its manifest was read.
    pub end_offsets: Vec<i64>,
    /// The errors of the partitions whose manifests are unreadable, by index.
    pub errors: HashMap<usize, Error>,
}

/// Returns whether `topic` is `keyferry.<job>.state` or `keyferry.<job>.<source>.<sink index>.state`.
fn is_default_state_topic(topic: &str, job_name: &str) -> bool {
    let suffix = topic.strip_prefix("keyferry.").and_then(|name| name.strip_prefix(job_name)?.strip_suffix(".state"));
    suffix.is_some_and(|suffix| {
        let sink_index = suffix.strip_prefix('.').and_then(|suffix| suffix.rsplit_once('.')).map(|(_, index)| index);
        suffix.is_empty() || sink_index.is_some_and(|index| index.parse::<u8>().is_ok())
    })
}

/// Reads the state topics that the job's other pipelines use now or have used before. A full batch has no ledger that
/// outlives a run, so it needs none of them.
pub fn read_sibling_topics(kafka: &Arc<KafkaClient>) -> Result<Vec<StateTopic>> {
    let pipeline = &kafka.pipeline;
    if !pipeline.policy.tracks_keys() {
        return Ok(Vec::new());
    }
    let mut names = kafka.list_topic_names()?;
    names.retain(|name| *name != kafka.sink().state_topic && is_default_state_topic(name, &pipeline.job_name));
    let mut state_topics = read_state_topics(kafka, &names)?;
    for state in &mut state_topics {
        state
            .manifests
            .retain(|(_, manifest)| manifest.job_name.as_ref().is_none_or(|name| *name == pipeline.job_name));
    }
    Ok(state_topics)
}

/// Skips missing and unreadable topics.
pub fn read_state_topics(kafka: &Arc<KafkaClient>, names: &[String]) -> Result<Vec<StateTopic>> {
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut state_topics = Vec::new();
    for topic in kafka.fetch_topics(&names)?.into_iter().flatten().filter(|topic| topic.is_readable) {
        let reader = StateReader::with_topic(kafka, &topic.name)?;
        let (mut manifests, mut errors) = (Vec::new(), HashMap::new());
        let end_offsets = kafka.fetch_end_offsets(&topic.name, 0..topic.partition_count)?;
        for (index, &end_offset) in end_offsets.iter().enumerate() {
            match reader.read_manifest(index, end_offset, ReadUntil::OpenTransaction) {
                Ok(manifest) => manifests.extend(manifest.map(|manifest| (index, manifest))),
                Err(error) if error.is_retriable() => return Err(error),
                Err(error) => errors.extend([(index, error)]),
            }
        }
        state_topics.push(StateTopic { topic, manifests, end_offsets, errors });
    }
    Ok(state_topics)
}

/// Returns the names of the job's state topics that have the state of tables, and that no pipeline of `job` uses.
pub fn list_unused_state_topics(job: &Job, kafka: &Arc<KafkaClient>) -> Result<Vec<String>> {
    let is_used = |name: &str| {
        job.pipelines.iter().any(|pipeline| matches!(&pipeline.sink, Sink::Kafka(sink) if sink.state_topic == name))
    };
    let mut state_topics = read_sibling_topics(kafka)?;
    state_topics.retain(|state| state.manifests.iter().any(|(_, manifest)| !manifest.tables.is_empty()));
    Ok(state_topics.into_iter().map(|state| state.topic.name).filter(|name| !is_used(name)).collect())
}
