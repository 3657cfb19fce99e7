//! Decides whether a table's hashes are read with `HGETALL`, or only their declared fields with `HMGET`. No I/O.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use bytes::Bytes;

use crate::format::is_field_of_column;

/// The limit of selected names, as a multiple of the number of declared fields.
const MAX_NAMES_PER_FIELD: usize = 4;

pub struct FieldSelector {
    /// The hash fields that the columns need, or `None` if they need all.
    declared_fields: Option<Vec<String>>,
    /// The declared fields, and the variants and flattened fields that have been found in hashes.
    selected_names: RefCell<Arc<[Bytes]>>,
    /// A moving average of the hashes' field counts. It starts high, so that the first reads never fetch a wide hash
    /// with `HGETALL`.
    mean_field_count: Cell<f64>,
}

/// Returns the field count up to which `HGETALL` costs Redis no more than `HMGET` of `declared_count` fields.
fn compute_hgetall_limit(declared_count: usize) -> f64 {
    declared_count as f64 * 1.5 + 4.0
}

impl FieldSelector {
    pub fn new(declared_fields: Option<Vec<String>>) -> Self {
        let names: Arc<[Bytes]> = declared_fields.iter().flatten().map(|name| Bytes::from(name.clone())).collect();
        Self {
            mean_field_count: Cell::new(compute_hgetall_limit(names.len()) * 2.0),
            declared_fields,
            selected_names: RefCell::new(names),
        }
    }

    pub fn declared_fields(&self) -> &[String] {
        self.declared_fields.as_deref().unwrap_or_default()
    }

    /// Returns whether `name` is a variant of a declared field's name, or one of its flattened fields.
    pub fn is_declared(&self, name: &[u8]) -> bool {
        self.declared_fields().iter().any(|declared| is_field_of_column(name, declared))
    }

    #[inline]
    pub fn record_field_count(&self, field_count: usize) {
        self.mean_field_count.update(|mean| mean + (field_count as f64 - mean) / 16.0);
    }

    /// Returns the names for `HMGET`, or `None` if the hashes are to be read with `HGETALL`.
    pub fn select_fields(&self) -> Option<Arc<[Bytes]>> {
        let declared_count = self.declared_fields.as_ref()?.len();
        let are_hashes_wide = self.mean_field_count.get() > compute_hgetall_limit(declared_count);
        are_hashes_wide.then(|| self.selected_names.borrow().clone())
    }

    /// Adds a variant of a declared field to the selected names. Returns false if there are too many names.
    pub fn try_add_name(&self, name: &[u8]) -> bool {
        let mut selected_names = self.selected_names.borrow_mut();
        if selected_names.iter().any(|selected| selected == name) {
            return true;
        }
        if selected_names.len() >= MAX_NAMES_PER_FIELD * self.declared_fields().len() {
            return false;
        }
        *selected_names = selected_names.iter().cloned().chain([Bytes::copy_from_slice(name)]).collect();
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_selected_until_the_hashes_are_known_to_be_narrow() {
        assert_eq!(FieldSelector::new(None).select_fields(), None);
        let selector = FieldSelector::new(Some(vec!["name".to_owned()]));
        assert_eq!(*selector.select_fields().unwrap(), ["name"]);
        for _ in 0..100 {
            selector.record_field_count(2);
        }
        assert_eq!(selector.select_fields(), None);
    }

    #[test]
    fn the_number_of_case_variants_is_limited() {
        let selector = FieldSelector::new(Some(vec!["name".to_owned()]));
        let names = [b"Name", b"NAME", b"nAme", b"naMe", b"Name"];
        assert_eq!(names.map(|name| selector.try_add_name(name)), [true, true, true, false, true]);
        assert_eq!(*selector.select_fields().unwrap(), ["name", "Name", "NAME", "nAme"]);
    }
}
