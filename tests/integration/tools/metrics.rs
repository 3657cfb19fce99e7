//! Metrics, health endpoints, logs and help texts.

use serde_json::{Value, json};
use ureq::http::Response;

use crate::support::{Deployment, Job, Keyferry, Proxy, Redis, ReservedPort, Table};

pub(super) struct MetricsEndpoint {
    pub port: ReservedPort,
}

impl MetricsEndpoint {
    pub fn new() -> Self {
        Self { port: ReservedPort::reserve() }
    }

    fn send_request(&self, path: &str) -> Response<String> {
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let response = agent.get(format!("http://{}{path}", self.port.get_address())).call().unwrap();
        response.map(|mut body| body.read_to_string().unwrap())
    }

    fn get_status(&self, path: &str) -> u16 {
        self.send_request(path).status().as_u16()
    }

    pub fn read_metrics(&self) -> String {
        self.send_request("/metrics").into_body()
    }

    /// Returns the value of the first sample of `keyferry_<name>` whose line contains `label`.
    #[track_caller]
    pub fn read_sample(&self, name: &str, label: &str) -> f64 {
        let metrics = self.read_metrics();
        let prefix = format!("keyferry_{name}{{");
        let Some(line) = metrics.lines().find(|line| line.starts_with(&prefix) && line.contains(label)) else {
            panic!("no sample of {name} contains {label:?}:\n{metrics}")
        };
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }
}

#[test]
fn metrics_count_rows_for_any_table_name_and_include_every_metric_in_the_alert_rules() {
    let redis = Redis::start();
    let endpoint = MetricsEndpoint::new();
    redis.populate_table(Table::Strings, 10);
    let job =
        Job::new_streaming(&redis, &[Table::Strings]).with_env_option("metrics.listen", endpoint.port.get_address());
    let schema = json!({ "table": "a\"} 1,b\\中", "fields": { "n": "int" } });
    let job = job.clone().with_table_option("schema", schema).with_table_option("topic", job.get_topic("t"));
    let process = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead")).start_until_caught_up();
    redis.run_commands(&["DEL string:1", "SET string:2 two", "SET string:3 3", "SET string:4 77"].map(String::from));

    let label = r#"table="a\"} 1,b\\中""#;
    let read_row_counts =
        || ["sent", "deleted", "bad"].map(|kind| endpoint.read_sample(&format!("rows_{kind}_total"), label));
    process.wait_until("the changes are counted", || read_row_counts() == [11.0, 1.0, 1.0]);
    assert!(endpoint.read_sample("rows_unchanged_total", label) >= 1.0);
    assert_eq!(endpoint.read_sample("change_feed", "tracking"), 1.0);
    assert_eq!(endpoint.read_sample("passes_total", &job.name), 1.0);
    assert!(endpoint.read_sample("ledger_bytes", "") > 0.0);
    assert!(endpoint.read_metrics().contains("# TYPE keyferry_rows_sent_total counter"));
    let identifiers = include_str!("../../../deploy/prometheus/alerts.yml")
        .split(|character: char| !character.is_alphanumeric() && character != '_');
    let alert_metric_names: Vec<_> =
        identifiers.filter_map(|identifier| identifier.strip_prefix("keyferry_")).collect();
    assert!(
        alert_metric_names.len() > 5 && alert_metric_names.iter().all(|name| endpoint.read_sample(name, "") >= 0.0)
    );
    assert_eq!(["/healthz", "/readyz", "/other"].map(|path| endpoint.get_status(path)), [200, 200, 404]);
}

#[test]
fn lag_increases_while_kafka_is_unavailable_and_readiness_depends_on_redis() {
    let redis = Redis::with_proxy(&[]);
    let endpoint = MetricsEndpoint::new();
    let job =
        Job::new_streaming(&redis, &[Table::Strings]).with_env_option("metrics.listen", endpoint.port.get_address());
    let proxy = Proxy::for_kafka(&job.kafka);
    let job = job.with_kafka_proxy(&proxy);
    let process = job.start_until_caught_up();
    let read_lag_seconds = || endpoint.read_sample("lag_seconds", "");
    process.wait_until("the lag is below 2 s", || read_lag_seconds() < 2.0);

    proxy.reject_connections();
    redis.run_command("SET string:1 1");
    process.wait_until("the lag exceeds 4 s", || read_lag_seconds() > 4.0);
    assert_eq!(endpoint.get_status("/healthz"), 200);
    proxy.resume_traffic();
    process.wait_until("the lag is below 2 s again", || read_lag_seconds() < 2.0);
    job.audit_topics(&redis).assert_clean();

    redis.proxy().reject_connections();
    process.wait_until("/readyz returns 503", || endpoint.get_status("/readyz") == 503);
    assert!(endpoint.read_sample("reconnects_total", "redis") >= 1.0);
    redis.proxy().resume_traffic();
    process.wait_until("/readyz returns 200", || endpoint.get_status("/readyz") == 200);
}

#[test]
fn json_logs_have_one_object_per_line_including_the_final_error() {
    let redis = Redis::start();
    redis.run_args(&["SET", "string:\"\n", "one"]);
    let outcome =
        Job::new_batch(&redis, &[Table::Strings]).spawn_command("run", &["--log-format", "json"]).wait_for_exit();
    let lines: Vec<Value> =
        outcome.assert_exit_code(1).stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let last_line = lines.last().unwrap();
    assert!(last_line["level"] == "ERROR" && last_line["message"].as_str().unwrap().contains("bad row"), "{last_line}");
    assert!(lines.len() > 1 && lines.iter().all(|line| line["timestamp"].is_string()));
}

#[test]
fn commands_have_examples_and_completions() {
    let completion_scripts =
        ["bash", "zsh", "fish"].map(|shell| Keyferry::run(&["completions", shell]).assert_exit_code(0).stdout.clone());
    for command in ["run", "check", "verify", "status", "reset", "repair"] {
        assert!(completion_scripts.iter().all(|script| script.contains(command) && script.contains("offline")));
        let help = Keyferry::run(&[command, "--help"]);
        assert!(help.assert_exit_code(0).stdout.contains(&format!("  keyferry {command} shop.conf")));
    }
    assert_eq!(Keyferry::run(&["--version"]).stdout.trim(), concat!("keyferry ", env!("CARGO_PKG_VERSION")));
}
