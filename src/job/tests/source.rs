use std::time::Duration;

use super::support::*;
use crate::format::InputFormat;
use crate::job::{ChangeFeed, Mode, RedisConfig, Table};

fn parse_connection(options: &str) -> RedisConfig {
    parse_valid_job(&format!("Redis {{ keys = k, data_type = string, {options} }}")).pipelines[0].source.redis.clone()
}

#[test]
fn env_defaults_depend_on_the_job_mode() {
    let parse_env = |env| parse_valid_job(&format_job(env, USER_TABLE, "Console", "")).env;
    let batch = parse_env("");
    let streaming = parse_env("job.mode = streaming, snapshot = incremental");
    assert_eq!(batch.checkpoint_interval.as_millis(), 1000);
    assert_eq!(batch.retry_timeout, Some(Duration::from_mins(5)));
    assert_eq!(streaming.mode, Mode::Streaming);
    assert_eq!(streaming.checkpoint_interval.as_millis(), 100);
    assert_eq!(streaming.retry_timeout, None);
    let nested =
        parse_env("checkpoint { interval = 2s }, read_limit { rows_per_second = \"7\" }, retry.timeout = none");
    assert_eq!(nested.checkpoint_interval.as_secs(), 2);
    assert_eq!(nested.rows_per_second, Some(7));
    assert_eq!(nested.retry_timeout, None);
    for (text, seconds) in [("90000", 90), ("5m", 300), ("\"5 minutes\"", 300), ("1H30M", 5400), ("2d", 172_800)] {
        let job = parse_valid_job(&format_job(&format!("retry.timeout = {text}"), USER_TABLE, "Console", ""));
        assert_eq!(job.env.retry_timeout, Some(Duration::from_secs(seconds)), "{text}");
    }
    let job = parse_valid_job(&format_job("metrics.listen = \"localhost:9464\"", USER_TABLE, "Console", ""));
    assert_eq!(resolve_settings(&job).metrics_address, "127.0.0.1:9464".parse().ok());
}

#[test]
fn options_of_other_engines_are_ignored_with_a_warning() {
    let env = "job.retry.times = 3, checkpoint.timeout = 9, spark { app.name = x }, execution { parallelism = 3 }";
    let job = parse_valid_job(&format_job(
        env,
        &format!("{USER_TABLE}, parallelism = 4"),
        "Console",
        "multi_table_sink_replica = 2",
    ));
    assert_eq!(job.warnings.len(), 5, "{:?}", job.warnings);
    assert_eq!(resolve_settings(&job).parallelism, 3, "{:?}", job.warnings);
    assert_eq!(job.warnings[0], "job:1: `job.retry.times` has no effect in keyferry");
}

#[test]
fn url_is_decoded_and_separate_options_override_it() {
    let parsed = RedisConfig::from_url("rediss://ann:p%40ss@[::1]:7000/3").unwrap();
    assert_eq!(parsed.seeds[0].to_string(), "[::1]:7000");
    assert_eq!(parsed.db, 3);
    assert!(parsed.tls.is_some());
    assert_eq!(parsed.credentials.user.as_deref(), Some("ann"));
    assert_eq!(expose_optional_secret(&parsed.credentials.password), Some("p@ss"));
    let overridden = parse_connection("url = \"redis://:old@h:1/2\", auth = new, port = 9");
    assert_eq!(overridden.seeds[0].to_string(), "h:9");
    assert_eq!(overridden.db, 2);
    assert_eq!(expose_optional_secret(&overridden.credentials.password), Some("new"));
    for url in ["http://:hunter2@h", "redis://:hunter2/x@h", "redis://:hunter2#@h", "redis://h?password=hunter2", "h:1"]
    {
        assert!(!RedisConfig::from_url(url).unwrap_err().contains("hunter2"));
    }
}

#[test]
fn common_address_formats_are_accepted() {
    for (options, expected) in [
        ("host = 127.0.0.1", "127.0.0.1:6379"),
        ("host = \"h:7000\"", "h:7000"),
        ("host = \"::1\", port = 2", "[::1]:2"),
        ("host = \" h \", port = 2.0", "h:2"),
        ("mode = cluster, host = h", "h:6379"),
        ("mode = cluster, nodes = \"a:1, [::1]:2\"", "a:1 [::1]:2"),
        ("mode = sentinel, master_name = m, nodes = [a, \"b:5\"]", "a:26379 b:5"),
    ] {
        let seeds: Vec<_> = parse_connection(options).seeds.iter().map(ToString::to_string).collect();
        assert_eq!(seeds.join(" "), expected);
    }
    let sentinel = parse_connection("mode = sentinel, master_name = m, host = h, sentinel_auth = s").sentinel.unwrap();
    assert_eq!(expose_optional_secret(&sentinel.credentials.unwrap().password), Some("s"));
}

#[test]
fn invalid_source_options_are_rejected() {
    for (options, expected) in [
        ("tls.server_name = \"*.example\"", "without a port or a wildcard"),
        ("mode = sentinel", "`master_name` is missing"),
        ("master_name = m", "requires `mode = sentinel`"),
        ("port = 65536", "from 1 to 65535"),
        ("host = \"h:1\", port = 2", "differs from `port`"),
        ("tls.ca_file = absent.pem", "is not an existing file"),
        ("url = \"rediss://h\", tls = false", "`tls` is false"),
        ("splits = [\"0-9000\", \"9000-16383\"]", "overlap in the slots 9000-9000"),
        ("splits = [\"0-99\", \"200-16383\"]", "do not cover the slots 100-199"),
        ("splits = [\"0-99\"]", "do not cover the slots 100-16383"),
        ("splits = [\"0-16384\"]", "a range of the slots"),
        ("splits = 0", "from 1 to 1024"),
        ("time_zone = \"UTC+8\"", "must be a time zone"),
        ("format = text, field_delimiter = \"\\\\s+\"", "not a regular expression"),
        ("key_template = \"user:*\"", "must name a column"),
        ("schema.fields { a = int }, key_template = \"user:{id}\"", "`id`"),
        ("schema { fields { a = int }, columns = [{ name = a, type = int }] }", "set only one"),
        ("schema.fields {}", "from 1 to 10000 columns"),
        ("schema.columns = [{ name = a, type = int }, { name = a, type = int }]", "the same name"),
        ("schema.columns = [{ name = a, type = int, defaultValue = x }]", "default"),
        ("schema { fields { id = int }, primaryKey { name = p, columnNames = [ib] } }", "did you mean `id`?"),
        ("schema.table = a.b.c.d", "`database.schema.table`"),
    ] {
        assert_rejected(&format_source_only_job(options), expected);
    }
    let tables = "tables_configs = [{ keys = a, data_type = set }]";
    assert_rejected(&format!("Redis {{ host = h, format = text, {tables} }}"), "move it into an entry");
}

#[test]
fn splits_cover_each_slot_exactly_once() {
    for split_count in [1, 2, 3, 7, 1000, 1024] {
        let splits = parse_valid_job(&format_source_only_job(&format!("splits = {split_count}"))).pipelines[0]
            .source
            .splits
            .clone();
        assert_eq!(splits.len(), split_count);
        assert!(splits.into_iter().flatten().eq(0..16384));
    }
    let job = parse_valid_job(&format_source_only_job("splits = [\"101-16383\", 100, \"0 - 99\"], change_feed = Poll"));
    let source = &job.pipelines[0].source;
    assert_eq!(source.splits, [101..=16383, 100..=100, 0..=99]);
    assert_eq!(source.change_feed, Some(ChangeFeed::Poll));
}

#[test]
fn mass_delete_on_a_table_overrides_that_on_its_source() {
    let tables = "{ keys = a, data_type = set }, { keys = b, data_type = set, mass_delete = allow }, \
                  { keys = c, data_type = set, mass_delete = stop }";
    for (options, expected) in [
        (format!("tables_configs = [{tables}]"), &[false, true, false][..]),
        (format!("tables_configs = [{tables}], mass_delete = allow"), &[true, true, false]),
        ("keys = a, data_type = set, mass_delete = allow".to_owned(), &[true]),
    ] {
        let job = parse_valid_job(&format!("Redis {{ host = h, {options} }}"));
        let actual: Vec<_> = job.pipelines[0].tables.iter().map(|table| table.allow_mass_delete).collect();
        assert_eq!(actual, expected, "{options}");
    }
}

#[test]
fn table_names_are_unique() {
    let format_entry = |keys| format!("{{ keys = \"{keys}\", data_type = set }}");
    let entries = ["*", "user:*", "user_*", "a:[0-9]?:b-c", "订单:*", "x:*"].map(format_entry).join(",");
    let job = parse_valid_job(&format!(
        "Redis {{ host = h, table_list = [{entries}, {{ keys = y, data_type = set, schema.table = x }}] }}"
    ));
    let names: Vec<_> = job.pipelines[0].tables.iter().map(Table::name).collect();
    assert_eq!(names, ["all_keys", "user", "user_2", "a_b_c", "订单", "x_2", "x"]);
    assert_eq!(job.warnings.len(), 2);
    let duplicate_tables = "{ keys = y, data_type = set, schema.table = x }".repeat(2);
    assert_rejected(&format!("Redis {{ host = h, table_list = [{duplicate_tables}] }}"), "the same name");
}

#[test]
fn delimiter_accepts_regular_expression_escapes() {
    for (escaped, expected) in
        [("|", "|"), (r"\\|", "|"), (r"\\|\\|", "||"), (r"\t", "\t"), (r"\\t", "\t"), (r"\\", "\\")]
    {
        let job = parse_valid_job(&format_source_only_job(&format!("format = text, field_delimiter = \"{escaped}\"")));
        assert_eq!(get_first_table(&job).row.input_format, InputFormat::Text { delimiter: expected.into() });
    }
}

#[test]
fn columns_keep_their_names_order_and_defaults() {
    let fields_job = parse_valid_job(&format_source_only_job(
        "schema.fields { z = int, a.b = int, \"x:y@$\" = int, source { q = int } }\nschema.fields.c = int",
    ));
    assert_eq!(get_column_names(&fields_job), ["z", "a.b", "x:y@$", "source", "c"]);
    let columns_job = parse_valid_job(&format_source_only_job(
        r#"schema.columns = [
          { name = price, type = "decimal(4, 2)", nullable = false, defaultValue = 1.10, columnLength = 4 }
          { name = tags, type = array<string>, defaultValue = [007] }
        ], time_zone = "+08:00""#,
    ));
    let row = &get_first_table(&columns_job).row;
    let defaults: Vec<_> =
        row.schema.iter().flatten().map(|column| (column.nullable, column.default.as_deref())).collect();
    assert_eq!(defaults, [(false, Some("1.10")), (true, Some("[\"007\"]"))]);
    assert_eq!(row.time_zone.to_offset(jiff::Timestamp::UNIX_EPOCH).seconds(), 8 * 3600);
}

#[test]
fn relative_paths_are_resolved_against_the_job_file_directory() {
    let avro = "\u{feff}{\"type\":\"record\",\"name\":\"r\",\"fields\":[{\"name\":\"id\",\"type\":\"long\"}]}";
    let text = format_source_only_job("schema_file = \"../s.avsc\", tls { ca_file = ca.pem }");
    let job = expect_valid(load_files(&[("jobs/j.conf", &text), ("s.avsc", avro), ("jobs/ca.pem", "")]));
    assert_eq!(get_column_names(&job), ["id"]);
    assert!(get_first_source(&job).redis.tls.clone().unwrap().ca_file.unwrap().ends_with("jobs/ca.pem"));
    assert_eq!(
        ["tls {}", "tls = true", "tls = false"].map(|tls| parse_connection(&format!("host = h, {tls}")).tls.is_some()),
        [true, true, false]
    );
}

#[test]
fn base64_password_is_decoded_and_an_unknown_shade_identifier_is_rejected() {
    let format_shaded_job = |shade, auth| {
        format_job(&format!("shade.identifier = {shade}"), &format!("{USER_TABLE}, auth = {auth}"), "Console", "")
    };
    assert_eq!(get_password(&parse_valid_job(&format_shaded_job("base64", "U2VhVHVubmVs"))), Some("SeaTunnel"));
    assert_rejected(&format_shaded_job("base64", "not-base64"), "`auth` must be base64-encoded text");
    assert_rejected(&format_shaded_job("aes", "x"), "must be one of `base64`");
}
