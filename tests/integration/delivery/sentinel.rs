//! A Sentinel group during failovers.

use std::time::Duration;

use super::count_tombstones;
use crate::support::{Deployment, Job, Redis, SentinelGroup, Table, wait_until};

const STRINGS: &[Table] = &[Table::Strings];

fn start_populated_group(key_count: u64, down_after: Duration) -> SentinelGroup {
    let group = SentinelGroup::start(down_after);
    group.populate_table(Table::Strings, key_count);
    group.wait_until_stable();
    group
}

#[test]
fn a_batch_survives_the_failure_of_its_primary_and_of_the_first_sentinel() {
    let group = start_populated_group(3_000, Duration::from_secs(2));
    let job = Job::new_batch(&group, STRINGS);
    let replica = group.get_replica();
    let process = job.clone().with_rate_limit(600).start_until_committed(&[], 600);

    group.get_primary().kill();
    group.sentinels[0].kill();

    process.wait_for_exit().assert_exit_code(0);
    job.audit_topics(replica).assert_clean();
}

#[test]
fn a_streaming_job_switches_from_a_suspended_primary_to_the_promoted_replica() {
    let group = start_populated_group(300, Duration::from_secs(2));
    let job = Job::new_streaming(&group, STRINGS);
    let _process = job.start_until_caught_up();
    let replica = group.get_replica();

    group.get_primary().suspend();
    wait_until("the replica is promoted", || replica.is_primary());
    replica.run_commands(&["SET string:1 11", "DEL string:2"].map(String::from));

    job.assert_converges(replica);
    assert_eq!(count_tombstones(&job, Table::Strings), 1);
}

#[test]
fn a_former_primary_that_still_reports_the_primary_role_is_not_read() {
    let group = start_populated_group(300, Duration::from_secs(10));
    let job = Job::new_streaming(&group, STRINGS);
    let _process = job.start_until_caught_up();
    let former_primary = group.get_primary();
    // This prevents the Sentinels from demoting the former primary.
    former_primary.run_command("ACL SETUSER default -slaveof -replicaof");

    group.fail_over();
    former_primary.run_command("FLUSHALL");
    group.get_primary().run_command("SET string:1 11");

    job.assert_converges(&group);
    assert!(former_primary.is_primary());
    assert_eq!(count_tombstones(&job, Table::Strings), 0);
}

#[test]
fn the_promoted_replica_is_read_while_the_failover_waits_for_another_replica() {
    let group = start_populated_group(300, Duration::from_secs(10));
    let former_primary = group.get_primary();
    let replica = group.get_replica();
    let leader = &group.sentinels[0];
    // This replica is never promoted, and the ACL below prevents the Sentinels from reconfiguring it.
    let primary_port = former_primary.get_port().to_string();
    let lagging_replica = Redis::with_args(&["--replica-priority", "0", "--replicaof", "127.0.0.1", &primary_port]);
    lagging_replica.wait_until_synced_with(former_primary);
    for server in [former_primary, &lagging_replica] {
        server.run_command("ACL SETUSER default -slaveof -replicaof");
    }
    wait_until("the leader has discovered both replicas", || {
        leader.query::<Vec<redis::Value>>("SENTINEL REPLICAS shop").len() == 2
    });
    leader.run_command("SENTINEL SET shop failover-timeout 60000");
    leader.run_command("SENTINEL FAILOVER shop");
    wait_until("the leader reports the promoted replica", || {
        let (_host, port): (String, u16) = leader.query("SENTINEL GET-MASTER-ADDR-BY-NAME shop");
        port != former_primary.get_port()
    });
    replica.run_command("SET string:new 1");
    let job = Job::new_batch(&group, STRINGS).with_source_option("nodes", [leader.get_address()]);

    job.run(&[]).assert_exit_code(0);

    job.audit_topics(replica).assert_clean();
}

#[test]
fn an_unknown_master_name_is_reported() {
    let group = start_populated_group(1, Duration::from_secs(10));

    Job::new_batch(&group, STRINGS)
        .with_source_option("master_name", "warehouse")
        .run(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("warehouse");
}
