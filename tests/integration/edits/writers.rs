//! Topics that also have the records of another job or of an unknown writer.

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, STRINGS, Scenario, Writes, build_foreign_record};
use crate::support::{Audit, Job, Redis, Table};

for_each_mode!(
    two_jobs_with_one_pattern_and_topic_never_tombstone_each_others_rows,
    the_rows_of_an_unknown_writer_are_reported_and_only_repair_deletes_them,
);

#[test]
fn records_name_their_job_in_a_header_except_in_a_full_batch() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Streams]).complete_first_run();
    let job = &scenario.job;
    scenario.redis.run_command("DEL string:1");
    scenario.assert_run_writes(job, Writes::new(0, 1));
    let full_job = Job::new_batch(&scenario.redis, STRINGS);
    full_job.run(&[]).assert_exit_code(0);

    for record in [job.read_history(Table::Strings), job.read_history(Table::Streams)].concat() {
        assert_eq!(record.owner.as_ref(), Some(&job.name), "{record:?}");
    }
    full_job.audit_topics(&scenario.redis).assert_clean();
    assert!(full_job.read_history(Table::Strings).iter().all(|record| record.owner.is_none()));
}

fn two_jobs_with_one_pattern_and_topic_never_tombstone_each_others_rows(mode: Mode) {
    let scenario = Scenario::new(mode, STRINGS).complete_first_run();
    let job = &scenario.job;
    let other_redis = Redis::start();
    other_redis.run_command("MSET string:a 1 string:b 2 string:c 3");
    // One job name is a prefix of the other.
    let other_job =
        job.clone().with_name(&format!("{}-2", job.name)).with_source_option("port", other_redis.get_port());
    scenario.assert_run_writes(&other_job, Writes::new(3, 0));

    job.delete_state_topics();
    scenario.redis.run_command("DEL string:1");
    let outcome = scenario.assert_run_writes(job, Writes::new(0, 1));
    assert!(!outcome.stderr.contains("keyferry repair"), "{}", outcome.stderr);
    scenario.assert_repair_writes(job, Writes::NONE);

    other_redis.run_command("DEL string:a");
    scenario.assert_run_writes(&other_job.clone().with_source_option("splits", 2), Writes::new(0, 1));
    scenario.assert_repair_writes(&other_job, Writes::NONE);

    let mut rows = Table::Strings.read_expected_rows(&scenario.redis);
    rows.extend(Table::Strings.read_expected_rows(&other_redis));
    Audit::from_upsert_topic(&job.read_history(Table::Strings), &rows).assert_clean();
}

#[test]
fn added_partitions_do_not_move_the_rows_of_another_job() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let empty_redis = Redis::start();
    let other_job = scenario.job.clone_with_new_name().with_source_option("port", empty_redis.get_port());
    scenario.assert_run_writes(&other_job, Writes::NONE);

    scenario.job.kafka.increase_partitions(&scenario.job.get_topic("string"), 5);

    scenario.assert_run_writes(&other_job, Writes::NONE);
    scenario.assert_run_writes(&other_job.with_sink_option("partition", 2), Writes::NONE);
}

#[test]
fn a_row_that_another_job_has_taken_over_is_not_tombstoned_by_a_rebuild() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS).complete_first_run();
    let other_redis = Redis::start();
    other_redis.run_command("SET string:1 1000");
    scenario.redis.run_command("DEL string:1 string:2");
    let other_job = scenario.job.clone_with_new_name().with_source_option("port", other_redis.get_port());
    scenario.assert_run_writes(&other_job, Writes::new(1, 0));

    scenario.assert_run_writes(&scenario.job.clone().with_source_option("splits", 2), Writes::new(0, 1));

    assert_eq!(scenario.job.audit_topics(&scenario.redis).orphaned, ["string:1"]);
}

fn the_rows_of_an_unknown_writer_are_reported_and_only_repair_deletes_them(mode: Mode) {
    const FOREIGN_ROW_COUNT: usize = 37;
    let scenario = Scenario::new(mode, STRINGS).complete_first_run();
    let job = &scenario.job;
    let records: Vec<_> =
        (0..FOREIGN_ROW_COUNT).map(|id| build_foreign_record(&format!("string:foreign{id}"), r#"{"n":1}"#)).collect();
    job.kafka.produce_records(&job.get_topic("string"), &records);
    job.delete_state_topics();
    scenario.redis.run_command("DEL string:1");

    let outcome = scenario.assert_run_writes(job, Writes::new(0, 1));
    let warning = outcome.stderr.lines().find(|line| line.contains("WARN") && line.contains("keyferry repair"));
    assert!(warning.is_some_and(|line| line.contains(&format!(" {FOREIGN_ROW_COUNT} "))), "{}", outcome.stderr);
    // The rows must not have entered the ledger, from which this run would delete them.
    scenario.assert_run_writes(job, Writes::NONE);

    scenario.assert_repair_writes(job, Writes::new(0, FOREIGN_ROW_COUNT));
    scenario.assert_in_sync(job);
}

#[test]
fn a_first_run_on_a_filled_topic_sends_only_the_differing_rows_and_owns_the_equal_ones() {
    let scenario = Scenario::new(Mode::Incremental, STRINGS);
    let job = &scenario.job;
    job.kafka.create_topic(&job.get_topic("string"), 3, &[("cleanup.policy", "compact")]);
    let records = [("string:1", r#"{"n":1}"#), ("string:2", r#"{"n":2}"#), ("string:3", r#"{"n":1000}"#)];
    job.kafka.produce_records(&job.get_topic("string"), &records.map(|(key, value)| build_foreign_record(key, value)));

    scenario.assert_run_writes(job, Writes::new(KEY_COUNT - 2, 0));

    // The records of both rows lack the header, so only the ledger shows that they belong to the job.
    scenario.redis.run_command("DEL string:1");
    scenario.assert_run_writes(job, Writes::new(0, 1));
    scenario.redis.run_command("DEL string:2");
    scenario.assert_run_writes(&job.clone().with_source_option("splits", 2), Writes::new(0, 1));
    job.audit_topics(&scenario.redis).assert_clean();
}
