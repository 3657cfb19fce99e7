//! The `discover` command. The tests run the job that it prints, without modification.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    CertificateAuthority, Deployment, KafkaClient, Keyferry, LOOPBACK_HOSTS, Outcome, Redis, RedisCluster, Table,
    TlsRedis,
};

fn run_with_password(args: &[&str], password: &str) -> Outcome {
    let mut command = Keyferry::build_command(args);
    command.env("REDIS_PASSWORD", password);
    Keyferry::spawn(command).wait_for_exit()
}

pub fn discover_job(redis: &Redis, args: &[&str]) -> String {
    let url = format!("redis://{}", redis.get_address());
    run_with_password(&[&["discover", &url], args].concat(), "").assert_exit_code(0).stdout.clone()
}

/// Writes `job_config` to a file, runs `keyferry COMMAND FILE`, and returns stdout.
fn run_job_command(command: &str, job_config: &str, password: &str) -> String {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("job.conf");
    std::fs::write(&file, job_config).unwrap();
    run_with_password(&[command, file.to_str().unwrap()], password).assert_exit_code(0).stdout.clone()
}

/// Runs a console job, and returns the sorted rows of each table.
pub fn collect_rows(job_config: &str, password: &str) -> BTreeMap<String, Vec<Value>> {
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for line in run_job_command("run", job_config, password).lines() {
        let line: Value = line.parse().unwrap();
        tables.entry(line["table"].as_str().unwrap().to_owned()).or_default().push(line["row"].clone());
    }
    for rows in tables.values_mut() {
        rows.sort_by_key(Value::to_string);
    }
    tables
}

#[test]
fn the_discovered_job_outputs_each_value_once_and_unchanged() {
    let redis = Redis::start();
    for command in [
        "HSET user:1 name Ann code 01234 age 41 joined 2023-04-17 key own",
        "HSET user:2 name Bo code 99 vip true",
        "HSET user:1:prefs theme dark",
        "HSET stock 1001 5 1002 7",
        r#"SET order:a1b2c3d4e5 {"total":"42.50","at":"2024-03-05T07:08:09+01:00","items":[{"sku":"tea"}]}"#,
        r#"SET order:f6e5d4c3b2 {"total":9,"ship":{"a.b":1}}"#,
        r#"MSET note:ann hello note:bob {"a":1} note:cy "quoted" note:dee null hits:2024-03-05 7"#,
        "RPUSH queue:1 [1,2] []",
        "SADD tags:1 red",
        r#"ZADD board 1.5 {"score":"own"}"#,
        "XADD events 1-1 kind click",
    ] {
        redis.run_command(command);
    }
    redis.run_args(&["SET", "note:empty", ""]);
    let job_config = discover_job(&redis, &[]);
    let build_note_row = |name: &str, value: &str| json!({ "key": format!("note:{name}"), "value": value });
    let expected = json!({
        "board": [{ "key": "board", "score": "own", "_score": 1.5 }],
        "events": [{ "key": "events", "entry_id": "1-1", "kind": "click" }],
        "hits": [{ "key": "hits:2024-03-05", "value": 7 }],
        "note": [
            build_note_row("ann", "hello"), build_note_row("bob", "{\"a\":1}"), build_note_row("cy", "\"quoted\""),
            build_note_row("dee", "null"), build_note_row("empty", ""),
        ],
        "order": [
            { "key": "order:a1b2c3d4e5", "total": 42.5, "at": "2024-03-05T06:08:09", "items": [{ "sku": "tea" }], "ship": null },
            { "key": "order:f6e5d4c3b2", "total": 9, "at": null, "items": null, "ship": { "a.b": 1 } },
        ],
        "queue": [{ "key": "queue:1", "value": [1, 2] }, { "key": "queue:1", "value": [] }],
        "stock": [{ "key": "stock", "field": "1001", "value": 5 }, { "key": "stock", "field": "1002", "value": 7 }],
        "tags": [{ "key": "tags:1", "value": "red" }],
        "user": [
            { "_key": "user:1", "age": 41, "code": "01234", "joined": "2023-04-17", "key": "own", "name": "Ann", "vip": null },
            { "_key": "user:2", "age": null, "code": "99", "joined": null, "key": null, "name": "Bo", "vip": true },
        ],
        "user_prefs": [{ "key": "user:1:prefs", "theme": "dark" }],
    });
    assert_eq!(json!(collect_rows(&job_config, "")), expected, "{job_config}");
}

#[test]
fn special_bytes_in_keys_fields_and_values_are_escaped() {
    let redis = Redis::start();
    let commands: [&[&[u8]]; 9] = [
        &[b"SET", b"bin:\xff\x00", b"\xfe\x01"],
        &[b"SET", b"", b"empty key"],
        &[b"SET", b"a*[b]?\\:1", b"glob"],
        &[b"SET", b"${HOME}\"\n:1", b"variable"],
        &[b"SADD", "用户\u{202e}:1".as_bytes(), b"wide"],
        &[b"HSET", b"h:1", b"\x1b[2J", b"1", b"${HOME}", b"2", b"include", b"3", b"a.b", b"4", b"A.B", b"5"],
        &[b"HSET", b"raw:1", b"\xff", b"\xfe"],
        &[b"XADD", b"log", b"1-1", b"entry_id", b"own"],
        &[b"SET", b"a*[b]?\\:2", b"glob"],
    ];
    for command in commands {
        redis.run_args(command);
    }
    let job_config = discover_job(&redis, &[]);
    assert!(!job_config.contains(['\u{1b}', '\u{202e}']), "{job_config}");
    let all_rows: Vec<_> = collect_rows(&job_config, "").into_values().flatten().collect();
    assert!(
        job_config.contains("# Left out: 1 key of the type string"),
        "only `*` matches the empty key:\n{job_config}"
    );
    assert_eq!(all_rows.len(), commands.len() - 1, "{job_config}");
    for expected_row in [
        json!({ "key": "YmluOv8A", "value": "/gE=" }),
        json!({ "key": "raw:1", "field": "/w==", "value": "/g==" }),
        json!({ "key": "h:1", "\u{1b}[2J": 1, "${HOME}": 2, "include": 3, "a.b": 4, "A.B": 5 }),
    ] {
        assert!(all_rows.contains(&expected_row), "{expected_row} is not in {all_rows:?} from\n{job_config}");
    }
}

#[test]
fn a_cluster_is_exported_to_kafka_with_a_topic_for_each_table() {
    let cluster = RedisCluster::start(0);
    let kafka = KafkaClient::get_shared();
    for table in Table::ALL {
        cluster.populate_table(table, 20);
    }
    let job_name = format!("found-{}", fastrand::u32(..));
    let job_config = discover_job(cluster.get_primary(1), &["--kafka", &kafka.bootstrap_servers, "--name", &job_name]);
    run_job_command("run", &job_config, "");
    run_job_command("run", &job_config, "");
    for table in Table::ALL {
        assert_eq!(
            kafka.read_history(&format!("{job_name}.{}", table.get_name())).len(),
            table.read_expected_rows(&cluster).len(),
            "{job_config}"
        );
    }
}

#[test]
fn a_read_only_user_can_sample_and_little_data_is_read_from_many_keys_or_large_ones() {
    let redis = Redis::start();
    redis.run_command("ACL SETUSER reader on >hunter2 ~* +@read +@connection +select");
    redis.populate_table(Table::Hashes, 120_000);
    let large_value = "x".repeat(20 << 20);
    redis.run_args(&["SET", "big:1", &large_value]);
    redis.run_args(&["HSET", "wide:1", "name", "a", "blob", &large_value]);
    redis.run_args(&["RPUSH", "long:1", &large_value]);
    redis.run_args(&["ZADD", "ranked:1", "1", &large_value]);
    for key in ["big:1", "wide:1", "long:1", "ranked:1"] {
        redis.run_command(&format!("MOVE {key} 1"));
    }
    for (database, pattern) in [(0, Table::Hashes.format_key("*")), (1, "ranked:*".to_owned())] {
        let initial_bytes = redis.get_info_counter("total_net_output_bytes");
        let outcome =
            run_with_password(&["discover", &format!("redis://reader:hunter2@{}/{database}", redis.get_address())], "");
        outcome.assert_exit_code(0).assert_stderr_contains("set REDIS_PASSWORD");
        let sent_bytes = redis.get_info_counter("total_net_output_bytes") - initial_bytes;
        assert!(sent_bytes < 2 << 20, "Redis sent {sent_bytes} bytes");
        assert!(outcome.stdout.contains(&pattern) && !(outcome.stdout + &outcome.stderr).contains("hunter2"));
    }
    assert!(redis.get_call_count("type") < 60_000);
}

#[test]
fn tls_options_and_a_password_variable_are_copied_into_the_job() {
    let authority = CertificateAuthority::new();
    let server =
        TlsRedis::start(&authority, LOOPBACK_HOSTS, &["--tls-auth-clients", "yes", "--requirepass", "hunter2"]);
    server.redis.run_command("SET n:1 7");
    let url = format!("rediss://{}", server.port.get_address());
    let client_files = authority.issue_certificate("client", LOOPBACK_HOSTS);
    let args = [
        "discover",
        &url,
        "--ca-file",
        &authority.ca_file,
        "--cert-file",
        &client_files.cert_file,
        "--key-file",
        &client_files.key_file,
    ];
    run_with_password(&args, "").assert_exit_code(1).assert_stderr_contains("set REDIS_PASSWORD");
    let job_config = run_with_password(&args, "hunter2").assert_exit_code(0).stdout.clone();
    assert!(!job_config.contains("hunter2"), "{job_config}");
    assert_eq!(collect_rows(&job_config, "hunter2")["n"], [json!({ "key": "n:1", "value": 7 })]);
    assert!(run_job_command("preview", &job_config, "hunter2").contains("n:1     7"));
}

#[test]
fn an_empty_redis_and_forbidden_keys_are_reported() {
    let redis = Redis::start();
    let empty_outcome = run_with_password(&["discover", &format!("redis://{}", redis.get_address())], "");
    assert_eq!(empty_outcome.assert_exit_code(1).assert_stderr_contains("has no keys").stdout, "");
    redis.run_command("ACL SETUSER reader on >pw ~mine:* +@read +@connection");
    redis.run_command("MSET mine:1 1 theirs:1 1");
    let restricted_outcome = run_with_password(&["discover", &format!("redis://reader@{}", redis.get_address())], "pw");
    assert!(
        restricted_outcome.assert_exit_code(0).stdout.contains("# Left out: 1 key that this user may not read."),
        "{}",
        restricted_outcome.stdout
    );
    assert_eq!(collect_rows(&restricted_outcome.stdout, "pw").into_keys().collect::<Vec<_>>(), ["mine"]);
}
