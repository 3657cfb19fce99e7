//! Partitions that lose their tail, as in an unclean leader election, or their head, as by retention.

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, STRINGS, Scenario, Writes};
use crate::support::{Deployment, KafkaCluster, Record, Table};

const TABLES: &[Table] = &[Table::Strings, Table::Streams];

for_each_mode!(rows_before_the_start_of_a_partition_are_sent_again);

/// Returns a scenario on `cluster` whose tables share a topic with one partition.
fn create_single_partition_scenario(mode: Mode, cluster: &KafkaCluster) -> Scenario {
    let scenario = Scenario::new(mode, TABLES).with_kafka(&cluster.create_client()).with_shared_topic();
    scenario.configure_job(|job| job.with_sink_option("topic.partitions", 1))
}

/// Makes a change of each kind to Redis, and returns the resulting records.
fn change_rows(scenario: &Scenario, id: usize) -> Writes {
    scenario.redis.run_commands(&[
        format!("DEL string:{id}"),
        format!("INCR string:10{id}"),
        format!("SET string:new{id} 1"),
        format!("XADD stream:{id} * n 1000"),
    ]);
    Writes::new(3, 1)
}

#[test]
fn the_truncated_tail_of_a_partition_is_sent_again_even_if_another_writer_has_refilled_its_offsets() {
    let cluster = KafkaCluster::start_single_broker(&[]);
    let scenario = create_single_partition_scenario(Mode::Incremental, &cluster).complete_first_run();
    let job = &scenario.job;
    let topic = scenario.get_shared_topic();
    let send_changes_and_truncate = |id| {
        let end_offset = job.kafka.get_partition_end_offset(&topic, 0);
        let changes = change_rows(&scenario, id);
        scenario.assert_run_writes(job, changes);
        cluster.truncate_partition(&topic, 0, end_offset);
        assert_eq!(job.kafka.get_partition_end_offset(&topic, 0), end_offset);
        changes
    };

    let lost_changes = send_changes_and_truncate(1);
    scenario.assert_run_writes(job, lost_changes);
    scenario.audit_shared_topic(TABLES).assert_clean();
    scenario.assert_state_is_current(job);

    let lost_changes = send_changes_and_truncate(2);
    let foreign_tombstones: Vec<_> =
        (0..20).map(|id| Record { key: format!("other:{id}").into(), ..Record::default() }).collect();
    job.kafka.produce_records(&topic, &foreign_tombstones);
    scenario.assert_run_writes(job, lost_changes);
    scenario.audit_shared_topic(TABLES).assert_clean();
}

#[test]
fn a_running_streaming_job_sends_the_truncated_tail_of_a_partition_again() {
    let cluster = KafkaCluster::start_single_broker(&[]);
    let scenario = create_single_partition_scenario(Mode::Streaming, &cluster);
    let topic = scenario.get_shared_topic();
    let process = scenario.job.start_until_caught_up();
    let wait_until_converged =
        || process.wait_until("the topic equals Redis", || scenario.audit_shared_topic(TABLES).has_converged());
    wait_until_converged();
    let end_offset = scenario.job.kafka.get_partition_end_offset(&topic, 0);
    change_rows(&scenario, 1);
    wait_until_converged();

    // Redis does not change after the truncation, so no write of the job reveals it.
    cluster.truncate_partition(&topic, 0, end_offset);

    wait_until_converged();
    scenario.audit_shared_topic(TABLES).assert_clean();
    assert_eq!(scenario.count_writes(), Writes::new(2 * KEY_COUNT + 3, 1));
}

#[test]
fn a_truncated_state_partition_causes_no_repeats_and_hides_no_change() {
    let cluster = KafkaCluster::start_single_broker(&[]);
    let scenario = create_single_partition_scenario(Mode::Incremental, &cluster).complete_first_run();
    let job = &scenario.job;
    let end_offset = job.kafka.get_partition_end_offset(&job.get_state_topic(), 0);
    scenario.assert_run_writes(job, change_rows(&scenario, 1));

    cluster.truncate_partition(&job.get_state_topic(), 0, end_offset);
    // The remaining state has `string:1` with this value, and lacks `string:new1`.
    scenario.run_redis_commands(&["SET string:1 1", "DEL string:new1"]);

    scenario.assert_run_writes(job, Writes::new(1, 1));
    scenario.audit_shared_topic(TABLES).assert_clean();
}

fn rows_before_the_start_of_a_partition_are_sent_again(mode: Mode) {
    const DELETED_RECORD_COUNT: usize = 20;
    let scenario = Scenario::new(mode, STRINGS).complete_first_run();
    let job = &scenario.job;
    let history = job.read_history(Table::Strings);

    job.kafka.delete_records_before(&job.get_topic("string"), 0, history[DELETED_RECORD_COUNT].offset);

    scenario.assert_run_writes(job, Writes::new(DELETED_RECORD_COUNT, 0));
    scenario.assert_in_sync(job);
}

#[test]
fn a_running_streaming_job_sends_the_rows_of_an_emptied_partition_again() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS);
    let job = &scenario.job;
    let topic = job.get_topic("string");
    let _process = job.start_until_caught_up();

    job.kafka.delete_records_before(&topic, 1, job.kafka.get_partition_end_offset(&topic, 1));

    job.assert_converges(&scenario.redis);
    assert_eq!(scenario.count_writes(), Writes::new(KEY_COUNT, 0));
}
