use super::{FULL, INCREMENTAL, STRINGS, parse_pipeline};
use crate::engine::compatibility::{self, ReconciledManifest};
use crate::engine::topics::list_required_topics;
use crate::format::{HashMode, RedisType};
use crate::job::{Pipeline, Sink, TableTypes};
use crate::ledger::manifest::{Manifest, Run, TopicOffsets};
use crate::sink::kafka::{Topic, TopicRole};

const KV_HASHES: &str =
    r#"keys = "user:*", data_type = hash, hash_key_parse_mode = kv, schema.fields { a = int, b = int }"#;

fn reconcile_manifest(stored: &Manifest, pipeline: &Pipeline, topic_id: &str) -> ReconciledManifest {
    let Sink::Kafka(sink) = &pipeline.sink else { unreachable!() };
    let topic = Topic {
        name: "rows".to_owned(),
        id: topic_id.to_owned(),
        partition_count: 3,
        is_readable: true,
        is_writable: true,
        config: Default::default(),
    };
    compatibility::reconcile_manifest(stored, 0, pipeline, sink, &[topic])
}

/// Returns the manifest of a job that has sent one row of each table.
fn create_manifest(env: &str, source: &str) -> Manifest {
    let mut manifest = reconcile_manifest(&Manifest::default(), &parse_pipeline(env, source, ""), "id-1").manifest;
    manifest.changelog_range.next = 1;
    manifest.run = Some(Run::default());
    for table in &mut manifest.tables {
        table.row_count = 1;
        table.complete_rebuild();
    }
    manifest
}

#[test]
fn an_unchanged_job_keeps_the_manifest() {
    let stored = create_manifest(INCREMENTAL, STRINGS);
    let result = reconcile_manifest(&stored, &parse_pipeline(INCREMENTAL, STRINGS, ""), "id-1");
    assert!(!result.needs_rescan && !result.edits[0].has_changed_pattern && result.warnings.is_empty());
    assert_eq!(result.manifest, stored);
}

#[test]
fn a_recreated_topic_gives_its_table_a_new_id_and_a_warning() {
    let stored = create_manifest(INCREMENTAL, STRINGS);
    let result = reconcile_manifest(&stored, &parse_pipeline(INCREMENTAL, STRINGS, ""), "id-2");
    assert_eq!((result.manifest.tables[0].id, result.manifest.tables[0].row_count), (2, 0));
    assert!(result.needs_rescan && result.warnings[0].contains("has a new topic"), "{:?}", result.warnings);
}

#[test]
fn a_table_that_is_renamed_by_a_wider_pattern_keeps_its_id() {
    let pipeline = parse_pipeline(INCREMENTAL, &STRINGS.replace("user:*", "u*"), "");
    let result = reconcile_manifest(&create_manifest(INCREMENTAL, STRINGS), &pipeline, "id-1");
    assert_eq!((result.manifest.tables[0].name.as_str(), result.manifest.tables[0].id), ("u", 1));
    assert!(result.edits[0].has_changed_pattern && result.needs_rescan && result.warnings.is_empty());
}

#[test]
fn a_removed_table_gives_a_warning() {
    let pipeline = parse_pipeline(INCREMENTAL, &STRINGS.replace("user:*", "order:*"), "");
    let result = reconcile_manifest(&create_manifest(INCREMENTAL, STRINGS), &pipeline, "id-1");
    assert_eq!(result.manifest.tables[0].id, 2);
    assert!(result.warnings[0].contains(r#""user" is no longer in the job"#), "{:?}", result.warnings);
}

#[test]
fn reordered_tables_keep_their_ids() {
    let [first, second] = ["u:a*", "u:b*"].map(|pattern| format!(r#"{{keys = "{pattern}", data_type = string}}"#));
    let stored = create_manifest(INCREMENTAL, &format!("tables_configs = [{first}, {second}]"));
    let pipeline = parse_pipeline(INCREMENTAL, &format!("tables_configs = [{second}, {first}]"), "");
    let tables = reconcile_manifest(&stored, &pipeline, "id-1").manifest.tables;
    let tables: Vec<_> = tables.iter().map(|table| (table.pattern.as_str(), table.id, table.needs_rebuild)).collect();
    assert_eq!(tables, [("u:b*", 2, false), ("u:a*", 1, false)]);
}

#[test]
fn an_edit_that_changes_the_records_or_their_owner_needs_a_rebuild() {
    let stored = create_manifest(INCREMENTAL, STRINGS);
    for (source, sink) in [
        (&*format!("{STRINGS}, splits = 2"), ""),
        (&format!("{STRINGS}, db_num = 1"), ""),
        (&format!("{STRINGS}, deletes = ignore"), "partition_key_fields = [id]"),
        (&STRINGS.replace("string", "set"), ""),
        (&STRINGS.replace("id = int", "id = string"), ""),
        (STRINGS, "partition = 1"),
        (STRINGS, "format = text"),
    ] {
        let result = reconcile_manifest(&stored, &parse_pipeline(INCREMENTAL, source, sink), "id-1");
        assert!(result.manifest.tables[0].needs_rebuild && result.needs_rescan, "{source} {sink}");
    }
}

#[test]
fn added_partitions_need_a_rebuild() {
    let pipeline = parse_pipeline(INCREMENTAL, STRINGS, "");
    for (partition_count, needs_rebuild) in [(3, false), (2, true)] {
        let mut stored = create_manifest(INCREMENTAL, STRINGS);
        let offsets = TopicOffsets { start_offsets: vec![0; partition_count], end_offsets: vec![1; partition_count] };
        stored.tables[0].topic.as_mut().unwrap().checkpoint = Some(offsets);
        assert_eq!(reconcile_manifest(&stored, &pipeline, "id-1").manifest.tables[0].needs_rebuild, needs_rebuild);
    }
}

#[test]
fn an_edited_table_of_an_unfinished_full_batch_starts_again() {
    let pipeline = parse_pipeline(FULL, &STRINGS.replace("id = int", "id = string"), "");
    let result = reconcile_manifest(&create_manifest(FULL, STRINGS), &pipeline, "id-1");
    assert_eq!((result.manifest.tables[0].id, result.manifest.tables[0].needs_rebuild), (2, false));
    assert!(result.needs_rescan && result.warnings[0].contains("sent again"), "{:?}", result.warnings);
}

#[test]
fn the_stored_hash_mode_resolves_kv_and_all_splits_must_agree_on_it() {
    let pipeline = parse_pipeline(INCREMENTAL, KV_HASHES, "");
    let table_types = TableTypes::new(&pipeline);
    let mut manifest = create_manifest(INCREMENTAL, KV_HASHES);
    manifest.tables[0].row_per_field = Some(true);
    compatibility::restore_hash_modes(&manifest, &pipeline, &table_types).unwrap();
    assert_eq!(table_types.get(0), RedisType::Hash(HashMode::Entries));

    manifest.tables[0].row_per_field = Some(false);
    assert!(compatibility::restore_hash_modes(&manifest, &pipeline, &table_types).is_err());
}

#[test]
fn the_required_topics_follow_the_delivery_policy() {
    let state = TopicRole::State { split_count: 1 };
    let append_only = TopicRole::AppendOnly { has_stream_ids: false };
    for (env, sink_options, expected_roles) in [
        (INCREMENTAL, "", &[TopicRole::Upsert, state][..]),
        (INCREMENTAL, "partition_key_fields = [id]", &[TopicRole::Permanent { has_stream_ids: false }, state]),
        (FULL, "dead_letter_topic = errors", &[append_only, TopicRole::DeadLetters, state]),
        (FULL, "semantics = NON", &[append_only]),
    ] {
        let pipeline = parse_pipeline(env, &format!("{STRINGS}, deletes = ignore"), sink_options);
        let Sink::Kafka(sink) = &pipeline.sink else { unreachable!() };
        let roles: Vec<_> = list_required_topics(&pipeline, sink).into_iter().map(|(_, role)| role).collect();
        assert_eq!(roles, expected_roles, "{env}, {sink_options}");
    }
}
