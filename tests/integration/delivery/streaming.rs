//! Streaming jobs, which keep topics in sync with Redis.

use std::ops::Range;
use std::time::Duration;

use serde_json::json;

use super::{count_tombstones, describe_records, start_populated_redis};
use crate::support::{Deployment, Job, KEYSPACE_EVENT_ARGS, Redis, Table, for_each_feed, wait_until};

for_each_feed!(changes_of_every_type_are_sent_after_the_first_pass, every_kind_of_delete_produces_a_tombstone);

fn changes_of_every_type_are_sent_after_the_first_pass(feed: &str) {
    let redis = Redis::with_args(&KEYSPACE_EVENT_ARGS);
    for table in Table::ALL {
        redis.populate_table(table, 20);
    }
    let job = Job::new_streaming(&redis, &Table::ALL).with_feed(feed);
    let process = job.start_until_caught_up();
    job.audit_topics(&redis).assert_clean();
    let initial_counts = Table::ALL.map(|table| job.read_history(table).len());

    let changes = [
        "INCRBY string:1 10",
        "HSET hash:1 n 11",
        "HSET hash:2 undeclared y",
        "HSET entries:1 2 11",
        "RPUSH list:1 2",
        "SADD set:1 11",
        "ZADD zset:1 11 2",
        "XADD stream:1 99999999999999-0 n 11",
    ];
    for change in changes {
        redis.run_command(change);
    }

    job.assert_converges(&redis);
    process.stop().assert_exit_code(0).assert_stderr_contains(&format!("change feed: {feed}"));
    let mut new_records = Vec::new();
    for (table, initial_count) in Table::ALL.into_iter().zip(initial_counts) {
        new_records.extend(describe_records(&job.read_history(table)[initial_count..]));
    }
    let expected = [
        r#"string:1={"n":11}"#,
        r#"hash:1={"n":11}"#,
        r#"{"key":"entries:1","member":"2"}={"field":"2","n":11}"#,
        r#"{"key":"list:1","member":"2","n":2}={"n":2}"#,
        r#"{"key":"set:1","member":"11"}={"n":11}"#,
        r#"{"key":"zset:1","member":"2"}={"n":2,"score":11}"#,
        r#"{"key":"stream:1","member":"99999999999999-0"}={"entry_id":"99999999999999-0","n":11}"#,
    ];
    assert_eq!(new_records, expected);
}

fn every_kind_of_delete_produces_a_tombstone(feed: &str) {
    let redis = Redis::with_args(&KEYSPACE_EVENT_ARGS);
    for table in Table::UPSERT {
        redis.populate_table(table, 20);
    }
    let job = Job::new_streaming(&redis, &Table::UPSERT).with_feed(feed);
    let _process = job.start_until_caught_up();

    let delete_commands = [
        "DEL string:0",
        "UNLINK string:1",
        "GETDEL string:2",
        "RENAME string:3 elsewhere",
        "RENAME string:4 string:renamed",
        "MOVE string:5 1",
        "EVAL redis.call('DEL',KEYS[1]) 1 string:6",
        "PEXPIRE string:7 1",
        "SUNIONSTORE string:8 set:9",
        "SET hash:0 another-type",
        "HDEL hash:1 n undeclared",
        "HDEL entries:0 1",
        "LTRIM list:0 1 0",
        "SMOVE set:0 set:moved 1",
        "ZPOPMIN zset:0 2",
    ];
    for command in delete_commands {
        redis.run_command(command);
    }
    // Only keys with an expiry can be evicted under this policy.
    let eviction_commands =
        ["EXPIRE string:9 9999", "CONFIG SET maxmemory-policy volatile-random", "CONFIG SET maxmemory 1"];
    for command in eviction_commands {
        redis.run_command(command);
    }
    wait_until("the key is evicted", || !redis.query::<bool>("EXISTS string:9"));
    redis.run_command("CONFIG SET maxmemory 0");

    job.assert_converges(&redis);
    assert_eq!(Table::UPSERT.map(|table| count_tombstones(&job, table)), [10, 2, 1, 3, 1, 2]);
}

#[test]
fn auto_selects_the_best_feed_that_the_server_and_the_acl_allow() {
    let cases: [(&[&str], &str, &str); 4] = [
        (&[], "+@all", "tracking"),
        (&KEYSPACE_EVENT_ARGS, "+@all -client", "notifications"),
        (&[], "+@all -client", "poll"),
        (&KEYSPACE_EVENT_ARGS, "+@read +@connection +info -client", "poll"),
    ];
    for (server_args, acl_rules, expected_feed) in cases {
        let redis = Redis::with_args(server_args);
        redis.populate_table(Table::Strings, 10);
        redis.run_command(&format!("ACL SETUSER reader on >open ~* &* {acl_rules}"));
        let job = Job::new_streaming(&redis, &[Table::Strings])
            .with_source_option("user", "reader")
            .with_source_option("auth", "open");
        let process = job.start_until_caught_up();

        redis.run_commands(&["SET string:1 11", "DEL string:2"].map(String::from));

        job.assert_converges(&redis);
        process.stop().assert_exit_code(0).assert_stderr_contains(&format!("change feed: {expected_feed} ("));
    }
}

#[test]
fn a_configured_feed_that_the_server_does_not_support_is_an_error() {
    let redis = Redis::start();
    let job = Job::new_streaming(&redis, &[Table::Strings]).with_feed("notifications");

    job.run(&[]).assert_exit_code(1).assert_stderr_contains("notify-keyspace-events");
}

#[test]
fn patterns_with_overlapping_prefixes_both_receive_changes() {
    let redis = start_populated_redis(&[Table::Strings], 10);
    let job = Job::new_streaming(&redis, &[Table::Strings])
        .with_table_config(json!({ "keys": "string:vip:*", "data_type": "string" }));
    let process = job.start_until_caught_up();

    redis.run_command("SET string:vip:1 5");

    job.assert_converges(&redis);
    process.stop().assert_exit_code(0).assert_stderr_contains("change feed: tracking");
    assert_eq!(
        describe_records(&job.kafka.read_history(&job.get_topic("string_vip"))),
        [r#"string:vip:1={"content":"5"}"#]
    );
}

#[test]
fn changes_during_downtime_are_sent_after_a_restart() {
    let redis = start_populated_redis(&[Table::Strings], 100);
    let job = Job::new_streaming(&redis, &[Table::Strings]);
    job.start_until_caught_up().stop().assert_exit_code(0);
    redis.run_commands(&["SET string:1 11", "DEL string:2"].map(String::from));

    let _process = job.start_until_caught_up();

    assert_eq!(
        describe_records(&job.read_history(Table::Strings)[100..]),
        [r#"string:1={"n":11}"#, "string:2 deleted"]
    );
}

#[test]
fn an_idle_streaming_job_commits_nothing_when_it_polls() {
    let redis = start_populated_redis(&[Table::Strings], 10);
    let job = Job::new_streaming(&redis, &[Table::Strings]).with_feed("poll").with_table_option("batch_size", 100);
    let process = job.start_until_caught_up();
    let wait_for_passes = || {
        let initial_scan_count = redis.get_call_count("scan");
        process.wait_until("three more passes have run", || redis.get_call_count("scan") >= initial_scan_count + 3);
    };
    wait_for_passes();
    let initial_end_offset = job.kafka.get_end_offset(&job.get_state_topic());

    wait_for_passes();

    assert_eq!(job.kafka.get_end_offset(&job.get_state_topic()), initial_end_offset);
}

fn read_sent_entries(job: &Job) -> Vec<u64> {
    let history = job.read_history(Table::Streams);
    history.iter().map(|record| record.parse_json()["n"].as_u64().unwrap()).collect()
}

fn add_entries(redis: &Redis, values: Range<u64>) {
    redis.run_commands(&values.map(|value| format!("XADD stream:log * n {value}")).collect::<Vec<_>>());
}

#[test]
fn each_entry_of_a_redis_stream_is_sent_once_and_in_order_across_a_crash() {
    let redis = Redis::start();
    add_entries(&redis, 0..5_000);
    let job = Job::new_streaming(&redis, &[Table::Streams]).with_sink_option("topic.partitions", 3);
    job.clone().with_rate_limit(500).start_until_committed(&[], 1).kill();
    add_entries(&redis, 5_000..6_000);

    let _process = job.start_until_caught_up();
    add_entries(&redis, 6_000..7_000);

    job.assert_converges(&redis);
    assert_eq!(read_sent_entries(&job), Vec::from_iter(0..7_000));
}

#[test]
fn a_trimmed_redis_stream_logs_a_gap_without_tombstones_and_a_recreated_one_is_read_from_the_start() {
    let redis = Redis::start();
    add_entries(&redis, 0..10);
    let job = Job::new_incremental(&redis, &[Table::Streams]);
    job.run(&[]).assert_exit_code(0);

    add_entries(&redis, 10..20);
    redis.run_command("XTRIM stream:log MAXLEN 3");
    let outcome = job.run(&[]);
    // Before Redis 7, XINFO does not report the total number of entries that were added to a Redis stream.
    let supports_entry_count = !redis.get_info_field("redis_version").unwrap().starts_with("6.");
    assert_eq!(outcome.assert_exit_code(0).stderr.contains("trimmed"), supports_entry_count, "{}", outcome.stderr);

    redis.run_commands(&["DEL stream:log", "XADD stream:log 1-1 n 100"].map(String::from));
    job.run(&[]).assert_exit_code(0);

    assert_eq!(read_sent_entries(&job), Vec::from_iter((0..10).chain([17, 18, 19, 100])));
}

#[test]
fn deleting_the_last_sent_entry_during_a_read_does_not_resend_the_redis_stream() {
    let redis = Redis::with_proxy(&[]);
    let build_xadd_commands =
        |ids: Range<u64>| ids.map(|value| format!("XADD stream:log {value}-1 n {value}")).collect::<Vec<_>>();
    redis.run_commands(&build_xadd_commands(0..10));
    let job = Job::new_incremental(&redis, &[Table::Streams]);
    job.run(&[]).assert_exit_code(0);
    redis.run_commands(&build_xadd_commands(10..400));
    let count_xinfo_calls = || redis.get_call_count("xinfo") + redis.get_call_count("xinfo|stream");
    let initial_count = count_xinfo_calls();
    redis.proxy().delay_replies(Duration::from_millis(200));

    let process = job.start(&[]);
    process.wait_until("the paged read has begun", || count_xinfo_calls() >= initial_count + 2);
    redis.run_command("XDEL stream:log 9-1");
    redis.proxy().delay_replies(Duration::ZERO);

    process.wait_for_exit().assert_exit_code(0);
    assert_eq!(read_sent_entries(&job), Vec::from_iter(0..400));
}

#[test]
fn a_bad_row_stops_a_streaming_job_and_is_sent_once_it_is_fixed() {
    let redis = start_populated_redis(&[Table::Strings], 10);
    let job = Job::new_streaming(&redis, &[Table::Strings]);
    let process = job.start_until_caught_up();

    redis.run_command("SET string:3 three");
    process.wait_for_exit().assert_exit_code(1).assert_stderr_contains("string:3").assert_stderr_contains("three");

    redis.run_command("SET string:3 33");
    let _process = job.start_until_caught_up();
    assert_eq!(describe_records(&job.read_history(Table::Strings)[10..]), [r#"string:3={"n":33}"#]);
}

#[test]
fn a_bad_row_is_dead_lettered_once_keeps_its_last_valid_value_and_is_sent_once_it_is_fixed() {
    let redis = start_populated_redis(&[Table::Strings], 10);
    let job = Job::new_streaming(&redis, &[Table::Strings]);
    let dead_letter_topic = job.get_topic("dead");
    let job = job.with_sink_option("dead_letter_topic", &dead_letter_topic);
    let process = job.start_until_caught_up();

    redis.run_commands(&["SET string:3 three", "SET string:4 four"].map(String::from));
    process.wait_until("both rows are dead-lettered", || job.kafka.read_history(&dead_letter_topic).len() == 2);
    let _ = process.stop();
    let _process = job.start_until_caught_up();
    redis.run_commands(&["SET string:4 4", "SET string:3 33"].map(String::from));

    job.assert_converges(&redis);
    assert_eq!(describe_records(&job.read_history(Table::Strings)[10..]), [r#"string:3={"n":33}"#]);
    let dead_letters = job.kafka.read_history(&dead_letter_topic);
    let mut keys: Vec<_> = dead_letters.iter().map(|dead_letter| dead_letter.parse_json()["key"].to_string()).collect();
    keys.sort();
    assert_eq!(keys, [r#""string:3""#, r#""string:4""#]);
}
