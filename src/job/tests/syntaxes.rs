use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tempfile::TempDir;

use super::support::*;
use crate::job::{Overrides, Syntax, parse_isolated_job, quote_hocon};

const HOCON: &str = r#"
env { job.name = shop }
source {
  Redis {
    host = r, auth = 007
    tables_configs = [{ keys = "u:*", data_type = hash, schema.fields { z = int, 001 { a = "decimal(4,2)" } } }]
  }
}
sink { Kafka { bootstrap.servers = "k:1", topic = "s.${table_name}", topic.partitions = 3 } }
"#;

const JSON: &str = r#"{
  "env": {"job.name": "shop"},
  "source": [{"plugin_name": "Redis", "host": "r", "auth": "007", "user": null, "tables_configs": [
    {"keys": "u:*", "data_type": "hash", "schema": {"fields": {"z": "int", "001": {"a": "decimal(4,2)"}}}}]}],
  "sink": [{"plugin_name": "Kafka", "bootstrap.servers": "k:1", "topic": "s.${table_name}", "topic.partitions": 3}]
}"#;

const YAML: &str = r#"---
env: {job.name: shop}
source:
  Redis:
    <<: &server {host: r, auth: other}
    auth: 007
    tables_configs:
      - keys: u:*
        data_type: hash
        schema:
          fields:
            z: int
            001: {a: "decimal(4,2)"}
sink:
  - plugin_name: Kafka
    bootstrap.servers: k:1
    topic: s.${table_name}
    topic.partitions: 3
"#;

const TOML: &str = r#"
env.job.name = "shop"
[[source.Redis]]
host = "r"
auth = "007"
[[source.Redis.tables_configs]]
keys = "u:*"
data_type = "hash"
schema.fields = { z = "int", 001 = { a = "decimal(4,2)" } }
[sink.Kafka]
bootstrap.servers = "k:1"
topic = "s.${table_name}"
"topic.partitions" = 3
"#;

const FILES: [(&str, &str); 4] = [("j.conf", HOCON), ("j.json", JSON), ("j.YML", YAML), ("j.toml", TOML)];

#[test]
fn all_syntaxes_and_line_endings_produce_the_same_job() {
    let expected = parse_valid_job(HOCON);
    assert_eq!(get_password(&expected), Some("007"));
    assert_eq!(get_column_names(&expected).join(" "), "z 001");
    for (name, text) in FILES {
        let windows_text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for text in [text, &windows_text, &text.replace("host", "Host"), text.trim_end()] {
            assert_eq!(describe_job(&expect_valid(load_files(&[(name, text)]))), describe_job(&expected), "{name}");
        }
    }
}

#[test]
fn all_syntaxes_report_the_line_of_an_error() {
    for (name, text) in FILES {
        let line = 1 + text.lines().position(|line| line.contains("data_type")).unwrap();
        let error = load_files(&[(name, &text.replace("hash", "hsah"))]).unwrap_err().to_string();
        assert!(error.contains(&format!("{name}:{line}:")) && error.contains("hsah"), "{error}");
    }
}

#[test]
fn json_and_yaml_reject_a_duplicate_key() {
    for file in [("j.json", "{\"env\": {},\n\"env\": {}}"), ("j.yaml", "env: {}\nenv: {}")] {
        let error = load_files(&[file]).unwrap_err().to_string();
        assert!(error.contains("duplicate key `env`") && error.contains(":2:"), "{error}");
    }
}

#[test]
fn include_is_resolved_relative_to_the_including_file() {
    let main = "Redis { include \"parts/server\"\n keys = k, data_type = set, port = 2\n include \"absent.conf\" }";
    let server = ("parts/server.conf", "host = h, port = 1\ninclude required(file(\"auth.json\"))");
    let job = expect_valid(load_files(&[("j.conf", main), server, ("parts/auth.json", "{\"auth\": \"x\"}")]));
    assert_eq!(get_first_source(&job).redis.seeds[0].to_string(), "h:2");
    assert_eq!(get_password(&job), Some("x"));
    assert!(job.warnings[0].contains("nothing is included"));
    let error = load_files(&[("j.conf", main), server]).unwrap_err().to_string();
    assert!(error.contains("cannot include") && error.contains("server.conf:2"), "{error}");
}

#[test]
fn input_that_exceeds_a_limit_is_rejected() {
    // Each level refers to the previous one: three times to grow exponentially, or once to grow in depth.
    let format_levels = |count, template: &str| -> String {
        let format_level =
            |level: usize| template.replace("THIS", &level.to_string()).replace("PREVIOUS", &(level - 1).to_string());
        (1..count).map(format_level).collect()
    };
    let references = format_levels(30, "aTHIS = ${aPREVIOUS}${aPREVIOUS}${aPREVIOUS}\n");
    let aliases = format_levels(30, "aTHIS: &aTHIS [*aPREVIOUS, *aPREVIOUS, *aPREVIOUS]\n");
    let chained = format_levels(100, "aTHIS: &aTHIS [*aPREVIOUS]\n");
    for (name, text, expected) in [
        ("j.conf", " ".repeat(5 << 20), "exceeds the limit of 4 MiB"),
        ("j.conf", "a {".repeat(100_000), "64 levels"),
        ("j.conf", format!("{}a = 1", "a->".repeat(100_000)), "64 levels"),
        ("j.json", format!("{{\"a\":{}", "[".repeat(100_000)), "64 levels"),
        ("j.yaml", format!("a:\n {}x", "- ".repeat(100_000)), "64 levels"),
        ("j.yaml", format!("a0: &a0 x\n{chained}"), "64 levels"),
        ("j.toml", format!("a = {}", "[".repeat(100_000)), "not valid TOML"),
        ("j.conf", format!("a0 = {}\n{references}", "x".repeat(999)), "exceeds the limit of 32 MiB"),
        ("j.yaml", format!("a0: &a0 {}\n{aliases}", "x".repeat(999)), "exceeds the limit of 32 MiB"),
        ("j.conf", "include \"j.conf\"".to_owned(), "include itself"),
    ] {
        let error = load_files(&[(name, &text)]).unwrap_err().to_string();
        assert!(error.contains(expected) && error.len() < 1000, "{expected}: {error}");
    }
}

#[test]
fn isolated_job_is_the_same_in_all_syntaxes() {
    let expected = describe_job(&parse_valid_job(HOCON));
    for (name, text) in FILES {
        let job = expect_valid(parse_isolated_job(text, Syntax::from_path(name.as_ref()), &Overrides::default()));
        assert_eq!(describe_job(&job), expected, "{name}");
    }
}

#[test]
fn isolated_job_cannot_read_files_or_environment_variables() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("included.conf");
    fs::write(&path, "port = 1").unwrap();
    let quoted_path = quote_hocon(path.to_str().unwrap());
    for (options, expected) in [
        (format!("include required({quoted_path})"), "cannot include"),
        (format!("tls.ca_file = {quoted_path}"), "is not an existing file"),
        ("auth = ${PATH}".to_owned(), "the variable `PATH` is not set"),
    ] {
        let text = format_source_only_job(&options);
        parse_valid_job(&text);
        let error = parse_isolated_job(&text, Syntax::Hocon, &Overrides::default()).unwrap_err();
        assert_contains(&error.to_string(), expected);
    }
}

/// Replaces up to `removed_bytes` bytes at `position` with `inserted_text`.
#[derive(Debug)]
struct Mutation {
    position: Index,
    removed_bytes: usize,
    inserted_text: &'static str,
}

impl Mutation {
    fn apply(&self, text: &mut String) {
        let start = text.floor_char_boundary(self.position.index(text.len()));
        let end = text.floor_char_boundary(start + self.removed_bytes);
        text.replace_range(start..end, self.inserted_text);
    }
}

fn generate_mutation() -> impl Strategy<Value = Mutation> {
    const INSERTIONS: &[&str] =
        &["{", "}", "[", "]", "\"", "${", "\n", "é", "\\", ":", "=", ",", "#", "\0", "\t", "*", "'", "-", ""];
    (any::<Index>(), 0..4_usize, select(INSERTIONS)).prop_map(|(position, removed_bytes, inserted_text)| Mutation {
        position,
        removed_bytes,
        inserted_text,
    })
}

proptest! {
    #![proptest_config(build_proptest_config(2000))]

    #[test]
    fn mutated_file_produces_a_job_or_at_least_one_error(
        (name, text) in select(&FILES),
        mutations in vec(generate_mutation(), 1..4),
    ) {
        let mut text = text.to_owned();
        for mutation in &mutations {
            mutation.apply(&mut text);
        }
        match parse_isolated_job(&text, Syntax::from_path(name.as_ref()), &Overrides::default()) {
            Ok(job) => prop_assert!(!job.pipelines[0].tables.is_empty(), "{text}"),
            Err(error) => prop_assert!(!error.diagnostics.is_empty(), "{text}"),
        }
    }
}
