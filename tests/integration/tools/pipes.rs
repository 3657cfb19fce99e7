//! Standard output that is closed, and standard error that is not read.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use crate::support::{Deployment, Job, Keyferry, Process, Redis, Table, wait_until_ok};

/// Returns the exit code of a command whose standard output has no reader.
fn run_with_closed_stdout(args: &[&str]) -> Option<i32> {
    let (_, writer) = std::io::pipe().unwrap();
    Keyferry::build_command(args).stdout(writer).stderr(Stdio::null()).status().unwrap().code()
}

#[test]
fn a_closed_pipe_ends_a_command_without_a_message_and_preserves_its_exit_code() {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 20_000);
    let job = Job::new_batch(&redis, &[Table::Strings]);
    let console_config =
        format!("Redis {{ url = \"redis://{}\", keys = \"*\", data_type = string }}", redis.get_address());
    let console_file = job.write_file("console.conf", &console_config);
    let kafka_file = job.write_job_file();
    for (subcommand, file, line_count, expected_exit_code) in
        [("run", &console_file, 1, 0), ("check", &console_file, 0, 0), ("verify", &kafka_file, 0, 1)]
    {
        let mut command = Keyferry::build_command(&[subcommand, file]);
        let mut child = command.env("RUST_LOG", "warn").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().take(line_count).count(), line_count);
        let output = child.wait_with_output().unwrap();
        assert_eq!(
            (output.status.code(), String::from_utf8(output.stderr).unwrap()),
            (Some(expected_exit_code), String::new())
        );
    }
}

#[test]
fn a_run_with_a_closed_pipe_exits_with_its_own_result() {
    let redis = Redis::start();
    redis.run_command("SET string:1 one");
    let job = Job::new_batch(&redis, &[Table::Strings]);
    assert_eq!(run_with_closed_stdout(&["run", &job.write_job_file(), "--json"]), Some(1));
    let job = job.clone().with_sink_option("dead_letter_topic", job.get_topic("dead"));
    assert_eq!(run_with_closed_stdout(&["run", &job.write_job_file(), "--json"]), Some(3));
}

#[test]
fn a_closed_pipe_does_not_stop_the_other_sinks_or_a_repair() {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 2_000);
    let job = Job::new_incremental(&redis, &[Table::Strings]);
    let text = std::fs::read_to_string(job.write_job_file()).unwrap();
    let file = job.write_file("two-sinks.conf", &text.replace("sink {", "sink {\n  Console {}"));

    assert_eq!(run_with_closed_stdout(&["run", &file]), Some(0));
    job.audit_topics(&redis).assert_clean();

    redis.run_command("DEL string:1");
    assert_eq!(run_with_closed_stdout(&["repair", &file, "--yes"]), Some(0));
    job.audit_topics(&redis).assert_clean();
}

#[test]
fn sigterm_stops_a_job_whose_standard_error_is_full() {
    let redis = Redis::start();
    redis.populate_table(Table::Strings, 10);
    let job = Job::new_streaming(&redis, &[Table::Strings]);
    // Unlike a pipe, a socket has a write timeout, which shows when it is full.
    let (_unread_end, stderr) = UnixStream::pair().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$0" run "$1" --json 2>&0"#, env!("CARGO_BIN_EXE_keyferry"), &job.write_job_file()]);
    let process = Process::spawn_with_stdin("keyferry", command, OwnedFd::from(stderr.try_clone().unwrap()).into());
    job.assert_converges(&redis);
    stderr.set_write_timeout(Some(std::time::Duration::from_millis(10))).unwrap();
    while (&stderr).write(&[b'\n'; 4096]).is_ok() {}
    stderr.set_write_timeout(None).unwrap();

    process.send_signal(libc::SIGTERM);

    let status = wait_until_ok("keyferry to exit", || process.get_exit_status().ok_or("it is still running"));
    assert_eq!(status.code(), Some(0));
    // A forced exit prints no summary.
    assert!(process.read_stdout().contains(r#""stopped""#));
}
