//! Decodes the score that `GEOADD` gives a member.

/// A score interleaves this many bits of each coordinate, with the latitude in the even bits.
const COORDINATE_BITS: u32 = 26;
const MAX_LONGITUDE: f64 = 180.0;
/// The limit of the Web Mercator projection, as Redis rounds it.
const MAX_LATITUDE: f64 = 85.051_128_78;

/// Returns the longitude and the latitude of the centre of the score's cell, as `GEOPOS` does, or `None` if the score
/// is not an integer of 52 bits.
pub fn decode_geohash(score: &[u8]) -> Option<[f64; 2]> {
    let number: f64 = str::from_utf8(score).ok()?.parse().ok()?;
    let bits = number as u64;
    if bits as f64 != number || bits >> (2 * COORDINATE_BITS) != 0 {
        return None;
    }
    Some([(bits >> 1, MAX_LONGITUDE), (bits, MAX_LATITUDE)].map(|(bits, limit)| {
        let cell_index =
            (0..COORDINATE_BITS).fold(0, |index, position| index | (bits >> (2 * position) & 1) << position);
        let get_boundary = |index: u64| -limit + index as f64 / f64::from(1 << COORDINATE_BITS) * (2.0 * limit);
        (get_boundary(cell_index) + get_boundary(cell_index + 1)) / 2.0
    }))
}
