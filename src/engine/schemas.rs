//! The registry IDs of a pipeline's schemas.

use crate::error::Result;
use crate::format::SchemaIds;
use crate::job::{Pipeline, TableTypes};
use crate::sink::kafka::registry::{SchemaRegistry, get_placeholder_ids};

/// Both vectors have one element per table.
#[derive(Default)]
pub struct RegisteredSchemas {
    pub ids: Vec<SchemaIds>,
    /// Whether the IDs depend on the rows. If so, `ids` holds placeholders that the writer replaces.
    pub is_deferred: Vec<bool>,
}

pub fn register_schemas(
    registry: &SchemaRegistry,
    pipeline: &Pipeline,
    table_types: &TableTypes,
) -> Result<RegisteredSchemas> {
    let mut schemas = RegisteredSchemas::default();
    for (table_index, table) in pipeline.tables.iter().enumerate() {
        let is_multi_row = table_types.get(table_index).is_multi_row();
        let registered_ids = match &table.topic {
            Some(topic) => Some(registry.register_schemas(table_index, topic, is_multi_row)?),
            None => None,
        };
        if let Some(ids) = registered_ids
            && is_multi_row.is_some()
        {
            schemas.ids.push(ids);
            schemas.is_deferred.push(false);
        } else {
            let placeholder_ids = get_placeholder_ids(table);
            schemas.ids.push(placeholder_ids);
            schemas.is_deferred.push(placeholder_ids.value.is_some());
        }
    }
    Ok(schemas)
}
