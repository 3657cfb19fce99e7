//! The `repair` command.

use super::scenario::{
    KEY_COUNT, Mode, PARTITION_COUNT, STRINGS, Scenario, Writes, build_foreign_record, with_pattern,
};
use crate::support::{Job, Outcome, Record, Table};

/// The records that repair the changes of [`corrupt_topic`].
const REPAIR_WRITES: Writes = Writes::new(2, 1);

/// Makes one row of `table` stale and one missing, and adds an extra row, as another producer.
fn corrupt_topic(job: &Job, table: Table) {
    let build_record = |id: &str| build_foreign_record(&table.format_key(id), r#"{"n":1000}"#);
    let records = [build_record("1"), Record { value: None, ..build_record("2") }, build_record("extra")];
    job.kafka.produce_records(&job.get_topic(table.get_name()), &records);
}

/// Returns the columns `send`, `delete` and `unchanged` of a table in the output of `repair`.
#[track_caller]
fn get_planned_counts(outcome: &Outcome, table_name: &str) -> [usize; 3] {
    let mut rows = outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let has_header = rows.any(|cells| cells == ["table", "topic", "send", "delete", "unchanged"]);
    let cells = rows.find(|cells| cells.first() == Some(&table_name)).filter(|_| has_header);
    let cells = cells.unwrap_or_else(|| panic!("the output has no row for table {table_name}:\n{}", outcome.stdout));
    [2, 3, 4].map(|index| cells[index].parse().unwrap())
}

#[test]
fn missing_stale_and_extra_rows_are_repaired_and_verify_then_passes() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let job = &scenario.job;
    corrupt_topic(job, Table::Strings);
    job.run_command("verify", &[]).assert_exit_code(1);

    let outcome = scenario.assert_repair_writes(job, REPAIR_WRITES);

    assert_eq!(get_planned_counts(&outcome, "string"), [2, 1, KEY_COUNT - 2]);
    job.run_command("verify", &[]).assert_exit_code(0);
    scenario.assert_in_sync(job);
    assert_eq!(get_planned_counts(&scenario.assert_repair_writes(job, Writes::NONE), "string"), [0, 0, KEY_COUNT]);
}

#[test]
fn a_dry_run_or_an_unconfirmed_repair_writes_neither_records_nor_state() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let job = &scenario.job;
    corrupt_topic(job, Table::Strings);
    let state_end_offset = job.kafka.get_end_offset(&job.get_state_topic());

    let dry_run = scenario.assert_command(|| job.run_command("repair", &["--dry-run"]), 0, Writes::NONE);
    let unconfirmed = scenario.assert_command(|| job.run_command("repair", &[]), 2, Writes::NONE);

    unconfirmed.assert_stderr_contains("--yes");
    for outcome in [&dry_run, &unconfirmed] {
        assert_eq!(get_planned_counts(outcome, "string"), [2, 1, KEY_COUNT - 2]);
    }
    assert_eq!(job.kafka.get_end_offset(&job.get_state_topic()), state_end_offset);
}

#[test]
fn a_dry_run_of_a_new_job_creates_no_topic() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS);

    let outcome = scenario.job.run_command("repair", &["--dry-run"]);

    assert_eq!(get_planned_counts(outcome.assert_exit_code(0), "string"), [KEY_COUNT, 0, 0]);
    assert_eq!(scenario.job.kafka.list_topics(&scenario.job.name), [""; 0]);
}

#[test]
fn only_the_selected_table_is_repaired() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Hashes]).complete_first_run();
    let job = &scenario.job;
    corrupt_topic(job, Table::Strings);
    corrupt_topic(job, Table::Hashes);
    let repair_table = |table_name| job.run_command("repair", &["--table", table_name, "--yes"]);

    scenario.assert_command(|| repair_table("absent"), 2, Writes::NONE).assert_stderr_contains("absent");
    scenario.assert_command(|| repair_table("hash"), 0, REPAIR_WRITES);
    assert_eq!(job.audit_topics(&scenario.redis).orphaned, ["string:extra"]);
    scenario.assert_command(|| repair_table("string"), 0, REPAIR_WRITES);

    scenario.assert_in_sync(job);
}

#[test]
fn a_topic_that_another_tool_has_filled_is_adopted_without_resending_equal_rows() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Sets, Table::Streams]);
    let job = &scenario.job;
    for table in [Table::Sets, Table::Streams] {
        let topic = job.get_topic(table.get_name());
        let rows = table.read_expected_rows(&scenario.redis);
        job.kafka.create_topic(&topic, PARTITION_COUNT, &[("cleanup.policy", "compact")]);
        job.kafka
            .produce_records(&topic, &Vec::from_iter(rows.iter().map(|(key, value)| build_foreign_record(key, value))));
    }
    scenario.run_redis_commands(&["DEL set:1", "SADD set:2 1000", "XADD stream:1 * n 1000"]);

    let outcome = scenario.assert_repair_writes(job, Writes::new(2, 3));

    assert_eq!(get_planned_counts(&outcome, "set"), [1, 3, 3 * (KEY_COUNT - 1)]);
    job.run_command("verify", &[]).assert_exit_code(0);
    scenario.assert_in_sync(job);
    scenario.redis.run_command("SREM set:3 0");
    scenario.assert_run_writes(job, Writes::new(0, 1));
}

#[test]
fn a_copy_in_the_wrong_partition_is_tombstoned_and_a_record_outside_the_pattern_stays() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let job = &scenario.job;
    let mut copy = build_foreign_record("string:1", r#"{"n":1}"#);
    copy.partition = (copy.partition + 1) % PARTITION_COUNT as i32;
    job.kafka.produce_records(&job.get_topic("string"), &[copy, build_foreign_record("other:1", "x")]);

    scenario.assert_repair_writes(job, Writes::new(0, 1));

    let audit = job.audit_topics(&scenario.redis);
    assert!(audit.lost.is_empty() && audit.orphaned == ["other:1"], "{audit}");
    job.run_command("verify", &[]).assert_exit_code(0);
}

#[test]
fn every_pipeline_and_split_is_repaired() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).configure_job(|job| job.with_source_option("splits", 3));
    let copy_pipeline = scenario.job.clone().with_topic_prefix(&scenario.job.get_topic("copy"));
    let job = scenario.job.clone().with_pipeline(&copy_pipeline);
    job.run(&[]).assert_exit_code(0);
    corrupt_topic(&job, Table::Strings);
    corrupt_topic(&copy_pipeline, Table::Strings);

    scenario.assert_repair_writes(&job, Writes::new(4, 2));

    scenario.assert_in_sync(&job);
}

#[test]
fn a_running_streaming_job_allows_only_a_dry_run() {
    let scenario = Scenario::new(Mode::Streaming, STRINGS);
    let job = &scenario.job;
    let process = job.start_until_caught_up();
    corrupt_topic(job, Table::Strings);

    scenario.assert_command(|| job.run_command("repair", &["--yes"]), 1, Writes::NONE);
    let dry_run = scenario.assert_command(|| job.run_command("repair", &["--dry-run"]), 0, Writes::NONE);

    assert_eq!(get_planned_counts(&dry_run, "string"), [2, 1, KEY_COUNT - 2]);
    let stderr = process.stop().assert_exit_code(0).stderr.clone();
    assert!(!stderr.contains("WARN"), "{stderr}");
    scenario.assert_repair_writes(job, REPAIR_WRITES);
    scenario.assert_in_sync(job);
}

#[test]
fn a_full_batch_cannot_be_repaired() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).configure_job(|job| job.with_env_option("snapshot", ()));

    scenario.assert_command(|| scenario.job.run_command("repair", &["--yes"]), 2, Writes::NONE);
}

#[test]
fn confirming_a_repair_does_not_bypass_the_mass_delete_guard() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let job = &scenario.job;
    scenario.redis.restart_empty();

    let outcome = scenario.assert_command(|| job.run_command("repair", &["--yes"]), 1, Writes::NONE);

    outcome.assert_stderr_contains("--allow-mass-delete");
    let repair_with_flag = || job.run_command("repair", &["--yes", "--allow-mass-delete"]);
    scenario.assert_command(repair_with_flag, 0, Writes::new(0, KEY_COUNT));
}

#[test]
fn an_excluded_row_gets_one_tombstone_although_two_pipelines_write_its_topic() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Hashes]).with_shared_topic();
    let hash_job = scenario.job.clone().with_tables(&[Table::Hashes]);
    scenario.job.clone().with_tables(STRINGS).with_pipeline(&hash_job).run(&[]).assert_exit_code(0);

    let narrowed_job = with_pattern(&scenario.job, "string:??*").with_pipeline(&hash_job);

    scenario.assert_repair_writes(&narrowed_job, Writes::new(0, 10));
}
