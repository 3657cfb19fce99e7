//! Compares the name of a stored field with the name of a column.

use crate::row::BOM;

/// How closely two names match, in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameMatch {
    /// They differ in `_` or `-`, and possibly in letter case.
    IgnoringSeparators,
    IgnoringCase,
    Exact,
}

pub fn compare_names(field_name: &[u8], column_name: &str) -> Option<NameMatch> {
    if field_name == column_name.as_bytes() {
        return Some(NameMatch::Exact);
    }
    if field_name.is_ascii() && column_name.is_ascii() {
        let to_lowercase = |byte: &u8| char::from(byte.to_ascii_lowercase());
        return compare_folded(field_name.iter().map(to_lowercase), column_name.as_bytes().iter().map(to_lowercase));
    }
    compare_folded(fold_case(field_name)?, fold_case(column_name.as_bytes())?)
}

fn compare_folded<I: Iterator<Item = char> + Clone>(left: I, right: I) -> Option<NameMatch> {
    if left.clone().eq(right.clone()) {
        return Some(NameMatch::IgnoringCase);
    }
    let is_significant = |character: &char| !is_separator(*character);
    left.filter(is_significant).eq(right.filter(is_significant)).then_some(NameMatch::IgnoringSeparators)
}

/// Returns whether a stored field name equals a column name, ignoring letter case, `_` and `-`.
pub fn is_equivalent_name(field_name: &[u8], column_name: &str) -> bool {
    compare_names(field_name, column_name).is_some()
}

/// Returns whether a hash field may fill the column `column_name`, or a part of it as `address.city` does.
pub fn is_field_of_column(field_name: &[u8], column_name: &str) -> bool {
    is_equivalent_name(field_name, column_name)
        || get_flattened_prefix(field_name).is_some_and(|prefix| is_equivalent_name(prefix, column_name))
}

/// Returns the first segment of a flattened name such as `address.city` or `tags[0]`, or `None` for any other name.
pub fn get_flattened_prefix(field_name: &[u8]) -> Option<&[u8]> {
    memchr::memchr2(b'.', b'[', field_name).filter(|&length| length > 0).map(|length| &field_name[..length])
}

#[inline(always)]
fn is_separator(character: char) -> bool {
    matches!(character, '_' | '-')
}

/// Returns the lowercase characters of `name`, or `None` if it is not UTF-8.
/// A leading BOM is removed, because the first name in the header of a CSV file often has one.
fn fold_case(name: &[u8]) -> Option<impl Iterator<Item = char> + Clone> {
    let name = str::from_utf8(name.strip_prefix(BOM).unwrap_or(name)).ok()?;
    Some(name.chars().flat_map(char::to_lowercase))
}

/// Returns a hash that is equal for equivalent names.
#[inline]
pub fn hash_name(name: &[u8]) -> u64 {
    let update_hash = |hash: u64, character: char| {
        if is_separator(character) { hash } else { hash.wrapping_mul(33).wrapping_add(u64::from(character) | 0x20) }
    };
    let mut hash = 0;
    let mut combined_bits = 0;
    for &byte in name {
        hash = update_hash(hash, byte.into());
        combined_bits |= byte;
    }
    if !combined_bits.is_ascii() {
        hash = fold_case(name).map_or(0, |characters| characters.fold(0, update_hash));
    }
    hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26)
}
