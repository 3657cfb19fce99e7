//! Refusals of a Redis server that end without an operator's action, and so are retried.

use serde_json::json;

use super::start_populated_redis;
use crate::support::{
    CertificateAuthority, Deployment, Job, Keyferry, LOOPBACK_HOSTS, Redis, Table, TlsRedis, wait_until,
};

#[test]
fn a_server_at_its_client_limit_is_retried_from_the_start_without_a_tls_hint() {
    for password in [None, Some("secret")] {
        let redis = start_populated_redis(&[Table::Strings], 10);
        let job = Job::new_batch(&redis, &[Table::Strings]).with_source_option("auth", password);
        let mut connection = redis.connect().unwrap();
        let mut set_config =
            |name: &str, value: &str| redis::cmd("CONFIG").arg(&["SET", name, value]).exec(&mut connection).unwrap();
        set_config("requirepass", password.unwrap_or_default());
        set_config("maxclients", "1");

        let process = job.start(&[]);
        process.wait_for_log("max number of clients reached); trying again");
        set_config("maxclients", "100");

        let outcome = process.wait_for_exit();
        assert_eq!(outcome.assert_exit_code(0).get_summary("string").sent_count, 10);
        assert!(!outcome.stderr.contains("TLS"), "{}", outcome.stderr);
    }
}

#[test]
fn a_tls_server_at_its_client_limit_is_not_reported_as_a_tls_failure() {
    let authority = CertificateAuthority::new();
    let redis = TlsRedis::start(&authority, LOOPBACK_HOSTS, &[]);
    let job = Job::new_streaming(&redis, &[Table::Strings]);
    let process = job.start_until_caught_up();
    let mut connection = redis.get_nodes()[0].connect().unwrap();
    let mut run_command = |args: &[&str]| redis::cmd(args[0]).arg(&args[1..]).exec(&mut connection).unwrap();

    run_command(&["CONFIG", "SET", "maxclients", "1"]);
    run_command(&["CLIENT", "KILL", "SKIPME", "yes"]);
    job.run(&[]).assert_exit_code(1).assert_stderr_contains("as it does at its client limit");
    run_command(&["CONFIG", "SET", "maxclients", "100"]);

    run_command(&["SET", "string:1", "1"]);
    job.assert_converges(&redis);
    assert!(!process.read_stderr().contains("TLS"), "{}", process.read_stderr());
}

#[test]
fn a_closed_connection_to_a_server_that_has_responded_gets_no_tls_hint() {
    let redis = Redis::with_proxy(&[]);
    let job = Job::new_streaming(&redis, &[Table::Strings]).with_feed("poll");
    let process = job.start_until_caught_up();

    redis.proxy().reject_connections();
    wait_until("the outage is logged", || process.read_stderr().contains("trying again"));

    assert!(!process.read_stderr().contains("TLS"), "{}", process.read_stderr());
}

#[test]
fn a_sink_without_enough_replicas_is_retried_until_it_accepts_writes() {
    let source = start_populated_redis(&[Table::Strings], 10);
    let sink = Redis::with_args(&["--min-replicas-to-write", "1"]);
    let job = json!({
        "source": { "Redis": { "url": format!("redis://{}", source.get_address()), "keys": "*", "data_type": "string" } },
        "sink": { "Redis": { "url": format!("redis://{}", sink.get_address()), "key": "copies", "data_type": "list" } },
    });
    let job_file = tempfile::NamedTempFile::with_suffix(".conf").unwrap();
    std::fs::write(&job_file, job.to_string()).unwrap();

    let process = Keyferry::spawn(Keyferry::build_command(&["run", job_file.path().to_str().unwrap()]));
    process.wait_for_log("NOREPLICAS");
    sink.run_command("CONFIG SET min-replicas-to-write 0");

    process.wait_for_exit().assert_exit_code(0);
    assert_eq!(sink.query::<u64>("LLEN copies"), 10);
}
