//! Servers that are not part of the job's cluster, at its configured or remembered addresses.

use super::{count_tombstones, start_populated_redis};
use crate::support::{Deployment, Job, Redis, RedisCluster, Table};

const STRINGS: &[Table] = &[Table::Strings];

/// Makes the address of `shard` lead to `foreign_node` while the shards in `down_shards` are unreachable.
fn assert_foreign_node_is_not_read(shard: usize, down_shards: &[usize], foreign_node: &Redis) {
    let cluster = RedisCluster::start(0);
    cluster.populate_table(Table::Strings, 90);
    let job = Job::new_streaming(&cluster, STRINGS).with_source_option("mass_delete", "allow");
    let process = job.start_until_caught_up();
    let count_connections = || foreign_node.get_info_counter("total_connections_received");
    let initial_count = count_connections();

    for &down_shard in down_shards {
        cluster.get_primary(down_shard).proxy().reject_connections();
    }
    cluster.get_primary(shard).proxy().redirect_connections(Some(foreign_node.get_port()));
    process.wait_until("the job has retried", || count_connections() > initial_count + 8);
    cluster.get_primary(shard).proxy().redirect_connections(None);
    cluster.get_nodes().iter().for_each(|node| node.proxy().resume_traffic());
    cluster.run_commands(&["INCR string:1".to_owned()]);

    job.assert_converges(&cluster);
    assert_eq!(foreign_node.get_call_count("scan"), 0);
    assert_eq!(count_tombstones(&job, Table::Strings), 0);
}

#[test]
fn a_standalone_server_at_a_remembered_address_is_not_read() {
    assert_foreign_node_is_not_read(2, &[0, 1], &start_populated_redis(STRINGS, 1));
}

#[test]
fn a_server_with_another_password_at_a_remembered_address_does_not_stop_the_job() {
    assert_foreign_node_is_not_read(2, &[0, 1], &Redis::with_args(&["--requirepass", "other"]));
}

#[test]
fn another_cluster_is_not_read_at_a_remembered_address_or_while_the_known_cluster_responds() {
    let other_cluster = RedisCluster::start(0);

    assert_foreign_node_is_not_read(2, &[0, 1], other_cluster.get_primary(0));
    assert_foreign_node_is_not_read(0, &[], other_cluster.get_primary(0));
}

#[test]
fn cluster_mode_refuses_standalone_servers() {
    let servers = [(); 3].map(|()| start_populated_redis(STRINGS, 5));
    let job = Job::new_batch(&servers[0], STRINGS)
        .with_source_option("host", ())
        .with_source_option("port", ())
        .with_source_option("mode", "cluster")
        .with_source_option("nodes", servers.each_ref().map(Redis::get_address));

    job.run(&[]).assert_exit_code(1).assert_stderr_contains("is not a cluster node");
    assert!(job.run_command("check", &[]).assert_exit_code(1).stdout.contains("is not a cluster node"));
}

#[test]
fn the_seeds_of_two_clusters_are_refused() {
    let clusters = [(); 2].map(|()| RedisCluster::start(0));
    let seeds = clusters.each_ref().map(|cluster| cluster.get_primary(0).get_address());

    Job::new_batch(&clusters[0], STRINGS)
        .with_source_option("nodes", seeds)
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("are in different clusters");
}

#[test]
fn a_cluster_with_unknown_endpoints_is_read_through_the_host_of_its_seed() {
    let cluster = RedisCluster::with_args(0, &["--cluster-preferred-endpoint-type", "unknown-endpoint"]);
    cluster.populate_table(Table::Strings, 90);
    let slot = cluster.get_used_slots(0)[0];
    let format_address = |shard| format!("localhost:{}", cluster.get_primary(shard).get_port());
    let job = Job::new_streaming(&cluster, STRINGS).with_source_option("nodes", [format_address(0)]);
    let process = job.start_until_caught_up();

    cluster.migrate_slots(&[slot], 0, 1);
    cluster.run_commands(&(0..90).map(|id| format!("INCR string:{id}")).collect::<Vec<_>>());

    job.assert_converges(&cluster);
    process.stop().assert_exit_code(0).assert_stderr_contains(&format_address(2));
}

#[test]
fn a_database_that_the_cluster_lacks_is_reported() {
    let cluster = RedisCluster::start(0);

    Job::new_batch(&cluster, STRINGS)
        .with_source_option("db_num", 1)
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("has no database 1");
}

#[test]
fn a_later_run_of_a_cluster_job_accepts_a_standalone_server_only_with_a_flag() {
    let cluster = RedisCluster::start(0);
    cluster.populate_table(Table::Strings, 90);
    let job = Job::new_incremental(&cluster, STRINGS).with_source_option("mass_delete", "allow");
    job.run(&[]).assert_exit_code(0);
    let server = Redis::start();
    server.run_command("SET string:foreign 1");
    let job = (job.with_source_option("mode", ()).with_source_option("nodes", ()))
        .with_source_option("host", "127.0.0.1")
        .with_source_option("port", server.get_port());

    job.run(&[]).assert_exit_code(1).assert_stderr_contains("has read a cluster");
    assert_eq!(job.read_history(Table::Strings).len(), 90);

    job.run(&["--allow-mass-delete"]).assert_exit_code(0);
    job.run(&[]).assert_exit_code(0);
    job.audit_topics(&server).assert_clean();
}
