//! Keys whose TTL ends long before Redis reclaims them.
//!
//! The tests do not read these keys from Redis, because a read reclaims an expired key.

use super::{count_tombstones, start_populated_redis};
use crate::support::{Deployment, Job, KEYSPACE_EVENT_ARGS, Keyferry, Redis, RedisCluster, Table};

const KEY_COUNT: u64 = 50;
const STRINGS: &[Table] = &[Table::Strings];

/// Redis finds expired keys by sampling those with a TTL, so these keys delay it by many minutes.
fn add_long_lived_keys(redis: &Redis, hash_tag: &str) {
    let script = "for n = 1, 100000 do redis.call('SET', KEYS[1] .. n, 1, 'EX', 86400) end";
    redis.run_args(&["EVAL", script, "1", &format!("other:{{{hash_tag}}}")]);
}

fn set_ttls(deployment: &dyn Deployment, table: Table, ttl_millis: u64) {
    let commands: Vec<_> = (0..KEY_COUNT).map(|id| format!("PEXPIRE {} {ttl_millis}", table.format_key(id))).collect();
    deployment.run_commands(&commands);
}

fn wait_for_tombstones(process: &Keyferry, job: &Job, table: Table, expected_count: u64) {
    process.wait_until("the expired rows have tombstones", || count_tombstones(job, table) as u64 == expected_count);
}

#[test]
fn the_first_ttls_of_a_database_cause_tombstones_with_each_feed() {
    for feed in ["tracking", "notifications"] {
        let redis = Redis::with_args(&KEYSPACE_EVENT_ARGS);
        let tables = [Table::Strings, Table::Sets];
        tables.iter().for_each(|&table| redis.populate_table(table, KEY_COUNT));
        let job = Job::new_streaming(&redis, &tables).with_feed(feed);
        let process = job.start_until_caught_up();

        // The script sets all TTLs at once, so that the job cannot have observed one before the invalidations.
        let script = "for n = 1, 100000 do redis.call('SET', 'other:' .. n, 1, 'EX', 86400) end
            for _, key in ipairs(redis.call('KEYS', 's*')) do redis.call('PEXPIRE', key, 2000) end";
        redis.run_args(&["EVAL", script, "0"]);

        wait_for_tombstones(&process, &job, Table::Strings, KEY_COUNT);
        wait_for_tombstones(&process, &job, Table::Sets, 3 * KEY_COUNT);
    }
}

#[test]
fn a_ttl_that_a_pass_finds_causes_a_tombstone_unless_it_is_removed() {
    let redis = Redis::with_proxy(&[]);
    redis.populate_table(Table::Strings, KEY_COUNT);
    add_long_lived_keys(&redis, "a");
    redis.run_command("SET string:kept 1 EX 600");
    let job = Job::new_streaming(&redis, STRINGS);
    let process = job.start_until_caught_up();
    redis.run_command("PERSIST string:kept");

    redis.proxy().reject_connections();
    set_ttls(&redis, Table::Strings, 3_000);
    redis.proxy().resume_traffic();

    wait_for_tombstones(&process, &job, Table::Strings, KEY_COUNT);
    job.assert_converges(&redis);
}

#[test]
fn keys_that_expire_in_a_cluster_cause_tombstones() {
    let cluster = RedisCluster::start(0);
    cluster.populate_table(Table::Strings, KEY_COUNT);
    // The first shard owns the slot of this hash tag.
    add_long_lived_keys(cluster.get_primary(0), "b");
    let job = Job::new_streaming(&cluster, STRINGS);
    let process = job.start_until_caught_up();

    set_ttls(&cluster, Table::Strings, 1_000);

    wait_for_tombstones(&process, &job, Table::Strings, KEY_COUNT);
}

#[test]
fn no_ttl_is_read_from_a_database_without_ttls_or_by_a_batch() {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    redis.run_commands(&["SELECT 1", "SET string:1 1 EX 600", "SELECT 0"].map(String::from));
    let job = Job::new_streaming(&redis, STRINGS);
    let process = job.start_until_caught_up();
    redis.run_command("INCR string:1");
    job.assert_converges(&redis);
    process.stop().assert_exit_code(0);

    set_ttls(&redis, Table::Strings, 600_000);
    Job::new_incremental(&redis, STRINGS).run(&[]).assert_exit_code(0);

    assert_eq!(redis.get_call_count("pttl"), 0);
}

#[test]
fn a_user_without_pttl_is_warned_by_check_and_once_by_the_job() {
    let redis = start_populated_redis(STRINGS, KEY_COUNT);
    set_ttls(&redis, Table::Strings, 600_000);
    redis.run_command("ACL SETUSER reader on >open ~* &* +@all -pttl");
    let job =
        Job::new_streaming(&redis, STRINGS).with_source_option("user", "reader").with_source_option("auth", "open");
    assert!(job.run_command("check", &[]).assert_exit_code(0).stdout.contains("+pttl"));
    let process = job.start_until_caught_up();

    redis.run_command("INCR string:1");

    job.assert_converges(&redis);
    assert_eq!(process.read_stderr().matches("allow +pttl").count(), 1);
}
