mod errors;
mod glob;
mod hocon;
mod kafka;
mod redis_sink;
mod reference;
mod source;
mod spec;
mod syntaxes;
mod variables;
mod wiring;

use std::fs;

use secrecy::{ExposeSecret, SecretString};
use tempfile::TempDir;

use super::{Job, JobError, KafkaSink, Overrides, Sink, Table, load_job, parse_job};
use crate::format::{Template, TemplatePart};

const USERS: &str = r#"keys = "user:*", data_type = string, schema.fields { id = int, name = string, kind = string }"#;

/// A job with one source and one sink, and these options beyond their addresses.
fn job_text(env: &str, source: &str, plugin: &str, sink: &str) -> String {
    let address = if plugin == "Kafka" { "bootstrap.servers = \"k:9092\"" } else { "" };
    format!(
        "env {{ {env} }}\nsource {{ Redis {{ host = r\n{source} }} }}\nsink {{ {plugin} {{ {address}\n{sink} }} }}\n"
    )
}

fn bare(options: &str) -> String {
    format!("Redis {{ host = r, keys = \"user:*\", data_type = string\n{options}\n}}")
}

fn overrides(variables: &[&str], options: &[&str]) -> Overrides {
    let owned = |texts: &[&str]| texts.iter().map(|text| (*text).to_owned()).collect();
    Overrides { variables: owned(variables), options: owned(options) }
}

#[track_caller]
fn accepted(outcome: Result<Job, JobError>) -> Job {
    match outcome {
        Ok(job) => job,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
fn job(text: &str) -> Job {
    accepted(parse_job(text, &Overrides::default()))
}

#[track_caller]
fn refusal(text: &str) -> String {
    parse_job(text, &Overrides::default()).map(drop).expect_err(text).to_string()
}

/// The job has exactly one problem, and it says this.
#[track_caller]
fn assert_refused(text: &str, expected: &str) {
    let error = parse_job(text, &Overrides::default()).map(drop).expect_err(text);
    assert!(error.diagnostics.len() == 1 && error.to_string().contains(expected), "wanted `{expected}`, got:\n{error}");
}

/// Loads the first of the files.
fn load_files(files: &[(&str, &str)]) -> Result<Job, JobError> {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    load_job(&folder.path().join(files[0].0), &Overrides::default())
}

fn table(job: &Job) -> &Table {
    &job.pipelines[0].tables[0]
}

fn column_names(table: &Table) -> Vec<String> {
    table.row.resolve_columns().unwrap().into_iter().map(|column| column.name).collect()
}

fn kafka_sink(job: &Job, pipeline: usize) -> &KafkaSink {
    let Sink::Kafka(sink) = &job.pipelines[pipeline].sink else { panic!("not a Kafka sink") };
    sink
}

fn exposed(secret: &Option<SecretString>) -> Option<&str> {
    secret.as_ref().map(ExposeSecret::expose_secret)
}

fn password(job: &Job) -> Option<&str> {
    exposed(&job.pipelines[0].source.redis.credentials.password)
}

/// Columns are the parts in angle brackets.
fn template(parts: &[&str]) -> Template {
    let part = |text: &&str| match text.strip_prefix('<') {
        Some(name) => TemplatePart::Column(name.trim_end_matches('>').to_owned()),
        None => TemplatePart::Literal((*text).to_owned()),
    };
    Template(parts.iter().map(part).collect())
}

/// Equal for jobs that do the same.
fn meaning(job: &Job) -> String {
    let pipelines = job.pipelines.iter().map(|pipeline| {
        let tables = pipeline.tables.iter().map(|it| (&it.pattern, &it.row, &it.record, &it.topic, it.forward_deletes));
        (&pipeline.name, &pipeline.source, &pipeline.sink, pipeline.policy, tables.collect::<Vec<_>>())
    });
    format!("{:?} {:?} {:?} {:?}", job.env, get_settings(job), password(job), pipelines.collect::<Vec<_>>())
}

fn get_settings(job: &Job) -> crate::settings::Settings {
    crate::settings::Settings::from_layers([&job.settings])
}
