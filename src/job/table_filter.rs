//! The tables that `--table` selects.

use super::model::Job;
use crate::error::{Error, Result};
use crate::row::format_suggestion;
use crate::text::quote;

/// The default selects every table. A name selects the table of that name in every pipeline.
#[derive(Clone, Debug, Default)]
pub struct TableFilter(Vec<String>);

impl TableFilter {
    /// Fails if a name is not that of a table of `job`. No `names` select every table.
    pub fn new(job: &Job, names: &[String]) -> Result<Self> {
        let known_names = job.pipelines.iter().flat_map(|pipeline| &pipeline.tables).map(|table| table.name());
        if let Some(name) = names.iter().find(|name| known_names.clone().all(|known_name| known_name != *name)) {
            let suggestion = format_suggestion(name, known_names);
            return Err(Error::usage(format!(
                "--table names {}, which is not a table of the job{suggestion}",
                quote(name)
            )));
        }
        Ok(Self(names.to_vec()))
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn includes(&self, table_name: &str) -> bool {
        self.selects_all() || self.0.iter().any(|name| name == table_name)
    }
}
