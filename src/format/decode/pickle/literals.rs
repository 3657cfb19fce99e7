//! Parses the arguments of the text opcodes of protocols 0 and 1.

use bumpalo::Bump;
use bumpalo::collections::Vec as BumpVec;

use crate::format::decode::graph::Node;
use crate::format::decode::input::{DecodeError, DecodeResult, Input};

const INVALID_LITERAL: DecodeError = DecodeError::Invalid("it has an invalid literal");

pub fn parse_number<T: std::str::FromStr>(line: &[u8]) -> DecodeResult<T> {
    str::from_utf8(line).ok().and_then(|text| text.parse().ok()).ok_or(INVALID_LITERAL)
}

/// Parses the argument of `INT` or `LONG`.
pub fn parse_integer(line: &[u8]) -> DecodeResult<Node<'_>> {
    let digits = line.strip_suffix(b"L").unwrap_or(line);
    Ok(match digits.strip_prefix(b"-").unwrap_or(digits) {
        b"00" => Node::Boolean(false),
        b"01" => Node::Boolean(true),
        _ if let Ok(number) = parse_number(digits) => Node::Integer(number),
        [b'1'..=b'9', rest @ ..] if rest.iter().all(u8::is_ascii_digit) => Node::Number(digits),
        _ => return Err(INVALID_LITERAL),
    })
}

/// Parses the argument of `UNICODE`, which is Latin-1 with `\u` and `\U` escapes, to UTF-8.
pub fn parse_unicode<'a>(line: &[u8], bump: &'a Bump) -> DecodeResult<&'a [u8]> {
    let mut input = Input { rest: line };
    let mut text = BumpVec::with_capacity_in(line.len(), bump);
    while !input.rest.is_empty() {
        let code_point = match input.rest {
            [b'\\', b'u', ..] => parse_hex(&input.read_bytes(6)?[2..])?,
            [b'\\', b'U', ..] => parse_hex(&input.read_bytes(10)?[2..])?,
            _ => input.read_byte()?.into(),
        };
        text.extend_from_slice(char::from_u32(code_point).ok_or(INVALID_LITERAL)?.encode_utf8(&mut [0; 4]).as_bytes());
    }
    Ok(text.into_bump_slice())
}

/// Parses the argument of `STRING`, which is the `repr` of a Python 2 string.
pub fn parse_string<'a>(line: &[u8], bump: &'a Bump) -> DecodeResult<&'a [u8]> {
    let ([b'\'', rest @ .., b'\''] | [b'"', rest @ .., b'"']) = line else { return Err(INVALID_LITERAL) };
    let mut input = Input { rest };
    let mut text = BumpVec::with_capacity_in(rest.len(), bump);
    while !input.rest.is_empty() {
        text.push(match input.read_byte()? {
            b'\\' => match input.read_byte()? {
                b'x' => parse_hex(input.read_bytes(2)?)? as u8,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                escaped @ (b'\\' | b'\'' | b'"') => escaped,
                _ => return Err(INVALID_LITERAL),
            },
            byte => byte,
        });
    }
    Ok(text.into_bump_slice())
}

fn parse_hex(digits: &[u8]) -> DecodeResult<u32> {
    str::from_utf8(digits).ok().and_then(|text| u32::from_str_radix(text, 16).ok()).ok_or(INVALID_LITERAL)
}
