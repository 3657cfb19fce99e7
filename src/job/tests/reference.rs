//! Checks that `docs/options.md` matches the implemented options.

use std::collections::BTreeSet;
use std::fs;

use super::support::*;
use crate::job::options::{SECTIONS, Section};
use crate::job::parse_job;

fn read_reference() -> String {
    fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/options.md")).unwrap()
}

fn get_section_text(page: &str, section: &Section) -> String {
    let (_, text) = page.split_once(&format!("# {}\n", section.title)).expect(section.title);
    text.split("\n#").next().unwrap().to_owned()
}

/// Returns the option name and the default of each row of a Markdown table.
fn parse_option_rows(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| {
        let (option, rest) = line.strip_prefix("| `")?.split_once("` | ")?;
        Some((option, rest.split(" |").next()?))
    })
}

#[test]
fn reference_lists_exactly_the_implemented_options() {
    let page = read_reference();
    for section in SECTIONS {
        let text = get_section_text(&page, section);
        let documented: BTreeSet<_> = parse_option_rows(&text).map(|(option, _)| option).collect();
        assert_eq!(documented, section.options.iter().copied().collect(), "{}", section.title);
        let aliases = section.aliases.iter().map(|alias| alias.name);
        let unsupported = section.unsupported.iter().map(|option| option.name);
        for name in aliases.chain(unsupported).chain(section.ignored.iter().copied()) {
            assert!(text.contains(&format!("`{name}`")), "{}: {name}", section.title);
        }
    }
}

#[test]
fn setting_a_documented_default_does_not_change_the_job() {
    let page = read_reference();
    let kafka = format_job("", USER_TABLE, "Kafka", "topic = t");
    let redis = format_job("", USER_TABLE, "Redis", "host = other, key = k, data_type = set");
    let console = format_job("", "keys = k, data_type = hash, format = text", "Console", "");
    let mut checked_count = 0;
    for (title, path, text) in [
        ("env", "env", &kafka),
        ("Redis connection", "source.Redis", &kafka),
        ("Redis source", "source.Redis", &kafka),
        ("Table", "source.Redis", &format_job("", "keys = k, data_type = hash", "Console", "")),
        ("Kafka sink", "sink.Kafka", &kafka),
        ("Console sink", "sink.Console", &console),
        ("Redis sink", "sink.Redis", &redis),
    ] {
        let section = SECTIONS.iter().find(|section| section.title == title).unwrap();
        for (option, default) in parse_option_rows(&get_section_text(&page, section)) {
            let Some((default, _)) = default.strip_prefix('`').and_then(|rest| rest.split_once('`')) else { continue };
            let explicit =
                expect_valid(parse_job(text, &build_overrides(&[], &[&format!("{path}.{option}={default}")])));
            assert_eq!(describe_job(&explicit), describe_job(&parse_valid_job(text)), "{option}");
            checked_count += 1;
        }
    }
    assert!(checked_count > 20, "only {checked_count} defaults were found");
}

#[test]
fn first_example_of_the_reference_is_valid() {
    let page = read_reference();
    let example = page.split("```hocon\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    assert_eq!(get_first_table(&parse_valid_job(example)).topic.as_deref(), Some("shop.user"));
}
