//! A producer quota. It applies to one client ID, so it does not affect the other tests on the shared broker.

use std::collections::HashSet;

use serde_json::json;

use crate::support::{Deployment, Job, Redis};

const QUOTA_BYTES_PER_SECOND: usize = 200 << 10;
/// Kafka accepts about this much at once before it enforces the quota.
const BURST_BYTES: usize = 10 * QUOTA_BYTES_PER_SECOND;

#[test]
fn under_a_producer_quota_transactions_commit_without_a_retry() {
    // Under the quota, this much incompressible data takes longer than the transaction timeout.
    const ROW_COUNT: usize = 12_000;
    const ROW_BYTES: usize = 1000;
    let redis = Redis::start();
    let mut random = fastrand::Rng::with_seed(1);
    let mut generate_value = || (0..ROW_BYTES).map(|_| random.alphanumeric()).collect::<String>();
    redis.run_commands(&(0..ROW_COUNT).map(|id| format!("SET blob:{id} {}", generate_value())).collect::<Vec<_>>());
    let job = Job::new_incremental(&redis, &[]).with_table_config(json!({ "keys": "blob:*", "data_type": "string" }));
    let job =
        job.clone().with_sink_option("kafka.config", json!({ "client.id": job.name })).with_source_option("splits", 2);
    let topic = job.get_topic("blob");
    job.kafka.set_producer_quota(&job.name, QUOTA_BYTES_PER_SECOND);

    let process = job.start(&[]);
    let mut committed_count = 0;
    process.wait_until("more than a burst is committed", || {
        committed_count = job.kafka.read_visible_records(&topic).len();
        committed_count * ROW_BYTES > BURST_BYTES * 3 / 2
    });
    assert!(committed_count < ROW_COUNT, "the quota has had no effect");
    job.kafka.set_producer_quota(&job.name, u32::MAX as usize);

    let outcome = process.wait_for_exit();
    assert!(!outcome.assert_exit_code(0).stderr.contains("trying again"), "{}", outcome.stderr);
    let records = job.kafka.read_history(&topic);
    let keys: HashSet<_> = records.iter().map(|record| &record.key).collect();
    assert_eq!((records.len(), keys.len()), (ROW_COUNT, ROW_COUNT));
}
