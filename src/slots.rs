//! The hash slots of Redis Cluster. They also define the splits of a standalone server.

use std::fmt;
use std::ops::RangeInclusive;

use crc::{CRC_16_XMODEM, Crc};
use serde::{Deserialize, Serialize};

pub const SLOT_COUNT: usize = 16384;
const WORD_BITS: usize = u64::BITS as usize;
const WORD_COUNT: usize = SLOT_COUNT / WORD_BITS;
const MAX_DISPLAYED_RANGES: usize = 8;

static CRC16: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);

/// Returns the hash slot of `key`. If the key has a hash tag, only the tag is hashed.
pub fn compute_slot(key: &[u8]) -> u16 {
    CRC16.checksum(find_hash_tag(key).unwrap_or(key)) % SLOT_COUNT as u16
}

/// Returns the bytes between the first `{` and the next `}`, unless there are none.
fn find_hash_tag(key: &[u8]) -> Option<&[u8]> {
    let tag_start = memchr::memchr(b'{', key)? + 1;
    let tag_length = memchr::memchr(b'}', &key[tag_start..])?;
    (tag_length > 0).then(|| &key[tag_start..][..tag_length])
}

/// A bit set of hash slots. It is serialized as a list of inclusive ranges.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(u16, u16)>", into = "Vec<(u16, u16)>")]
pub struct SlotSet(Box<[u64; WORD_COUNT]>);

impl SlotSet {
    pub fn all() -> Self {
        Self(Box::new([u64::MAX; WORD_COUNT]))
    }

    pub fn contains(&self, slot: u16) -> bool {
        let slot = usize::from(slot);
        self.0[slot / WORD_BITS] >> (slot % WORD_BITS) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> + '_ {
        (0..SLOT_COUNT as u16).filter(|&slot| self.contains(slot))
    }

    pub fn union(&self, other: &Self) -> Self {
        self.combine_words(other, |left, right| left | right)
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.combine_words(other, |left, right| left & !right)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.combine_words(other, |left, right| left & right)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        !self.intersection(other).is_empty()
    }

    fn combine_words(&self, other: &Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self(Box::new(std::array::from_fn(|index| operation(self.0[index], other.0[index]))))
    }
}

impl Default for SlotSet {
    fn default() -> Self {
        Self(Box::new([0; WORD_COUNT]))
    }
}

impl FromIterator<RangeInclusive<u16>> for SlotSet {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let mut set = Self::default();
        for slot in ranges.into_iter().flatten().map(usize::from).filter(|&slot| slot < SLOT_COUNT) {
            set.0[slot / WORD_BITS] |= 1 << (slot % WORD_BITS);
        }
        set
    }
}

impl From<Vec<(u16, u16)>> for SlotSet {
    fn from(ranges: Vec<(u16, u16)>) -> Self {
        ranges.into_iter().map(|(first, last)| first..=last).collect()
    }
}

impl From<SlotSet> for Vec<(u16, u16)> {
    fn from(set: SlotSet) -> Self {
        let mut ranges = Self::new();
        for slot in set.iter() {
            match ranges.last_mut() {
                Some((_, last)) if *last + 1 == slot => *last = slot,
                _ => ranges.push((slot, slot)),
            }
        }
        ranges
    }
}

impl fmt::Display for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (first, last)) in Vec::from(self.clone()).into_iter().enumerate() {
            if index > 0 {
                f.write_str(",")?;
            }
            if index == MAX_DISPLAYED_RANGES {
                return f.write_str("…");
            }
            write!(f, "{first}")?;
            if first != last {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_slots_follow_the_cluster_specification() {
        assert_eq!(compute_slot(b"123456789"), 0x31C3);
        assert_eq!(compute_slot(b"{user1000}.following"), compute_slot(b"user1000"));
        assert_eq!(compute_slot(b"foo{{bar}}zap"), compute_slot(b"{bar"));
        assert_ne!(compute_slot(b"foo{}{bar}"), compute_slot(b"bar"));
    }

    #[test]
    fn a_slot_set_displays_at_most_8_ranges() {
        let set = SlotSet::from_iter([0..=3, 7..=7]);
        assert_eq!(set.to_string(), "0-3,7");
        let set: SlotSet = (0..9).map(|index| index * 2..=index * 2).collect();
        assert_eq!(set.to_string(), "0,2,4,6,8,10,12,14,…");
    }

    #[test]
    fn a_slot_set_is_serialized_as_its_ranges() {
        let set = SlotSet::all().difference(&[5..=9, 16383..=16383].into_iter().collect());
        let stored = serde_json::to_string(&set).unwrap();
        assert_eq!(stored, "[[0,4],[10,16382]]");
        assert_eq!(serde_json::from_str::<SlotSet>(&stored).unwrap(), set);
    }
}
