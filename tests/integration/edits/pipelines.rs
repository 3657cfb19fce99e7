//! Adding, removing and reordering the sinks and sources of a job.

use super::for_each_mode;
use super::scenario::{KEY_COUNT, Mode, Scenario, Writes};
use crate::support::{Deployment, Job, Table};

const TABLES: &[Table] = &[Table::Strings, Table::Streams];

for_each_mode!(
    adding_and_removing_a_sink_sends_only_the_changes_to_the_other_sink,
    adding_and_removing_a_source_sends_only_the_changes_of_the_other_source,
    reordering_sinks_sends_only_the_changes,
);

/// Returns the pipeline of `job` with a sink that writes to other topics.
fn build_copy_pipeline(job: &Job) -> Job {
    job.clone().with_topic_prefix(&job.get_topic("copy"))
}

fn adding_and_removing_a_sink_sends_only_the_changes_to_the_other_sink(mode: Mode) {
    let scenario = Scenario::new(mode, TABLES).complete_first_run();
    let job = &scenario.job;
    let two_sink_job = job.clone().with_pipeline(&build_copy_pipeline(job));

    scenario.run_redis_commands(&["DEL string:1", "XADD stream:1 * n 1000"]);
    scenario.assert_run_writes(&two_sink_job, Writes::new(1 + 2 * KEY_COUNT, 1));
    scenario.assert_in_sync(&two_sink_job);

    // The ledger of the first run has `string:1` with this value, but the topic has a tombstone.
    scenario.run_redis_commands(&["SET string:1 1", "DEL string:2", "XADD stream:1 * n 1001"]);
    scenario.assert_run_writes(job, Writes::new(2, 1));
    scenario.assert_in_sync(job);

    scenario.assert_run_writes(&two_sink_job, Writes::new(2, 1));
    scenario.assert_in_sync(&two_sink_job);
}

fn adding_and_removing_a_source_sends_only_the_changes_of_the_other_source(mode: Mode) {
    let scenario = Scenario::new(mode, TABLES).complete_first_run();
    let job = &scenario.job;
    scenario.redis.populate_table(Table::Hashes, 10);
    let two_source_job = job.clone().with_pipeline(&job.clone().with_tables(&[Table::Hashes]));

    scenario.run_redis_commands(&["DEL string:1", "XADD stream:1 * n 1000"]);
    scenario.assert_run_writes(&two_source_job, Writes::new(1 + 10, 1));
    scenario.assert_in_sync(&two_source_job);

    scenario.run_redis_commands(&["SET string:1 1", "DEL string:2", "XADD stream:1 * n 1001"]);
    scenario.assert_run_writes(job, Writes::new(2, 1));
    scenario.assert_in_sync(job);
}

fn reordering_sinks_sends_only_the_changes(mode: Mode) {
    let scenario = Scenario::new(mode, TABLES);
    let copy_pipeline = build_copy_pipeline(&scenario.job);
    let job = scenario.job.clone().with_pipeline(&copy_pipeline);
    let reordered_job = copy_pipeline.with_pipeline(&scenario.job);
    job.run_until_complete(&[]).assert_exit_code(0);

    scenario.run_redis_commands(&["DEL string:1", "XADD stream:1 * n 1000"]);
    scenario.assert_run_writes(&reordered_job, Writes::new(2, 2));
    scenario.assert_in_sync(&reordered_job);

    scenario.redis.run_command("SET string:1 1");
    scenario.assert_run_writes(&job, Writes::new(2, 0));
    job.audit_topics(&scenario.redis).assert_clean();
}

#[test]
fn swapping_the_names_of_two_sources_that_share_a_topic_sends_only_the_changes() {
    let scenario = Scenario::new(Mode::Incremental, &[Table::Strings, Table::Sets]).with_shared_topic();
    let [string_pipeline, set_pipeline] =
        [Table::Strings, Table::Sets].map(|table| scenario.job.clone().with_tables(&[table]));
    string_pipeline.clone().with_pipeline(&set_pipeline).run(&[]).assert_exit_code(0);
    scenario.run_redis_commands(&["DEL string:1", "SREM set:1 0"]);

    // The name of each source contains its index.
    let reordered_job = set_pipeline.with_pipeline(&string_pipeline);
    scenario.assert_run_writes(&reordered_job, Writes::new(0, 2));

    scenario.audit_shared_topic(&[Table::Strings, Table::Sets]).assert_clean();
    scenario.assert_state_is_current(&reordered_job);
}

#[test]
fn switching_the_state_topic_and_back_sends_only_the_changes() {
    let scenario = Scenario::new(Mode::Incremental, TABLES).complete_first_run();
    let edited_job = scenario.job.clone().with_sink_option("state_topic", format!("state-of-{}", scenario.job.name));

    scenario.run_redis_commands(&["DEL string:1", "XADD stream:1 * n 1000"]);
    scenario.assert_run_writes(&edited_job, Writes::new(1, 1));
    scenario.redis.run_command("SET string:1 1");
    scenario.assert_run_writes(&scenario.job, Writes::new(1, 0));

    scenario.assert_in_sync(&scenario.job);
}
