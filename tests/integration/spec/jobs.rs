//! Job files: syntaxes, variables, connections between plugins, and transforms.

use super::{JobFile, collect_sorted, describe_records, extract_rows, read_records, start_redis_with_commands};
use crate::support::{Job, Redis};

const CREATE_USER_COMMAND: &str = "HSET user:1 name Ann age 41 pin 1234";

#[test]
fn one_job_produces_the_same_rows_in_every_syntax_and_with_a_bom_and_crlf() {
    let redis = start_redis_with_commands(&[CREATE_USER_COMMAND]);
    let hocon = "source {\n Redis {\n keys = \"user:*\"\n data_type = hash\n\
                 schema { fields { name = string, age = int } }\n }\n}\nsink { Console {} }\n";
    let json = r#"{"env": {"job.mode": "BATCH"},
        "source": [{"plugin_name": "Redis", "keys": "user:*", "data_type": "hash",
                    "schema": {"fields": {"name": "string", "age": "int"}}}],
        "sink": [{"plugin_name": "Console"}]}"#;
    let yaml = "source:\n  Redis:\n    keys: user:*\n    data_type: hash\n    schema:\n      fields:\n        \
                name: string\n        age: int\nsink:\n  Console: {}\n";
    let toml = "[source.Redis]\nkeys = 'user:*'\ndata_type = 'hash'\n\
                schema.fields = { name = 'string', age = 'int' }\n[sink.Console]\n";

    for (file_name, content) in [("job.conf", hocon), ("job.json", json), ("job.yaml", yaml), ("job.toml", toml)] {
        for content in [content.to_owned(), format!("\u{feff}{}", content.replace('\n', "\r\n"))] {
            let outcome = JobFile::with_name(file_name, &content).run_on(&redis, &["source"], &[]);
            assert_eq!(extract_rows(&outcome), [r#"{"name":"Ann","age":41}"#], "{file_name}");
        }
    }
}

#[test]
fn variables_shaded_passwords_and_declared_columns_are_applied() {
    let redis = Redis::with_args(&["--requirepass", "SeaTunnel"]);
    redis.run_command(CREATE_USER_COMMAND);
    let job = JobFile::new(
        r#"env { shade.identifier = base64, parallelism = 3, spark.app.name = ignored }
           source {
             Redis {
               auth = "U2VhVHVubmVs", keys = "${prefix}:*", data_type = ${type}
               schema {
                 columns = [
                   { name = name, type = string, nullable = false }
                   { name = city, type = string, defaultValue = "${city:Leeds}" }
                 ]
               }
             }
           }
           sink { Console {} }"#,
    );
    let run_job = || job.run_on(&redis, &["source"], &["-i", "prefix=user,type=hash"]);

    assert_eq!(extract_rows(&run_job()), [r#"{"name":"Ann","city":"Leeds"}"#]);
    redis.run_command("HDEL user:1 name");
    run_job().assert_exit_code(1).assert_stderr_contains("user:1").assert_stderr_contains("name");
}

#[test]
fn chained_transforms_drop_rename_and_reorder_columns() {
    let job = JobFile::new(
        r#"source {
             Redis {
               keys = "user:*", data_type = hash, read_key_enabled = true, result_table_name = raw
               schema { fields { name = string, age = int, pin = date } }
             }
           }
           transform {
             Filter { source_table_name = raw, result_table_name = public, exclude_fields = [pin] }
             FieldMapper { plugin_input = public, plugin_output = renamed, field_mapper { age = name, name = age, key = id } }
           }
           sink { Console { plugin_input = renamed } }"#,
    );

    let outcome = job.run_on(&start_redis_with_commands(&[CREATE_USER_COMMAND]), &["source"], &[]);

    assert_eq!(extract_rows(&outcome), [r#"{"name":41,"age":"Ann","id":"user:1"}"#]);
}

#[test]
fn two_sources_feed_three_sinks_and_each_pipeline_keeps_its_own_state() {
    let east = start_redis_with_commands(&[CREATE_USER_COMMAND]);
    let west = start_redis_with_commands(&["HSET user:2 name Bo"]);

    // This job is never run. It provides a unique name and access to the topics.
    let naming_job = Job::new_batch(&east, &[]);
    let format_source = |name: &str, redis: &Redis| {
        format!(
            r#"Redis {{ url = "redis://{}", plugin_output = {name}, keys = "user:*", data_type = hash
                        schema {{ table = "shop.{name}", fields {{ name = string }} }} }}"#,
            redis.get_address()
        )
    };
    let job = JobFile::new(&format!(
        r#"env {{ job.name = "{job}", snapshot = incremental }}
           source {{ {}
                     {} }}
           sink {{
             Kafka {{ plugin_input = [east, west], bootstrap.servers = "{servers}", topic = "{job}.${{database_name}}-${{table_name}}" }}
             Kafka {{ plugin_input = west, bootstrap.servers = "{servers}", topic = "{job}.text", format = text }}
             Console {{ plugin_input = east }}
           }}"#,
        format_source("east", &east),
        format_source("west", &west),
        job = naming_job.name,
        servers = naming_job.kafka.bootstrap_servers,
    ));

    job.run(&[]).assert_exit_code(0);
    west.run_command("RENAME user:2 user:3");
    let outcome = job.run(&[]);

    assert_eq!(
        collect_sorted(outcome.assert_exit_code(0).stdout.lines()),
        [r#"{"table":"shop.east","row":{"name":"Ann"}}"#]
    );
    assert_eq!(describe_records(&read_records(&naming_job, "shop-east")), [r#"user:1={"name":"Ann"}"#]);
    assert_eq!(
        describe_records(&read_records(&naming_job, "shop-west")),
        ["user:2", r#"user:2={"name":"Bo"}"#, r#"user:3={"name":"Bo"}"#]
    );
    assert_eq!(describe_records(&read_records(&naming_job, "text")), ["user:2", "user:2=Bo", "user:3=Bo"]);
}

#[test]
fn one_failing_source_fails_the_job_although_the_other_succeeds() {
    let job = JobFile::new(
        r#"source {
             Redis { keys = "user:*", data_type = hash, plugin_output = valid, schema { fields { age = int } } }
             Redis { keys = "user:*", data_type = hash, plugin_output = invalid, schema { fields { name = int } } }
           }
           sink { Console { plugin_input = valid }, Console { plugin_input = invalid } }"#,
    );

    job.run_on(&start_redis_with_commands(&[CREATE_USER_COMMAND]), &["source.0", "source.1"], &[])
        .assert_exit_code(1)
        .assert_stderr_contains("bad row")
        .assert_stderr_contains("Ann");
}
