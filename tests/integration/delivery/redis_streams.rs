//! Each entry that a Redis stream holds is sent once, however the stream got it, and removed entries are counted.

use std::ops::RangeInclusive;

use crate::support::{Deployment, Job, Keyferry, Redis, Table};

const KEY: &str = "stream:log";
/// The offsets of entry IDs: explicit ones, and ones that look generated.
const EXPLICIT: u64 = 0;
const CLOCK: u64 = 1_700_000_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Incremental,
    Streaming,
    /// An incremental job whose state is deleted before each run.
    StateLoss,
    /// An incremental job whose pattern is edited before each run, which causes a rebuild.
    Rebuild,
}

macro_rules! for_each_mode {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use super::Mode;

            #[test]
            fn incremental() {
                super::$test(Mode::Incremental);
            }

            #[test]
            fn streaming() {
                super::$test(Mode::Streaming);
            }

            #[test]
            fn state_loss() {
                super::$test(Mode::StateLoss);
            }

            #[test]
            fn rebuild() {
                super::$test(Mode::Rebuild);
            }
        }
    )+};
}

for_each_mode!(
    a_stream_that_is_recreated_with_the_same_last_entry_sends_its_other_entries,
    a_stream_that_is_recreated_with_older_ids_before_a_restart_is_sent_without_gaps,
    after_a_restart_that_loses_the_tail_only_the_new_entries_below_it_are_sent,
    a_stream_that_is_renamed_away_and_back_is_not_sent_again,
    entries_that_are_removed_behind_an_older_entry_cause_no_resend,
    entries_that_are_trimmed_unread_are_counted,
);

struct Scenario {
    redis: Redis,
    job: Job,
    mode: Mode,
    id_offset: u64,
    process: Option<Keyferry>,
    run_count: usize,
    batch_logs: String,
    /// The values of the entries that the topic must have, in order.
    expected_values: Vec<u64>,
}

impl Scenario {
    fn new(mode: Mode, id_offset: u64) -> Self {
        let redis = Redis::start();
        let tables = &[Table::Streams, Table::Strings];
        let job = if mode == Mode::Streaming {
            Job::new_streaming(&redis, tables)
        } else {
            Job::new_incremental(&redis, tables)
        };
        let (batch_logs, expected_values) = Default::default();
        Self { redis, job, mode, id_offset, process: None, run_count: 0, batch_logs, expected_values }
    }

    /// Returns a command for each of `ids` that adds an entry with the value `value_offset + id`.
    fn build_xadds(&self, ids: RangeInclusive<u64>, value_offset: u64) -> Vec<String> {
        ids.map(|id| format!("XADD {KEY} {}-0 n {}", self.id_offset + id, value_offset + id)).collect()
    }

    fn add_entries(&self, ids: RangeInclusive<u64>, value_offset: u64) {
        self.run_transaction(&[self.build_xadds(ids, value_offset)]);
    }

    /// A streaming job sees no intermediate state of the commands.
    fn run_transaction(&self, commands: &[Vec<String>]) {
        let commands = [vec!["MULTI".to_owned()], commands.concat(), vec!["EXEC".to_owned()]].concat();
        self.redis.run_commands(&commands);
    }

    fn recreate_stream(&self, commands: &[Vec<String>]) {
        self.run_transaction(&[vec![format!("DEL {KEY}")], commands.concat()]);
    }

    fn read_values(&self) -> Vec<u64> {
        self.job.read_history(Table::Streams).iter().map(|record| record.parse_json()["n"].as_u64().unwrap()).collect()
    }

    /// Lets the job process all writes so far, and asserts that it sends exactly the entries with `values`.
    #[track_caller]
    fn assert_sends(&mut self, values: impl IntoIterator<Item = u64>) {
        self.expected_values.extend(values);
        self.run_count += 1;
        match self.mode {
            Mode::Streaming => self.wait_for_streaming_job(),
            Mode::Incremental => self.run_batch(&self.job.clone()),
            Mode::StateLoss => {
                if self.run_count > 1 {
                    self.job.delete_state_topics();
                }
                self.run_batch(&self.job.clone());
            }
            Mode::Rebuild => {
                let mut config = Table::Streams.build_config();
                config["keys"] = format!("stream:{}", "*".repeat(self.run_count)).into();
                config["schema"]["table"] = "stream".into();
                self.run_batch(&self.job.clone().with_tables(&[]).with_table_config(config));
                assert_eq!(self.batch_logs.matches("rebuilding the ledger").count(), self.run_count - 1);
            }
        }
        assert_eq!(self.read_values(), self.expected_values);
    }

    fn run_batch(&mut self, job: &Job) {
        self.batch_logs += &job.run(&[]).assert_exit_code(0).stderr;
    }

    fn wait_for_streaming_job(&mut self) {
        if self.process.is_none() {
            self.process = Some(self.job.start_until_caught_up());
        }
        let process = self.process.as_ref().unwrap();
        process.wait_until("the entries are sent", || self.read_values().len() >= self.expected_values.len());
        // A later write of another key shows that the stream's invalidations have been processed.
        let marker = format!(r#"{{"n":{}}}"#, self.run_count);
        self.redis.run_command(&format!("SET string:marker {}", self.run_count));
        process.wait_until("the marker is sent", || {
            self.job.read_history(Table::Strings).last().is_some_and(|record| record.value_as_str() == Some(&marker))
        });
    }

    /// Runs `writes`, of which a streaming job sees only the result.
    fn run_unobserved(&self, writes: impl FnOnce(&Self)) {
        self.process.iter().for_each(|process| process.suspend());
        writes(self);
        self.process.iter().for_each(|process| process.resume());
    }

    #[track_caller]
    fn assert_gap_count(&self, expected_count: u64) {
        let logs = self.process.as_ref().map_or(self.batch_logs.clone(), |process| process.read_stderr());
        let parse_count =
            |line: &str| line.split_once(" entries of the stream")?.0.rsplit(' ').next()?.parse::<u64>().ok();
        // Before Redis 7, XINFO does not report the total number of entries that were added to a Redis stream.
        let reports_gaps = !self.redis.get_info_field("redis_version").unwrap().starts_with("6.");
        let gap_count: u64 = logs.lines().filter_map(parse_count).sum();
        assert_eq!(gap_count, if reports_gaps { expected_count } else { 0 }, "{logs}");
    }
}

fn a_stream_that_is_recreated_with_the_same_last_entry_sends_its_other_entries(mode: Mode) {
    let mut scenario = Scenario::new(mode, EXPLICIT);
    scenario.add_entries(4..=4, 0);
    scenario.assert_sends([4]);

    scenario.recreate_stream(&[scenario.build_xadds(1..=4, 0)]);
    scenario.assert_sends(1..=3);

    // The first entry, the last entry and all counters stay the same.
    let commands = [(1..=1, 0), (2..=3, 100), (4..=4, 0)].map(|(ids, offset)| scenario.build_xadds(ids, offset));
    scenario.recreate_stream(&commands);
    scenario.assert_sends([102, 103]);
    scenario.assert_gap_count(0);
}

#[test]
fn a_streaming_job_sends_the_inner_entries_of_a_stream_that_is_recreated_with_timestamp_ids() {
    let mut scenario = Scenario::new(Mode::Streaming, 1_700_000_000_000);
    let build_xadds = |scenario: &Scenario, ids: [u64; 3]| ids.map(|id| scenario.build_xadds(id..=id, 0));
    scenario.run_transaction(&build_xadds(&scenario, [1, 2, 6]));
    scenario.assert_sends([1, 2, 6]);

    scenario.recreate_stream(&build_xadds(&scenario, [1, 4, 6]));

    scenario.assert_sends([4]);
}

fn a_stream_that_is_recreated_with_older_ids_before_a_restart_is_sent_without_gaps(mode: Mode) {
    let mut scenario = Scenario::new(mode, CLOCK);
    scenario.add_entries(11..=13, 0);
    scenario.assert_sends(11..=13);

    scenario.run_unobserved(|scenario| {
        scenario.recreate_stream(&[scenario.build_xadds(1..=5, 0)]);
        scenario.redis.restart_with_data();
    });

    scenario.assert_sends(1..=5);
    scenario.assert_gap_count(0);
}

fn after_a_restart_that_loses_the_tail_only_the_new_entries_below_it_are_sent(mode: Mode) {
    let mut scenario = Scenario::new(mode, CLOCK);
    scenario.add_entries(1..=300, 0);
    scenario.redis.run_command("SAVE");
    scenario.add_entries(501..=505, 0);
    scenario.assert_sends((1..=300).chain(501..=505));

    // The new entries restore the stream's length, and its last ID is above the lost ones.
    scenario.run_unobserved(|scenario| {
        scenario.redis.restart();
        scenario.add_entries(401..=404, 0);
        scenario.add_entries(600..=600, 0);
    });

    scenario.assert_sends((401..=404).chain([600]));
    scenario.assert_gap_count(0);
}

fn a_stream_that_is_renamed_away_and_back_is_not_sent_again(mode: Mode) {
    let mut scenario = Scenario::new(mode, CLOCK);
    scenario.add_entries(1..=5, 0);
    scenario.assert_sends(1..=5);
    scenario.redis.run_command(&format!("RENAME {KEY} archive"));
    scenario.assert_sends([]);

    // The last run has only the ledger that the rebuild left while the stream was away.
    if mode == Mode::StateLoss {
        scenario.mode = Mode::Incremental;
    }
    scenario.redis.run_command("XADD archive * n 6");
    scenario.redis.run_command(&format!("RENAME archive {KEY}"));

    scenario.assert_sends([6]);
    scenario.assert_gap_count(0);
}

fn entries_that_are_removed_behind_an_older_entry_cause_no_resend(mode: Mode) {
    let mut scenario = Scenario::new(mode, CLOCK);
    scenario.add_entries(1..=4, 0);
    scenario.assert_sends(1..=4);
    let redis = &scenario.redis;
    redis.run_command(&format!("XGROUP CREATE {KEY} group 0"));
    redis.run_command(&format!("XREADGROUP GROUP group consumer STREAMS {KEY} >"));
    let ids = [1, 3, 4].map(|id| format!("{}-0", CLOCK + id)).join(" ");
    redis.run_command(&format!("XACK {KEY} group {ids}"));

    // Before Redis 8.2, XDEL is the only way to remove the same entries.
    if redis.try_query::<()>(&format!("XTRIM {KEY} MAXLEN 0 ACKED")).is_err() {
        redis.run_command(&format!("XDEL {KEY} {ids}"));
    }
    assert_eq!(redis.query::<u64>(&format!("XLEN {KEY}")), 1);
    scenario.assert_sends([]);

    scenario.add_entries(5..=5, 0);
    scenario.assert_sends([5]);
    scenario.assert_gap_count(0);
}

fn entries_that_are_trimmed_unread_are_counted(mode: Mode) {
    let mut scenario = Scenario::new(mode, CLOCK);
    scenario.add_entries(1..=10, 0);
    scenario.assert_sends(1..=10);

    scenario.run_transaction(&[scenario.build_xadds(11..=20, 0), vec![format!("XTRIM {KEY} MAXLEN 3")]]);

    scenario.assert_sends(18..=20);
    scenario.assert_gap_count(7);
}

#[test]
fn entries_that_a_recreated_stream_loses_before_it_is_read_are_counted() {
    let mut scenario = Scenario::new(Mode::Incremental, CLOCK);
    scenario.add_entries(1..=10, 0);
    scenario.assert_sends(1..=10);

    scenario.recreate_stream(&[scenario.build_xadds(11..=15, 0), vec![format!("XTRIM {KEY} MAXLEN 2")]]);

    scenario.assert_sends(14..=15);
    scenario.assert_gap_count(3);
}

#[test]
fn an_id_that_is_reused_after_a_restart_is_sent_with_its_new_value() {
    for mode in [Mode::Incremental, Mode::Rebuild] {
        let mut scenario = Scenario::new(mode, CLOCK);
        scenario.add_entries(1..=2, 0);
        scenario.redis.run_command("SAVE");
        scenario.add_entries(3..=4, 0);
        scenario.assert_sends(1..=4);

        scenario.redis.restart();
        scenario.add_entries(3..=4, 100);

        scenario.assert_sends([103, 104]);
    }
}

#[test]
fn a_backup_that_brings_back_entries_that_were_trimmed_long_ago_sends_only_the_new_ones() {
    let mut scenario = Scenario::new(Mode::Incremental, CLOCK);
    scenario.add_entries(1..=100, 0);
    scenario.redis.run_command("SAVE");
    scenario.add_entries(101..=3000, 0);
    scenario.assert_sends(1..=3000);
    scenario.redis.run_command(&format!("XTRIM {KEY} MAXLEN 10"));
    scenario.assert_sends([]);

    scenario.redis.restart();
    scenario.add_entries(4000..=4000, 0);

    scenario.assert_sends([4000]);
    scenario.assert_gap_count(0);
}

#[test]
fn a_stream_that_returns_over_a_temporary_one_is_not_sent_again() {
    let mut scenario = Scenario::new(Mode::Incremental, CLOCK);
    scenario.add_entries(1..=3000, 0);
    scenario.assert_sends(1..=3000);
    scenario.redis.run_command(&format!("RENAME {KEY} archive"));
    scenario.add_entries(4000..=4001, 0);
    scenario.assert_sends(4000..=4001);

    scenario.redis.run_command(&format!("RENAME archive {KEY}"));

    scenario.assert_sends([]);
    scenario.assert_gap_count(0);
}
