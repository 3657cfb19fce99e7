//! Kafka: TLS, SASL and ACLs.

use serde_json::{Value, json};

use super::broker::{Acl, Operation, PLAIN_PASSWORD, Resource, SCRAM_PASSWORD, SecuredBroker};
use super::{assert_fails_with, run_command_without_leaks, run_without_leaks};
use crate::support::{CertificateAuthority, Deployment, Job, Redis, ReservedPort, Table};

const SECRETS: &[&str] = &[PLAIN_PASSWORD, SCRAM_PASSWORD, "wr0ng", "st0re-s3cret"];
const STRINGS: &[Table] = &[Table::Strings];

fn start_populated_redis() -> Redis {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 20);
    redis
}

/// Connects `job` to `listener` of the secured broker, with `config` as its `kafka.config`.
fn with_listener(listener: &ReservedPort, config: Value, job: Job) -> Job {
    job.with_kafka(&SecuredBroker::get_shared().create_client())
        .with_sink_option("bootstrap.servers", listener.get_address())
        .with_sink_option("kafka.config", config)
}

#[track_caller]
fn assert_delivers(redis: &Redis, listener: &ReservedPort, config: Value) {
    let job = with_listener(listener, config, Job::new_batch(redis, STRINGS));
    run_without_leaks(SECRETS, &job).assert_exit_code(0);
    job.audit_topics(redis).assert_clean();
}

fn build_sasl_config(mechanism: &str, user: &str, password: &str) -> Value {
    json!({
        "security.protocol": "SASL_SSL", "ssl.ca.location": SecuredBroker::get_shared().authority.ca_file,
        "sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password,
    })
}

#[test]
fn plain_and_both_scram_mechanisms_authenticate_with_librdkafka_property_names() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();

    assert_delivers(&redis, &broker.sasl_ssl, build_sasl_config("PLAIN", "plain", PLAIN_PASSWORD));
    assert_delivers(&redis, &broker.sasl_ssl, build_sasl_config("SCRAM-SHA-256", "scram", SCRAM_PASSWORD));
    assert_delivers(&redis, &broker.sasl_ssl, build_sasl_config("SCRAM-SHA-512", "scram", SCRAM_PASSWORD));
}

#[test]
fn plain_and_scram_authenticate_with_java_property_names() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let format_jaas_config = |module: &str, user: &str, password: &str| {
        format!("org.apache.kafka.common.security.{module} required\n username=\"{user}\" password=\"{password}\";")
    };
    let plain_config = json!({
        "security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN",
        "sasl.jaas.config": format_jaas_config("plain.PlainLoginModule", "plain", PLAIN_PASSWORD),
    });
    let scram_config = json!({
        "security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.jaas.config": format_jaas_config("scram.ScramLoginModule", "scram", SCRAM_PASSWORD),
        "ssl.truststore.type": "PEM", "ssl.truststore.location": broker.authority.ca_file,
    });

    assert_delivers(&redis, &broker.sasl_plaintext, plain_config);
    assert_delivers(&redis, &broker.sasl_ssl, scram_config);
}

#[test]
fn a_client_certificate_is_loaded_from_pem_files_or_a_key_store() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let SecuredBroker { authority, ssl, .. } = broker;
    let client_files = authority.issue_certificate("client", "DNS:client");
    authority.run_openssl("pkcs12 -export -in client.pem -inkey client.key -passout pass:st0re-s3cret -out client.p12");
    let build_key_store_config = |password: &str| {
        json!({
            "security.protocol": "SSL", "ssl.truststore.location": authority.ca_file,
            "ssl.keystore.location": authority.get_path("client.p12"), "ssl.keystore.password": password,
        })
    };
    let pem_config = json!({
        "security.protocol": "ssl", "ssl.ca.location": authority.ca_file,
        "ssl.certificate.location": client_files.cert_file, "ssl.key.location": client_files.key_file,
    });

    assert_delivers(&redis, ssl, pem_config);
    assert_delivers(&redis, ssl, build_key_store_config("st0re-s3cret"));
    run_without_leaks(SECRETS, &with_listener(ssl, build_key_store_config("wr0ng"), Job::new_batch(&redis, STRINGS)))
        .assert_exit_code(2)
        .assert_stderr_contains("PKCS#12");
}

#[test]
fn a_wrong_password_is_reported_as_an_authentication_failure_and_not_as_a_timeout() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    for (mechanism, user) in [("PLAIN", "plain"), ("SCRAM-SHA-256", "scram"), ("SCRAM-SHA-512", "nobody")] {
        let job = with_listener(
            &broker.sasl_ssl,
            build_sasl_config(mechanism, user, "wr0ng"),
            Job::new_batch(&redis, STRINGS),
        );
        assert_fails_with(SECRETS, &job, "authentication failed");
    }
}

#[test]
fn a_broker_certificate_from_another_authority_or_for_another_host_is_rejected() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let other_authority = CertificateAuthority::new();
    let mut config = build_sasl_config("PLAIN", "plain", PLAIN_PASSWORD);
    let wrong_host_job = with_listener(&broker.sasl_ssl, config.clone(), Job::new_batch(&redis, STRINGS))
        .with_sink_option("bootstrap.servers", format!("localhost:{}", broker.sasl_ssl.number));
    config["ssl.ca.location"] = json!(other_authority.ca_file);

    assert_fails_with(
        SECRETS,
        &with_listener(&broker.sasl_ssl, config, Job::new_batch(&redis, STRINGS)),
        "certificate",
    );
    assert_fails_with(SECRETS, &wrong_host_job, "certificate");
}

#[test]
fn a_missing_client_certificate_is_reported() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let config = json!({ "security.protocol": "SSL", "ssl.ca.location": broker.authority.ca_file });

    assert_fails_with(SECRETS, &with_listener(&broker.ssl, config, Job::new_batch(&redis, STRINGS)), "certificate");
}

#[test]
fn a_protocol_mismatch_reports_the_protocol_of_the_listener() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    std::thread::scope(|scope| {
        for (listener, protocol) in [(&broker.sasl_plaintext, "SASL"), (&broker.ssl, "SSL")] {
            let job = with_listener(listener, json!({}), Job::new_batch(&redis, STRINGS));
            scope.spawn(move || assert_fails_with(SECRETS, &job, protocol));
        }
    });
}

#[test]
fn every_other_command_authenticates_and_never_prints_a_password() {
    let broker = SecuredBroker::get_shared();
    let redis = Redis::with_args(&["--requirepass", PLAIN_PASSWORD]);
    redis.populate_table(Table::Strings, 20);
    let job = with_listener(
        &broker.sasl_ssl,
        build_sasl_config("SCRAM-SHA-256", "scram", SCRAM_PASSWORD),
        Job::new_incremental(&redis, STRINGS),
    );
    let wrong_password_job =
        job.clone().with_sink_option("kafka.config", build_sasl_config("SCRAM-SHA-256", "scram", "wr0ng"));
    job.run(&[]).assert_exit_code(0);

    run_command_without_leaks(SECRETS, &["preview"], &job).assert_exit_code(0);
    run_command_without_leaks(SECRETS, &["check", "--offline"], &job).assert_exit_code(0);
    for args in [&["check"][..], &["verify"], &["status"], &["repair", "--yes"], &["reset", "--yes"]] {
        run_command_without_leaks(SECRETS, args, &job).assert_exit_code(0);
        let outcome = run_command_without_leaks(SECRETS, args, &wrong_password_job);
        let output = format!("{}{}", outcome.assert_exit_code(1).stdout, outcome.stderr);
        assert!(output.contains("authentication failed"), "{args:?}: {output}");
    }
}

pub fn with_limited_user(job: Job) -> Job {
    with_listener(&SecuredBroker::get_shared().sasl_ssl, build_sasl_config("PLAIN", "limited", PLAIN_PASSWORD), job)
}

/// Returns the minimal ACLs for a batch job. Read and Write each imply Describe.
fn build_batch_acls(job: &Job) -> Vec<Acl> {
    let mut acls = vec![
        Acl::new(Resource::TransactionalId, format!("keyferry.{}.", job.name), Operation::Write),
        Acl::new(Resource::Topic, job.get_state_topic(), Operation::Read),
    ];
    for topic in [job.get_topic("string"), job.get_state_topic()] {
        let operations = [Operation::Create, Operation::Write, Operation::DescribeConfigs];
        acls.extend(operations.map(|operation| Acl::new(Resource::Topic, &topic, operation)));
    }
    acls
}

#[test]
fn a_batch_needs_acls_only_for_its_topics_and_transactional_ids_and_a_streaming_job_also_for_its_group() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let batch_job = with_limited_user(Job::new_incremental(&redis, STRINGS));
    broker.grant_acls(&build_batch_acls(&batch_job));
    run_without_leaks(SECRETS, &batch_job).assert_exit_code(0);
    batch_job.audit_topics(&redis).assert_clean();

    let streaming_job = batch_job.with_env_option("snapshot", ()).with_env_option("job.mode", "STREAMING");
    let group_id = format!("keyferry.{}", streaming_job.name);
    assert_fails_with(SECRETS, &streaming_job, &format!("allow Read on the group {group_id}"));

    broker.grant_acls(&[Acl::new(Resource::Group, group_id, Operation::Read)]);
    let _process = streaming_job.start_until_caught_up();
    redis.run_command("INCR string:1");
    streaming_job.assert_converges(&redis);
}

#[test]
fn a_rebuild_without_read_on_the_data_topic_fails_before_it_writes_and_names_the_permission() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let job = with_limited_user(Job::new_incremental(&redis, STRINGS));
    let topic = job.get_topic("string");
    broker.grant_acls(&build_batch_acls(&job));
    // Neither the first run nor an ordinary restart needs to read the topic.
    for id in 0..2 {
        redis.run_command(&format!("DEL string:{id}"));
        job.run(&[]).assert_exit_code(0);
    }
    let initial_history = job.read_history(Table::Strings);
    job.delete_state_topics();
    redis.run_command("DEL string:2");

    assert_fails_with(SECRETS, &job, &topic);
    job.run_command("repair", &["--yes"]).assert_exit_code(1).assert_stderr_contains("Read");
    let report = job.run_command("check", &[]).assert_exit_code(1).stdout.clone();
    assert!(report.lines().any(|line| line.contains("Read") && line.contains(&topic)), "{report}");
    assert_eq!(job.read_history(Table::Strings), initial_history);

    broker.grant_acls(&[Acl::new(Resource::Topic, topic, Operation::Read)]);
    job.run(&[]).assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn each_missing_acl_fails_the_run_immediately_and_reports_its_resource() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let assert_fails_without = |resource: Resource, get_name: fn(&Job) -> String, operation: Operation| {
        let job = with_limited_user(Job::new_incremental(&redis, STRINGS));
        let mut acls = build_batch_acls(&job);
        acls.retain(|acl| *acl != Acl::new(resource, get_name(&job), operation));
        broker.grant_acls(&acls);
        // A run reads the state topic only if a previous run has written to it.
        if operation == Operation::Read {
            job.clone()
                .with_kafka(&broker.create_client())
                .with_sink_option("kafka.config", ())
                .run(&[])
                .assert_exit_code(0);
        }
        assert_fails_with(SECRETS, &job, &get_name(&job));
        assert_eq!(job.read_history(Table::Strings).is_empty(), operation != Operation::Read);
    };

    assert_fails_without(Resource::Topic, |job| job.get_topic("string"), Operation::Create);
    assert_fails_without(Resource::Topic, |job| job.get_topic("string"), Operation::Write);
    assert_fails_without(Resource::Topic, Job::get_state_topic, Operation::Write);
    assert_fails_without(Resource::Topic, Job::get_state_topic, Operation::Read);
    assert_fails_without(Resource::TransactionalId, |job| format!("keyferry.{}.", job.name), Operation::Write);
}

#[test]
fn a_stateless_job_needs_only_write_on_an_existing_topic_and_fails_if_a_record_is_rejected() {
    let broker = SecuredBroker::get_shared();
    let redis = start_populated_redis();
    let job = with_limited_user(Job::new_batch(&redis, STRINGS)).with_sink_option("semantics", "NON");
    broker.create_client().create_topic(&job.get_topic("string"), 1, &[("max.message.bytes", "20000")]);
    broker.grant_acls(&[Acl::new(Resource::Topic, job.get_topic("string"), Operation::Write)]);
    run_without_leaks(SECRETS, &job).assert_exit_code(0);
    job.audit_topics(&redis).assert_clean();

    // This user cannot read `max.message.bytes`, so the job learns of the limit only from the broker's error.
    let mut rng = fastrand::Rng::with_seed(1);
    redis.run_command(&format!("SET string:big {}", (0..50_000).map(|_| rng.alphabetic()).collect::<String>()));
    let job = job.with_table_option("schema", json!({ "fields": { "n": "string" } }));

    assert_fails_with(SECRETS, &job, "allow DescribeConfigs");
}
