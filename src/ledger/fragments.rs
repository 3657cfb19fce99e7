//! Stores a changelog record that exceeds the size limit of the state topic as several records.
//!
//! Each fragment has a number of its own, so it is replayed and gets a tombstone like any other record. It is a marker
//! byte and a part of the whole record, whose header has the number of the first fragment.

use std::borrow::Cow;

use super::corruption::RecordError;

/// The markers take the position of a whole record's version, and are not valid versions.
const FRAGMENT_MARKER: u8 = 0xfe;
const LAST_FRAGMENT_MARKER: u8 = 0xff;

/// Returns values of at most `max_bytes` that hold `record`. `max_bytes` must be at least 2.
pub fn divide_record(record: &[u8], max_bytes: usize) -> Vec<Vec<u8>> {
    if record.len() <= max_bytes {
        return vec![record.to_vec()];
    }
    let mut fragments: Vec<_> = record.chunks(max_bytes - 1).map(|part| [&[FRAGMENT_MARKER], part].concat()).collect();
    fragments.last_mut().expect("the record is not empty")[0] = LAST_FRAGMENT_MARKER;
    fragments
}

/// A whole record and the number in its header.
type AssembledRecord<'a> = (u64, Cow<'a, [u8]>);

#[derive(Default)]
pub struct RecordAssembler {
    /// The number of the first fragment of an incomplete record, and the parts so far.
    partial_record: Option<(u64, Vec<u8>)>,
}

impl RecordAssembler {
    /// Returns the record that `value` is or completes, if any.
    pub fn add_value<'a>(&mut self, number: u64, value: &'a [u8]) -> Result<Option<AssembledRecord<'a>>, RecordError> {
        let [marker @ (FRAGMENT_MARKER | LAST_FRAGMENT_MARKER), part @ ..] = value else {
            return if self.is_incomplete() { Err(RecordError::Truncated) } else { Ok(Some((number, value.into()))) };
        };
        self.partial_record.get_or_insert((number, Vec::new())).1.extend_from_slice(part);
        let record = self.partial_record.take_if(|_| *marker == LAST_FRAGMENT_MARKER);
        Ok(record.map(|(first_number, record)| (first_number, record.into())))
    }

    pub fn is_incomplete(&self) -> bool {
        self.partial_record.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_any_size_fits_the_limit_and_is_restored_with_its_first_number() {
        for size_bytes in 1..40 {
            let record: Vec<u8> = (1..=size_bytes).collect();
            let values = divide_record(&record, 10);
            assert!(values.iter().all(|value| value.len() <= 10));
            let mut assembler = RecordAssembler::default();
            let records: Vec<_> =
                (7..).zip(&values).filter_map(|(number, value)| assembler.add_value(number, value).unwrap()).collect();
            assert_eq!(records, [(7, record.into())]);
            assert!(!assembler.is_incomplete());
        }
    }

    #[test]
    fn a_whole_record_after_an_incomplete_one_is_an_error() {
        let mut assembler = RecordAssembler::default();
        assert_eq!(assembler.add_value(0, &divide_record(&[1; 20], 10)[0]), Ok(None));
        assert_eq!(assembler.add_value(1, &[1]), Err(RecordError::Truncated));
    }
}
