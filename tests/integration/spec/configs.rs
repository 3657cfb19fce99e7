//! Runs the unmodified job files in `configs/` on the data in `scripts/shop.redis`.

use std::fs;

use apache_avro::types::Value as Avro;

use super::{collect_sorted, describe_records, extract_rows, registry};
use crate::support::{Deployment, KafkaClient, KafkaCluster, Keyferry, Redis, RedisCluster};

const CONFIGS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/configs");

/// Splits a command line as `redis-cli` does. Escape sequences are not supported.
fn split_command_line(mut line: &str) -> Vec<&str> {
    let mut args = Vec::new();
    while let Some(first_char) = line.chars().next() {
        let mut terminator = ' ';
        if matches!(first_char, '\'' | '"') {
            terminator = first_char;
            line = &line[1..];
        }
        let (arg, remainder) = line.split_once(terminator).unwrap_or((line, ""));
        args.push(arg);
        line = remainder.trim_start();
    }
    args
}

fn parse_shop_commands() -> impl Iterator<Item = Vec<&'static str>> {
    include_str!("../../../scripts/shop.redis").lines().map(split_command_line)
}

fn start_job(file_name: &str, redis: &Redis, kafka: &KafkaClient, args: &[&str]) -> Keyferry {
    let mut command = Keyferry::build_command(&["run", &format!("{CONFIGS_DIRECTORY}/{file_name}")]);
    command.args(args).env("REDIS_HOST", "127.0.0.1").env("REDIS_PORT", redis.get_port().to_string());
    command
        .env("KAFKA_SERVERS", &kafka.bootstrap_servers)
        .env("REGISTRY_URL", registry::get_shared_registry().get_url());
    command.env_remove("REDIS_PASSWORD").env_remove("METRICS_LISTEN");
    Keyferry::spawn(command)
}

fn check_console_job(file_name: &str, redis: &Redis, kafka: &KafkaClient) {
    assert_eq!(
        extract_rows(&start_job(file_name, redis, kafka, &[]).wait_for_exit()),
        [
            r#"{"key":"order:1001","id":1001,"status":"shipped","total":42.5,"placed_at":"2024-03-05T07:08:09"}"#,
            r#"{"key":"order:1002","id":1002,"status":"paid","total":27.9,"placed_at":"2024-03-05T08:40:00"}"#,
            r#"{"key":"order:1003","id":1003,"status":"new","total":9,"placed_at":"2024-03-06T08:00:00"}"#,
        ]
    );
}

fn assert_users_sent(kafka: &KafkaClient, topic: &str) {
    let users = describe_records(&kafka.read_history(topic));
    assert_eq!(users.len(), 4);
    assert_eq!(
        users[1],
        r#"user:2={"id":2,"name":"Björn Lund","city":"Malmö","joined":"2023-11-02","newsletter":false}"#
    );
}

fn check_batch_job(file_name: &str, redis: &Redis, kafka: &KafkaClient) {
    for _ in 0..2 {
        start_job(file_name, redis, kafka, &[]).wait_for_exit().assert_exit_code(0);
    }
    assert_users_sent(kafka, "shop.user");
    assert_eq!(
        ["order", "cart", "bestsellers"].map(|table| kafka.read_history(&format!("shop.{table}")).len()),
        [3; 3]
    );
}

fn check_streaming_job(file_name: &str, redis: &Redis, kafka: &KafkaClient) {
    let process = start_job(file_name, redis, kafka, &[]);
    process.wait_for_log("caught up");
    redis.run_command("SET order:1004 {");
    process.wait_until("the invalid order is dead-lettered", || {
        kafka.read_visible_records("shop-avro.dead-letters").len() == 1
    });
    process.stop().assert_exit_code(0);

    let read_ids = |topic: &str| {
        let mut ids = Vec::new();
        for record in kafka.read_history(topic) {
            match registry::get_shared_registry().decode_record(&record.value.unwrap()) {
                Avro::Record(fields) if let (_, Avro::Long(id)) = fields[0] => ids.push(id),
                value => panic!("the first field is not a long: {value:?}"),
            }
        }
        collect_sorted(ids)
    };
    assert_eq!(read_ids("shop-avro.order"), [1001, 1002, 1003]);
    assert_eq!(read_ids("shop-avro.user"), [1, 2, 3, 4]);
}

fn check_cluster_job(file_name: &str, _: &Redis, kafka: &KafkaClient) {
    let cluster = RedisCluster::start(0);
    for command in parse_shop_commands().filter(|command| command[0] == "HSET") {
        assert!(cluster.get_nodes().iter().any(|node| node.try_send::<()>(redis::Cmd::new().arg(&command)).is_ok()));
    }
    for splits in ["0,1", "2,3"] {
        start_job(file_name, cluster.get_primary(0), kafka, &["--splits", splits]).wait_for_exit().assert_exit_code(0);
    }
    assert_users_sent(kafka, "shop-cluster.user");
}

#[test]
fn every_example_job_runs() {
    // These jobs have fixed topic names, so they cannot use the shared broker.
    let kafka_cluster = KafkaCluster::start_single_broker(&[]);
    for entry in fs::read_dir(CONFIGS_DIRECTORY).unwrap() {
        let file_name = entry.unwrap().file_name().into_string().unwrap();
        let check_job = match file_name.as_str() {
            "cluster.conf" => check_cluster_job,
            "console.conf" => check_console_job,
            "shop.conf" => check_batch_job,
            "shop-stream.conf" => check_streaming_job,
            _ => panic!("no test runs configs/{file_name}"),
        };
        let redis = Redis::start();
        for command in parse_shop_commands() {
            redis.run_args(&command);
        }
        check_job(&file_name, &redis, &kafka_cluster.create_client());
    }
}
