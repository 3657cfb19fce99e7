//! Assembles a nested value from the fields of a flattened hash, such as `address.city`, `tags.[0]` and `attrs.[size]`.

use bumpalo::collections::Vec as BumpVec;

use super::field_name::{compare_names, get_flattened_prefix, is_equivalent_name};
use super::json_scanner::MAX_VALUE_DEPTH;
use super::raw_value::{RawKind, RawValue};
use crate::format::arena::RowArena;
use crate::format::decode::ValueDecoder;
use crate::format::error::{BadRow, RowResult};
use crate::format::json_string::write_json_string;
use crate::row::ColumnType;

/// Spring Data stores the class of a nested value under this name.
const CLASS_SEGMENT: &[u8] = b"_class";

/// A field, positioned at one segment of its name.
#[derive(Clone, Copy)]
struct FieldCursor<'a> {
    segment: &'a [u8],
    /// The part of the name after `segment`.
    rest: &'a [u8],
    value: &'a [u8],
}

impl FieldCursor<'_> {
    /// Moves to the next segment, which is `.name`, `[name]` or `.[name]`. A name in brackets may contain dots.
    fn advance(&mut self) {
        let rest = self.rest.strip_prefix(b".").unwrap_or(self.rest);
        let is_segment_end = |index: usize| matches!(rest.get(index), None | Some(b'.' | b'['));
        if rest.starts_with(b"[")
            && let Some(end) = memchr::memchr_iter(b']', rest).find(|&index| is_segment_end(index + 1))
        {
            (self.segment, self.rest) = (&rest[1..end], &rest[end + 1..]);
        } else {
            (self.segment, self.rest) = rest.split_at(get_flattened_prefix(rest).map_or(rest.len(), <[u8]>::len));
        }
    }

    fn is_index(&self) -> bool {
        !self.segment.is_empty() && self.segment.iter().all(u8::is_ascii_digit)
    }
}

/// Returns the value that the flattened fields of `name` form, as JSON, or a missing value if there are none.
/// `column_type` distinguishes an array from a map with numeric keys.
pub fn assemble_flattened_value<'a>(
    fields: &[(&[u8], &'a [u8])],
    name: &str,
    column_type: Option<&ColumnType>,
    decoder: &ValueDecoder,
    arena: &'a RowArena,
) -> RowResult<RawValue<'a>> {
    let match_prefix = |field_name| compare_names(get_flattened_prefix(field_name)?, name);
    let Some(best_match) = fields.iter().filter_map(|(field_name, _)| match_prefix(field_name)).max() else {
        return Ok(RawValue::MISSING);
    };
    let mut cursors = BumpVec::new_in(arena.bump());
    for &(field_name, value) in fields.iter().filter(|(field_name, _)| match_prefix(field_name) == Some(best_match)) {
        let mut cursor = FieldCursor { segment: b"", rest: field_name, value };
        cursor.advance();
        cursors.push(cursor);
    }
    let text =
        arena.store_text(|out| Assembler { decoder, arena, out }.write_container(&mut cursors, column_type, 1))?;
    Ok(RawValue { has_binary_strings: decoder.has_binary_strings(), ..RawValue::new(text, RawKind::Container) })
}

struct Assembler<'a> {
    decoder: &'a ValueDecoder,
    arena: &'a RowArena,
    out: &'a mut Vec<u8>,
}

impl Assembler<'_> {
    /// Writes the array or object whose children are the next segments of `cursors`.
    fn write_container(
        &mut self,
        cursors: &mut [FieldCursor],
        column_type: Option<&ColumnType>,
        depth: usize,
    ) -> RowResult<()> {
        if depth > MAX_VALUE_DEPTH {
            return Err(BadRow::new(
                cursors[0].rest,
                format!("a field name nests more than {MAX_VALUE_DEPTH} levels deep"),
            ));
        }
        cursors.iter_mut().for_each(FieldCursor::advance);
        // Sorting by length puts indexes in numeric order, and a field before the fields that are nested in it.
        cursors.sort_unstable_by_key(|cursor| (cursor.segment.len(), cursor.segment, cursor.rest, cursor.value));
        let is_class = |cursor: &FieldCursor| cursor.segment == CLASS_SEGMENT && cursor.rest.is_empty();
        let is_array = !matches!(column_type, Some(ColumnType::Map(..) | ColumnType::Row(_)))
            && cursors.iter().all(|cursor| cursor.is_index() || is_class(cursor));
        self.out.push(if is_array { b'[' } else { b'{' });
        let children = cursors.chunk_by_mut(|left, right| left.segment == right.segment);
        for (position, child) in children.filter(|child| !is_class(&child[0])).enumerate() {
            if position > 0 {
                self.out.push(b',');
            }
            let FieldCursor { segment, rest, value } = child[0];
            if !is_array {
                write_json_string(segment, self.out);
                self.out.push(b':');
            }
            if rest.is_empty() {
                self.decoder.decode_value(value, self.arena)?.write_json(self.out);
            } else {
                self.write_container(child, column_type.and_then(|parent| get_child_type(parent, segment)), depth + 1)?;
            }
        }
        self.out.push(if is_array { b']' } else { b'}' });
        Ok(())
    }
}

fn get_child_type<'t>(parent: &'t ColumnType, name: &[u8]) -> Option<&'t ColumnType> {
    let child = match parent {
        ColumnType::Array(child) | ColumnType::Map(_, child) => child,
        ColumnType::Row(columns) => columns.iter().find(|column| is_equivalent_name(name, &column.name))?,
        _ => return None,
    };
    Some(&child.column_type)
}
