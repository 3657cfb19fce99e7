//! The topics that a pipeline requires. No I/O.

use crate::job::{KafkaSink, Pipeline};
use crate::sink::kafka::TopicRole;

/// Lists the topic of each table, then the dead-letter topic, then the state topic. A shared topic is listed once per
/// table. Topics that depend on a row's values are not listed.
pub fn list_required_topics<'a>(pipeline: &'a Pipeline, sink: &'a KafkaSink) -> Vec<(&'a str, TopicRole)> {
    let data_topics = pipeline.tables.iter().filter_map(|table| table.topic.as_deref());
    let mut topics: Vec<_> = data_topics.map(|name| (name, TopicRole::for_data_topic(pipeline, name))).collect();
    if let Some(name) = &sink.dead_letter_topic {
        topics.push((name, TopicRole::DeadLetters));
    }
    if pipeline.policy.is_exactly_once() {
        topics.push((&sink.state_topic, TopicRole::State { split_count: pipeline.source.splits.len() as i32 }));
    }
    topics
}
