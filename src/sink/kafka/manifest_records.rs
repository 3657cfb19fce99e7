//! Stores a manifest in records that fit the state topic. No I/O.
//!
//! A manifest that fits is one record with the key `manifest`. A larger one is divided into fragments with the keys
//! `manifest/0`, `manifest/1` and so on. The value of the record `manifest` that follows them is their count.

use std::borrow::Cow;

pub const MANIFEST_KEY: &[u8] = b"manifest";
const FRAGMENT_KEY_PREFIX: &str = "manifest/";
/// No key in the state topic is longer.
pub const MAX_STATE_KEY_BYTES: usize = 32;

/// A key and a value.
type ManifestRecord<'a> = (Cow<'a, [u8]>, Cow<'a, [u8]>);

/// Returns the records that store `manifest`, each of at most `max_record_bytes`.
pub fn divide_manifest(manifest: &[u8], max_record_bytes: usize) -> Vec<ManifestRecord<'_>> {
    let max_value_bytes = max_record_bytes.saturating_sub(MAX_STATE_KEY_BYTES).max(1);
    if manifest.len() <= max_value_bytes {
        return vec![(MANIFEST_KEY.into(), manifest.into())];
    }
    let fragments = manifest.chunks(max_value_bytes).enumerate();
    let mut records: Vec<_> =
        fragments.map(|(index, fragment)| (format_fragment_key(index).into(), fragment.into())).collect();
    records.push((MANIFEST_KEY.into(), records.len().to_string().into_bytes().into()));
    records
}

fn format_fragment_key(index: usize) -> Vec<u8> {
    format!("{FRAGMENT_KEY_PREFIX}{index}").into_bytes()
}

/// Finds the last manifest in consecutive records of a state partition.
#[derive(Default)]
pub struct ManifestAssembler {
    /// The fragments from index 0 that the last records have held.
    fragments: Vec<Vec<u8>>,
    manifest: Option<Vec<u8>>,
    is_incomplete: bool,
}

impl ManifestAssembler {
    /// Returns whether the record ends a manifest.
    pub fn add_record(&mut self, key: &[u8], value: Option<&[u8]>) -> bool {
        match value {
            Some(value) if key == MANIFEST_KEY => {
                let fragments = std::mem::take(&mut self.fragments);
                self.manifest = match str::from_utf8(value).ok().and_then(|text| text.parse::<usize>().ok()) {
                    Some(count) => (count == fragments.len()).then(|| fragments.concat()),
                    None => Some(value.to_vec()),
                };
                self.is_incomplete = self.manifest.is_none();
                return true;
            }
            Some(value) if key == format_fragment_key(0) => self.fragments = vec![value.to_vec()],
            Some(value) if key == format_fragment_key(self.fragments.len()) => self.fragments.push(value.to_vec()),
            _ => self.fragments.clear(),
        }
        false
    }

    pub fn get_manifest(&self) -> Option<&[u8]> {
        self.manifest.as_deref()
    }

    /// Returns whether the last manifest lacks a fragment, as it does if it starts before the first added record.
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assemble_records(records: &[ManifestRecord<'_>]) -> ManifestAssembler {
        let mut assembler = ManifestAssembler::default();
        for (key, value) in records {
            assembler.add_record(key, Some(value));
        }
        assembler
    }

    #[test]
    fn a_manifest_of_any_size_fits_the_limit_and_is_restored() {
        for size_bytes in [2, 67, 68, 69, 136, 137, 5000] {
            let manifest: Vec<_> = (0..size_bytes).map(|index| b'a' + (index % 26) as u8).collect();
            let records = divide_manifest(&manifest, 100);
            assert_eq!(records.len() == 1, size_bytes <= 68);
            assert!(records.iter().all(|(key, value)| key.len() + value.len() <= 100));
            assert_eq!(assemble_records(&records).get_manifest(), Some(&manifest[..]));
        }
    }

    #[test]
    fn a_manifest_that_lacks_a_fragment_hides_the_earlier_ones() {
        for missing_index in 0..3 {
            let mut records = [divide_manifest(b"{}", 100), divide_manifest(&[b'x'; 200], 100)].concat();
            records.remove(1 + missing_index);
            let assembler = assemble_records(&records);
            assert_eq!((assembler.get_manifest(), assembler.is_incomplete()), (None, true));
        }
    }
}
