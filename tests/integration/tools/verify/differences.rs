//! Missing, extra, stale, repeated and bad rows, for each kind of job and table.

use serde_json::{Value, json};

use super::{
    assert_no_differences, build_record, duplicate_last_record, list_differences, run_verify, start_redis_with_strings,
};
use crate::support::{Deployment, Job, Keyferry, Redis, RedisCluster, SchemaRegistry, Table};

#[test]
fn differences_are_reported_for_every_table_type_of_a_cluster_with_splits() {
    let cluster = RedisCluster::start(0);
    for table in Table::ALL {
        cluster.populate_table(table, 30);
    }
    let job = Job::new_incremental(&cluster, &Table::ALL)
        .with_source_option("splits", 2)
        .with_sink_option("topic.partitions", 3);
    job.run(&[]).assert_exit_code(0);
    let report = run_verify(&job).assert_exit_code(0).parse_json();
    let row_counts: Vec<_> = report["tables"].as_array().unwrap().iter().map(|table| table["rows"].clone()).collect();
    assert_eq!(row_counts, [30, 30, 90, 90, 90, 90, 30]);

    let changes = [
        "SET string:\u{1b}[2J 1",
        "DEL string:1",
        "HSET hash:1 n 77",
        "HSET hash:2 undeclared y",
        "HDEL entries:1 2",
        "RPUSH list:1 2",
        "SREM set:1 0",
        "ZADD zset:1 77 1",
        "XTRIM stream:1 MAXLEN 0",
        "XADD stream:2 99999999999999-0 n 1",
    ];
    for change in changes {
        cluster.try_write(change).unwrap();
    }
    let expected_differences = [
        r#"missing "string:\u{1b}[2J""#,
        r#"extra "string:1""#,
        r#"stale "hash:1""#,
        r#"extra "entries:1", member "2""#,
        r#"missing "list:1", member "2""#,
        r#"extra "set:1", member "0""#,
        r#"stale "zset:1", member "1""#,
        r#"missing "stream:2", member "99999999999999-0""#,
    ];
    assert_eq!(list_differences(&job, 1), expected_differences);
    let text_output = job.spawn_command("verify", &[]).wait_for_exit().stdout;
    assert!(
        text_output.contains("Redis may have changed since the last run")
            && text_output.contains("run `keyferry repair`")
            && !text_output.contains('\u{1b}'),
        "{text_output}"
    );

    job.run(&[]).assert_exit_code(0);
    assert_no_differences(&job);
}

#[test]
fn a_duplicate_is_reported_but_a_resend_after_full_or_reset_is_not() {
    let redis = start_redis_with_strings(20);
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    job.run(&[]).assert_exit_code(0);
    job.run(&["--full"]).assert_exit_code(0);
    assert_no_differences(&job);
    job.spawn_command("reset", &["--yes"]).wait_for_exit().assert_exit_code(0);
    job.run(&[]).assert_exit_code(0);
    assert_no_differences(&job);

    duplicate_last_record(&job, Table::Strings, "string:7");
    assert_eq!(list_differences(&job, 1), [r#"repeated "string:7""#]);
}

#[test]
fn a_full_batch_is_verified_against_its_last_run_only() {
    let redis = start_redis_with_strings(20);
    let job = Job::new_batch(&redis, &[Table::Strings]);
    let initial_report = run_verify(&job).assert_exit_code(1).parse_json();
    assert_eq!(initial_report["tables"][0]["missing"], 20);
    assert_eq!(initial_report["tables"][0]["examples"].as_array().unwrap().len(), 5);
    assert_eq!(
        job.kafka.get_partition_count(&job.get_state_topic()) + job.kafka.get_partition_count(&job.get_topic("string")),
        0
    );

    job.run(&[]).assert_exit_code(0);
    redis.run_command("DEL string:1");
    job.run(&[]).assert_exit_code(0);
    assert_no_differences(&job);

    redis.run_command("DEL string:2");
    duplicate_last_record(&job, Table::Strings, "string:3");
    assert_eq!(list_differences(&job, 1), [r#"extra "string:2""#, r#"repeated "string:3""#]);
}

#[test]
fn concurrent_writes_cause_no_false_positive_and_hide_no_real_difference() {
    let redis = start_redis_with_strings(2000);
    redis.populate_table(Table::Hashes, 10);
    let job = Job::new_streaming(&redis, &[Table::Strings, Table::Sets, Table::Hashes]);
    let process = job.start_until_caught_up();
    std::thread::scope(|scope| {
        let verifier = scope.spawn(|| {
            for _ in 0..3 {
                assert_no_differences(&job);
            }
            job.kafka.produce_records(&job.get_topic("hash"), &[build_record("hash:7", r#"{"n":-1}"#)]);
            assert_eq!(list_differences(&job, 1), [r#"stale "hash:7""#]);
        });
        let mut rng = fastrand::Rng::with_seed(7);
        while !verifier.is_finished() {
            let hot_id = rng.u8(..5);
            let cold_id = rng.u16(10..3000);
            let choice = rng.u8(..2);
            redis.run_commands(&[
                format!("SET string:{hot_id} {choice}"),
                format!("{} set:hot {hot_id}", ["SADD", "SREM"][usize::from(choice)]),
                format!("{} string:{cold_id}", ["DEL", "INCR"][usize::from(choice)]),
            ]);
        }
    });
    assert!(!process.stop().assert_exit_code(0).stderr.contains("WARN"));
}

#[test]
fn verify_waits_for_the_next_pass_of_a_polling_job() {
    let redis = start_redis_with_strings(20);
    let job = Job::new_streaming(&redis, &[Table::Strings])
        .with_source_option("change_feed", "poll")
        .with_source_option("reconcile.interval", "8s");
    let _process = job.start_until_caught_up();
    redis.run_commands(&["SET string:1 77".to_owned(), "DEL string:2".to_owned()]);
    assert_no_differences(&job);
}

#[test]
fn tables_that_share_a_topic_are_verified_against_their_own_keys() {
    let redis = start_redis_with_strings(10);
    redis.populate_table(Table::Sets, 10);
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Sets]);
    let topic = job.get_topic("all");
    let job = job.with_sink_option("topic", &topic);
    job.run(&[]).assert_exit_code(0);
    job.kafka.produce_records(&topic, &[build_record("another job's", "1")]);
    assert_no_differences(&job);

    redis.run_command("SREM set:1 1");
    let report = run_verify(&job).assert_exit_code(1).parse_json();
    assert_eq!([&report["tables"][0]["extra"], &report["tables"][1]["extra"]], [0, 1]);
}

#[test]
fn tables_without_tombstones_may_have_extra_and_duplicate_rows_but_no_missing_rows() {
    let redis = Redis::start();
    let build_create_command = |id: u8| format!("HSET h:{id} kind k{} n {}", id % 2, id % 3);
    let table = json!({ "keys": "h:*", "data_type": "hash", "hash_key_parse_mode": "all", "deletes": "ignore",
        "schema": { "fields": { "kind": "string", "n": "int" } } });
    let create_job = || Job::new_incremental(&redis, &[]).with_table_config(table.clone());
    let routed_job = create_job();
    let topic = routed_job.get_topic("${kind}");
    let jobs = [
        create_job().with_sink_option("kafka_headers_fields", ["n"]),
        create_job().with_sink_option("partition_key_fields", ["kind"]),
        routed_job.with_sink_option("topic", topic),
        create_job().with_env_option("snapshot", ()).with_sink_option("semantics", "NON"),
    ];
    let run_all_jobs = || {
        for job in &jobs {
            assert!(job.run(&[]).status.success());
        }
    };
    redis.run_commands(&(0..12).map(build_create_command).collect::<Vec<_>>());
    redis.run_command("HSET h:once kind k0 n 50");
    run_all_jobs();
    redis.run_command("DEL h:1 h:once");
    run_all_jobs();
    redis.run_command(&build_create_command(1));
    run_all_jobs();
    for job in &jobs {
        assert_no_differences(job);
    }

    redis.run_command("HSET h:2 n 77");
    let expected_kinds = ["stale", "missing", "stale", "stale"];
    assert_eq!(
        jobs.each_ref().map(|job| list_differences(job, 1)),
        expected_kinds.map(|kind| [format!("{kind} \"h:2\"")])
    );
}

#[test]
fn bad_rows_are_listed_separately_from_differences() {
    let redis = Redis::start();
    let table = json!({ "keys": "s:*", "data_type": "string",
        "schema": { "fields": { "n": "int", "text": "string" } } });
    let job = Job::new_incremental(&redis, &[])
        .with_table_config(table)
        .with_sink_option("topic.config", json!({ "max.message.bytes": 20_000 }));
    let job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead"));
    redis.run_commands(&[1, 2].map(|id| format!(r#"SET s:{id} {{"n":{id}}}"#)));
    job.run(&[]).assert_exit_code(0);
    redis.run_command(r#"SET s:1 {"n":1.5}"#);
    redis.run_command(&format!(r#"SET s:3 {{"text":"{}"}}"#, "x".repeat(30_000)));
    job.run(&[]).assert_exit_code(3);
    assert_eq!(list_differences(&job, 3), [r#"bad "s:1""#, r#"bad "s:3""#]);
}

#[test]
fn framed_avro_is_compared_across_a_change_of_schema() {
    let registry = SchemaRegistry::start();
    let redis = start_redis_with_strings(5);
    redis.populate_table(Table::Lists, 5);
    let job = Job::new_incremental(&redis, &[Table::Strings, Table::Lists]);
    let job = job.with_sink_option("format", "avro").with_sink_option("schema.registry.url", registry.get_url());
    job.run(&[]).assert_exit_code(0);
    // Only the schema ID in each record changes.
    let renamed_column_job = job.with_table_option("schema", json!({ "fields": { "m": "bigint" } }));
    assert_eq!(renamed_column_job.run(&[]).assert_exit_code(0).get_summary("string").sent_count, 5);
    drop(registry);
    assert_no_differences(&renamed_column_job);

    redis.run_command("LSET list:1 0 9");
    assert_eq!(
        list_differences(&renamed_column_job, 1),
        [r#"missing "list:1", member "9""#, r#"extra "list:1", member "0""#]
    );
}

#[test]
fn every_kafka_pipeline_of_a_job_with_several_sinks_is_verified_and_reported() {
    let redis = start_redis_with_strings(5);
    let job = Job::new_batch(&redis, &[]);
    let source =
        format!("Redis {{ url = \"redis://{}\", keys = \"string:*\", data_type = string }}", redis.get_address());
    let format_kafka_sink = |name| {
        format!("Kafka {{ bootstrap.servers = {:?}, topic = {:?} }}", job.kafka.bootstrap_servers, job.get_topic(name))
    };
    let sinks = [format_kafka_sink("a"), format_kafka_sink("b"), "Console {}".to_owned()].join("\n");
    let job_config = format!("env {{ job.name = {:?} }}\nsource {{ {source} }}\nsink {{\n{sinks}\n}}", job.name);
    let file = job.write_file("several.conf", &job_config);
    Keyferry::run(&["run", &file]).assert_exit_code(0);

    let get_report = |command| Keyferry::run(&[command, &file, "--json"]).assert_exit_code(0).parse_json();
    let select_fields = |list: &Value, pointer| -> Vec<_> {
        list.as_array().unwrap().iter().map(|item| item.pointer(pointer).cloned()).collect()
    };
    assert_eq!(select_fields(&get_report("verify")["tables"], "/rows"), [Some(json!(5)), Some(json!(5))]);
    assert_eq!(
        select_fields(&get_report("status")["pipelines"], "/splits/0/ledger_rows"),
        [Some(json!(5)), Some(json!(5)), None]
    );
    assert_eq!(get_report("check")["ok"], true);
    Keyferry::run(&["verify", &job.write_file("console.conf", &source)])
        .assert_exit_code(2)
        .assert_stderr_contains("no Kafka sink");
}

#[test]
fn a_duplicate_is_no_difference_after_a_later_run_has_changed_its_row() {
    let redis = start_redis_with_strings(5);
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    job.run(&[]).assert_exit_code(0);
    duplicate_last_record(&job, Table::Strings, "string:1");
    assert_eq!(list_differences(&job, 1), [r#"repeated "string:1""#]);

    redis.run_command("SET string:1 77");
    job.run(&[]).assert_exit_code(0);
    assert_no_differences(&job);
}

#[test]
fn a_record_with_another_header_name_is_stale() {
    let redis = Redis::start();
    redis.run_command(r#"SET s:1 {"a":1,"b":1,"n":2}"#);
    let create_job = |job: Job, header_name: &str| {
        let table = json!({ "keys": "s:*", "data_type": "string",
            "schema": { "fields": { header_name: "int", "n": "int" } } });
        job.with_tables(&[]).with_table_config(table).with_sink_option("kafka_headers_fields", [header_name])
    };
    let job = create_job(Job::new_incremental(&redis, &[]), "a");
    job.run(&[]).assert_exit_code(0);
    assert_no_differences(&job);
    assert_eq!(list_differences(&create_job(job, "b"), 1), [r#"stale "s:1""#]);
}
