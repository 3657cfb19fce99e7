//! The options that describe how values are stored.

use std::collections::HashSet;

use super::support::*;

fn format_table_job(table_options: &str, column_options: &str) -> String {
    let table = format!(
        "keys = k, data_type = hash, {table_options}\nschema.columns = [{{ name = a, type = int, {column_options} }}]"
    );
    format_job("", &table, "Console", "")
}

fn compute_hash(table_options: &str, column_options: &str) -> u64 {
    let job = parse_valid_job(&format_table_job(table_options, column_options));
    get_first_table(&job).compute_definition_hash(&job.pipelines[0])
}

#[test]
fn each_option_that_affects_records_changes_the_definition_hash() {
    let table_options = [
        "",
        "format = java",
        "format = php",
        "key_format = java",
        "compression = gzip",
        "hash_field_format = json",
        "hash_value_format = json",
        "root_path = data",
        "null_values = [undefined]",
        "epoch_unit = ms",
        "rounding = down",
    ];
    let column_options = [r#"path = "b.c""#, "epoch_unit = ms", "rounding = down"];
    let table_hashes = table_options.map(|options| compute_hash(options, ""));
    let column_hashes = column_options.map(|options| compute_hash("", options));
    assert_eq!(
        table_hashes.iter().chain(&column_hashes).collect::<HashSet<_>>().len(),
        table_options.len() + column_options.len()
    );
    assert_eq!(compute_hash("compression = none, hash_value_format = text, null_values = []", ""), table_hashes[0]);
}

#[test]
fn invalid_and_contradictory_options_are_rejected() {
    for (table_options, column_options, expected) in [
        (r#"exclude_keys = ["k*"]"#, "", "excludes every key"),
        (r#"exclude_keys = [""]"#, "", "must be a pattern"),
        ("compression = brotli", "", "`compression` must be"),
        (r#"root_path = "a..b""#, "", "`root_path` must be a path"),
        ("", r#"path = "a[x]""#, "`path` must be a path"),
        ("format = java, hash_value_format = json", "", "contradicts `format`"),
        ("root_path = a, hash_key_parse_mode = kv", "", "instead of `kv`"),
        ("read_key_enabled = true, key_field_name = a", "path = b", "already filled by key_field_name"),
    ] {
        let result = crate::job::parse_job(&format_table_job(table_options, column_options), &Default::default());
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
