//! `check` finds a problem with the registry or the client settings if and only if it stops `run`.

use serde_json::{Value, json};

use super::{STRINGS, start_redis_with_strings};
use crate::security::broker::SecuredBroker;
use crate::spec::registry::{get_shared_registry, set_subject_compatibility, with_registry_avro};
use crate::support::{Job, Redis};

#[track_caller]
fn assert_both_refuse(job: &Job, exit_code: i32, subject: &str, message: &str) {
    job.check(exit_code).assert_contains(&format!("problem {subject}"), message);
    job.run(&[]).assert_exit_code(exit_code).assert_stderr_contains(message);
}

#[track_caller]
fn assert_both_accept(job: &Job) {
    job.check(0);
    job.run_until_complete(&[]).assert_exit_code(0);
}

/// Returns a function that gives a job with a registry the columns in its argument.
fn create_schema_editor(redis: &Redis, compatibility: &str) -> impl Fn(Value) -> Job {
    let job = with_registry_avro(Job::new_batch(redis, STRINGS));
    let subject = job.get_topic("string-value");
    let with_fields = move |fields| job.clone().with_table_option("schema", json!({ "fields": fields }));
    assert_both_accept(&with_fields(json!({ "a": "int", "b": "int" })));
    set_subject_compatibility(&subject, compatibility);
    with_fields
}

#[test]
fn a_wrong_registry_path_is_refused() {
    let redis = start_redis_with_strings(1);
    let url = get_shared_registry().get_url();
    for wrong_url in [format!("{url}/nothing"), url.replace("/apis/ccompat/v6", "")] {
        let job =
            with_registry_avro(Job::new_batch(&redis, STRINGS)).with_sink_option("schema.registry.url", wrong_url);
        assert_both_refuse(&job, 1, "registry", "check schema.registry.url");
    }
}

#[test]
fn a_conflict_with_an_earlier_version_is_refused_only_under_transitive_compatibility() {
    let redis = Redis::start();
    let [with_fields, with_transitive_fields] =
        ["BACKWARD", "BACKWARD_TRANSITIVE"].map(|compatibility| create_schema_editor(&redis, compatibility));
    let conflicting_fields = json!({ "a": "boolean", "b": "int" });
    for with_fields in [&with_fields, &with_transitive_fields] {
        assert_both_accept(&with_fields(json!({ "b": "int", "c": "int" })));
    }

    assert_both_accept(&with_fields(conflicting_fields.clone()));
    assert_both_refuse(&with_transitive_fields(conflicting_fields), 1, "registry", "incompatible");
}

#[test]
fn a_rollback_to_a_registered_schema_is_accepted_although_it_cannot_read_the_latest() {
    let redis = Redis::start();
    let with_fields = create_schema_editor(&redis, "BACKWARD");
    assert_both_accept(&with_fields(json!({ "a": "bigint", "b": "int" })));

    assert_both_refuse(&with_fields(json!({ "a": "int", "c": "int" })), 1, "registry", "incompatible");
    assert_both_accept(&with_fields(json!({ "a": "int", "b": "int" })));
}

#[test]
fn client_settings_are_accepted_if_they_can_be_adapted_and_refused_if_they_conflict() {
    let redis = start_redis_with_strings(1);
    let with_config = |config| Job::new_streaming(&redis, STRINGS).with_sink_option("kafka.config", config);

    assert_both_accept(&with_config(json!({ "socket.timeout.ms": 60_000 })));
    assert_both_accept(&with_config(json!({ "session.timeout.ms": 400_000 })));
    assert_both_refuse(&with_config(json!({ "linger.ms": 50_000 })), 2, "kafka", "must be greater than `linger.ms`");
}

#[test]
fn an_oversized_row_is_refused_even_if_the_user_may_not_read_the_limit_of_new_topics() {
    let redis = Redis::start();
    redis.run_command(&format!("SET blob:1 {}", "x".repeat(2 << 20)));
    let job = Job::new_batch(&redis, &[]).with_table_config(json!({ "keys": "blob:*", "data_type": "string" }));

    assert_both_refuse(&SecuredBroker::get_shared().with_job_user(job), 1, "rows", "the record is too large");
}
