//! The cleanup settings of created topics, and what happens to the topics of release 0.1.0.

use serde_json::json;

use super::{STRINGS, start_redis_with_strings};
use crate::security::broker::SecuredBroker;
use crate::support::{Deployment, Job, Redis, Table, wait_until};

const DEFAULT_RETENTION: &str = "604800000";
const DEFAULT_DELETE_RETENTION: &str = "86400000";
const RELEASE_STATE_CONFIG: [(&str, &str); 6] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "600000"),
    ("segment.bytes", "67108864"),
    ("delete.retention.ms", "60000"),
    ("min.cleanable.dirty.ratio", "0.2"),
    ("max.message.bytes", "2097152"),
];

/// Routes each row to the topic `<prefix>.<table name>-<n>`.
fn with_routed_topics(job: Job) -> Job {
    let template = job.get_topic("${table_name}-${n}");
    job.with_sink_option("topic", template).with_table_option("deletes", "ignore")
}

#[test]
fn a_created_topic_expires_or_compacts_only_the_records_that_its_tables_can_lose() {
    let redis = Redis::start();
    redis.run_commands(&["SET string:1 1", "XADD stream:1 * n 1"].map(String::from));
    let create_job = || Job::new_incremental(&redis, &[Table::Strings, Table::Streams]);
    let with_key_fields =
        |job: Job| job.with_sink_option("partition_key_fields", ["n"]).with_table_option("deletes", "ignore");
    let with_shared_topic = |job: Job| job.clone().with_sink_option("topic", job.get_topic("all"));
    let (compacted, expiring, permanent) =
        (["compact", DEFAULT_RETENTION], ["delete", DEFAULT_RETENTION], ["delete", "-1"]);
    let cases = [
        (create_job(), vec![("string", compacted), ("stream", expiring)]),
        (with_routed_topics(create_job()), vec![("string-1", compacted), ("stream-1", expiring)]),
        (with_key_fields(create_job()), vec![("string", permanent), ("stream", expiring)]),
        (with_key_fields(with_routed_topics(create_job())), vec![("string-1", permanent), ("stream-1", expiring)]),
        (with_shared_topic(create_job()), vec![("all", permanent)]),
        (with_routed_topics(Job::new_batch(&redis, STRINGS)), vec![("string-1", expiring)]),
    ];
    for (job, expected_settings) in cases {
        let outcome = job.run(&[]);
        assert!(!outcome.assert_exit_code(0).stderr.contains("give it"), "{}", outcome.stderr);
        for (suffix, expected) in expected_settings {
            let topic = job.get_topic(suffix);
            let settings = ["cleanup.policy", "retention.ms"].map(|name| job.kafka.get_topic_setting(&topic, name));
            assert_eq!(settings, expected, "{topic}");
        }
    }
}

#[test]
fn topic_config_reaches_the_state_topic_except_for_cleanup_and_state_topic_config_overrides_it() {
    let redis = start_redis_with_strings(1);
    let topic_config = json!({ "compression.type": "zstd", "segment.ms": 700_000, "cleanup.policy": "delete", "delete.retention.ms": 1 });
    let job = Job::new_batch(&redis, STRINGS).with_sink_option("topic.config", topic_config);
    let state_topic = job.get_topic("own-state");
    let job = job.with_sink_option("state_topic", &state_topic);
    let with_state_config = |config| job.clone().with_sink_option("state_topic.config", config);
    with_state_config(json!({ "cleanup.policy": "delete" }))
        .check(2)
        .assert_contains("problem job", "only be `compact`");

    with_state_config(json!({ "segment.ms": 800_000, "max.message.bytes": 500_000 })).run(&[]).assert_exit_code(0);

    let names = ["compression.type", "segment.ms", "max.message.bytes", "cleanup.policy", "delete.retention.ms"];
    assert_eq!(
        names.map(|name| job.kafka.get_topic_setting(&state_topic, name)),
        ["zstd", "800000", "500000", "compact", DEFAULT_DELETE_RETENTION]
    );
    assert_eq!(job.kafka.get_topic_setting(&job.get_topic("string"), "segment.ms"), "700000");
}

#[test]
fn the_state_topic_of_the_release_is_updated_by_run_but_not_by_check() {
    let redis = start_redis_with_strings(1);
    let job = Job::new_incremental(&redis, STRINGS);
    let state_topic = job.get_state_topic();
    job.kafka.create_topic(&state_topic, 1, &RELEASE_STATE_CONFIG);
    let get_setting = |name| job.kafka.get_topic_setting(&state_topic, name);

    job.check(0).assert_clean();
    assert_eq!(get_setting("delete.retention.ms"), "60000");
    let outcome = job.run(&[]);

    assert!(!outcome.assert_exit_code(0).stderr.contains("WARN"), "{}", outcome.stderr);
    wait_until("the setting is updated", || get_setting("delete.retention.ms") == DEFAULT_DELETE_RETENTION);
    assert_eq!(["cleanup.policy", "segment.ms"].map(get_setting), ["compact", "600000"]);
}

#[test]
fn a_user_who_may_not_update_the_state_topic_of_the_release_gets_a_warning() {
    let redis = start_redis_with_strings(1);
    let job = SecuredBroker::get_shared().with_job_user(Job::new_incremental(&redis, STRINGS));
    job.kafka.create_topic(&job.get_state_topic(), 1, &RELEASE_STATE_CONFIG);
    let remedy = "give it delete.retention.ms=86400000";

    job.check(0).assert_contains("warning topics", remedy);
    job.run(&[]).assert_exit_code(0).assert_stderr_contains(remedy);
}

#[test]
fn the_data_topics_of_the_release_are_reported_with_their_remedy_and_not_changed() {
    let redis = Redis::start();
    redis.run_commands(&["SET string:1 1", "XADD stream:1 * n 1"].map(String::from));
    let stream_job = Job::new_incremental(&redis, &[Table::Streams]);
    let routed_job = with_routed_topics(Job::new_incremental(&redis, STRINGS));
    for (job, suffix, policy, remedy) in [
        (stream_job, "stream", "compact", "give it cleanup.policy=delete"),
        (routed_job, "string-1", "delete", "give it cleanup.policy=compact"),
    ] {
        let topic = job.get_topic(suffix);
        job.kafka.create_topic(&topic, 1, &[("cleanup.policy", policy)]);

        job.check(0).assert_contains("warning topics", remedy);
        let outcome = job.run(&[]);

        assert_eq!(outcome.assert_exit_code(0).stderr.matches(remedy).count(), 1, "{}", outcome.stderr);
        assert_eq!(job.kafka.get_topic_setting(&topic, "cleanup.policy"), policy);
    }
}
