//! Converts the classes of `java.time`, which all serialize through the proxy `java.time.Ser`, to ISO 8601.

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time};

use crate::format::decode::graph::{Graph, Node, format_instant};
use crate::format::decode::input::{DecodeError, DecodeResult, Input};

const INVALID_TIME: DecodeError = DecodeError::Invalid("a java.time value is invalid");

const DURATION: u8 = 1;
const INSTANT: u8 = 2;
const LOCAL_DATE: u8 = 3;
const LOCAL_TIME: u8 = 4;
const LOCAL_DATE_TIME: u8 = 5;
const ZONED_DATE_TIME: u8 = 6;
const ZONE_REGION: u8 = 7;
const ZONE_OFFSET: u8 = 8;
const OFFSET_TIME: u8 = 9;
const OFFSET_DATE_TIME: u8 = 10;
const YEAR: u8 = 11;
const YEAR_MONTH: u8 = 12;
const MONTH_DAY: u8 = 13;
const PERIOD: u8 = 14;

/// An offset that is not a multiple of 15 minutes follows this byte, in seconds.
const OFFSET_IN_SECONDS: i8 = 127;

/// `input` is the data that the proxy has written.
pub fn convert_time<'a>(graph: &Graph<'a>, mut input: Input<'_>) -> DecodeResult<Node<'a>> {
    let input = &mut input;
    let text = match input.read_byte()? {
        DURATION => graph.format_text(format_args!("{}", read_duration(input)?)),
        INSTANT => format_instant(read_duration(input)?, graph.bump),
        LOCAL_DATE => graph.format_text(format_args!("{}", read_date(input)?)),
        LOCAL_TIME => graph.format_text(format_args!("{}", read_time(input)?)),
        LOCAL_DATE_TIME => graph.format_text(format_args!("{}T{}", read_date(input)?, read_time(input)?)),
        ZONED_DATE_TIME | OFFSET_DATE_TIME => {
            let (date, time, offset) = (read_date(input)?, read_time(input)?, read_offset(input)?);
            match date.to_datetime(time) {
                Some(datetime) => return Ok(graph.build_instant(datetime, SignedDuration::from_secs(offset.0.into()))),
                None => graph.format_text(format_args!("{date}T{time}{offset}")),
            }
        }
        ZONE_REGION => {
            let length = input.read_be_length::<2>()?;
            graph.bump.alloc_slice_copy(input.read_bytes(length)?)
        }
        ZONE_OFFSET => graph.format_text(format_args!("{}", read_offset(input)?)),
        OFFSET_TIME => graph.format_text(format_args!("{}{}", read_time(input)?, read_offset(input)?)),
        YEAR => return Ok(Node::Integer(input.read_i32()?.into())),
        YEAR_MONTH => graph.format_text(format_args!("{:04}-{:02}", input.read_i32()?, input.read_byte()?)),
        MONTH_DAY => graph.format_text(format_args!("--{:02}-{:02}", input.read_byte()?, input.read_byte()?)),
        PERIOD => {
            graph.format_text(format_args!("P{}Y{}M{}D", input.read_i32()?, input.read_i32()?, input.read_i32()?))
        }
        _ => return Err(INVALID_TIME),
    };
    Ok(Node::String(text))
}

/// Its year can exceed the range of a column, as that of `LocalDate.MAX` does. Only a column that converts it then has
/// a bad row.
#[derive(Clone, Copy)]
struct LocalDate {
    year: i32,
    month: u8,
    day: u8,
}

impl LocalDate {
    fn to_datetime(self, time: Time) -> Option<DateTime> {
        Some(Date::new(self.year.try_into().ok()?, self.month as i8, self.day as i8).ok()?.to_datetime(time))
    }
}

impl std::fmt::Display for LocalDate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:04}-{:02}-{:02}", self.year, self.month, self.day)
    }
}

/// A UTC offset in seconds.
struct Offset(i32);

impl std::fmt::Display for Offset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let seconds = self.0.unsigned_abs();
        write!(f, "{}{:02}:{:02}", if self.0 < 0 { '-' } else { '+' }, seconds / 3600, seconds / 60 % 60)?;
        if seconds.is_multiple_of(60) { Ok(()) } else { write!(f, ":{:02}", seconds % 60) }
    }
}

fn read_duration(input: &mut Input<'_>) -> DecodeResult<SignedDuration> {
    Ok(SignedDuration::from_secs(input.read_i64()?)
        .saturating_add(SignedDuration::from_nanos(input.read_i32()?.into())))
}

fn read_date(input: &mut Input<'_>) -> DecodeResult<LocalDate> {
    Ok(LocalDate { year: input.read_i32()?, month: input.read_byte()?, day: input.read_byte()? })
}

/// The hour, the minute or the second is inverted if all smaller fields are zero, and those are then omitted.
fn read_time(input: &mut Input<'_>) -> DecodeResult<Time> {
    let mut fields = [0; 3];
    let mut has_nanos = true;
    for field in &mut fields {
        *field = input.read_byte()? as i8;
        if *field < 0 {
            *field = !*field;
            has_nanos = false;
            break;
        }
    }
    let nanos = if has_nanos { input.read_i32()? } else { 0 };
    Time::new(fields[0], fields[1], fields[2], nanos).map_err(|_| INVALID_TIME)
}

fn read_offset(input: &mut Input<'_>) -> DecodeResult<Offset> {
    match input.read_byte()? as i8 {
        OFFSET_IN_SECONDS => input.read_i32().map(Offset),
        quarter_hours => Ok(Offset(i32::from(quarter_hours) * 900)),
    }
}
