//! The default partitioner of Kafka's Java client, implemented without any of keyferry's code.

pub fn compute_partition(key: &[u8], partition_count: usize) -> i32 {
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let mut hash = 0x9747_b28c ^ key.len() as u32;
    for chunk in key.chunks(4) {
        let mut bytes = [0; 4];
        bytes[..chunk.len()].copy_from_slice(chunk);
        let word = u32::from_le_bytes(bytes);
        if chunk.len() == 4 {
            let word = word.wrapping_mul(MULTIPLIER);
            hash = hash.wrapping_mul(MULTIPLIER) ^ (word ^ (word >> 24)).wrapping_mul(MULTIPLIER);
        } else {
            hash = (hash ^ word).wrapping_mul(MULTIPLIER);
        }
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MULTIPLIER);
    hash ^= hash >> 15;
    ((hash & 0x7fff_ffff) as usize % partition_count) as i32
}
