use std::assert_matches;
use std::sync::Arc;

use super::{FULL, INCREMENTAL, STRINGS, encode_key, parse_pipeline};
use crate::engine::validator::{RecordValidator, ValidationError};
use crate::error::{Cause, Error, Result};
use crate::job::Pipeline;
use crate::ledger::MAX_KEY_BYTES;

fn validate_string(
    pipeline: &Arc<Pipeline>,
    key: &str,
    value: &str,
    topic_limit: Result<usize>,
) -> Result<Option<ValidationError>> {
    let batch = encode_key(pipeline, key, &[value]);
    RecordValidator::new(pipeline).validate_record(0, key.as_bytes(), &batch, &batch.rows[0], |_| topic_limit)
}

fn parse_routed_pipeline() -> Arc<Pipeline> {
    let source = r#"keys = "user:*", data_type = string, schema.fields { kind = string }"#;
    parse_pipeline(FULL, source, "topic = \"${kind}\", dead_letter_topic = errors")
}

#[test]
fn a_record_may_have_exactly_the_size_limit_of_its_topic() {
    let pipeline = parse_pipeline(FULL, STRINGS, "");
    let record_bytes = r#"user:1{"id":1}"#.len();
    assert_matches!(validate_string(&pipeline, "user:1", "1", Ok(record_bytes)), Ok(None));
    assert_matches!(
        validate_string(&pipeline, "user:1", "1", Ok(record_bytes - 1)),
        Ok(Some(ValidationError::RecordTooLarge { size_bytes: 14, max_bytes: 13, .. }))
    );
}

#[test]
fn header_names_count_towards_the_size_limit() {
    let source = r#"keys = "user:*", data_type = string, schema.fields { id = int, age = int }"#;
    let pipeline = parse_pipeline(FULL, source, "kafka_headers_fields = [age]");
    assert_matches!(
        validate_string(&pipeline, "user:1", r#"{"id":1,"age":2}"#, Ok(20)),
        Ok(Some(ValidationError::RecordTooLarge { max_bytes: 7, .. }))
    );
}

#[test]
fn only_a_job_that_tracks_keys_limits_their_length() {
    let key = "k".repeat(MAX_KEY_BYTES + 1);
    let validate_key = |env, key| validate_string(&parse_pipeline(env, STRINGS, ""), key, "1", Ok(usize::MAX));
    assert_matches!(validate_key(INCREMENTAL, &key), Ok(Some(ValidationError::KeyTooLong)));
    assert_matches!(validate_key(INCREMENTAL, &key[1..]), Ok(None));
    assert_matches!(validate_key(FULL, &key), Ok(None));
}

#[test]
fn an_illegal_or_reserved_topic_is_rejected_without_a_lookup() {
    let pipeline = parse_routed_pipeline();
    let validate_topic = |topic| validate_string(&pipeline, "user:1", topic, Err(Error::fatal("unexpected lookup")));
    assert_matches!(validate_topic("a b"), Ok(Some(ValidationError::InvalidTopicName(_))));
    for topic in ["__consumer_offsets", "keyferry.other.state", "errors"] {
        assert_matches!(validate_topic(topic), Ok(Some(ValidationError::ReservedTopic(_))));
    }
}

#[test]
fn a_topic_name_that_kafka_rejects_makes_a_bad_row_and_any_other_lookup_error_is_returned() {
    let pipeline = parse_routed_pipeline();
    let collision = Error::fatal("rejected").with_cause(Cause::InvalidTopic);
    assert_matches!(
        validate_string(&pipeline, "user:1", "a_b", Err(collision)),
        Ok(Some(ValidationError::TopicNameCollision(_)))
    );
    assert_matches!(validate_string(&pipeline, "user:1", "a_b", Err(Error::unavailable("InvalidTopic"))), Err(_));
}

#[test]
fn the_limit_of_each_topic_is_requested_once() {
    let pipeline = parse_routed_pipeline();
    let mut validator = RecordValidator::new(&pipeline);
    let mut requested_topics = Vec::new();
    for topic in ["a", "b", "a"] {
        let batch = encode_key(&pipeline, "user:1", &[topic]);
        let result = validator.validate_record(0, b"user:1", &batch, &batch.rows[0], |name| {
            requested_topics.push(name.to_owned());
            Ok(1000)
        });
        assert_matches!(result, Ok(None));
    }
    assert_eq!(requested_topics, ["a", "b"]);
}
