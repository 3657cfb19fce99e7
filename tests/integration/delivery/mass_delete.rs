//! The mass-delete guard: Redis restarts without its data, and Kafka may have the only remaining copy.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{count_tombstones, start_populated_redis};
use crate::support::{
    DURABILITY_ARGS, Deployment, Job, Redis, RedisCluster, ReservedPort, SentinelGroup, Table, wait_until,
};

const STRINGS: &[Table] = &[Table::Strings];
const REPLACEMENT_LOG: &str = "was restarted or replaced: deleting";

/// Runs an incremental job on `key_count` strings, and then restarts Redis without them.
fn export_and_restart_empty(key_count: u64) -> (Redis, Job) {
    let redis = start_populated_redis(STRINGS, key_count);
    let job = Job::new_incremental(&redis, STRINGS);
    job.run(&[]).assert_exit_code(0);
    redis.restart_empty();
    (redis, job)
}

/// Runs an incremental job on 300 strings.
fn export_strings(source: &dyn Deployment) -> Job {
    source.populate_table(Table::Strings, 300);
    let job = Job::new_incremental(source, STRINGS);
    job.run(&[]).assert_exit_code(0);
    job
}

/// Runs `command_name` on the strings 0 to `key_count - 1`, with `args` after the key.
fn run_on_strings(source: &dyn Deployment, key_count: u64, command_name: &str, args: &str) {
    source.run_commands(&(0..key_count).map(|id| format!("{command_name} string:{id} {args}")).collect::<Vec<_>>());
}

#[track_caller]
fn assert_stops_without_tombstones(job: &Job) {
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("--allow-mass-delete");
    assert_eq!(count_tombstones(job, Table::Strings), 0);
}

fn start_replica(primary: &Redis) -> Redis {
    primary.run_command("CONFIG SET repl-diskless-sync-delay 0");
    let replica = Redis::with_args(&["--replicaof", "127.0.0.1", &primary.get_port().to_string()]);
    replica.wait_until_synced_with(primary);
    replica
}

#[test]
fn a_streaming_job_stops_without_a_tombstone_and_resumes_once_the_data_is_restored() {
    let redis = start_populated_redis(STRINGS, 300);
    let job = Job::new_streaming(&redis, STRINGS);
    let process = job.start_until_caught_up();

    redis.restart_empty();

    process.wait_for_exit().assert_exit_code(1).assert_stderr_contains("--allow-mass-delete");
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("--allow-mass-delete");
    redis.populate_table(Table::Strings, 300);
    let _process = job.start_until_caught_up();
    assert_eq!(job.read_history(Table::Strings).len(), 300);
}

#[test]
fn a_batch_stops_without_a_tombstone_until_the_delete_is_allowed() {
    let (redis, job) = export_and_restart_empty(300);
    redis.populate_table(Table::Strings, 100);

    job.run(&[]).assert_exit_code(1).assert_stderr_contains("--allow-mass-delete");
    assert_eq!(count_tombstones(&job, Table::Strings), 0);

    job.run(&["--allow-mass-delete"]).assert_exit_code(0);
    assert_eq!(count_tombstones(&job, Table::Strings), 200);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn an_instance_with_fewer_than_10_rows_stops_if_all_of_them_are_lost() {
    let redis = start_populated_redis(STRINGS, 24);
    let job = Job::new_incremental(&redis, STRINGS).with_source_option("splits", 4);
    job.run(&[]).assert_exit_code(0);
    redis.restart_empty();

    job.run(&["--splits", "2"]).assert_exit_code(1).assert_stderr_contains("--allow-mass-delete");
    assert_eq!(count_tombstones(&job, Table::Strings), 0);

    redis.populate_table(Table::Strings, 8);
    assert!(job.run(&["--splits", "2"]).assert_exit_code(0).get_summary("string").deleted_count > 0);
}

#[test]
fn without_the_fingerprint_an_empty_redis_deletes_every_row() {
    let redis = start_populated_redis(STRINGS, 300);
    let job = Job::new_incremental(&redis, STRINGS).with_failpoints("no-fingerprint");
    job.run(&[]).assert_exit_code(0);
    redis.restart_empty();

    job.run(&[]).assert_exit_code(0);

    assert_eq!(count_tombstones(&job, Table::Strings), 300);
}

#[test]
fn the_mass_delete_option_disables_the_guard() {
    let (_redis, job) = export_and_restart_empty(300);

    job.clone()
        .with_source_option("mass_delete", "allow")
        .run(&[])
        .assert_exit_code(0)
        .assert_stderr_contains(REPLACEMENT_LOG);

    assert_eq!(count_tombstones(&job, Table::Strings), 300);
}

#[test]
fn a_loss_of_half_the_rows_or_of_fewer_than_10_is_logged_and_produces_tombstones() {
    for (initial_count, remaining_count) in [(300, 150), (9, 0)] {
        let (redis, job) = export_and_restart_empty(initial_count);
        redis.populate_table(Table::Strings, remaining_count);

        let summary = job.run(&[]).assert_exit_code(0).assert_stderr_contains(REPLACEMENT_LOG).get_summary("string");

        assert_eq!(summary.deleted_count, initial_count - remaining_count);
        job.audit_topics(&redis).assert_clean();
    }
}

#[test]
fn the_guard_also_applies_to_a_user_without_the_info_permission() {
    let user_args = ["--user", "reader", "on", ">open", "~*", "+@read", "+@connection", "-info"];
    let redis = Redis::with_args(&user_args);
    redis.populate_table(Table::Strings, 300);
    let job =
        Job::new_incremental(&redis, STRINGS).with_source_option("user", "reader").with_source_option("auth", "open");
    job.run(&[]).assert_exit_code(0);

    redis.restart_empty();

    job.run(&[]).assert_exit_code(1).assert_stderr_contains("--allow-mass-delete");
    assert_eq!(count_tombstones(&job, Table::Strings), 0);
}

#[test]
fn a_replica_that_has_never_synced_is_rejected_even_if_mass_deletes_are_allowed() {
    let (redis, job) = export_and_restart_empty(300);
    let unused_port = ReservedPort::reserve();
    redis.run_command(&format!("REPLICAOF 127.0.0.1 {}", unused_port.number));

    job.clone()
        .with_env_option("retry.timeout", "1s")
        .run(&["--allow-mass-delete"])
        .assert_exit_code(1)
        .assert_stderr_contains("replica");

    assert_eq!(count_tombstones(&job, Table::Strings), 0);
}

#[test]
fn a_redis_stream_that_is_lost_and_then_restored_is_not_resent() {
    let redis = Redis::start();
    let entries = ["XADD stream:1 1-1 n 1", "XADD stream:1 1-2 n 2"].map(String::from);
    redis.run_commands(&entries);
    let job = Job::new_incremental(&redis, &[Table::Streams]);
    job.run(&[]).assert_exit_code(0);
    redis.restart_empty();
    job.run(&[]).assert_exit_code(0);

    redis.run_commands(&entries);
    redis.run_command("XADD stream:1 1-3 n 3");

    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("stream").sent_count, 1);
}

#[test]
fn an_empty_restart_stops_a_job_of_many_small_tables() {
    let redis = start_populated_redis(STRINGS, 99);
    let mut job = Job::new_incremental(&redis, STRINGS);
    for table_index in 1..10 {
        redis.run_commands(&(0..99).map(|id| format!("SET t{table_index}:{id} 1")).collect::<Vec<_>>());
        job = job.with_table_config(json!({ "keys": format!("t{table_index}:*"), "data_type": "string" }));
    }
    job.run(&[]).assert_exit_code(0);

    redis.restart_empty();

    job.run(&[]).assert_exit_code(1).assert_stderr_contains("lacks 990 of the 990 rows of the job");
    assert_eq!(count_tombstones(&job, Table::Strings), 0);
}

#[test]
fn a_table_that_allows_mass_deletes_neither_stops_the_job_nor_hides_the_loss_of_another_table() {
    let redis = start_populated_redis(STRINGS, 20);
    let populate_cache = || redis.run_commands(&(0..300).map(|id| format!("SET cache:{id} 1")).collect::<Vec<_>>());
    populate_cache();
    let job = Job::new_incremental(&redis, STRINGS)
        .with_table_config(json!({ "keys": "cache:*", "data_type": "string", "mass_delete": "allow" }));
    job.run(&[]).assert_exit_code(0);

    redis.restart_empty();
    populate_cache();
    assert_stops_without_tombstones(&job);

    redis.restart_empty();
    redis.populate_table(Table::Strings, 20);
    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("cache").deleted_count, 300);
}

/// Lets 200 of 300 exported keys expire while Redis is stopped, and returns the job.
fn expire_keys_during_restart(redis: &Redis) -> Job {
    const TTL: Duration = Duration::from_secs(3);
    let job = export_strings(redis);
    run_on_strings(redis, 200, "PEXPIRE", &TTL.as_millis().to_string());
    let expires_at = Instant::now() + TTL;
    redis.run_command("SAVE");
    redis.kill();
    wait_until("the keys have expired", || Instant::now() > expires_at);
    redis.restart();
    job
}

#[test]
fn keys_that_expire_during_a_restart_from_an_append_only_file_are_deleted() {
    let redis = Redis::with_args(&DURABILITY_ARGS);
    let job = expire_keys_during_restart(&redis);

    job.run(&[]).assert_exit_code(0).assert_stderr_contains("up to 200 expired or were evicted");

    assert_eq!(count_tombstones(&job, Table::Strings), 200);
}

#[test]
fn keys_that_expire_during_a_restart_from_an_rdb_file_are_deleted_if_redis_reports_them() {
    let redis = Redis::start();
    let job = expire_keys_during_restart(&redis);

    // Redis 6.2 does not have this field.
    let is_reported = redis.get_info_field("rdb_last_load_keys_expired").is_some();
    job.run(&[]).assert_exit_code(if is_reported { 0 } else { 1 });

    assert_eq!(count_tombstones(&job, Table::Strings), if is_reported { 200 } else { 0 });
}

#[test]
fn keys_that_are_evicted_after_a_restart_are_deleted() {
    let redis = Redis::with_args(&DURABILITY_ARGS);
    let job = export_strings(&redis);
    run_on_strings(&redis, 200, "EXPIRE", "3600");
    redis.restart();

    redis.run_commands(&["CONFIG SET maxmemory-policy volatile-random", "CONFIG SET maxmemory 1"].map(String::from));
    wait_until("the keys are evicted", || redis.query::<u64>("DBSIZE") == 100);
    redis.run_command("CONFIG SET maxmemory 0");

    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").deleted_count, 200);
}

fn expire_other_keys(redis: &Redis) {
    redis.run_commands(&(0..1_000).map(|id| format!("SET other:{id} 1 PX 1")).collect::<Vec<_>>());
    wait_until("the other keys have expired", || redis.get_info_counter("expired_keys") >= 1_000);
}

#[test]
fn the_expired_keys_of_a_server_that_started_empty_are_not_discounted() {
    for args in [&[][..], &DURABILITY_ARGS] {
        let redis = Redis::with_args(args);
        redis.populate_table(Table::Strings, 300);
        run_on_strings(&redis, 300, "EXPIRE", "3600");
        let job = Job::new_incremental(&redis, STRINGS);
        job.run(&[]).assert_exit_code(0);

        let replacement = Redis::with_args(args);
        replacement.populate_table(Table::Strings, 100);
        expire_other_keys(&replacement);

        assert_stops_without_tombstones(&job.with_source_option("port", replacement.get_port()));
    }
}

#[test]
fn a_clean_restart_after_an_empty_one_does_not_explain_the_loss_of_keys_without_a_ttl() {
    let (redis, job) = export_and_restart_empty(300);
    redis.populate_table(Table::Strings, 100);
    redis.run_commands(&(0..1_000).map(|id| format!("SET other:{id} 1")).collect::<Vec<_>>());
    redis.restart_with_data();

    expire_other_keys(&redis);

    assert_stops_without_tombstones(&job);
}

#[test]
fn a_backup_is_not_a_replacement() {
    let redis = Redis::start();
    let job = export_strings(&redis);
    let replication_id = redis.get_info_field("master_replid");

    // `redis-cli --rdb` sends these commands.
    let mut connection = redis.connect().unwrap();
    redis::cmd("REPLCONF").arg("rdb-only").arg(1).exec(&mut connection).unwrap();
    connection.send_packed_command(&redis::cmd("SYNC").get_packed_command()).unwrap();
    wait_until("the replication ID changes", || redis.get_info_field("master_replid") != replication_id);
    redis.run_command("FLUSHDB");

    let outcome = job.run(&[]);
    assert_eq!(outcome.assert_exit_code(0).get_summary("string").deleted_count, 300);
    assert!(!outcome.stderr.contains(REPLACEMENT_LOG), "{}", outcome.stderr);
}

#[test]
fn a_replica_that_a_full_resync_has_emptied_is_guarded() {
    let primary = start_populated_redis(STRINGS, 300);
    let replica = start_replica(&primary);
    let job = Job::new_incremental(&replica, STRINGS);
    job.run(&[]).assert_exit_code(0);

    primary.restart_empty();
    replica.wait_until_synced_with(&primary);

    assert_stops_without_tombstones(&job);
}

#[test]
fn a_primary_that_was_briefly_the_replica_of_an_empty_server_is_guarded() {
    let redis = Redis::start();
    expire_other_keys(&redis);
    let job = export_strings(&redis);
    let empty_server = Redis::with_args(&["--repl-diskless-sync-delay", "0"]);

    redis.run_command(&format!("REPLICAOF 127.0.0.1 {}", empty_server.get_port()));
    redis.wait_until_synced_with(&empty_server);
    redis.run_command("REPLICAOF NO ONE");

    assert_stops_without_tombstones(&job);
}

#[test]
fn deletes_around_a_failover_are_logged_and_forwarded() {
    let group = SentinelGroup::start(Duration::from_secs(30));
    let job = export_strings(&group);
    run_on_strings(&group, 200, "DEL", "");
    group.wait_until_stable();

    group.fail_over();

    let outcome = job.run(&[]);
    assert_eq!(
        outcome.assert_exit_code(0).assert_stderr_contains(REPLACEMENT_LOG).get_summary("string").deleted_count,
        200
    );
}

#[test]
fn a_promoted_replica_that_lacks_the_rows_of_a_streaming_job_is_guarded() {
    let primary = Redis::start();
    let replica = start_replica(&primary);
    let job = Job::new_streaming(&primary, STRINGS);
    let process = job.start_until_caught_up();
    replica.run_command("REPLICAOF NO ONE");

    // The job reads the replication offset every second, and stores it with its next commit.
    primary.populate_table(Table::Strings, 300);
    let observed_at = Instant::now() + Duration::from_secs(3);
    process.wait_until("the job has observed the replication offset", || Instant::now() > observed_at);
    primary.run_command("INCR string:0");
    job.assert_converges(&primary);
    process.stop().assert_exit_code(0);

    assert_stops_without_tombstones(&job.with_source_option("port", replica.get_port()));
}

#[test]
fn a_lost_shard_whose_slots_were_given_to_the_other_shards_stops_the_job() {
    let mut cluster = RedisCluster::start(0);
    let job = export_strings(&cluster);
    let lost_count: u64 = cluster.get_primary(2).query("DBSIZE");

    // `redis-cli --cluster fix` assigns each slot without an owner to a random primary.
    cluster.remove_shard(2);
    for shard in 0..2 {
        let slots: Vec<_> = (10_922 + shard..16_384).step_by(2).map(|slot| slot.to_string()).collect();
        cluster.get_primary(shard).run_command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
    }
    cluster.wait_until_stable();

    job.run(&[]).assert_exit_code(1).assert_stderr_contains(&format!("lacks {lost_count} of the {lost_count} rows"));
    assert_eq!(count_tombstones(&job, Table::Strings), 0);
}

#[test]
fn deletes_around_a_resharding_are_forwarded() {
    let mut cluster = RedisCluster::start(0);
    let job = export_strings(&cluster);
    let slots = cluster.get_used_slots(0);
    let (first_slots, last_slots) = slots.split_at(slots.len() / 2);
    run_on_strings(&cluster, 250, "DEL", "");

    let new_shard = cluster.add_shard();
    cluster.migrate_slots(first_slots, 0, 1);
    // Redis 6.2 does not count subcommands, so it does not show that a new node has not restarted.
    let counts_subcommands = cluster.get_primary(new_shard).get_call_count("cluster") == 0;
    cluster.migrate_slots(last_slots, 0, if counts_subcommands { new_shard } else { 2 });

    assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").deleted_count, 250);
}
