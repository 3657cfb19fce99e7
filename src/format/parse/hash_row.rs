//! Fills the columns of a row from the name-value pairs of a hash or a stream entry.

use bumpalo::collections::Vec as BumpVec;

use super::field_name::compare_names;
use super::flattened::assemble_flattened_value;
use super::json_row::is_map_value;
use super::navigation::follow_path;
use super::raw_value::{RawKind, RawValue};
use super::row_parser::RowParser;
use crate::format::arena::{RowArena, format_size_error};
use crate::format::error::{BadRow, RowResult, to_excerpt};
use crate::format::json_string::write_json_string;
use crate::format::stored::MAX_VALUE_BYTES;
use crate::row::{FieldPath, PathSegment};

pub(super) type Fields<'a> = &'a [(&'a [u8], &'a [u8])];

impl RowParser {
    /// Fills `slots` from `fields`, whose names are decoded. Only the values that a column needs are decoded.
    pub(super) fn fill_from_fields<'a>(
        &self,
        fields: Fields<'a>,
        slots: &mut [RawValue<'a>],
        arena: &'a RowArena,
    ) -> RowResult<()> {
        self.column_index.fill_from_fields(fields, slots);
        let mut size_bytes = 0;
        for &slot in &self.table.projected_value_slots {
            let column = &self.table.columns[slot];
            let result = match slots[slot].kind {
                RawKind::Plain => self.value_decoder.decode_value(slots[slot].text, arena),
                RawKind::Missing if column.column_type.is_nested() => assemble_flattened_value(
                    fields,
                    &column.name,
                    Some(&column.column_type),
                    &self.value_decoder,
                    arena,
                ),
                _ => continue,
            };
            slots[slot] = result.map_err(|bad_row| bad_row.prepend_path(&column.name))?;
            size_bytes += slots[slot].text.len();
            if size_bytes > MAX_VALUE_BYTES {
                return Err(BadRow::new(b"", format_size_error()));
            }
        }
        if let Some(slot) = self.table.whole_map_slot
            && !is_map_value(&slots[slot])
        {
            slots[slot] = self.serialize_fields(fields, arena)?;
        }
        self.assign_paths(slots, |path| self.follow_field_path(fields, path, arena))
    }

    /// Returns the decoded value at `path`, whose first segment is the name of a field or of its flattened fields.
    pub(super) fn follow_field_path<'a>(
        &self,
        fields: Fields<'a>,
        path: &FieldPath,
        arena: &'a RowArena,
    ) -> RowResult<RawValue<'a>> {
        let [PathSegment::Name(name), segments @ ..] = path.segments() else { return Ok(RawValue::MISSING) };
        let mut field = RawValue::MISSING;
        for &(field_name, value) in fields {
            if let Some(name_match) = compare_names(field_name, name) {
                field.assign_match(RawValue::from_plain(value), name_match);
            }
        }
        let field = match field.kind {
            RawKind::Plain => self.value_decoder.decode_value(field.text, arena)?,
            RawKind::Missing => assemble_flattened_value(fields, name, None, &self.value_decoder, arena)?,
            _ => field,
        };
        follow_path(field, segments, arena)
    }

    /// Returns `fields` as a JSON object of their decoded values. The members are sorted by name, because Redis returns
    /// the fields of a hash in an unspecified order.
    pub(super) fn serialize_fields<'a>(
        &self,
        fields: &[(&[u8], &[u8])],
        arena: &'a RowArena,
    ) -> RowResult<RawValue<'a>> {
        let mut sorted_indices = BumpVec::from_iter_in(0..fields.len(), arena.bump());
        sorted_indices.sort_unstable_by_key(|&index| (fields[index].0, index));
        let text = arena.store_text(|out| {
            out.push(b'{');
            for (position, &index) in sorted_indices.iter().enumerate() {
                if position > 0 {
                    out.push(b',');
                }
                let (name, value) = fields[index];
                write_json_string(name, out);
                out.push(b':');
                let value = self.value_decoder.decode_value(value, arena);
                value.map_err(|bad_row| bad_row.prepend_path(&format!("[{}]", to_excerpt(name))))?.write_json(out);
            }
            out.push(b'}');
            Ok(())
        })?;
        Ok(RawValue {
            has_binary_strings: self.value_decoder.has_binary_strings(),
            ..RawValue::new(text, RawKind::Container)
        })
    }

    /// Returns `fields` with their names decoded by `hash_field_format`.
    pub(super) fn decode_field_names<'a>(&self, fields: Fields<'a>, arena: &'a RowArena) -> RowResult<Fields<'a>> {
        if self.name_decoder.is_identity() {
            return Ok(fields);
        }
        let mut decoded_fields = BumpVec::with_capacity_in(fields.len(), arena.bump());
        for &(name, value) in fields {
            decoded_fields.push((self.name_decoder.decode_name(name, arena)?, value));
        }
        Ok(decoded_fields.into_bump_slice())
    }
}
