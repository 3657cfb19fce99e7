//! Added partitions, and changes of the `partition` option.

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, PARTITION_COUNT, STRINGS, Scenario, Writes};
use crate::spec::kafka_sink::compute_librdkafka_partition;
use crate::support::{Deployment, Table, get_live_records};

const NEW_PARTITION_COUNT: usize = PARTITION_COUNT + 2;

for_each_mode!(added_partitions_move_only_the_rows_whose_partition_changes);

/// Counts the rows of `table` in Redis whose record key satisfies `is_counted`.
fn count_rows(scenario: &Scenario, table: Table, is_counted: impl Fn(&[u8]) -> bool) -> usize {
    table.read_expected_rows(&scenario.redis).keys().filter(|key| is_counted(key.as_bytes())).count()
}

fn is_moved_by_new_partitions(key: &[u8]) -> bool {
    compute_librdkafka_partition(key, PARTITION_COUNT as i32)
        != compute_librdkafka_partition(key, NEW_PARTITION_COUNT as i32)
}

fn add_partitions(scenario: &Scenario, table: Table) {
    scenario.job.kafka.increase_partitions(&scenario.job.get_topic(table.get_name()), NEW_PARTITION_COUNT);
}

fn added_partitions_move_only_the_rows_whose_partition_changes(mode: Mode) {
    const TABLES: [Table; 2] = [Table::Strings, Table::Sets];
    let scenario = Scenario::new(mode, &TABLES).complete_first_run();
    scenario.run_redis_commands(&["DEL string:1 string:2 string:3", "DEL set:1"]);
    let mut moved_count = 0;
    for table in TABLES {
        add_partitions(&scenario, table);
        moved_count += count_rows(&scenario, table, is_moved_by_new_partitions);
    }

    scenario.assert_run_writes(&scenario.job, Writes::new(moved_count, moved_count + 6));

    for table in TABLES {
        scenario.assert_equals_first_run(&scenario.job, table.get_name());
    }
}

#[test]
fn no_row_stays_live_after_added_partitions_a_reset_and_a_flush() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    add_partitions(&scenario, Table::Strings);
    let moved_count = count_rows(&scenario, Table::Strings, is_moved_by_new_partitions);
    scenario.job.run_command("reset", &["--yes"]).assert_exit_code(0);
    scenario.assert_run_writes(&scenario.job, Writes::new(KEY_COUNT, moved_count));

    scenario.redis.run_command("FLUSHDB");
    scenario.assert_run_writes(&scenario.job, Writes::new(0, KEY_COUNT));

    assert_eq!(get_live_records(&scenario.job.read_history(Table::Strings)).len(), 0);
}

#[test]
fn partitions_that_are_added_while_a_streaming_job_runs_leave_each_row_in_one_partition() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS);
    let process = scenario.job.start_until_caught_up();

    add_partitions(&scenario, Table::Strings);
    scenario.increment_all_strings();
    scenario.redis.run_command("DEL string:1 string:2 string:3");
    scenario.job.assert_converges(&scenario.redis);
    process.stop().assert_exit_code(0);

    scenario.job.run_until_complete(&[]).assert_exit_code(0);
    scenario.assert_equals_first_run(&scenario.job, "string");
}

#[test]
fn a_move_that_crashes_is_completed_without_repeating_a_record() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    add_partitions(&scenario, Table::Strings);
    let moved_count = count_rows(&scenario, Table::Strings, is_moved_by_new_partitions);

    let crash_and_finish = || {
        for failpoint in ["crash-after-commit=1", "crash-before-commit=2", "crash-after-commit=2"] {
            scenario.job.with_failpoints(failpoint).with_rate_limit(100).run(&[]).assert_crashed();
        }
        scenario.job.run(&[])
    };
    scenario.assert_command(crash_and_finish, 0, Writes::new(moved_count, moved_count));

    scenario.assert_equals_first_run(&scenario.job, "string");
}

#[test]
fn a_changed_fixed_partition_moves_the_rows() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let count_rows_outside = |partition| {
        count_rows(&scenario, Table::Strings, |key| {
            compute_librdkafka_partition(key, PARTITION_COUNT as i32) != partition
        })
    };

    for (index, partition) in [Some(0), Some(2), None].into_iter().enumerate() {
        scenario.redis.run_command(&format!("DEL string:{index}"));
        let moved_count = match partition {
            Some(0) => count_rows_outside(0),
            Some(_) => KEY_COUNT - 2,
            None => count_rows_outside(2),
        };
        let edited_job = scenario.job.clone().with_sink_option("partition", partition);
        scenario.assert_run_writes(&edited_job, Writes::new(moved_count, moved_count + 1));
        scenario.assert_equals_first_run(&edited_job, "string");
    }
}

#[test]
fn a_topic_that_is_recreated_with_other_partitions_gets_every_row_once() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Streams]).complete_first_run();
    for table in [Table::Strings, Table::Streams] {
        let topic = scenario.job.get_topic(table.get_name());
        scenario.job.kafka.delete_topic(&topic);
        scenario.job.kafka.create_topic(&topic, PARTITION_COUNT - 1, &[("cleanup.policy", "compact")]);
    }
    scenario.redis.populate_table(Table::Strings, KEY_COUNT as u64 + 1);
    scenario.redis.run_command("DEL string:1");

    scenario.assert_run_writes(&scenario.job, Writes::new(2 * KEY_COUNT, 0));

    scenario.assert_in_sync(&scenario.job);
}
