//! A broker with a topic policy, unsafe topic defaults, and limits that exclude keyferry's default timeouts.

use std::sync::LazyLock;

use serde_json::json;

use super::{STRINGS, start_redis_with_strings};
use crate::security::broker::SecuredBroker;
use crate::support::{Deployment, Job, Table};

const UNCLEAN_ELECTION: &str = "unclean.leader.election.enable";

static BROKER: LazyLock<SecuredBroker> = LazyLock::new(|| {
    SecuredBroker::with_settings(&[
        concat!("plugin=", env!("CARGO_MANIFEST_DIR"), "/tests/integration/kafka/TopicPolicy.java"),
        "create.topic.policy.class.name=TopicPolicy",
        "unclean.leader.election.enable=true",
        "log.cleanup.policy=compact",
        "group.min.session.timeout.ms=12000",
        "transaction.max.timeout.ms=60000",
    ])
});

#[test]
fn created_topics_override_unsafe_broker_defaults_and_an_existing_topic_with_them_is_reported() {
    let redis = start_redis_with_strings(3);
    let kafka = BROKER.create_client();
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Streams, Table::Sets]).with_kafka(&kafka);
    let job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead"));
    kafka.create_topic(&job.get_topic("set"), 1, &[]);
    let warning = format!("{} can lose committed records", job.get_topic("set"));

    job.check(0).assert_contains("warning topics", &warning);
    let outcome = job.run(&[]);

    outcome.assert_exit_code(0).assert_stderr_contains(&warning);
    assert_eq!(outcome.stderr.matches("WARN").count(), 1, "{}", outcome.stderr);
    for (topic, policy) in [
        (job.get_topic("string"), "compact"),
        (job.get_topic("stream"), "delete"),
        (job.get_topic("dead"), "delete"),
        (job.get_state_topic(), "compact"),
    ] {
        assert_eq!(
            [UNCLEAN_ELECTION, "cleanup.policy"].map(|name| kafka.get_topic_setting(&topic, name)),
            ["false", policy]
        );
    }
}

#[test]
fn a_policy_refusal_has_its_reason_and_only_the_optional_settings_that_it_forbids_are_omitted() {
    let redis = start_redis_with_strings(3);
    let kafka = BROKER.create_client();
    let job =
        Job::new_incremental(&redis, STRINGS).with_kafka(&kafka).with_name("managed").with_topic_prefix("managed");
    let assert_refused = |job: &Job, reason: &str| {
        job.check(1).assert_contains("problem topics", reason);
        job.run(&[]).assert_exit_code(1).assert_stderr_contains(reason).assert_stderr_contains("`topic.config`");
    };
    assert_refused(&job, "every topic must set compression.type");
    let job = job.with_sink_option("topic.config", json!({ "compression.type": "zstd" }));
    let config = json!({ "segment.bytes": 1 << 30 });
    assert_refused(&job.clone().with_sink_option("state_topic.config", config), "segment.bytes is not editable");

    job.check(0).assert_contains("note topics", "segment.bytes is not editable");
    job.run(&[]).assert_exit_code(0).assert_stderr_contains("can lose committed records");

    job.audit_topics(&redis).assert_clean();
    let names = ["compression.type", "cleanup.policy", "segment.ms", "segment.bytes"];
    let settings = names.map(|name| kafka.get_topic_setting(&job.get_state_topic(), name));
    assert_eq!(settings, ["zstd", "compact", "600000", "1073741824"]);
}

#[test]
fn a_streaming_job_adopts_an_allowed_session_timeout_even_if_it_may_not_read_the_minimum() {
    let redis = start_redis_with_strings(3);
    let job = Job::new_streaming(&redis, STRINGS).with_kafka(&BROKER.create_client());
    job.check(0).assert_clean().assert_contains("ok group", "session timeout: 12000 ms");

    for (job, expected_millis) in [(job, 12_000), (BROKER.with_job_user(Job::new_streaming(&redis, STRINGS)), 20_000)] {
        let process = job.start_until_caught_up();
        redis.try_write("INCR string:1").unwrap();
        job.assert_converges(&redis);
        process.stop().assert_exit_code(0).assert_stderr_contains(&format!("joining with {expected_millis} ms"));
        assert_eq!(job.kafka.get_group_member_count(&format!("keyferry.{}", job.name)), 0);
    }
}

#[test]
fn a_transaction_timeout_above_the_maximum_of_the_broker_is_reported() {
    let redis = start_redis_with_strings(3);
    let job = Job::new_streaming(&redis, STRINGS).with_kafka(&BROKER.create_client());
    let job = job.with_sink_option("kafka.config", json!({ "transaction.timeout.ms": 60_001 }));

    job.check(1).assert_contains("problem kafka", "to 60000 or less");
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("to 60000 or less");
}
