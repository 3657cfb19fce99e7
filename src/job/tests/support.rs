//! Builders, accessors and assertions that the tests of `job` share.

use std::fs;

use proptest::test_runner::{Config, RngSeed};
use secrecy::{ExposeSecret, SecretString};
use tempfile::TempDir;

use crate::format::{Template, TemplatePart};
use crate::job::{Job, JobError, KafkaSink, Overrides, RedisSource, Sink, Table, load_job, parse_job};
use crate::settings::Settings;

pub const USER_TABLE: &str =
    r#"keys = "user:*", data_type = string, schema.fields { id = int, name = string, kind = string }"#;

pub fn build_proptest_config(case_count: u32) -> Config {
    Config { cases: case_count, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Returns a job with one source and one sink. The addresses of the source and of a Kafka sink are added.
pub fn format_job(env: &str, source_options: &str, sink_plugin: &str, sink_options: &str) -> String {
    let address = if sink_plugin == "Kafka" { "bootstrap.servers = \"k:9092\"" } else { "" };
    format!(
        "env {{ {env} }}\nsource {{ Redis {{ host = r\n{source_options} }} }}\n\
         sink {{ {sink_plugin} {{ {address}\n{sink_options} }} }}\n"
    )
}

/// Returns a job that has only a top-level `Redis` block, with `options` on line 2.
pub fn format_source_only_job(options: &str) -> String {
    format!("Redis {{ host = r, keys = \"user:*\", data_type = string\n{options}\n}}")
}

pub fn build_overrides(variables: &[&str], options: &[&str]) -> Overrides {
    let to_strings = |texts: &[&str]| texts.iter().map(|text| (*text).to_owned()).collect();
    Overrides { variables: to_strings(variables), options: to_strings(options) }
}

/// Like `unwrap`, but the panic shows the rendered errors.
#[track_caller]
pub fn expect_valid(result: Result<Job, JobError>) -> Job {
    match result {
        Ok(job) => job,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
pub fn parse_valid_job(text: &str) -> Job {
    expect_valid(parse_job(text, &Overrides::default()))
}

/// Returns the rendered errors of a job that must be invalid.
#[track_caller]
pub fn render_errors(text: &str) -> String {
    parse_job(text, &Overrides::default()).expect_err(text).to_string()
}

/// Asserts that the job has exactly one error, and that it contains `expected`.
#[track_caller]
pub fn assert_rejected(text: &str, expected: &str) {
    let error = parse_job(text, &Overrides::default()).expect_err(text);
    assert_eq!(error.diagnostics.len(), 1, "expected one error with `{expected}`, got:\n{error}");
    assert_contains(&error.to_string(), expected);
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected `{expected}`, got:\n{text}");
}

/// Writes each pair of a relative path and its content to a temporary directory, and loads the first file.
pub fn load_files(files: &[(&str, &str)]) -> Result<Job, JobError> {
    let directory = TempDir::new().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let (job_file_name, _) = files[0];
    load_job(&directory.path().join(job_file_name), &Overrides::default())
}

/// Returns the process settings that result from the job's `env` alone.
pub fn resolve_settings(job: &Job) -> Settings {
    Settings::from_layers([&job.settings])
}

pub fn get_first_source(job: &Job) -> &RedisSource {
    &job.pipelines[0].source
}

pub fn get_first_table(job: &Job) -> &Table {
    &job.pipelines[0].tables[0]
}

/// Returns the column names of the first table.
pub fn get_column_names(job: &Job) -> Vec<String> {
    get_first_table(job).row.resolve_columns().unwrap().into_iter().map(|column| column.name).collect()
}

pub fn get_kafka_sink(job: &Job, pipeline_index: usize) -> &KafkaSink {
    let Sink::Kafka(sink) = &job.pipelines[pipeline_index].sink else { panic!("not a Kafka sink") };
    sink
}

pub fn expose_optional_secret(secret: &Option<SecretString>) -> Option<&str> {
    secret.as_ref().map(ExposeSecret::expose_secret)
}

/// Returns the password of the first source.
pub fn get_password(job: &Job) -> Option<&str> {
    expose_optional_secret(&get_first_source(job).redis.credentials.password)
}

/// Builds a template in which each part of the form `<name>` is a column.
pub fn build_template(parts: &[&str]) -> Template {
    let parse_part = |text: &&str| match text.strip_prefix('<') {
        Some(name) => TemplatePart::Column(name.trim_end_matches('>').to_owned()),
        None => TemplatePart::Literal((*text).to_owned()),
    };
    Template(parts.iter().map(parse_part).collect())
}

/// Returns a description that is equal for jobs with the same behavior.
pub fn describe_job(job: &Job) -> String {
    let mut description = format!("{:?} {:?} {:?}\n", job.env, resolve_settings(job), get_password(job));
    for pipeline in &job.pipelines {
        description +=
            &format!("{:?} {:?} {:?} {:?}\n", pipeline.name, pipeline.policy, pipeline.source, pipeline.sink);
        for Table { pattern, row, record, topic, forward_deletes, allow_mass_delete, .. } in &pipeline.tables {
            description += &format!("{pattern:?} {row:?} {record:?} {topic:?} {forward_deletes} {allow_mass_delete}\n");
        }
    }
    description
}
