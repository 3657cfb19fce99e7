//! Generates random job definitions and random edits of them.

use fastrand::Rng;

use super::definition::{JobDefinition, Mode, SinkDefinition, SourceDefinition, TableDefinition};
use crate::support::Table;

const MAX_TABLE_COUNT: usize = 4;
const SOURCE_NAMES: [&str; 2] = ["first", "second"];
const TOPIC_INFIXES: [&str; 3] = ["t0", "t1", "t2"];
const TOPIC_SUFFIXES: [Option<&str>; 3] = [None, Some("x"), Some("y")];
const FORMATS: [&str; 3] = ["json", "text", "avro"];
const COLUMN_TYPES: [&str; 2] = ["bigint", "string"];
/// No key has this prefix.
const MISTYPED_PREFIX: &str = "pp:";

/// Changes the job, possibly to an invalid or equal one.
type EditFunction = fn(&mut JobDefinition, &mut Rng);

/// The weight, the label and the function of each kind of edit. An edit that few jobs accept has a higher weight.
const EDITS: &[(usize, &str, EditFunction)] = &[
    (7, "add a sink", add_sink),
    (10, "remove a sink", |job, rng| remove_item(&mut job.sinks, rng)),
    (10, "reorder the sinks", |job, _| job.sinks.reverse()),
    (12, "add a source", add_source),
    (10, "remove a source", |job, rng| remove_item(&mut job.sources, rng)),
    (5, "reorder the sources", |job, _| job.sources.reverse()),
    (2, "add a table", add_table),
    (3, "remove a table", |job, rng| remove_item(&mut choose_item(&mut job.sources, rng).tables, rng)),
    (3, "reorder the tables", |job, rng| choose_item(&mut job.sources, rng).tables.reverse()),
    (12, "move a table to the other source", move_table),
    (2, "mistype a pattern", |job, rng| choose_table(job, rng).key_prefix = MISTYPED_PREFIX),
    (4, "narrow a pattern", narrow_pattern),
    (4, "widen a pattern", widen_pattern),
    (2, "switch a table's topic", |job, rng| choose_table(job, rng).topic_suffix = choose_value(TOPIC_SUFFIXES, rng)),
    (2, "switch a sink's topics", |job, rng| choose_sink(job, rng).topic_infix = choose_value(TOPIC_INFIXES, rng)),
    (3, "change a column's type", |job, rng| choose_table(job, rng).column_type = choose_value(COLUMN_TYPES, rng)),
    (3, "change the format", |job, rng| choose_sink(job, rng).format = choose_value(FORMATS, rng)),
    (1, "toggle the key header", |job, rng| choose_sink(job, rng).has_key_header ^= true),
    (3, "rename the key column", |job, rng| job.key_column = choose_value(["key", "redis_key"], rng)),
    (4, "change the splits", |job, rng| choose_item(&mut job.sources, rng).split_count = rng.usize(1..=3)),
    (4, "change the partition", |job, rng| {
        choose_sink(job, rng).partition = choose_value([None, Some(0), Some(1)], rng);
    }),
    (4, "change a data type", |job, rng| choose_table(job, rng).data_type = choose_value(Table::ALL, rng)),
    (1, "toggle `deletes`", |job, rng| choose_table(job, rng).ignores_deletes ^= true),
    (1, "change the database", |job, rng| choose_item(&mut job.sources, rng).db ^= 1),
    (6, "change the mode", |job, rng| {
        job.mode = choose_value([Mode::FullBatch, Mode::Incremental, Mode::Streaming], rng);
    }),
];

pub fn choose_value<T: Copy, const N: usize>(values: [T; N], rng: &mut Rng) -> T {
    values[rng.usize(..N)]
}

fn choose_item<'a, T>(items: &'a mut [T], rng: &mut Rng) -> &'a mut T {
    &mut items[rng.usize(..items.len())]
}

fn choose_table<'a>(job: &'a mut JobDefinition, rng: &mut Rng) -> &'a mut TableDefinition {
    choose_item(&mut choose_item(&mut job.sources, rng).tables, rng)
}

fn choose_sink<'a>(job: &'a mut JobDefinition, rng: &mut Rng) -> &'a mut SinkDefinition {
    choose_item(&mut job.sinks, rng)
}

fn insert_item<T>(items: &mut Vec<T>, item: T, rng: &mut Rng) {
    items.insert(rng.usize(..=items.len()), item);
}

fn remove_item<T>(items: &mut Vec<T>, rng: &mut Rng) {
    items.remove(rng.usize(..items.len()));
}

fn generate_table(rng: &mut Rng) -> TableDefinition {
    TableDefinition {
        id: rng.u32(..1_000),
        key_prefix: choose_value(["p:", "p:", "p:", "q:", "q:", "p:a", "p:b"], rng),
        data_type: choose_value(Table::ALL, rng),
        topic_suffix: choose_value(TOPIC_SUFFIXES, rng),
        column_type: "bigint",
        ignores_deletes: rng.u8(..20) == 0,
    }
}

fn add_table(job: &mut JobDefinition, rng: &mut Rng) {
    let table = generate_table(rng);
    if job.iter_tables().count() < MAX_TABLE_COUNT && job.iter_tables().all(|other| other.id != table.id) {
        insert_item(&mut choose_item(&mut job.sources, rng).tables, table, rng);
    }
}

fn add_source(job: &mut JobDefinition, rng: &mut Rng) {
    let table = generate_table(rng);
    if job.sources.len() < 2 && job.iter_tables().all(|other| other.id != table.id) {
        let name = choose_value(SOURCE_NAMES, rng);
        let source = SourceDefinition { name, db: rng.u8(..2), split_count: 1, tables: vec![table] };
        insert_item(&mut job.sources, source, rng);
    }
}

fn add_sink(job: &mut JobDefinition, rng: &mut Rng) {
    let sink = SinkDefinition {
        topic_infix: choose_value(TOPIC_INFIXES, rng),
        format: choose_value(["json", "json", "text", "avro"], rng),
        has_key_header: rng.u8(..3) == 0,
        partition: (rng.u8(..8) == 0).then_some(1),
    };
    if job.sinks.len() < 2 {
        insert_item(&mut job.sinks, sink, rng);
    }
}

fn move_table(job: &mut JobDefinition, rng: &mut Rng) {
    if let [first, second] = &mut job.sources[..] {
        let (from, to) = if rng.bool() { (first, second) } else { (second, first) };
        to.tables.extend(from.tables.pop());
    }
}

fn narrow_pattern(job: &mut JobDefinition, rng: &mut Rng) {
    let table = choose_table(job, rng);
    table.key_prefix = match table.key_prefix {
        "p:" => choose_value(["p:a", "p:b"], rng),
        "q:" => "q:a",
        key_prefix => key_prefix,
    };
}

fn widen_pattern(job: &mut JobDefinition, rng: &mut Rng) {
    let table = choose_table(job, rng);
    table.key_prefix = if table.key_prefix.starts_with('p') { "p:" } else { "q:" };
}

/// Applies `edit` if the result is valid and differs from `job`, and returns whether it did.
fn try_edit(job: &mut JobDefinition, edit: EditFunction, rng: &mut Rng) -> bool {
    let mut edited_job = job.clone();
    edit(&mut edited_job, rng);
    let is_accepted = edited_job != *job && edited_job.is_valid();
    if is_accepted {
        *job = edited_job;
    }
    is_accepted
}

pub fn generate_job(rng: &mut Rng) -> JobDefinition {
    let mode = if rng.u8(..8) == 0 { Mode::FullBatch } else { Mode::Incremental };
    let mut job = JobDefinition { mode, key_column: "key", sources: Vec::new(), sinks: Vec::new() };
    add_source(&mut job, rng);
    add_sink(&mut job, rng);
    job.sources[0].split_count = choose_value([1, 1, 1, 2], rng);
    let optional_edits: [(u8, EditFunction); 4] = [(70, add_table), (40, add_table), (20, add_source), (20, add_sink)];
    for (percent, edit) in optional_edits {
        if rng.u8(..100) < percent {
            try_edit(&mut job, edit, rng);
        }
    }
    job
}

/// Applies a random edit to `job`, and returns its label.
pub fn apply_random_edit(job: &mut JobDefinition, rng: &mut Rng) -> &'static str {
    let weighted_edits: Vec<_> = EDITS.iter().flat_map(|edit| std::iter::repeat_n(edit, edit.0)).collect();
    loop {
        let &(_, label, edit) = weighted_edits[rng.usize(..weighted_edits.len())];
        if try_edit(job, edit, rng) {
            return label;
        }
    }
}
