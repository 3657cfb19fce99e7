//! The `check` command.

use serde_json::json;

use crate::security::broker::{Acl, Operation, Resource, SecuredBroker};
use crate::security::kafka::with_limited_user;
use crate::support::{
    CertificateAuthority, Deployment, Job, KEYSPACE_EVENT_ARGS, KafkaClient, LOOPBACK_HOSTS, Redis, RedisCluster,
    ReservedPort, SchemaRegistry, Table, TlsRedis,
};

fn with_acl_user(job: Job, redis: &dyn Deployment, rules: &str) -> Job {
    for node in redis.get_nodes() {
        node.run_command(&format!("ACL SETUSER ferry reset on >secret {rules}"));
    }
    job.with_source_option("user", "ferry").with_source_option("auth", "secret")
}

#[test]
fn a_valid_job_passes_and_nothing_is_created() {
    let redis = Redis::start();
    for table in Table::ALL {
        redis.populate_table(table, 10);
    }
    let job = Job::new_streaming(&redis, &Table::ALL);
    let initial_write_count = redis.get_info_counter("rdb_changes_since_last_save");
    job.check(0)
        .assert_clean()
        .assert_contains("ok change feed", "tracking")
        .assert_contains("ok memory", "for 150 rows");
    assert_eq!(
        job.kafka.get_partition_count(&job.get_state_topic()) + job.kafka.get_partition_count(&job.get_topic("set")),
        0
    );
    assert_eq!(redis.get_info_counter("rdb_changes_since_last_save"), initial_write_count);

    let process = job.start_until_caught_up();
    job.check(0).assert_clean().assert_contains("ok state", "is compatible with the job");
    redis.run_command("SET string:1 77");
    job.assert_converges(&redis);
    assert!(!process.stop().assert_exit_code(0).stderr.contains("WARN"));
}

#[test]
fn every_unreachable_server_is_listed() {
    let redis = Redis::start();
    let kafka_port = ReservedPort::reserve();
    let registry_port = ReservedPort::reserve();
    redis.kill();
    let job = Job::new_batch(&redis, &[Table::Strings])
        .with_kafka(&KafkaClient::new(&kafka_port.get_address()))
        .with_sink_option("format", "avro");
    let job = job.with_sink_option("schema.registry.url", format!("http://{}", registry_port.get_address()));
    job.check(1)
        .assert_contains("problem redis", &redis.get_address())
        .assert_contains("problem kafka", &kafka_port.get_address())
        .assert_contains("problem registry", &registry_port.get_address());
    assert_eq!(
        job.get_requirements()["topics"][1],
        json!({ "name": job.get_state_topic(), "compacted": true, "cleanup_config": "cleanup.policy=compact", "partitions": 1 })
    );

    let misspelled_job = job.with_source_option("prot", 1).with_sink_option("fromat", "json");
    misspelled_job.check(2).assert_contains("problem job", "prot").assert_contains("problem job", "fromat");
    misspelled_job
        .spawn_command("check", &["--offline"])
        .wait_for_exit()
        .assert_exit_code(2)
        .assert_stderr_contains("prot")
        .assert_stderr_contains("fromat");
}

#[test]
fn missing_redis_permissions_are_listed_together() {
    let redis = Redis::start();
    let job = Job::new_streaming(&redis, &[Table::Strings, Table::Sets, Table::Lists, Table::Streams]);
    let job = with_acl_user(job, &redis, "~string:* ~set:* ~list:1 ~stream:* +@read -sscan -xrange");
    job.check(1)
        .assert_contains("problem permissions", "allow +sscan +xrange")
        .assert_contains("problem permissions", "allow ~list:*")
        .assert_contains("warning permissions", "+multi +exec")
        .assert_contains("warning redis", "INFO is denied")
        .assert_contains("warning change feed", "poll");
    job.with_source_option("auth", "wrong").check(1).assert_contains("problem redis", "wrong user or password");
}

#[test]
fn the_listed_redis_acl_is_sufficient_for_every_table_type_and_feed() {
    let cluster = RedisCluster::with_args(0, &KEYSPACE_EVENT_ARGS);
    for table in Table::ALL {
        cluster.populate_table(table, 10);
    }
    cluster.run_commands(&[format!("RPUSH list:long {}", "1 ".repeat(3000))]);
    for feed in ["tracking", "notifications"] {
        let job = Job::new_streaming(&cluster, &Table::ALL).with_feed(feed);
        let job = with_acl_user(job.clone(), &cluster, job.get_requirements()["redis_acl"].as_str().unwrap());
        job.check(0).assert_clean().assert_contains("ok redis", "cluster").assert_contains("ok change feed", feed);
        let _process = job.start_until_caught_up();
        cluster.try_write("INCR string:1").unwrap();
        job.assert_converges(&cluster);
    }
}

#[test]
fn retention_bad_rows_and_empty_tables_are_reported() {
    let redis = Redis::start();
    redis.run_commands(&["SET string:1 1", "SET string:2 two", "SET set:1 1"].map(String::from));
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Sets, Table::Lists]);
    job.kafka.create_topic(&job.get_topic("string"), 1, &[("retention.ms", "60000")]);
    let dead_letter_job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead"));
    dead_letter_job
        .check(0)
        .assert_contains("warning topics", "retention.ms=60000")
        .assert_contains("warning rows", r#"key "string:2", column "n""#)
        .assert_contains("warning rows", "`data_type`")
        .assert_contains("warning rows", r#"no key matches "list:*""#);

    job.kafka.create_topic(&job.get_state_topic(), 1, &[]);
    job.with_sink_option("partition", 3)
        .with_sink_option("topic.replication_factor", 3)
        .check(1)
        .assert_contains("problem rows", "1 of 2 sampled rows would stop the job")
        .assert_contains("problem topics", "would expire the job's state")
        .assert_contains("problem topics", "`partition` is 3")
        .assert_contains("problem topics", "replication factor");
}

#[test]
fn edits_that_are_incompatible_with_the_state_or_the_registry_are_reported() {
    let redis = Redis::start();
    let registry = SchemaRegistry::start();
    redis.populate_table(Table::Strings, 20);
    let job = Job::new_incremental(&redis, &[Table::Strings]).with_sink_option("format", "avro");
    let job = job.with_sink_option("schema.registry.url", registry.get_url());
    job.check(0).assert_clean().assert_contains("ok registry", "accepts the schemas");
    assert_eq!(registry.get_json("/subjects"), json!([]));
    job.run(&[]).assert_exit_code(0);

    job.clone()
        .with_source_option("splits", 2)
        .check(0)
        .assert_contains("ok state", "run will send 0 rows and delete 0");
    let build_schema = |column_type| json!({ "table": "string", "fields": { "n": column_type } });
    let with_pattern =
        |pattern| job.clone().with_table_option("schema", build_schema("bigint")).with_table_option("keys", pattern);
    with_pattern("string:1*").check(1).assert_contains("problem state", "no longer matches the key");
    with_pattern("str*").check(0).assert_clean();

    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let config_request = agent.put(registry.get_url() + "/config").content_type("application/json");
    config_request.send(r#"{"compatibility":"BACKWARD"}"#).unwrap();
    job.with_table_option("schema", build_schema("string"))
        .check(1)
        .assert_contains("problem registry", "incompatible");
}

#[test]
fn the_ledger_size_estimate_is_within_a_factor_of_one_and_a_half() {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 100_000);
    redis.populate_table(Table::Sets, 30_000);
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Sets]);
    let findings = job.check(0).text;
    let (_, remainder) = findings.split_once("take about ").unwrap();
    let estimated_mib: f64 = remainder.split(" MiB").next().unwrap().parse().unwrap();
    job.run(&[]).assert_exit_code(0);
    let status = job.spawn_command("status", &["--json"]).wait_for_exit().assert_exit_code(0).parse_json();
    let actual_mib = status["pipelines"][0]["splits"][0]["ledger_bytes"].as_f64().unwrap() / f64::from(1 << 20);
    assert!(
        (0.67..1.5).contains(&(estimated_mib / actual_mib)),
        "estimated {estimated_mib} MiB, measured {actual_mib} MiB"
    );
}

#[test]
fn over_tls_missing_kafka_acls_are_listed_and_those_from_the_offline_check_are_sufficient() {
    let broker = SecuredBroker::get_shared();
    let authority = CertificateAuthority::new();
    let redis = TlsRedis::start(&authority, LOOPBACK_HOSTS, &[]);
    redis.populate_table(Table::Strings, 10);
    let job = with_limited_user(Job::new_streaming(&redis, &[Table::Strings]));
    job.kafka.create_topic(&job.get_topic("string"), 1, &[("cleanup.policy", "compact")]);
    broker.grant_acls(&[Acl::new(Resource::Topic, job.get_topic("string"), Operation::Read)]);
    job.check(1)
        .assert_contains("problem topics", "allow Write on it")
        .assert_contains("warning topics", "allow DescribeConfigs on it")
        .assert_contains("problem topics", &job.get_state_topic())
        .assert_contains("problem group", "allow Read on the group");

    broker.grant_required_acls(&job);
    job.check(0).assert_clean();
    let _process = job.start_until_caught_up();
    job.spawn_command("verify", &[]).wait_for_exit().assert_exit_code(0);
    let status = job.spawn_command("status", &["--json"]).wait_for_exit().assert_exit_code(0).parse_json();
    assert_eq!(status["pipelines"][0]["instances"], 1);
}
