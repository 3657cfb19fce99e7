//! Redis Cluster during slot migrations and failovers.

use super::{assert_loses_rows, count_tombstones};
use crate::support::{
    Audit, Deployment, Job, KEYSPACE_EVENT_ARGS, Keyferry, Redis, RedisCluster, Table, for_each_feed,
};

const STRINGS: &[Table] = &[Table::Strings];

fn start_populated_cluster(replica_count: usize, tables: &[Table], key_count: u64) -> RedisCluster {
    let cluster = RedisCluster::start(replica_count);
    for &table in tables {
        cluster.populate_table(table, key_count);
    }
    cluster.wait_until_stable();
    cluster
}

fn increment_strings(cluster: &RedisCluster, key_count: u64) {
    cluster.run_commands(&(0..key_count).map(|id| format!("INCR string:{id}")).collect::<Vec<_>>());
}

#[test]
fn one_seed_address_is_enough_to_read_every_primary_with_pipelining_in_any_mode() {
    let cluster = start_populated_cluster(0, &Table::ALL, 1_000);
    let count_round_trips =
        || cluster.get_nodes().iter().map(|node| node.get_info_counter("total_reads_processed")).sum::<u64>();
    let seed_port = cluster.get_primary(1).get_port();
    let job_with_nodes = Job::new_batch(&cluster, &Table::ALL).with_table_option("batch_size", 500);
    let job_with_host =
        Job::new_batch(&cluster, STRINGS).with_source_option("mode", ()).with_source_option("nodes", ());
    let job_with_host = job_with_host.with_source_option("host", "localhost").with_source_option("port", seed_port);

    let initial_count = count_round_trips();
    job_with_nodes.run(&[]).assert_exit_code(0);
    let round_trip_count = count_round_trips() - initial_count;
    assert!(round_trip_count < 7_000 / 4, "{round_trip_count} round trips");
    job_with_host.run(&[]).assert_exit_code(0);

    job_with_nodes.audit_topics(&cluster).assert_clean();
    job_with_host.audit_topics(&cluster).assert_clean();
}

#[test]
fn the_seatunnel_cluster_example_prints_both_tables() {
    let cluster = RedisCluster::with_args(0, &["--requirepass", "cluster_password"]);
    let mut expected = Vec::new();
    for id in 0..20 {
        let common_fields = format!(r#""host":"web{id}","timestamp":"2024-03-05T07:08:09""#);
        for (table, metric_fields) in [("cpu", r#""usage":0.25"#), ("memory", r#""used":1,"total":8589934592"#)] {
            cluster.try_write(&format!("SET metric:{table}:{id} {{{common_fields},{metric_fields}}}")).unwrap();
            expected.push(format!(r#"{{"table":"metric_{table}","row":{{{common_fields},{metric_fields}}}}}"#));
        }
    }
    let nodes: Vec<_> = cluster.get_nodes().into_iter().map(Redis::get_address).collect();
    let format_table = |name: &str, columns: &str| {
        format!(
            "{{\n keys = \"metric:{name}:*\"\n data_type = STRING\n format = JSON\n batch_size = 10\n \
             schema {{ fields {{ host = string, timestamp = timestamp, {columns} }} }}\n}}"
        )
    };
    let job_config = format!(
        "source {{ Redis {{\n mode = CLUSTER\n nodes = {nodes:?}\n auth = \"cluster_password\"\n \
         tables_configs = [{}, {}]\n}} }}\nsink {{ Console {{}} }}\n",
        format_table("cpu", "usage = double"),
        format_table("memory", "used = long, total = long"),
    );

    let outcome = Keyferry::run(&["run", &Job::new_batch(&cluster, &[]).write_file("example.conf", &job_config)]);

    let mut actual: Vec<_> = outcome.assert_exit_code(0).stdout.lines().collect();
    actual.sort_unstable();
    expected.sort_unstable();
    assert_eq!(actual, expected);
}

fn run_batch_during_resharding(failpoints: &str) -> Audit {
    let cluster = RedisCluster::start(0);
    cluster.run_commands(&(0..3_000).map(|id| format!("SET string:{{{}}}{id} {id}", id % 60)).collect::<Vec<_>>());
    let job = Job::new_batch(&cluster, STRINGS).with_failpoints(failpoints);
    let slots = [0, 1, 2].map(|shard| cluster.get_used_slots(shard));
    let process = job.clone().with_rate_limit(300).start_until_committed(&[], 600);
    // Slots move in a ring, so that some keys move behind a scan cursor regardless of which scan is furthest ahead.
    for (shard, slots) in slots.iter().enumerate() {
        cluster.migrate_slots(&slots[slots.len() - 5..], shard, (shard + 1) % 3);
    }
    process.wait_for_exit().assert_exit_code(0);
    job.audit_topics(&cluster)
}

#[test]
fn resharding_during_a_batch_causes_no_loss_or_duplicates() {
    run_batch_during_resharding("").assert_clean();
}

#[test]
fn without_the_fingerprint_resharding_during_a_batch_loses_rows() {
    assert_loses_rows(&run_batch_during_resharding("no-fingerprint"));
}

#[test]
fn a_partially_migrated_slot_is_read_from_both_nodes() {
    let cluster = RedisCluster::start(0);
    let keys: Vec<_> = (0..200).map(|id| format!("string:{{b}}{id}")).collect();
    cluster.run_commands(&keys.iter().map(|key| format!("SET {key} 1")).collect::<Vec<_>>());
    let incremental_job = Job::new_incremental(&cluster, STRINGS);
    incremental_job.run(&[]).assert_exit_code(0);
    let [slot] = cluster.get_used_slots(0).try_into().unwrap();
    cluster.start_slot_migration(slot, 100, 0, 1);
    for key in keys {
        cluster.try_write(&format!("INCR {key}")).unwrap();
    }
    let full_job = Job::new_batch(&cluster, STRINGS);

    incremental_job.run(&[]).assert_exit_code(0);
    full_job.run(&[]).assert_exit_code(0);

    cluster.migrate_slots(&[slot], 0, 1);
    incremental_job.audit_topics(&cluster).assert_clean();
    assert_eq!(count_tombstones(&incremental_job, Table::Strings), 0);
    full_job.audit_topics(&cluster).assert_clean();
}

#[test]
fn a_deleted_key_in_a_migrating_slot_causes_no_tombstone_for_other_keys() {
    let cluster = RedisCluster::start(0);
    cluster.run_commands(&(0..20).map(|id| format!("SET string:{{b}}{id} 1")).collect::<Vec<_>>());
    let job = Job::new_streaming(&cluster, STRINGS);
    let [slot] = cluster.get_used_slots(0).try_into().unwrap();
    cluster.start_slot_migration(slot, 1, 0, 1);
    let process = job.start_until_caught_up();

    // The writes are one transaction, so that the keys are invalidated together and read in one request.
    let keys: Vec<String> = cluster.get_primary(0).query("KEYS *");
    let mut transaction = redis::pipe();
    for key in &keys[1..] {
        transaction.incr(key, 1);
    }
    transaction.del(&keys[0]).atomic().exec(&mut cluster.get_primary(0).connect().unwrap()).unwrap();

    process.wait_until("each key has a second record", || job.read_history(Table::Strings).len() >= 20 + keys.len());
    assert_eq!(count_tombstones(&job, Table::Strings), 1);
    cluster.migrate_slots(&[slot], 0, 1);
    job.assert_converges(&cluster);
}

#[test]
fn a_long_list_in_an_importing_slot_is_read_in_pages() {
    let cluster = RedisCluster::start(0);
    cluster.run_commands(&(0..5_000).map(|id| format!("RPUSH list:{{b}} {id}")).collect::<Vec<_>>());
    let [slot] = cluster.get_used_slots(0).try_into().unwrap();
    cluster.start_slot_migration(slot, 1, 0, 1);
    let job = Job::new_batch(&cluster, &[Table::Lists]);

    job.run(&[]).assert_exit_code(0);

    assert!(cluster.get_primary(1).get_call_count("exec") > 1);
    cluster.migrate_slots(&[slot], 0, 1);
    job.audit_topics(&cluster).assert_clean();
}

for_each_feed!(migrated_keys_are_not_resent_when_shards_are_added_and_removed);

fn migrated_keys_are_not_resent_when_shards_are_added_and_removed(feed: &str) {
    let mut cluster = RedisCluster::with_args(0, &KEYSPACE_EVENT_ARGS);
    let tables = [Table::Strings, Table::Sets];
    for table in tables {
        cluster.populate_table(table, 60);
    }
    let job = Job::new_streaming(&cluster, &tables).with_feed(feed);
    let _process = job.start_until_caught_up();
    let slots = cluster.get_used_slots(0);

    let new_shard = cluster.add_shard();
    cluster.migrate_slots(&slots, 0, new_shard);
    increment_strings(&cluster, 60);
    job.assert_converges(&cluster);

    cluster.migrate_slots(&slots, new_shard, 1);
    cluster.remove_shard(new_shard);
    increment_strings(&cluster, 60);
    job.assert_converges(&cluster);

    assert_eq!(tables.map(|table| job.read_history(table).len()), [180, 180]);
}

#[test]
fn a_failover_during_a_batch_causes_no_loss_or_duplicates() {
    let cluster = start_populated_cluster(1, STRINGS, 3_000);
    let job = Job::new_batch(&cluster, STRINGS);
    let process = job.clone().with_rate_limit(400).start_until_committed(&[], 600);

    cluster.replace_primary(0, |primary| primary.kill(), Redis::restart);

    process.wait_for_exit().assert_exit_code(0);
    job.audit_topics(&cluster).assert_clean();
}

#[test]
fn a_streaming_job_continues_after_each_kind_of_failover_without_a_tombstone() {
    let cluster = start_populated_cluster(1, STRINGS, 600);
    let job = Job::new_streaming(&cluster, STRINGS);
    let _process = job.start_until_caught_up();
    let failovers: [fn(&RedisCluster); 3] = [
        |cluster| cluster.replace_primary(0, |primary| primary.kill(), Redis::restart),
        |cluster| cluster.fail_over(1),
        |cluster| cluster.replace_primary(2, |primary| primary.suspend(), |primary| primary.resume()),
    ];

    for failover in failovers {
        cluster.wait_until_stable();
        failover(&cluster);
        increment_strings(&cluster, 600);
        job.assert_converges(&cluster);
    }

    assert_eq!(job.read_history(Table::Strings).len(), 4 * 600);
}

#[test]
fn an_instance_scans_only_the_nodes_that_own_its_slots() {
    let cluster = start_populated_cluster(0, STRINGS, 600);
    let job = Job::new_batch(&cluster, STRINGS).with_source_option("splits", ["0-5000", "5001-16383"]);

    job.run(&["--splits", "0"]).assert_exit_code(0);
    assert_eq!([0, 1, 2].map(|shard| cluster.get_primary(shard).get_call_count("scan") > 0), [true, false, false]);

    job.run(&["--splits", "1"]).assert_exit_code(0);
    job.audit_topics(&cluster).assert_clean();
}
