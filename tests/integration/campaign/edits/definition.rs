//! The model of a job file. Every sink reads every source.

use std::fmt;

use serde_json::{Value, json};

use crate::support::Table;

/// The partition count of a new topic.
pub const INITIAL_PARTITION_COUNT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    FullBatch,
    Incremental,
    Streaming,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobDefinition {
    pub mode: Mode,
    /// The name of the column with the Redis key, in every table.
    pub key_column: &'static str,
    pub sources: Vec<SourceDefinition>,
    pub sinks: Vec<SinkDefinition>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceDefinition {
    pub name: &'static str,
    pub db: u8,
    pub split_count: usize,
    pub tables: Vec<TableDefinition>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TableDefinition {
    /// Identifies the table across edits.
    pub id: u32,
    /// The pattern is this prefix followed by `*`.
    pub key_prefix: &'static str,
    pub data_type: Table,
    /// The last part of the topic's name. A table without one also has no `schema.table`, so its name is derived.
    pub topic_suffix: Option<&'static str>,
    /// The type of the column `n`: `bigint` or `string`.
    pub column_type: &'static str,
    pub ignores_deletes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SinkDefinition {
    /// The part of each topic's name that follows the job name.
    pub topic_infix: &'static str,
    pub format: &'static str,
    /// Whether the key column is a header instead of a part of the value.
    pub has_key_header: bool,
    pub partition: Option<i32>,
}

/// A table of one pipeline.
#[derive(Clone)]
pub struct BoundTable {
    pub table: TableDefinition,
    pub sink: SinkDefinition,
    pub db: u8,
    pub key_column: &'static str,
    /// The name of the topic, without the job name.
    pub topic: String,
}

impl TableDefinition {
    /// Returns `None` if the name is derived from the pattern.
    pub fn get_name(&self) -> Option<String> {
        self.topic_suffix.map(|topic_suffix| format!("{topic_suffix}.table{}", self.id))
    }

    pub fn get_redis_type(&self) -> &'static str {
        if self.data_type == Table::Entries { "hash" } else { self.data_type.get_name() }
    }

    pub fn is_stream(&self) -> bool {
        self.data_type == Table::Streams
    }

    pub fn forwards_deletes(&self) -> bool {
        !self.ignores_deletes && !self.is_stream()
    }

    pub fn has_composite_key(&self) -> bool {
        !matches!(self.data_type, Table::Strings | Table::Hashes)
    }

    pub fn matches_key(&self, redis_key: &str) -> bool {
        redis_key.starts_with(self.key_prefix)
    }

    fn may_share_record_keys(&self, other: &Self) -> bool {
        self.has_composite_key() == other.has_composite_key()
            && (self.matches_key(other.key_prefix) || other.matches_key(self.key_prefix))
    }

    fn build_config(&self, key_column: &str) -> Value {
        let mut config = self.data_type.build_config();
        config["keys"] = json!(format!("{}*", self.key_prefix));
        config["schema"]["fields"]["n"] = json!(self.column_type);
        config["read_key_enabled"] = json!(true);
        config["key_field_name"] = json!(key_column);
        // Small pages let a crash leave a scan partly committed.
        config["batch_size"] = json!(8);
        if let Some(name) = self.get_name() {
            config["schema"]["table"] = json!(name);
        }
        if self.ignores_deletes {
            config["deletes"] = json!("ignore");
        }
        config
    }
}

impl JobDefinition {
    pub fn iter_tables(&self) -> impl Iterator<Item = &TableDefinition> {
        self.sources.iter().flat_map(|source| &source.tables)
    }

    pub fn bind_tables(&self) -> Vec<BoundTable> {
        let mut bound_tables = Vec::new();
        for &sink in &self.sinks {
            for source in &self.sources {
                for &table in &source.tables {
                    let topic = format!("{}.{}", sink.topic_infix, table.topic_suffix.unwrap_or("all"));
                    bound_tables.push(BoundTable { table, sink, db: source.db, key_column: self.key_column, topic });
                }
            }
        }
        bound_tables
    }

    pub fn count_pipelines(&self) -> usize {
        self.sources.len() * self.sinks.len()
    }

    /// Returns false if a block is empty, two sources have the same name, or two tables could write the same record.
    pub fn is_valid(&self) -> bool {
        let tables = self.bind_tables();
        let has_conflict = tables.iter().enumerate().any(|(index, later)| {
            let mut earlier_tables = tables[..index].iter().filter(|earlier| earlier.topic == later.topic);
            earlier_tables.any(|earlier| earlier.table.may_share_record_keys(&later.table))
        });
        !tables.is_empty()
            && !has_conflict
            && self.sources.iter().all(|source| !source.tables.is_empty())
            && self.sources[1..].iter().all(|source| source.name != self.sources[0].name)
    }

    pub fn list_transactional_ids(&self, job_name: &str) -> Vec<String> {
        let mut ids = Vec::new();
        for sink_index in 0..self.sinks.len() {
            for source in &self.sources {
                let suffix =
                    if self.count_pipelines() > 1 { format!(".{}.{sink_index}", source.name) } else { String::new() };
                ids.extend((0..source.split_count).map(|split| format!("keyferry.{job_name}{suffix}.{split}")));
            }
        }
        ids
    }

    /// Returns the content of the job file, as JSON.
    pub fn build_job_file(&self, job_name: &str, redis_port: u16, bootstrap_servers: &str) -> Value {
        let mut env = json!({ "job.name": job_name, "parallelism": 1 });
        match self.mode {
            Mode::FullBatch => {}
            Mode::Incremental => env["snapshot"] = json!("incremental"),
            Mode::Streaming => env["job.mode"] = json!("STREAMING"),
        }
        let build_source = |source: &SourceDefinition| {
            let tables: Vec<_> = source.tables.iter().map(|table| table.build_config(self.key_column)).collect();
            json!({
                "plugin_name": "Redis", "plugin_output": source.name, "host": "127.0.0.1", "port": redis_port,
                "db_num": source.db, "splits": source.split_count, "tables_configs": tables,
            })
        };
        let source_names: Vec<_> = self.sources.iter().map(|source| source.name).collect();
        let build_sink = |sink: &SinkDefinition| {
            json!({
                "plugin_name": "Kafka", "plugin_input": source_names, "bootstrap.servers": bootstrap_servers,
                "topic": format!("{job_name}.{}.${{database_name:all}}", sink.topic_infix),
                "topic.partitions": INITIAL_PARTITION_COUNT, "format": sink.format, "partition": sink.partition,
                "kafka_headers_fields": sink.has_key_header.then_some([self.key_column]),
            })
        };
        let sources: Vec<_> = self.sources.iter().map(build_source).collect();
        let sinks: Vec<_> = self.sinks.iter().map(build_sink).collect();
        json!({ "env": env, "source": sources, "sink": sinks })
    }
}

impl fmt::Display for TableDefinition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, key_prefix, data_type, column_type, .. } = self;
        write!(formatter, "#{id} {key_prefix}* {} n={column_type}", data_type.get_name())?;
        if let Some(name) = self.get_name() {
            write!(formatter, " schema.table={name}")?;
        }
        formatter.write_str(if self.ignores_deletes { " deletes=ignore" } else { "" })
    }
}

impl fmt::Display for JobDefinition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} key_field_name={}", self.mode, self.key_column)?;
        for SourceDefinition { name, db, split_count, tables } in &self.sources {
            let tables: Vec<_> = tables.iter().map(TableDefinition::to_string).collect();
            write!(formatter, "; source {name} db={db} splits={split_count} [{}]", tables.join(", "))?;
        }
        for sink in &self.sinks {
            write!(formatter, "; sink {} {}", sink.topic_infix, sink.format)?;
            formatter.write_str(if sink.has_key_header { " key-header" } else { "" })?;
            if let Some(partition) = sink.partition {
                write!(formatter, " partition={partition}")?;
            }
        }
        Ok(())
    }
}
