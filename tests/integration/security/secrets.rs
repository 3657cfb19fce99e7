//! Error messages about a job file do not contain its secrets.

use super::assert_no_secrets;
use crate::spec::JobFile;
use crate::support::Redis;

#[test]
fn no_excerpt_of_an_invalid_job_file_contains_a_secret() {
    let redis = Redis::start();
    let format_source = |options: &str| {
        let port = redis.get_port();
        format!("source {{ Redis {{ host = localhost, port = {port}, keys = \"*\", data_type = key, {options} }} }}\n")
    };
    let format_console_job = |options: &str| format_source(options) + "sink { Console {} }";
    let format_kafka_job = |options: &str| format_source("") + &format!("sink {{ Kafka {{ topic = t, {options} }} }}");
    let files = [
        ("job.conf", format_console_job(r#"auth = "s3cret", db_nun = 1"#)),
        ("job.conf", format_console_job(r#"atuh = "s3cret""#)),
        ("job.conf", format_console_job(r#"password = "s3cret""#)),
        ("job.conf", format_console_job("auth = s3cret@home")),
        ("job.conf", format_console_job(r#"auth = "s3cret"#)),
        ("job.conf", format_console_job(r#"auth = ["s3cret"]"#)),
        ("job.conf", format_console_job(r#"auth = "s3cret${unset}""#)),
        ("job.conf", format_console_job(r#"url = "redis://:s3cret/@localhost""#)),
        ("job.conf", format_console_job(r#"auth = "s3cret!""#) + "\nenv { shade.identifier = base64 }"),
        ("job.conf", format_kafka_job(r#"kafka.config { sasl.jaas.config = "Login required password='s3cret'" }"#)),
        ("job.conf", format_kafka_job(r#"kafka.config { sasl.pasword = "s3cret" }"#)),
        ("job.conf", format_kafka_job(r#"schema.registry.url = "http://me:s3cret@localhost", format = json"#)),
        ("job.conf", format_kafka_job(r#"schema.registry.basic.auth.user.info = "s3cret""#)),
        ("job.json", r#"{"source": [{"plugin_name": "Redis", "auth": "s3cret" "keys": "*"}]}"#.to_owned()),
        ("job.yaml", "source:\n  Redis:\n    auth: s3cret: x\n".to_owned()),
        ("job.yaml", "source:\n  Redis:\n    auth: |\n      s3cret\n    kyes: x\n".to_owned()),
        ("job.toml", "[source.Redis]\nauth = s3cret\n".to_owned()),
    ];

    for (file_name, content) in files {
        assert_no_secrets(&["s3cret"], JobFile::with_name(file_name, &content).run(&[]).assert_exit_code(2));
    }
    let job = JobFile::new(&format_console_job(""));
    for args in [["--set", "source.Redis.atuh=s3cret"], ["--set", "s3cret"], ["-i", "s3cret"]] {
        assert_no_secrets(&["s3cret"], job.run(&args).assert_exit_code(2));
    }
}
