//! Redis: ACL users, TLS and client certificates.

use std::fs;

use serde_json::json;

use super::{assert_fails_with, run_without_leaks};
use crate::support::{
    CertificateAuthority, Deployment, Job, LOOPBACK_HOSTS, Redis, RedisCluster, Table, TlsRedis, wait_until,
};

const PASSWORD: &str = "s3same-0pens";
const STRINGS: &[Table] = &[Table::Strings];
const CREATE_READER_COMMAND: &str = "ACL SETUSER reader on >s3same-0pens ~* +@read +@connection";

fn with_reader_user(job: Job) -> Job {
    job.with_source_option("user", "reader").with_source_option("auth", PASSWORD)
}

#[test]
fn a_user_with_only_read_and_connection_permissions_runs_batches_of_every_type() {
    let redis = Redis::with_args(&["--requirepass", "admin"]);
    for table in Table::ALL {
        redis.populate_table(table, 50);
    }
    // Large keys are read with different commands than small ones.
    let build_add_commands =
        |index| [format!("RPUSH list:0 {index}"), format!("SADD set:0 {index}"), format!("ZADD zset:0 1 {index}")];
    redis.run_commands(&(10..2_500).flat_map(build_add_commands).collect::<Vec<_>>());
    redis.run_command(CREATE_READER_COMMAND);

    for job in [Job::new_batch(&redis, &Table::ALL), Job::new_incremental(&redis, &Table::ALL)] {
        redis.run_args(&["SET", "string:0", &format!("{}1", " ".repeat(300_000))]);
        let job = with_reader_user(job);
        run_without_leaks(&[PASSWORD], &job).assert_exit_code(0);
        redis.run_command("SET string:0 1");
        job.audit_topics(&redis).assert_clean();
    }
}

#[test]
fn a_read_only_user_gets_expiry_columns_even_if_the_server_hides_its_version_and_lacks_newer_commands() {
    let redis = Redis::with_args(&["--rename-command", "HELLO", "", "--rename-command", "CLIENT", ""]);
    redis
        .run_commands(&["SET string:1 1", "PEXPIREAT string:1 4102444800000", CREATE_READER_COMMAND].map(String::from));
    let job = with_reader_user(Job::new_batch(&redis, STRINGS)).with_table_option("expires_at_field_name", "until");

    job.run(&[]).assert_exit_code(0);

    assert_eq!(job.read_history(Table::Strings)[0].parse_json()["until"], "2100-01-01T00:00:00");
    assert_eq!(redis.get_call_count("pexpiretime"), 0);
}

#[test]
fn a_cluster_user_without_the_cluster_nodes_permission_gets_an_error_that_reports_it() {
    let cluster = RedisCluster::start(0);
    cluster.populate_table(Table::Strings, 100);
    for node in cluster.get_nodes() {
        node.run_command(CREATE_READER_COMMAND);
    }
    let job = with_reader_user(Job::new_batch(&cluster, STRINGS));
    assert_fails_with(&[PASSWORD], &job, "cluster");

    for node in cluster.get_nodes() {
        node.run_command("ACL SETUSER reader +cluster|nodes");
    }

    job.run(&[]).assert_exit_code(0);
    job.audit_topics(&cluster).assert_clean();
}

#[test]
fn an_authentication_failure_reports_its_cause() {
    let redis = Redis::with_args(&["--requirepass", "admin-s3cret"]);
    redis.run_command(CREATE_READER_COMMAND);
    let job = with_reader_user(Job::new_batch(&redis, STRINGS));
    let assert_rejected = |job: Job, cause| assert_fails_with(&[PASSWORD, "admin-s3cret", "wr0ng"], &job, cause);

    assert_rejected(job.clone().with_source_option("auth", "wr0ng"), "wrong user or password");
    assert_rejected(job.clone().with_source_option("user", "nobody"), "wrong user or password");
    assert_rejected(job.clone().with_source_option("user", ()).with_source_option("auth", ()), "needs a password");
    let url = format!("redis://reader:wr0ng@{}", redis.get_address());
    assert_rejected(job.with_source_option("auth", ()).with_source_option("url", url), "wrong user or password");
}

#[test]
fn a_password_that_the_server_echoes_in_an_error_is_not_printed() {
    let redis = Redis::with_args(&["--rename-command", "AUTH", ""]);

    let job = Job::new_batch(&redis, STRINGS).with_source_option("auth", PASSWORD);
    assert_fails_with(&[PASSWORD], &job, "unknown command");
}

#[test]
fn forbidden_keys_or_commands_fail_the_run_and_are_not_treated_as_missing() {
    let redis = Redis::start();
    for table in Table::ALL {
        redis.populate_table(table, 5);
    }
    redis.run_command("ACL SETUSER reader on >s3same-0pens ~*:1 +@read +@connection");
    for table in Table::ALL {
        let job = with_reader_user(Job::new_batch(&redis, &[table]));
        assert_fails_with(&[PASSWORD], &job, "denies this user a permission");
    }

    redis.run_command("ACL SETUSER reader ~* -scan");
    assert_fails_with(&[PASSWORD], &with_reader_user(Job::new_batch(&redis, STRINGS)), "scan");
}

#[test]
fn batch_and_streaming_jobs_read_over_tls() {
    let authority = CertificateAuthority::new();
    let server = TlsRedis::start(&authority, LOOPBACK_HOSTS, &["--requirepass", PASSWORD]);
    for table in Table::ALL {
        server.populate_table(table, 2_000);
    }
    let url = format!("rediss://:{PASSWORD}@{}", server.port.get_address());
    let batch_job = Job::new_batch(&server, &Table::ALL)
        .with_source_option("host", ())
        .with_source_option("auth", ())
        .with_source_option("url", url);

    run_without_leaks(&[PASSWORD], &batch_job).assert_exit_code(0);
    batch_job.audit_topics(&server).assert_clean();

    let streaming_job = Job::new_streaming(&server, STRINGS).with_feed("tracking");
    let _process = streaming_job.start_until_caught_up();
    server.redis.run_command("INCR string:1");
    streaming_job.assert_converges(&server);
}

#[test]
fn a_certificate_from_another_authority_or_for_another_host_is_rejected() {
    let authority = CertificateAuthority::new();
    let other_authority = CertificateAuthority::new();
    let server = TlsRedis::start(&authority, "DNS:localhost", &["--requirepass", PASSWORD]);
    let job = Job::new_batch(&server, STRINGS);
    let assert_rejected = |job: Job| assert_fails_with(&[PASSWORD], &job, "certificate");

    job.run(&[]).assert_exit_code(0);
    let auth_count = server.redis.get_call_count("auth");
    assert_rejected(job.clone().with_source_option("tls", json!({ "ca_file": other_authority.ca_file })));
    assert_rejected(job.clone().with_source_option("tls", true));
    assert_rejected(job.with_source_option("host", "127.0.0.1"));
    assert_eq!(server.redis.get_call_count("auth"), auth_count);
}

#[test]
fn a_tls_mismatch_between_job_and_server_is_reported() {
    let authority = CertificateAuthority::new();
    let server = TlsRedis::start(&authority, LOOPBACK_HOSTS, &[]);
    let job = Job::new_batch(&server, STRINGS);

    assert_fails_with(&[], &job.clone().with_source_option("tls", ()), "requires TLS");
    assert_fails_with(&[], &job.with_source_option("port", server.redis.get_port()), "TLS");
}

#[test]
fn a_client_key_is_accepted_in_every_pem_variant() {
    let authority = CertificateAuthority::new();
    let server = TlsRedis::start(&authority, LOOPBACK_HOSTS, &["--tls-auth-clients", "yes"]);
    server.populate_table(Table::Strings, 3);
    let client_files = authority.issue_certificate("client", "DNS:client");
    authority.run_openssl("pkey -in client.key -traditional -out traditional.key");
    let windows_pem = format!("\u{feff}{}", fs::read_to_string(&client_files.key_file).unwrap().replace('\n', "\r\n"));
    fs::write(authority.get_path("windows.key"), windows_pem).unwrap();

    for key_file in [
        client_files.key_file,
        client_files.combined_file,
        authority.get_path("traditional.key"),
        authority.get_path("windows.key"),
    ] {
        let tls_options =
            json!({ "ca_file": authority.ca_file, "cert_file": client_files.cert_file, "key_file": key_file });
        let job = Job::new_batch(&server, STRINGS).with_source_option("tls", tls_options);
        assert_eq!(job.run(&[]).assert_exit_code(0).get_summary("string").sent_count, 3);
    }
}

#[test]
fn a_missing_untrusted_or_unusable_client_certificate_is_reported() {
    let authority = CertificateAuthority::new();
    let other_authority = CertificateAuthority::new();
    let server = TlsRedis::start(&authority, LOOPBACK_HOSTS, &["--tls-auth-clients", "yes"]);
    let client_files = authority.issue_certificate("client", "DNS:client");
    let untrusted_files = other_authority.issue_certificate("client", "DNS:client");
    authority.run_openssl("pkey -in client.key -aes128 -passout pass:locked -out locked.key");
    let job = Job::new_batch(&server, STRINGS);
    let with_certificate = |cert_file: &str, key_file: &str| {
        job.clone().with_source_option(
            "tls",
            json!({ "ca_file": authority.ca_file, "cert_file": cert_file, "key_file": key_file }),
        )
    };

    assert_fails_with(&[], &job, "client certificate");
    assert_fails_with(
        &[],
        &with_certificate(&untrusted_files.cert_file, &untrusted_files.key_file),
        "client certificate",
    );
    with_certificate(&client_files.cert_file, &untrusted_files.key_file)
        .run(&[])
        .assert_exit_code(2)
        .assert_stderr_contains("is not the key of");
    with_certificate(&client_files.cert_file, &authority.get_path("locked.key"))
        .run(&[])
        .assert_exit_code(2)
        .assert_stderr_contains("unencrypted");
    with_certificate(&client_files.key_file, &client_files.key_file)
        .run(&[])
        .assert_exit_code(2)
        .assert_stderr_contains("no PEM certificate");
}

/// Starts three primaries that announce their TLS ports. `hosts` are the names in their certificates.
pub(super) fn start_tls_cluster(authority: &CertificateAuthority, hosts: &str, extra_args: &str) -> Vec<TlsRedis> {
    let args = format!("--cluster-enabled yes --tls-cluster yes --requirepass {PASSWORD} {extra_args}");
    let args: Vec<_> = args.split_whitespace().collect();
    let nodes: Vec<_> = (0..3).map(|_| TlsRedis::start(authority, hosts, &args)).collect();
    for (index, node) in nodes.iter().enumerate() {
        let slots: Vec<_> = (index * 16_384 / 3..(index + 1) * 16_384 / 3).map(|slot| slot.to_string()).collect();
        node.redis.run_command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        node.redis.run_command(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
    }
    for (node, next_node) in nodes.iter().zip(nodes.iter().cycle().skip(1)) {
        node.redis.run_command(&format!("CLUSTER MEET 127.0.0.1 {}", next_node.port.number));
    }
    wait_until("the cluster is up", || {
        nodes.iter().all(|node| node.redis.query::<String>("CLUSTER INFO").contains("cluster_state:ok"))
    });
    nodes
}

#[test]
fn a_cluster_is_read_over_tls_with_host_names_and_a_password() {
    let authority = CertificateAuthority::new();
    let supports_host_names = Redis::start().try_query::<()>("CONFIG SET cluster-announce-hostname localhost").is_ok();
    let nodes = if supports_host_names {
        let args = "--cluster-announce-hostname localhost --cluster-preferred-endpoint-type hostname";
        start_tls_cluster(&authority, "DNS:localhost", args)
    } else {
        start_tls_cluster(&authority, LOOPBACK_HOSTS, "")
    };
    for index in 0..60 {
        assert!(nodes.iter().any(|node| node.redis.try_query::<()>(&format!("SET string:{index} {index}")).is_ok()));
    }
    let job = Job::new_batch(&nodes[0], STRINGS);

    run_without_leaks(&[PASSWORD], &job).assert_exit_code(0);

    let mut sent_values: Vec<_> =
        job.read_history(Table::Strings).iter().map(|record| record.parse_json()["n"].as_u64().unwrap()).collect();
    sent_values.sort_unstable();
    assert_eq!(sent_values, Vec::from_iter(0..60));

    nodes[2].redis.run_command("CONFIG SET requirepass another");
    assert_fails_with(&[PASSWORD], &job, &format!(":{} rejected the credentials", nodes[2].port.number));
}
