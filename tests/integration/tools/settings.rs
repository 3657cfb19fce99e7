//! The process settings, their precedence, and the spans in log lines.

use serde_json::{Value, json};

use crate::support::{Job, Keyferry, Outcome, Redis, ReservedPort, Table};

fn run_with_environment(job: &Job, variables: &[(&str, &str)], args: &[&str]) -> Outcome {
    let mut command = Keyferry::build_command(&["run", &job.write_job_file(), "--json"]);
    command.env_remove("RUST_LOG").envs(variables.iter().copied()).args(args);
    Keyferry::spawn(command).wait_for_exit()
}

fn parse_log_lines(outcome: &Outcome) -> Vec<Value> {
    let parse_line = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in: {line}"));
    outcome.stderr.lines().map(parse_line).collect()
}

#[track_caller]
fn find_spans<'a>(lines: &'a [Value], text: &str) -> &'a Value {
    let line = lines.iter().find(|line| line["message"].as_str().unwrap().contains(text));
    &line.unwrap_or_else(|| panic!("no message contains {text:?}: {lines:#?}"))["spans"]
}

#[test]
fn a_flag_overrides_a_variable_which_overrides_the_file_which_overrides_the_job() {
    let redis = Redis::start();
    let ports = [(); 4].map(|()| ReservedPort::reserve());
    let [job_address, file_address, variable_address, flag_address] = ports.each_ref().map(ReservedPort::get_address);
    let job = Job::new_batch(&redis, &[Table::Strings]).with_env_option("metrics.listen", &job_address);
    let file = job.write_file("settings.yaml", &format!("metrics:\n  listen: {file_address}\n"));
    let variables = [("KEYFERRY_METRICS_LISTEN", variable_address.as_str())];

    for (variables, args, expected_address) in [
        (&[][..], &[][..], &job_address),
        (&[], &["--settings", &file], &file_address),
        (&variables, &["--settings", &file], &variable_address),
        (&variables, &["--settings", &file, "--metrics-listen", &flag_address], &flag_address),
    ] {
        let outcome = run_with_environment(&job, variables, args);
        outcome.assert_exit_code(0).assert_stderr_contains(&format!("http://{expected_address}/metrics"));
    }
}

#[test]
fn an_invalid_setting_exits_2_and_is_reported_in_the_configured_log_format() {
    let redis = Redis::start();
    let job = Job::new_batch(&redis, &[Table::Strings]);
    let file = job.write_file("settings.toml", "parallelizm = 2");
    let outcome =
        run_with_environment(&job, &[("KEYFERRY_LOG_FORMAT", "json")], &["--settings", &file, "--log-level", "off"]);
    let message = parse_log_lines(outcome.assert_exit_code(2))[0]["message"].to_string();
    assert!(message.contains("did you mean `parallelism`?"), "{message}");

    let outcome = run_with_environment(&job, &[("KEYFERRY_PARALLELISM", "0")], &[]);
    outcome.assert_exit_code(2).assert_stderr_contains("KEYFERRY_PARALLELISM must be an integer from 1 to 1024");
    let outcome = run_with_environment(&job.with_env_option("memory.limit", "1MB"), &[], &[]);
    outcome.assert_exit_code(2).assert_stderr_contains("`memory.limit` must be a size of at least 80MiB");
}

#[test]
fn the_memory_limit_applies_to_all_pipelines_together_and_to_the_replay_of_a_ledger() {
    let redis = Redis::start();
    // The ledger of these keys takes 10 MB, and `memory.limit = 80MiB` allows 15 MB.
    let mut commands = redis::pipe();
    for index in 0..1000 {
        commands.set(format!("string:{index:010000}"), r#"{"n":1}"#);
    }
    commands.exec(&mut redis.connect().unwrap()).unwrap();
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    let limit_args = ["--memory-limit", "80MiB"];
    job.run(&limit_args).assert_exit_code(0);

    let job_text = std::fs::read_to_string(job.write_job_file()).unwrap();
    let two_sinks_file =
        job.write_file("two.conf", &format!("{job_text}sink {{ Console {{ log.print.data = false }} }}"));
    // In a streaming job, both pipelines hold their ledgers at the same time.
    let outcome =
        Keyferry::run(&[&["run", &two_sinks_file, "--set", "env.job.mode=STREAMING"][..], &limit_args].concat());
    outcome.assert_exit_code(1).assert_stderr_contains("raise memory.limit");

    let job =
        job.with_table_config(json!({ "keys": "string:*", "data_type": "string", "schema": { "table": "copy" } }));
    job.run(&[]).assert_exit_code(0);
    let scan_count = redis.get_call_count("scan");
    job.run(&limit_args).assert_exit_code(1).assert_stderr_contains("raise memory.limit");
    assert_eq!(redis.get_call_count("scan"), scan_count, "the replay exceeds the limit before the scan starts");
}

#[test]
fn log_lines_name_their_pipeline_split_table_and_node() {
    let redis = Redis::start();
    redis.run_command("SET string:1 invalid");
    redis.run_command("HSET profile:1 name Ann");
    let schema = json!({ "fields": { "id": "string", "name": "string" } });
    let job = Job::new_incremental(&redis, &[Table::Strings])
        .with_table_config(
            json!({ "keys": "profile:*", "data_type": "hash", "hash_key_parse_mode": "kv", "schema": schema }),
        )
        .with_env_option("log.format", "json");
    let job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("errors"));
    let pipeline = json!({ "name": "pipeline", "id": job.name });

    let lines =
        parse_log_lines(run_with_environment(&job, &[("KEYFERRY_LOG_LEVEL", "debug")], &[]).assert_exit_code(3));
    assert_eq!(*find_spans(&lines, "created the topic"), json!([pipeline]));
    assert_eq!(*find_spans(&lines, "bad row"), json!([pipeline, { "name": "table", "id": Table::Strings.get_name() }]));
    let node = json!({ "name": "node", "id": redis.get_address() });
    assert_eq!(*find_spans(&lines, "kv"), json!([pipeline, node, { "name": "table", "id": "profile" }]));

    let outcome =
        run_with_environment(&job.with_tables(&[Table::Strings]), &[("RUST_LOG", "keyferry::engine=warn")], &[]);
    let lines = parse_log_lines(outcome.assert_exit_code(3));
    assert_eq!(*find_spans(&lines, "no longer in the job"), json!([pipeline, { "name": "split", "id": 0 }]));
    assert!(lines.iter().all(|line| line["level"] == "WARN"), "{lines:#?}");
}
