//! The Redis sink.

use std::collections::BTreeMap;

use super::{JobFile, collect_sorted, start_redis_with_commands};
use crate::support::{
    CertificateAuthority, Deployment, LOOPBACK_HOSTS, Outcome, Proxy, Redis, RedisCluster, Table, TlsRedis,
};

const ANN_ROW: &str = r#"{"id":1,"name":"Ann","tags":["a"]}"#;
const BO_ROW: &str = r#"{"id":2,"name":"Bo","tags":null}"#;
const PEOPLE_SOURCE: &str =
    r#"keys = people, data_type = list, schema { fields { id = int, name = string, tags = "array<string>" } }"#;
const NUMBERS_SOURCE: &str = r#"keys = "string:*", data_type = string, schema { fields { n = int } }"#;

fn start_redis_with_people() -> Redis {
    start_redis_with_commands(&[&format!("RPUSH people {ANN_ROW} {BO_ROW}")])
}

fn run_copy_job(source_redis: &Redis, source_options: &str, target_redis: &Redis, sink_options: &str) -> Outcome {
    let sink_options = format!("url = \"redis://{}\"\n{sink_options}", target_redis.get_address());
    let job =
        JobFile::new(&format!("source {{ Redis {{ {source_options} }} }}\nsink {{ Redis {{ {sink_options} }} }}"));
    job.run_on(source_redis, &["source"], &[])
}

/// Returns the fields of the hash at `key` as `name=value`, sorted by name.
fn read_hash(redis: &Redis, key: &str) -> Vec<String> {
    let fields: BTreeMap<String, String> = redis.query(&format!("HGETALL {key}"));
    fields.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

#[test]
fn each_data_type_is_written_as_seatunnel_writes_it() {
    let source_redis = start_redis_with_people();
    let target_redis = start_redis_with_commands(&["HSET Bo tags stale other kept"]);
    for sink_options in ["key = id, data_type = key", "key = last, data_type = string", "key = name, data_type = hash"]
    {
        run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, sink_options).assert_exit_code(0);
    }
    for data_type in ["list", "set", "zset"] {
        let sink_options = format!("key = {data_type}, data_type = {data_type}");
        run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, &sink_options).assert_exit_code(0);
    }

    assert_eq!(target_redis.query::<Vec<String>>("MGET 1 2 last"), [ANN_ROW, BO_ROW, BO_ROW]);
    assert_eq!(target_redis.query::<Vec<String>>("LRANGE list 0 -1"), [BO_ROW, ANN_ROW]);
    assert_eq!(collect_sorted(target_redis.query::<Vec<String>>("SMEMBERS set")), [ANN_ROW, BO_ROW]);
    assert_eq!(target_redis.query::<Vec<String>>("ZRANGE zset 0 -1 WITHSCORES"), [ANN_ROW, "1", BO_ROW, "1"]);
    assert_eq!(read_hash(&target_redis, "Ann"), ["id=1", "name=Ann", r#"tags=["a"]"#]);
    assert_eq!(read_hash(&target_redis, "Bo"), ["id=2", "name=Bo", "other=kept"]);
    let keys: Vec<String> = target_redis.query("KEYS *");
    let max_ttl = keys.iter().map(|key| target_redis.query::<i64>(&format!("TTL {key}"))).max();
    assert_eq!(max_ttl, Some(-1));
}

#[test]
fn custom_keys_value_fields_hash_fields_and_the_text_format_determine_the_output() {
    let source_redis = start_redis_with_people();
    let target_redis = Redis::start();
    for sink_options in [
        r#"key = "a:{id}:${name}", support_custom_key = true, data_type = string, value_field = name"#,
        r#"key = "b:{id}", data_type = string, value_field = literal"#,
        "key = names, data_type = hash, hash_key_field = id, hash_value_field = name",
        "key = rows, data_type = hash, hash_key_field = name",
        r#"key = text, data_type = list, format = text, field_delimiter = "|""#,
        "key = elsewhere, data_type = set, db_num = 5",
    ] {
        run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, sink_options).assert_exit_code(0);
    }

    assert_eq!(target_redis.query::<Vec<String>>("MGET a:1:Ann a:2:Bo b:{id}"), ["Ann", "Bo", "literal"]);
    assert_eq!(read_hash(&target_redis, "names"), ["1=Ann", "2=Bo"]);
    assert_eq!(read_hash(&target_redis, "rows"), [format!("Ann={ANN_ROW}"), format!("Bo={BO_ROW}")]);
    assert_eq!(target_redis.query::<Vec<String>>("LRANGE text 0 -1"), ["2|Bo|", "1|Ann|a"]);
    assert!(target_redis.get_info_field("db5").unwrap().starts_with("keys=1,"));
}

#[test]
fn expire_is_set_on_keys_of_every_type() {
    let source_redis = start_redis_with_people();
    let target_redis = Redis::start();
    for data_type in ["string", "list", "set", "zset", "hash"] {
        let sink_options =
            format!("key = \"{data_type}:{{id}}\", support_custom_key = true, data_type = {data_type}, expire = 5000");

        run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, &sink_options).assert_exit_code(0);

        for id in [1, 2] {
            let ttl_seconds: i64 = target_redis.query(&format!("TTL {data_type}:{id}"));
            assert!((4_000..=5_000).contains(&ttl_seconds), "{data_type}");
        }
    }
}

#[test]
fn a_key_of_another_type_fails_the_run_and_gets_no_expiry() {
    let source_redis = start_redis_with_people();
    let target_redis = start_redis_with_commands(&["SET Ann precious"]);

    run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, "key = name, data_type = list, expire = 5000")
        .assert_exit_code(1)
        .assert_stderr_contains("WRONGTYPE")
        .assert_stderr_contains("Ann");

    assert_eq!(target_redis.query::<i64>("TTL Ann"), -1);
    assert!(target_redis.query::<i64>("TTL Bo") > 0);
}

#[test]
fn a_server_at_maxmemory_or_a_user_without_write_permission_fails_the_run() {
    let source_redis = start_redis_with_people();
    let target_redis = start_redis_with_commands(&["ACL SETUSER reader on >open ~* +@read +@connection"]);

    run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, "key = id, data_type = key, user = reader, auth = open")
        .assert_exit_code(1)
        .assert_stderr_contains("NOPERM");
    target_redis.run_command("CONFIG SET maxmemory 1");
    run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, "key = id, data_type = key")
        .assert_exit_code(1)
        .assert_stderr_contains("OOM");
}

#[test]
fn a_user_with_only_write_permission_writes_to_a_target_over_tls() {
    let source_redis = start_redis_with_people();
    let authority = CertificateAuthority::new();
    let target_redis = TlsRedis::start(&authority, LOOPBACK_HOSTS, &[]);
    target_redis.redis.run_command("ACL SETUSER writer on >open ~* +@write");
    let sink_options = format!(
        "port = {}, tls.ca_file = {:?}, user = writer, auth = open, key = id, data_type = key",
        target_redis.port.number, authority.ca_file
    );

    run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis.redis, &sink_options).assert_exit_code(0);

    assert_eq!(target_redis.redis.query::<Vec<String>>("MGET 1 2"), [ANN_ROW, BO_ROW]);
}

#[test]
fn a_cluster_receives_each_row_once_on_the_correct_node_during_a_slot_migration() {
    let source_redis = Redis::start();
    let target_redis = RedisCluster::start(0);
    source_redis.populate_table(Table::Strings, 300);
    // The first shard owns the slot of the hash tag `{b}`.
    target_redis.run_commands(&["SET {b}:moved 1", "SET {b}:left 1"].map(String::from));
    target_redis.start_slot_migration(target_redis.get_primary(0).query("CLUSTER KEYSLOT b"), 1, 0, 1);

    for key in ["spread:${n}", "${tag}:${n}"] {
        let source_options = r#"keys = "string:*", data_type = string, single_field_name = n
            schema.columns = [{ name = n, type = int }, { name = tag, type = string, defaultValue = "{b}" }]"#;
        let sink_options = format!("key = {key:?}, support_custom_key = true, data_type = list, expire = 5000");
        run_copy_job(&source_redis, source_options, target_redis.get_primary(2), &sink_options).assert_exit_code(0);
    }

    let sum_over_nodes =
        |get_count: fn(&Redis) -> u64| target_redis.get_nodes().into_iter().map(get_count).sum::<u64>();
    // The format is `keys=<count>,expires=<count>,...`.
    let count_expiring_keys =
        |node: &Redis| node.get_info_field("db0").unwrap().split(['=', ',']).nth(3).unwrap().parse().unwrap();
    assert_eq!(sum_over_nodes(|node| node.query("DBSIZE")), 602);
    assert_eq!(sum_over_nodes(count_expiring_keys), 600);
    assert_eq!(sum_over_nodes(|node| node.get_call_count("lpush")), 600);
    assert!(target_redis.get_primary(1).get_call_count("asking") >= 300);
}

#[test]
fn a_write_whose_reply_is_lost_is_retried_unless_that_could_duplicate_a_push() {
    let source_redis = start_redis_with_people();
    let target_redis = Redis::with_proxy(&[]);

    target_redis.proxy().drop_reply_to(|request| memchr::memmem::find(request, b"SADD").is_some());
    run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, "key = set, data_type = set").assert_exit_code(0);
    target_redis.proxy().drop_reply_to(|request| memchr::memmem::find(request, b"LPUSH").is_some());
    run_copy_job(&source_redis, PEOPLE_SOURCE, &target_redis, "key = list, data_type = list")
        .assert_exit_code(1)
        .assert_stderr_contains("may have been pushed");

    assert_eq!(target_redis.proxy().get_dropped_reply_count(), 2);
    assert_eq!([target_redis.query::<u64>("SCARD set"), target_redis.query("LLEN list")], [2, 2]);
}

#[test]
fn a_job_that_would_read_its_own_output_is_rejected_before_it_writes() {
    let redis = start_redis_with_commands(&["SET string:1 1"]);
    let sink_options = r#"key = "string:copy:{n}", support_custom_key = true, data_type = string"#;

    run_copy_job(&redis, NUMBERS_SOURCE, &redis, sink_options)
        .assert_exit_code(2)
        .assert_stderr_contains("its own output");
    assert_eq!(redis.query::<u64>("DBSIZE"), 1);

    run_copy_job(&redis, NUMBERS_SOURCE, &redis, &format!("{sink_options}, db_num = 1")).assert_exit_code(0);
}

#[test]
fn the_source_database_is_detected_as_the_target_under_another_address() {
    let redis = start_redis_with_commands(&["SET string:1 1"]);
    let proxy = Proxy::for_port(redis.get_port());
    let sink_options = format!(r#"url = "redis://{}", key = "string:copy", data_type = string"#, proxy.get_addresses());
    let job =
        JobFile::new(&format!("source {{ Redis {{ {NUMBERS_SOURCE} }} }}\nsink {{ Redis {{ {sink_options} }} }}"));

    job.run_on(&redis, &["source"], &[]).assert_exit_code(1).assert_stderr_contains("its own output");
    assert_eq!(redis.query::<u64>("DBSIZE"), 1);
}
