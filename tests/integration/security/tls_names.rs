//! The names that the certificates of Redis servers are verified against.

use serde_json::json;

use super::assert_fails_with;
use super::redis::start_tls_cluster;
use crate::support::{CertificateAuthority, Deployment, Job, Keyferry, Table, TlsRedis};

const STRINGS: &[Table] = &[Table::Strings];

#[test]
fn a_cluster_that_announces_ip_addresses_is_verified_against_the_configured_host() {
    let authority = CertificateAuthority::new();
    let nodes = start_tls_cluster(&authority, "DNS:localhost", "--cluster-announce-ip 127.0.0.1");
    for index in 0..60 {
        assert!(nodes.iter().any(|node| node.redis.try_query::<()>(&format!("SET string:{index} {index}")).is_ok()));
    }
    let job = Job::new_streaming(&nodes[0], STRINGS);

    job.run_until_complete(&[]).assert_exit_code(0);
    assert_eq!(job.read_history(Table::Strings).len(), 60);

    let files = authority.issue_certificate("other", "DNS:other.example");
    nodes[2]
        .redis
        .run_command(&format!("CONFIG SET tls-cert-file {} tls-key-file {}", files.cert_file, files.key_file));
    assert_fails_with(&[], &job, "TLS failed for the name");
}

#[test]
fn the_server_name_replaces_the_host_in_a_job_and_in_discover() {
    let authority = CertificateAuthority::new();
    let server = TlsRedis::start(&authority, "DNS:redis.example,IP:127.0.0.1", &[]);
    server.populate_table(Table::Strings, 3);
    let job = Job::new_batch(&server, STRINGS);
    let with_server_name =
        |name| job.clone().with_source_option("tls", json!({ "ca_file": authority.ca_file, "server_name": name }));

    assert_fails_with(&[], &job, "TLS failed for the name localhost");
    assert_fails_with(&[], &with_server_name("other.example").with_source_option("host", "127.0.0.1"), "other.example");
    assert_eq!(with_server_name("redis.example").run(&[]).assert_exit_code(0).get_summary("string").sent_count, 3);

    let url = format!("rediss://localhost:{}", server.port.number);
    let discovered =
        Keyferry::run(&["discover", &url, "--ca-file", &authority.ca_file, "--server-name", "redis.example"]);
    let job_file = job.write_file("discovered.conf", &discovered.assert_exit_code(0).stdout);
    assert_eq!(Keyferry::run(&["run", &job_file]).assert_exit_code(0).stdout.lines().count(), 3);
}
