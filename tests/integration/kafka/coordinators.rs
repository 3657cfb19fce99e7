//! A single broker with Kafka's default replication factor for its internal topics, which it can therefore not create.

use std::sync::LazyLock;

use super::{STRINGS, start_redis_with_strings};
use crate::security::broker::SecuredBroker;
use crate::support::Job;

const TRANSACTION_REMEDY: &str = "transaction.state.log.replication.factor=1";
const GROUP_REMEDY: &str = "offsets.topic.replication.factor=1";

static BROKER: LazyLock<SecuredBroker> = LazyLock::new(|| {
    SecuredBroker::with_settings(&[
        "transaction.state.log.replication.factor=3",
        "transaction.state.log.min.isr=2",
        "offsets.topic.replication.factor=3",
    ])
});

#[test]
fn run_and_check_name_the_broker_settings_before_a_topic_is_created() {
    let redis = start_redis_with_strings(3);
    let kafka = BROKER.create_client();
    let batch_job = Job::new_batch(&redis, STRINGS).with_kafka(&kafka);
    let streaming_job = Job::new_streaming(&redis, STRINGS).with_kafka(&kafka);
    for (job, remedies) in
        [(&batch_job, &[TRANSACTION_REMEDY][..]), (&streaming_job, &[TRANSACTION_REMEDY, GROUP_REMEDY])]
    {
        let (findings, outcome) = (job.check(1), job.run(&[]));
        for remedy in remedies {
            findings.assert_contains("problem kafka", remedy);
            outcome.assert_exit_code(1).assert_stderr_contains(remedy);
        }
        assert_eq!(outcome.stderr.contains(GROUP_REMEDY), remedies.len() == 2, "{}", outcome.stderr);
        assert_eq!(kafka.list_topics(&job.name), [""; 0]);
    }

    let stateless_job = batch_job.with_sink_option("semantics", "AT_LEAST_ONCE");
    stateless_job.check(0).assert_clean();
    stateless_job.run(&[]).assert_exit_code(0);
}

#[test]
fn a_user_who_may_not_read_the_broker_settings_gets_the_remedy_after_one_timeout() {
    let redis = start_redis_with_strings(3);
    let batch_job = BROKER.with_job_user(Job::new_batch(&redis, STRINGS));
    let streaming_job = BROKER.with_job_user(Job::new_streaming(&redis, STRINGS));
    let processes = [(batch_job.start(&[]), TRANSACTION_REMEDY), (streaming_job.start(&[]), GROUP_REMEDY)];

    streaming_job
        .check(1)
        .assert_contains("note kafka", TRANSACTION_REMEDY)
        .assert_contains("problem group", GROUP_REMEDY);
    for (process, remedy) in processes {
        let outcome = process.wait_for_exit();
        outcome.assert_exit_code(1).assert_stderr_contains(remedy);
        assert!(!outcome.stderr.contains("trying again"), "{}", outcome.stderr);
    }
}
