//! The Redis type of each table at run time, when `hash_key_parse_mode = kv` is resolved.

use std::sync::{Arc, OnceLock};

use super::model::Pipeline;
use crate::format::{HashMode, RedisType};

/// Clones share their hash modes. A `kv` table is resolved once: from the stored state, or by the first hash read.
#[derive(Clone, Debug)]
pub struct TableTypes(Arc<[TableType]>);

#[derive(Clone, Debug)]
struct TableType {
    declared: RedisType,
    hash_mode: Arc<OnceLock<HashMode>>,
}

impl TableTypes {
    pub fn new(pipeline: &Pipeline) -> Self {
        let declared_types = pipeline.tables.iter().map(|table| table.row.redis_type);
        Self(declared_types.map(|declared| TableType { declared, hash_mode: Arc::default() }).collect())
    }

    /// Returns the types of a subset of the tables, which share their hash modes with `self`.
    pub fn select_tables(&self, table_indexes: impl IntoIterator<Item = usize>) -> Self {
        Self(table_indexes.into_iter().map(|index| self.0[index].clone()).collect())
    }

    /// Returns the table's type. Its hash mode is [`HashMode::Unresolved`] until [`Self::resolve_hash_mode`] is called.
    #[inline]
    pub fn get(&self, table_index: usize) -> RedisType {
        let table = &self.0[table_index];
        table.hash_mode.get().map_or(table.declared, |&mode| RedisType::Hash(mode))
    }

    /// Returns the mode of a `kv` table, after setting it to the result of `infer_mode` if it is unresolved.
    pub fn resolve_hash_mode(&self, table_index: usize, infer_mode: impl FnOnce() -> HashMode) -> HashMode {
        let table = &self.0[table_index];
        assert_eq!(table.declared, RedisType::Hash(HashMode::Unresolved));
        *table.hash_mode.get_or_init(infer_mode)
    }
}
