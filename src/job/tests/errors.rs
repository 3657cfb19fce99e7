use super::support::*;
use crate::job::{Overrides, load_job, parse_job};

#[test]
fn error_shows_the_line_the_cause_and_a_suggestion() {
    let expected = "\
error: unknown option `data_typ`; did you mean `data_type`?
 --> job:4:3
  |
4 |   data_typ …
  |   ^^^^^^^^";
    assert_eq!(render_errors("Redis {\n  host = h\n  keys = k\n  data_typ = set\n}"), expected);
}

#[test]
fn several_errors_are_reported_in_file_order() {
    let text = format_job(
        "job.mode = steaming",
        "keys = k, data_type = set, schema.fields { a = itn }\nport = x",
        "Kafak",
        "",
    );
    let diagnostics = parse_job(&text, &Overrides::default()).unwrap_err().diagnostics;
    let expected = ["did you mean `STREAMING`?", "a = itn", "port = x", "did you mean `Kafka`?"];
    assert_eq!(diagnostics.len(), expected.len(), "{diagnostics:#?}");
    for (diagnostic, fragment) in diagnostics.iter().zip(expected) {
        assert_contains(diagnostic, fragment);
    }
    let unknown_options: String = (0..1000).map(|index| format!("option{index} = 1\n")).collect();
    assert!(render_errors(&format_source_only_job(&unknown_options)).ends_with("only the first 20 are shown"));
}

#[test]
fn syntax_error_states_its_cause_and_remedy() {
    for (line, expected) in [
        ("keys = user:*", "put the whole value in double quotes"),
        ("url = redis://h", "put the whole value in double quotes"),
        ("auth = abc#def", "a comment would start inside"),
        ("schema.fields { a = map<string, int> }", "quote the type"),
        ("schema.fields { a = decimal(10,2) }", "quote the type"),
        ("port = 1 db_num = 2", "need a comma"),
        ("auth = 'abc'", "single quotes"),
        ("host = “abc”", "typographic quotes"),
        ("port＝1", "full-width"),
        ("auth =\nport = 1", "a value is missing"),
        ("auth = \"abc", "never closed"),
        ("schema_file = \"C:\\schemas\"", "write a backslash as"),
        ("nodes = [a", "this `[` is never closed"),
        ("include url(\"x\")", "only files"),
    ] {
        assert_rejected(&format_source_only_job(line), expected);
        assert_rejected(&format_source_only_job(line), "job:2:");
    }
    assert_rejected("Redis {\n host = h", "this `{` is never closed");
    assert_rejected(&(format_source_only_job("") + "}\nsink {}"), "has no matching `{`");
    assert_eq!(render_errors("").matches("the job has no").count(), 2);
    assert_rejected(&format_source_only_job("password = x"), "did you mean `auth`?");
    assert_rejected(&format_source_only_job("fields { a = int }"), "did you mean `schema.fields`?");
}

/// Invalid source options that contain the password `hunter2`.
const SOURCE_OPTIONS_WITH_SECRET: &[&str] = &[
    "auth = hunter2, port = x",
    "port = x, auth = hunter2",
    "port = x # hunter2",
    "auht = hunter2",
    "auht = \"hunter2",
    "auth = \"hunter2",
    "auth = hunter2!",
    "auth = a,hunter2",
    "auth=a,hunter2=1",
    "auth = a,b=1,hunter2:2",
    "auth = a,port=hunter2",
    "auth hunter2",
    "auth hunter2 port = 1",
    "auth = [hunter2]",
    "auth = hunter2 port = 1",
    "auth = \"a${hunter2}\"",
    "auth = \"a\nhunter2\"",
    "auth = \"\"\"a\nhunter2\"\"\" @",
    "auth = \"hunter2\"port = x",
    "port = \"1, auth = hunter2\"",
    "tls { auth = hunter2",
    "url = \"redis://:hunter2@h:port\"",
    "url = redis://:hunter2@h",
    "host = \"redis://:hunter2@h\"",
    "host = redis://:hunter2@h",
    "mode = cluster, nodes = [\"u:hunter2@h:1\"]",
    "schema.fields { a = int, auth = hunter2 }",
];

/// Invalid Kafka sink options that contain the password.
const KAFKA_OPTIONS_WITH_SECRET: &[&str] = &[
    "kafka.config { sasl.jaas.config = \"X required password=\\\"hunter2\\\";\" }",
    "kafka.config { sasl.jaas.config = \"X required\npassword=\"hunter2\";\" }",
    "kafka.config { sasl.jaas.config = \"X required password=\"hunter2!\";\" }",
    "kafka.config { sasl.password=a,hunter2=1 }",
    "kafka.config { sasl.pasword = hunter2 }",
    "kafka.config { security.protocol = hunter2 }",
    "kafka.config = \"sasl.password=hunter2\"",
    "schema.registry.url = \"http://u:hunter2@r\"",
    "format = avro, schema.registry { url = \"http://r\", basic.auth.user.info = hunter2 }",
];

/// The names and contents of invalid job files that contain the password.
const FILES_WITH_SECRET: &[(&str, &str)] = &[
    ("j.json", r#"{"source":[{"plugin_name":"Redis","auth":"hunter2","port":"x"}]}"#),
    ("j.json", r#"{"source":[{"auth":"hunter2" "port":"x"}]}"#),
    ("j.yaml", "Redis:\n  auth: \"hunter2\n"),
    ("j.yaml", "Redis: {auth:hunter2}"),
    ("j.yaml", "Redis: {auth: a,hunter2}"),
    ("j.yaml", "Redis:\n  auth: *hunter2"),
    ("j.toml", "[Redis]\nauth = hunter2"),
];

#[test]
fn messages_do_not_contain_secrets() {
    let format_kafka_job = |options| format_job("", USER_TABLE, "Kafka", &format!("topic = t, {options}"));
    let mut texts: Vec<_> = SOURCE_OPTIONS_WITH_SECRET.iter().copied().map(format_source_only_job).collect();
    texts.extend(KAFKA_OPTIONS_WITH_SECRET.iter().copied().map(format_kafka_job));
    texts.push(format!("secret = hunter2\n{}", format_source_only_job("port = ${secret}")));
    let mut errors: Vec<_> = texts.iter().map(|text| render_errors(text)).collect();
    for &file in FILES_WITH_SECRET {
        errors.push(load_files(&[file]).unwrap_err().to_string());
    }
    for overrides in [
        build_overrides(&["v=hunter2"], &[]),
        build_overrides(&["hunter2"], &["hunter2"]),
        build_overrides(&[], &["source.Redis.port=hunter2", "source.Redis.auht=hunter2", "sink.x.y=hunter2"]),
    ] {
        let error = parse_job(&format_source_only_job("port = ${v}"), &overrides).unwrap_err();
        errors.push(format!("{overrides:?} {error}"));
    }
    errors.push(load_job("redis://:hunter2@h".as_ref(), &Overrides::default()).unwrap_err().to_string());
    errors.push(format!("{:?}", parse_valid_job(&format_kafka_job("kafka.config.sasl.password = hunter2"))));
    errors.retain(|error| error.contains("hunter2"));
    assert!(errors.is_empty(), "{}", errors.join("\n\n"));
}

#[test]
fn control_characters_are_escaped_in_messages() {
    let errors = ["\u{1b}c\u{9b}\u{202e} = 1", "port = \"\u{1b}[2J\"", "\"\\u001b[2J\" = 1"]
        .map(|line| render_errors(&format_source_only_job(line)));
    let warning = parse_valid_job(&(format_source_only_job("") + "\nenv { \"spark.\\u001b\" = 1 }")).warnings.remove(0);
    for text in errors.iter().chain([&warning]) {
        assert!(text.contains("\\u{1b}") && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text}");
    }
}

#[test]
fn an_option_may_follow_an_unquoted_secret_without_a_space() {
    assert_eq!(get_password(&parse_valid_job(&format_source_only_job("auth=a,db_num=1"))), Some("a"));
    assert_rejected(&format_source_only_job("auth=a,b=1"), "if it is part of a password");
    assert_rejected(&format_source_only_job("auth=\"a\",db_nun=1"), "did you mean `db_num`?");
}

#[test]
fn an_error_names_a_no_break_space_near_it() {
    for file in [
        ("j.conf", "Redis {\n host = h, keys = k\n data_type = \"se\u{a0}t\"\n}"),
        ("j.yaml", "Redis:\n  host: h\n\u{a0} keys: k"),
        ("j.yaml", "Redis:\n  keys: k\n  host:\u{a0}h\n  data_type: set"),
        ("j.toml", "[Redis]\nkeys = \"k\"\nhost\u{a0}= \"h\""),
    ] {
        assert_contains(&load_files(&[file]).unwrap_err().to_string(), "line 3 contains U+00A0 (no-break space)");
    }
    assert_eq!(get_password(&parse_valid_job(&format_source_only_job("\u{a0}auth\u{a0}=\u{a0}a"))), Some("a"));
}
