//! The Redis sink while its server or the source's server is replaced.

use std::time::Duration;

use super::JobFile;
use crate::support::{Deployment, Keyferry, Redis, RedisCluster, SentinelGroup, Table, wait_until};

const ROW_COUNT: u64 = 1_500;
const STRING_OPTIONS: &str = r#"key = "copy:{n}", support_custom_key = true, data_type = string"#;

/// A job that copies the strings of `source` in about three seconds.
fn build_copy_job(source: &Redis, target: &dyn Deployment, sink_options: &str) -> JobFile {
    let [source_connection, target_connection] = [source as &dyn Deployment, target].map(|deployment| {
        let options = deployment.get_source_options();
        options.as_object().unwrap().iter().map(|(name, value)| format!("{name} = {value}\n")).collect::<String>()
    });
    JobFile::new(&format!(
        "env {{ read_limit.rows_per_second = 500 }}
         source {{ Redis {{ {source_connection} keys = \"string:*\", data_type = string, schema.fields.n = int }} }}
         sink {{ Redis {{ {target_connection} {sink_options} }} }}"
    ))
}

fn start_job(job: &JobFile) -> Keyferry {
    Keyferry::spawn(Keyferry::build_command(&["run", job.path.to_str().unwrap()]))
}

fn start_source() -> Redis {
    let source = Redis::start();
    source.populate_table(Table::Strings, ROW_COUNT);
    source
}

/// Promotes the replica, which stops replicating, while the job writes. The sentinels learn of it only afterwards.
fn fail_over_during_writes(group: &SentinelGroup, process: &Keyferry) {
    let [primary, replica] = [group.get_primary(), group.get_replica()];
    process.wait_until("the job writes", || replica.query::<u64>("DBSIZE") > 0);
    process.suspend();
    group.fail_over();
    // The job may have been suspended before a batch or within it. The sentinels are paused so that it writes another.
    group.sentinels.iter().for_each(|sentinel| sentinel.suspend());
    let count_writes = || primary.get_call_count("set") + primary.get_call_count("lpush");
    let initial_count = count_writes();
    process.resume();
    process.wait_until("the job writes to the former primary", || count_writes() > initial_count);
    group.sentinels.iter().for_each(|sentinel| sentinel.resume());
}

#[test]
fn every_row_reaches_the_new_primary_after_a_sentinel_failover() {
    let source = start_source();
    let group = SentinelGroup::start(Duration::from_secs(30));
    let job = build_copy_job(&source, &group, STRING_OPTIONS);
    let process = start_job(&job);

    fail_over_during_writes(&group, &process);

    process.wait_for_exit().assert_exit_code(0).assert_stderr_contains("may have lost rows");
    assert_eq!(group.get_primary().query::<u64>("DBSIZE"), ROW_COUNT);
}

#[test]
fn pushes_that_a_sentinel_failover_has_lost_fail_the_run() {
    let source = start_source();
    let group = SentinelGroup::start(Duration::from_secs(30));
    let job = build_copy_job(&source, &group, "key = copy, data_type = list");
    let process = start_job(&job);

    fail_over_during_writes(&group, &process);

    process.wait_for_exit().assert_exit_code(1).assert_stderr_contains("may have been pushed");
}

#[test]
fn a_cluster_failover_that_loses_nothing_repeats_no_row() {
    let source = start_source();
    let cluster = RedisCluster::start(1);
    let job = build_copy_job(&source, &cluster, STRING_OPTIONS);
    let process = start_job(&job);
    process.wait_until("the job writes", || cluster.get_primary(0).query::<u64>("DBSIZE") > 0);

    cluster.fail_over(0);

    assert!(!process.wait_for_exit().assert_exit_code(0).stderr.contains("may have lost rows"));
    assert_eq!(cluster.get_primaries().iter().map(|node| node.query::<u64>("DBSIZE")).sum::<u64>(), ROW_COUNT);
}

#[test]
fn every_row_is_written_again_after_the_target_restarts_empty() {
    let source = start_source();
    let target = Redis::start();
    let job = build_copy_job(&source, &target, STRING_OPTIONS);
    let process = start_job(&job);
    process.wait_until("the job writes", || target.query::<u64>("DBSIZE") > 100);

    target.restart_empty();

    process.wait_for_exit().assert_exit_code(0);
    assert_eq!(target.query::<u64>("DBSIZE"), ROW_COUNT);
}

#[test]
fn its_own_output_is_detected_in_a_replica_that_was_not_ready_at_the_start() {
    let target = Redis::with_proxy(&["--repl-diskless-sync-delay", "0"]);
    target.populate_table(Table::Strings, 5);
    let target_port = target.get_port().to_string();
    let source = Redis::with_args(&["--replicaof", "127.0.0.1", &target_port, "--masterauth", "unexpected"]);
    let job = build_copy_job(&source, &target, r#"key = "string:copy", data_type = string"#);
    let process = start_job(&job);
    wait_until("the job has found the source unavailable", || process.read_stderr().contains("trying again"));

    source.run_args(&["CONFIG", "SET", "masterauth", ""]);

    process.wait_for_exit().assert_exit_code(1).assert_stderr_contains("its own output");
    assert_eq!(target.query::<u64>("DBSIZE"), 5);
}
