//! Converts a number to an instant, in a declared or an inferred unit.

use std::ops::{Range, RangeInclusive};

use jiff::SignedDuration;

use super::conversion::EpochUnit;
use super::error::ConversionError;
use super::number::NumberLiteral;
use super::temporal::SUB_NANOSECOND_PRECISION;
use super::time_zone::OUTSIDE_YEAR_RANGE;

const UNKNOWN_UNIT: ConversionError =
    "its magnitude does not identify its unit; set epoch_unit to s, ms, us, ns or ticks";

/// The distance from 1970, in seconds, at which a unit is inferred: from three years up to the end of 2100. In the next
/// finer unit, such a number is within seven weeks of the epoch.
const INFERRED_SECONDS: Range<u128> = 100_000_000..4_133_980_800;
/// Times before 12 January 1978. In the next coarser unit, such a number is a date up to the end of the year 9999.
const COARSER_UNIT_SECONDS: Range<i128> = 0..253_411_200;
/// The seconds from September 2001 to January 2038.
const CURRENT_SECONDS: Range<i128> = 1_000_000_000..1 << 31;
const MILLIS_PER_DAY: i128 = 86_400_000;
/// Every current time in ticks is below this number of nanoseconds.
const MIN_INFERRED_NANOS: u128 = 1_000_000_000_000_000_000;
/// The year 9999 in ticks, which as nanoseconds is a few days of 2069.
const YEAR_9999_TICKS: RangeInclusive<i128> = 3_155_063_616_000_000_000..=3_155_378_976_000_000_000;
const NANOS_FROM_YEAR_1_TO_EPOCH: i128 = 62_135_596_800_000_000_000;

/// Returns the time since the Unix epoch. With `allows_truncation`, digits beyond the nanosecond are dropped.
pub fn parse_epoch_time(
    literal: &NumberLiteral<'_>,
    unit: Option<EpochUnit>,
    allows_truncation: bool,
) -> Result<SignedDuration, ConversionError> {
    let unit = unit.or_else(|| infer_unit(literal)).ok_or(UNKNOWN_UNIT)?;
    let (scale, offset_nanos) = match unit {
        EpochUnit::Seconds => (9, 0),
        EpochUnit::Millis => (6, 0),
        EpochUnit::Micros => (3, 0),
        EpochUnit::Nanos => (0, 0),
        EpochUnit::Ticks => (2, NANOS_FROM_YEAR_1_TO_EPOCH),
    };
    let nanos = literal.to_scaled_integer(scale).ok_or(OUTSIDE_YEAR_RANGE)?;
    if !nanos.is_exact && !allows_truncation {
        return Err(SUB_NANOSECOND_PRECISION);
    }
    SignedDuration::try_from_nanos_i128(nanos.value.saturating_sub(offset_nanos)).ok_or(OUTSIDE_YEAR_RANGE)
}

/// Returns the only unit in which `literal` is a plausible time, if there is one.
fn infer_unit(literal: &NumberLiteral<'_>) -> Option<EpochUnit> {
    let integer = literal.to_scaled_integer(0)?;
    let number = integer.value;
    let (unit, seconds) = match number.unsigned_abs().checked_ilog10().map(|log| log + 1) {
        None => return integer.is_exact.then_some(EpochUnit::Seconds),
        Some(9 | 10) => (EpochUnit::Seconds, number),
        Some(12 | 13) => (EpochUnit::Millis, i128::from(number as i64 / 1_000)),
        Some(15 | 16) => (EpochUnit::Micros, i128::from(number as i64 / 1_000_000)),
        _ if number.unsigned_abs() >= MIN_INFERRED_NANOS => (EpochUnit::Nanos, number / 1_000_000_000),
        _ => return None,
    };
    let is_ambiguous = match unit {
        // A whole number of days in milliseconds may be a date near the epoch, such as a birthday.
        EpochUnit::Seconds => !CURRENT_SECONDS.contains(&number) && number % MILLIS_PER_DAY == 0,
        EpochUnit::Millis | EpochUnit::Micros => COARSER_UNIT_SECONDS.contains(&seconds),
        EpochUnit::Nanos | EpochUnit::Ticks => YEAR_9999_TICKS.contains(&number),
    };
    (INFERRED_SECONDS.contains(&seconds.unsigned_abs()) && !is_ambiguous).then_some(unit)
}
