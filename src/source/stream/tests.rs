use super::*;
use crate::ledger::StreamEntry;
use crate::redis::Replies;
use crate::source::test_replies::*;

const PAGE_SIZE: usize = 4;
const CLOCK: u64 = 1_700_000_000_000;

/// A stream whose entries have the IDs `CLOCK + n`, for each `n` in `numbers`.
struct TestStream<'a> {
    numbers: &'a [u64],
    added_count: u64,
}

fn encode_entries(numbers: impl Iterator<Item = u64>) -> Replies {
    let ids: Vec<_> = numbers.map(|number| format!("{}-0", CLOCK + number)).collect();
    parse_replies(&[encode_stream_entries(&Vec::from_iter(ids.iter().map(String::as_str)), "Ann")])
}

impl TestStream<'_> {
    fn get_info(&self) -> StreamInfo {
        let parse_numbered_entry = |&number| parse_entry(&encode_entries([number].into_iter()), 1).unwrap();
        StreamInfo {
            entry_count: self.numbers.len() as u64,
            first_entry: self.numbers.first().map(parse_numbered_entry),
            last_entry: self.numbers.last().map(parse_numbered_entry),
            last_generated_id: (CLOCK + self.added_count.max(*self.numbers.last().unwrap()), 0),
            added_count: Some(self.added_count),
        }
    }

    /// Returns the final offset of a read, and the numbers of the entries that it returned.
    fn read_entries(&self, offset: Option<StreamOffset>) -> (Option<StreamOffset>, Vec<u64>) {
        let mut read = StreamRead::new(offset, true);
        let mut read_numbers = Vec::new();
        loop {
            let (start_timestamp, _) = parse_entry_id(read.format_start_id().as_bytes()).unwrap();
            let numbers = self.numbers.iter().copied().filter(|number| CLOCK + number >= start_timestamp);
            let replies = encode_entries(numbers.take(PAGE_SIZE));
            let reply = XrangeReply { replies: &replies, index: 0, requested_count: PAGE_SIZE, dataset_id: Some(1) };
            let Some(page) = read.advance(&self.get_info(), reply) else { continue };
            // Each entry has five items.
            read_numbers.extend(page.items.step_by(5).map(|index| parse_entry(&replies, index).unwrap().id.0 - CLOCK));
            if page.is_last {
                return (Some(page.progress.offset), read_numbers);
            }
        }
    }
}

/// Reads each version of a stream, which is its entry numbers and `entries-added`. Returns what the last read returned.
fn read_versions(versions: &[(&[u64], u64)]) -> Vec<u64> {
    let read_version =
        |(offset, _), &(numbers, added_count): &(&[u64], u64)| TestStream { numbers, added_count }.read_entries(offset);
    versions.iter().fold((None, Vec::new()), read_version).1
}

#[test]
fn a_read_continues_at_the_offset_after_appends_and_trims() {
    assert!(read_versions(&[(&[1, 2], 2), (&[1, 2], 2)]).is_empty());
    assert_eq!(read_versions(&[(&[1, 2], 2), (&[1, 2, 3, 4, 5, 6, 7], 7)]), [3, 4, 5, 6, 7]);
    assert_eq!(read_versions(&[(&[1, 2], 2), (&[2, 3], 3)]), [3]);
    assert_eq!(read_versions(&[(&[1, 2], 2), (&[5, 6], 6)]), [5, 6]);
}

#[test]
fn a_read_continues_at_the_offset_if_a_trim_has_skipped_the_pending_entries() {
    // XTRIM with ACKED removes the acknowledged entries, and leaves `max-deleted-entry-id` at 0-0.
    let versions: [(&[u64], u64); 4] = [(&[1, 2, 3], 3), (&[1], 3), (&[1], 3), (&[1, 4], 4)];
    assert_eq!([2, 3, 4].map(|count| read_versions(&versions[..count])), [vec![], vec![], vec![4]]);
}

#[test]
fn a_read_starts_at_the_beginning_if_the_entries_before_the_offset_may_have_changed() {
    let recreated_streams: [(&[u64], u64); 6] =
        [(&[1, 2], 2), (&[1, 4, 6], 3), (&[4, 5, 6], 3), (&[2, 3, 4, 6], 4), (&[2, 4, 5, 7], 4), (&[2, 3, 4], 3)];
    for (numbers, added_count) in recreated_streams {
        assert_eq!(read_versions(&[(&[2, 4, 6], 3), (numbers, added_count)]), numbers);
    }
}

#[test]
fn a_stream_that_keeps_losing_inner_entries_is_read_again_so_that_its_history_can_drop_them() {
    let numbers = Vec::from_iter(1..=5000);
    assert_eq!(read_versions(&[(&numbers, 5000), (&[1, 5000], 5000), (&[1, 5000], 5000)]), [1, 5000]);
}

#[test]
fn entries_newer_than_the_stream_info_are_left_for_the_next_read() {
    let replies = encode_entries(1..=2);
    let reply = XrangeReply { replies: &replies, index: 0, requested_count: PAGE_SIZE, dataset_id: None };
    let info = TestStream { numbers: &[1], added_count: 1 }.get_info();
    let page = StreamRead::new(None, true).advance(&info, reply).unwrap();
    assert_eq!((page.progress.offset.last_entry.id, page.is_last), ((CLOCK + 1, 0), true));
}

#[test]
fn an_offset_of_format_1_is_decoded() {
    let offset = StreamOffset::decode_format_1(br#"{"id":[1700000000000,3],"digest":42,"added":9,"lineage":77}"#);
    let last_entry = StreamEntry { id: (CLOCK, 3), digest: 42 };
    assert_eq!(offset, Some(StreamOffset { last_entry, added_count: 9, dataset_id: Some(77), ..Default::default() }));
}

#[test]
fn the_digest_of_a_stream_entry_is_that_of_format_1() {
    let entry = "*2\r\n$3\r\n1-1\r\n*2\r\n$4\r\nname\r\n$3\r\nAnn\r\n";
    assert_eq!(parse_entry(&Replies::parse(entry.as_bytes(), 1), 0).unwrap().digest, 11124076967452356289);
}

#[test]
fn stream_info_is_parsed_without_the_fields_of_redis_7() {
    let reply = encode_array(&[
        encode_string("length"),
        encode_integer(2),
        encode_string("last-entry"),
        NIL.to_owned(),
        encode_string("first-entry"),
        encode_array(&[encode_string("3-1"), encode_strings(&["name", "Ann"])]),
        encode_string("last-generated-id"),
        encode_string("5-0"),
    ]);
    let info = StreamInfo::parse(&parse_replies(&[reply]), 0);
    assert_eq!((info.entry_count, info.first_entry.unwrap().id, info.last_generated_id), (2, (3, 1), (5, 0)));
    assert_eq!((info.added_count, info.last_entry), (None, None));
}
