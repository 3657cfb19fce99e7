//! Parses numbers. Integers and decimals are rounded only on request.

use std::cmp::Ordering;
use std::str::FromStr;

use super::conversion::Rounding;
use super::error::ConversionError;
use super::value::Value;

const INVALID_NUMBER: ConversionError = "expected a number, such as 42 or -7";
const OUT_OF_RANGE: ConversionError = "it is out of range";
const TOO_MANY_INTEGER_DIGITS: ConversionError = "it has too many digits before the decimal point";

/// The magnitude at which an exponent saturates. It far exceeds the number of digits that a value can have.
const MAX_EXPONENT: i64 = 1 << 40;

/// Every integer with at most this many digits fits in an `i64`.
const MAX_I64_DIGIT_COUNT: usize = 18;

/// Every decimal number with at most this many digits survives a round trip through an `f64`.
const MAX_F64_DIGIT_COUNT: usize = 15;

/// The components of a base-10 number literal.
pub struct NumberLiteral<'a> {
    is_negative: bool,
    pub integer_digits: &'a [u8],
    fraction_digits: &'a [u8],
    pub exponent: i64,
}

/// A number that was multiplied by a power of ten and truncated toward zero.
pub struct ScaledInteger {
    pub value: i128,
    /// Whether all truncated digits were zero.
    pub is_exact: bool,
}

impl<'a> NumberLiteral<'a> {
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let (is_negative, rest) = split_sign(text);
        let (integer_digits, rest) = split_digits(rest);
        let (fraction_digits, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), split_digits);
        let exponent = match rest {
            [] => 0,
            [b'e' | b'E', exponent @ ..] => parse_exponent(exponent)?,
            _ => return None,
        };
        let has_digits = integer_digits.len() + fraction_digits.len() > 0;
        has_digits.then_some(Self { is_negative, integer_digits, fraction_digits, exponent })
    }

    pub fn iter_digits(&self) -> impl DoubleEndedIterator<Item = u8> + Clone {
        self.integer_digits.iter().chain(self.fraction_digits).copied()
    }

    /// Returns the number multiplied by 10^`scale`, or `None` on overflow.
    pub fn to_scaled_integer(&self, scale: u8) -> Option<ScaledInteger> {
        let mut remaining_digit_count = self.integer_digits.len() as i64 + self.exponent + i64::from(scale);
        let mut magnitude = 0u128;
        let mut is_exact = true;
        for digit in self.iter_digits() {
            if remaining_digit_count > 0 {
                magnitude = magnitude.checked_mul(10)?.checked_add(u128::from(digit - b'0'))?;
                remaining_digit_count -= 1;
            } else {
                is_exact &= digit == b'0';
            }
        }
        if magnitude != 0 && remaining_digit_count > 0 {
            let factor = 10u128.checked_pow(u32::try_from(remaining_digit_count).ok()?)?;
            magnitude = magnitude.checked_mul(factor)?;
        }
        let magnitude = i128::try_from(magnitude).ok()?;
        Some(ScaledInteger { value: if self.is_negative { -magnitude } else { magnitude }, is_exact })
    }

    /// Rounds the number to `scale` fractional digits, given the inexact result of [`Self::to_scaled_integer`].
    #[cold]
    fn round_scaled_integer(&self, truncated: i128, scale: u8, rounding: Rounding) -> i128 {
        let retained_digit_count = self.integer_digits.len() as i64 + self.exponent + i64::from(scale);
        let remainder_to_half = usize::try_from(retained_digit_count).map_or(Ordering::Less, |digit_count| {
            let mut dropped_digits = self.iter_digits().skip(digit_count);
            let first_to_five = dropped_digits.next().cmp(&Some(b'5'));
            first_to_five.then_with(|| dropped_digits.any(|digit| digit != b'0').cmp(&false))
        });
        let is_rounded_away = match rounding {
            Rounding::HalfEven => remainder_to_half.is_gt() || (remainder_to_half.is_eq() && truncated % 2 != 0),
            Rounding::HalfUp => remainder_to_half.is_ge(),
            Rounding::Down => false,
        };
        truncated.saturating_add(i128::from(is_rounded_away) * if self.is_negative { -1 } else { 1 })
    }
}

fn parse_exponent(text: &[u8]) -> Option<i64> {
    let (is_negative, rest) = split_sign(text);
    let (digits @ [_, ..], []) = split_digits(rest) else { return None };
    let magnitude = digits.iter().fold(0, |sum, digit| (sum * 10 + i64::from(digit - b'0')).min(MAX_EXPONENT));
    Some(if is_negative { -magnitude } else { magnitude })
}

/// Returns whether `text` starts with a minus sign, and the text after the optional sign.
#[inline(always)]
fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
        _ => (false, text),
    }
}

/// Splits `text` after its leading digits.
#[inline(always)]
pub fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len()))
}

/// Appends the leading digits of `text` to `number`, wrapping on overflow, and returns the rest of `text`.
#[inline(always)]
pub fn accumulate_digits<'a>(mut text: &'a [u8], number: &mut i64) -> &'a [u8] {
    while let [digit @ b'0'..=b'9', rest @ ..] = text {
        *number = number.wrapping_mul(10).wrapping_add(i64::from(digit - b'0'));
        text = rest;
    }
    text
}

/// Parses an integer in the range of `T`. An exponent and a zero fraction are accepted.
#[inline(always)]
pub fn parse_integer<T: TryFrom<i64>>(text: &[u8], rounding: Option<Rounding>) -> Result<i64, ConversionError> {
    let (is_negative, digits) = split_sign(text);
    let mut magnitude = 0;
    let is_short = (1..=MAX_I64_DIGIT_COUNT).contains(&digits.len());
    let number = if is_short && accumulate_digits(digits, &mut magnitude).is_empty() {
        if is_negative { -magnitude } else { magnitude }
    } else {
        parse_integer_slow(text, rounding)?
    };
    if T::try_from(number).is_ok() { Ok(number) } else { Err(OUT_OF_RANGE) }
}

#[cold]
fn parse_integer_slow(text: &[u8], rounding: Option<Rounding>) -> Result<i64, ConversionError> {
    let literal = NumberLiteral::parse(text).ok_or(INVALID_NUMBER)?;
    let integer = literal.to_scaled_integer(0).ok_or(OUT_OF_RANGE)?;
    let number = match rounding {
        _ if integer.is_exact => integer.value,
        Some(rounding) => literal.round_scaled_integer(integer.value, 0, rounding),
        None => return Err("it has a fraction"),
    };
    i64::try_from(number).map_err(|_| OUT_OF_RANGE)
}

pub fn parse_decimal(
    text: &[u8],
    precision: u8,
    scale: u8,
    rounding: Option<Rounding>,
) -> Result<Value<'static>, ConversionError> {
    let literal = NumberLiteral::parse(text).ok_or(INVALID_NUMBER)?;
    let integer = literal.to_scaled_integer(scale).ok_or(TOO_MANY_INTEGER_DIGITS)?;
    let unscaled = match rounding {
        _ if integer.is_exact => integer.value,
        Some(rounding) => literal.round_scaled_integer(integer.value, scale, rounding),
        None => return Err("it would need rounding; set `rounding`, or increase the scale"),
    };
    if unscaled.unsigned_abs().checked_ilog10().is_some_and(|log| log >= u32::from(precision)) {
        return Err(TOO_MANY_INTEGER_DIGITS);
    }
    let stored_scale = (literal.fraction_digits.len() as i64 - literal.exponent).clamp(0, i64::from(scale)) as u8;
    Ok(Value::Decimal { unscaled, scale, stored_scale })
}

/// Returns the nearest `f32` or `f64`. Fails if the number overflows to infinity or underflows to zero.
pub fn parse_float<T: FromStr + Into<f64> + Copy>(text: &[u8]) -> Result<T, ConversionError> {
    let number: T = str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(INVALID_NUMBER)?;
    let widened: f64 = number.into();
    if (widened.is_infinite() || widened == 0.0)
        && let Some(literal) = NumberLiteral::parse(text)
        && literal.iter_digits().any(|digit| digit != b'0')
    {
        return Err(OUT_OF_RANGE);
    }
    Ok(number)
}

/// Parses a double like [`parse_float`], with a fast path for short numbers without an exponent.
#[inline(always)]
pub fn parse_double(text: &[u8]) -> Result<Value<'_>, ConversionError> {
    const POWERS_OF_TEN: [f64; MAX_F64_DIGIT_COUNT + 1] =
        [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let mut significand = 0;
    let rest = accumulate_digits(unsigned, &mut significand);
    let integer_digits = &unsigned[..unsigned.len() - rest.len()];
    let fraction_digits = rest.strip_prefix(b".").unwrap_or(rest);
    if integer_digits.is_empty()
        || integer_digits.len() + fraction_digits.len() > MAX_F64_DIGIT_COUNT
        || !accumulate_digits(fraction_digits, &mut significand).is_empty()
    {
        return parse_float(text).map(|number| Value::Double(number, None));
    }
    // Both operands are exact, so the quotient is the nearest double. No shorter text parses to that double.
    let magnitude = significand as f64 / POWERS_OF_TEN[fraction_digits.len()];
    let number = if unsigned.len() < text.len() { -magnitude } else { magnitude };
    Ok(Value::Double(number, is_canonical_double(integer_digits, fraction_digits).then_some(text)))
}

/// Returns whether these digits are already in the output format: there is a fraction, there are no redundant
/// zeros, and the magnitude is in the range that is written without an exponent.
#[inline(always)]
fn is_canonical_double(integer_digits: &[u8], fraction_digits: &[u8]) -> bool {
    match (integer_digits, fraction_digits) {
        (_, [] | [_, .., b'0']) | ([b'0', _, ..], _) | (b"0", [b'0', b'0', b'0', ..]) => false,
        _ => integer_digits.len() <= 7,
    }
}
