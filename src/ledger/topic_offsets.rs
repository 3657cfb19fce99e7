//! The offsets of a data topic that a ledger accounts for.

use serde::{Deserialize, Serialize};

/// Both vectors have one element per partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicOffsets {
    pub start_offsets: Vec<i64>,
    pub end_offsets: Vec<i64>,
}

impl TopicOffsets {
    /// Returns whether any partition ends after its element of `offsets`.
    pub fn ends_after(&self, offsets: &[i64]) -> bool {
        self.end_offsets.iter().zip(offsets).any(|(end_offset, offset)| end_offset > offset)
    }

    /// Returns whether any partition has records before its element of `offsets`.
    pub fn starts_before(&self, offsets: &[i64]) -> bool {
        let mut partitions = self.start_offsets.iter().zip(&self.end_offsets).zip(offsets);
        partitions.any(|((start_offset, end_offset), offset)| start_offset < end_offset.min(offset))
    }

    /// Returns 0 for a partition that was added later.
    pub fn get_end_offset(&self, partition: usize) -> i64 {
        self.end_offsets.get(partition).copied().unwrap_or(0)
    }

    /// Returns an upper bound for the number of records.
    pub fn count_offsets(&self) -> u64 {
        self.end_offsets.iter().zip(&self.start_offsets).map(|(end, start)| end.abs_diff(*start)).sum()
    }

    pub(super) fn is_valid(&self) -> bool {
        let mut partitions = self.start_offsets.iter().zip(&self.end_offsets);
        self.start_offsets.len() == self.end_offsets.len()
            && partitions.all(|(&start, &end)| [0, start, end].is_sorted())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_has_lost_records_only_if_its_range_has_shrunk() {
        let offsets = TopicOffsets { start_offsets: vec![0, 5, 7], end_offsets: vec![10, 8, 7] };
        assert_eq!(offsets.count_offsets(), 13);
        assert!(!offsets.ends_after(&[10, 9, 7, 0]) && offsets.ends_after(&[10, 7, 7]));
        assert!(!offsets.starts_before(&[0, 5, 9]) && offsets.starts_before(&[1, 5, 7]));
    }
}
