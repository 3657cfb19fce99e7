//! Large keys, hot keys, and backpressure from Kafka.

use std::time::Duration;

use serde_json::json;

use super::start_populated_redis;
use crate::support::{Deployment, Job, Proxy, Redis, Table, poll_until, wait_until};

#[test]
fn a_large_collection_is_read_in_pages_and_does_not_delay_small_keys() {
    const MEMBER_COUNT: usize = 60_000;
    let redis = start_populated_redis(&[Table::Strings, Table::Sets], 10);
    redis.run_commands(&(0..MEMBER_COUNT).map(|index| format!("SADD staged {index}")).collect::<Vec<_>>());
    let job = Job::new_streaming(&redis, &[Table::Strings, Table::Sets]);
    let process = job.clone().with_env_option("read_limit.rows_per_second", 1_000).start_until_caught_up();
    let get_set_end_offset = || job.kafka.get_end_offset(&job.get_topic("set")) as usize;

    redis.run_command("RENAME staged set:big");
    process.wait_until("the first members of the large set are sent", || get_set_end_offset() > 100);
    redis.run_command("SET string:small 1");

    process.wait_until("the small key is sent", || job.read_history(Table::Strings).len() == 11);
    assert!(get_set_end_offset() < MEMBER_COUNT / 2);
    assert_eq!(redis.get_call_count("smembers"), 0);
    process.stop().assert_exit_code(0);
    let _process = job.start_until_caught_up();
    job.assert_converges(&redis);
}

#[test]
fn one_changed_member_of_a_large_sorted_set_sends_one_record() {
    let redis = Redis::start();
    redis.run_commands(&(0..20_000).map(|index| format!("ZADD zset:board {index} {index}")).collect::<Vec<_>>());
    let job = Job::new_streaming(&redis, &[Table::SortedSets]);
    let _process = job.start_until_caught_up();

    redis.run_commands(&["ZINCRBY zset:board 5 777", "ZREM zset:board 778"].map(String::from));

    job.assert_converges(&redis);
    assert_eq!(job.read_history(Table::SortedSets).len(), 20_002);
}

#[test]
fn large_members_are_read_in_small_pages() {
    const MEMBER_COUNT: u64 = 60;
    for (data_type, add_command, read_command) in [
        ("list", "RPUSH big", "lrange"),
        ("set", "SADD big", "sscan"),
        ("zset", "ZADD big 1", "zscan"),
        ("stream", "XADD big * field", "xrange"),
    ] {
        let redis = Redis::start();
        let commands: Vec<_> =
            (0..MEMBER_COUNT).map(|index| format!("{add_command} {}{index}", "x".repeat(200_000))).collect();
        redis.run_commands(&commands);
        let job = Job::new_batch(&redis, &[]).with_table_config(json!({ "keys": "big", "data_type": data_type }));

        assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("big").sent_count, MEMBER_COUNT);

        // Valkey returns a whole bucket of seven members, even if COUNT is lower.
        let call_count = redis.get_call_count(read_command);
        assert!(call_count > MEMBER_COUNT / 15, "{call_count} calls of {read_command}");
    }
}

#[test]
fn a_list_of_large_elements_among_small_lists_is_also_read_in_pages() {
    let redis = start_populated_redis(&[Table::Lists], 3_000);
    let element = format!("1{}", " ".repeat(20_000));
    for _ in 0..300 {
        redis.run_args(&["RPUSH", "list:big", &element]);
    }

    let outcome = Job::new_batch(&redis, &[Table::Lists]).run(&[]);

    assert_eq!(outcome.assert_exit_code(0).get_summary("list").sent_count, 9_300);
    assert!(redis.get_call_count("exec") > 10, "{} pages", redis.get_call_count("exec"));
}

#[test]
fn a_hot_key_is_read_far_less_often_than_it_is_written() {
    const WRITE_COUNT: u64 = 30_000;
    let redis = start_populated_redis(&[Table::Strings], 10);
    let job = Job::new_streaming(&redis, &[Table::Strings]);
    let _process = job.start_until_caught_up();

    for _ in 0..WRITE_COUNT {
        redis.run_command("INCR string:hot");
    }

    let read_count = redis.get_call_count("get") + redis.get_call_count("mget");
    assert!(read_count < WRITE_COUNT / 5, "{read_count} reads");
    job.assert_converges(&redis);
}

#[test]
fn while_kafka_is_blocked_the_feed_is_drained_but_values_are_not_read() {
    const KEY_COUNT: u64 = 5_000;
    const VALUE_BYTES: u64 = 50_000;
    let redis = start_populated_redis(&[Table::Strings], 10);
    let job = Job::new_streaming(&redis, &[Table::Strings])
        .with_table_config(json!({ "keys": "blob:*", "data_type": "string" }));
    let proxy = Proxy::for_kafka(&job.kafka);
    let _process = job.clone().with_kafka_proxy(&proxy).start_until_caught_up();
    let value = "x".repeat(VALUE_BYTES as usize);

    proxy.pause_traffic();
    redis.run_command(&format!("SET template {value}"));
    redis.run_commands(&(0..KEY_COUNT).map(|index| format!("COPY template blob:{index}")).collect::<Vec<_>>());
    let get_read_count = || redis.get_info_counter("keyspace_hits");
    wait_until("the job stops reading", || {
        let previous_count = get_read_count();
        !poll_until(Duration::from_secs(2), || get_read_count() > previous_count)
    });
    redis.populate_table(Table::Strings, 20_000);

    let bytes_read = redis.get_info_counter("total_net_output_bytes");
    assert!(bytes_read < KEY_COUNT * VALUE_BYTES / 2, "{bytes_read} bytes were read while Kafka was blocked");
    wait_until("the feed's output buffer is empty", || {
        redis.query::<String>("CLIENT LIST TYPE pubsub").contains(" omem=0 ")
    });
    redis.run_commands(&(0..KEY_COUNT).map(|index| format!("DEL blob:{index}")).collect::<Vec<_>>());
    proxy.resume_traffic();
    job.assert_converges(&redis);
}
