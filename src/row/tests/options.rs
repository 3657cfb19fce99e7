//! Epoch units, rounding, the time formats of libraries, and paths.

use super::*;

fn convert_with_options(type_name: &str, text: &str, options: ConversionOptions) -> Result<String, ConversionError> {
    let mut out = Vec::new();
    let value =
        Value::parse(&type_name.parse().unwrap(), text.as_bytes(), &TableTimeZone::new(&TimeZone::UTC), &options)?;
    value.unwrap().format_value(&mut out);
    Ok(String::from_utf8(out).unwrap())
}

#[test]
fn default_time_formats_of_libraries_are_parsed() {
    let texts = [
        "[2024,3,5,7,8,9]",
        "[ 2024, 3, 5, 7, 8, 9, 0 ]",
        "/Date(1709622489000)/",
        r"\/Date(1709622489000-0500)\/",
        "2024-03-05 07:08:09 +0000 UTC",
        "2024-03-05 04:08:09 -0300 -03 m=+0.001",
        "2024-03-05T08:08:09+01:00[Europe/Oslo]",
        "Tue Mar 05 2024 15:08:09 GMT+0800 (中国标准时间)",
        "Tue, 05 Mar 2024 07:08:09 GMT",
        "5 Mar 2024 08:08:09 +0100",
        "Tue, 5 Mar 2024 02:08:09 EST",
        "Tue Mar 05 07:08:09 UTC 2024",
        "1709622489000000000",
    ];
    assert_parses_to("timestamp", &texts, "2024-03-05T07:08:09");
    assert_parses_to("timestamp", &["/Date(-1)/"], "1969-12-31T23:59:59.999");
    assert_parses_to("timestamp(1)", &["[2024,3,5,7,8,9,120000000]"], "2024-03-05T07:08:09.1");
    assert_parses_to("date", &["[2024,3,5]", "[2024,3,5,0,0]", "Tue Mar 05 2024"], "2024-03-05");
    assert_parses_to("time", &["[7,8]", "[7,8,0,0]"], "07:08:00");
    assert_rejected("time", &["[7]", "[7,8,9,0,0]", "[263,8]"], "time of day");
    assert_rejected("timestamp", &["[2024,2,30]", "[2024,259,5]", "30 Feb 2024 07:08 GMT"], "no such day");
    assert_rejected("timestamp", &["Mon, 05 Mar 2024 07:08:09 GMT"], "weekday");
    let ambiguous_texts =
        ["Tue Mar 05 07:08:09 CST 2024", "5 Mar 2024 07:08 CET", "5 Mar 24 07:08 GMT", "[2024,3]", "[2024,3,5,7]"];
    assert_rejected("timestamp", &ambiguous_texts, "expected");
}

#[test]
fn text_of_any_instant_in_rfc_2822_javascript_and_go_agrees_with_jiff() {
    proptest!(build_config(1_000), |(seconds in -2_000_000_000..9_000_000_000i64, quarter_hours in -48..56i64)| {
        let instant = Timestamp::from_second(seconds).unwrap();
        let local = EPOCH + jiff::SignedDuration::from_secs(seconds + quarter_hours * 900);
        let offset = format!("{}{:02}{:02}", if quarter_hours < 0 { '-' } else { '+' }, quarter_hours.abs() / 4, quarter_hours.abs() % 4 * 15);
        for format in ["%a, %-d %b %Y %T OFFSET", "%a %b %d %Y %T GMTOFFSET (Zone Name)", "%F %T OFFSET ABC"] {
            let text = local.strftime(format).to_string().replace("OFFSET", &offset);
            prop_assert_eq!(convert_text("timestamp", &text), Ok(TimeZone::UTC.to_datetime(instant).to_string()));
        }
    });
}

#[test]
fn a_number_that_is_plausible_in_two_units_needs_epoch_unit() {
    let texts = [
        "253402214400000",
        "253402300799",
        "253402300799999999",
        "5097600000",
        "2678400000",
        "9999999999",
        "-62135596800",
        "638452192891200000",
        "3155378975999999999",
        "9223372036854775807",
    ];
    assert_rejected("timestamp", &texts, "set epoch_unit");
    assert_parses_to("date", &["4102444800", "4102444800000"], "2100-01-01");
    assert_parses_to("date", &["1814400000"], "2027-07-01");
    assert_parses_to("date", &["-157766400", "-157766400000"], "1965-01-01");
}

#[test]
fn a_declared_epoch_unit_applies_to_every_number() {
    let convert = |unit, text: &str| {
        convert_with_options("timestamp", text, ConversionOptions { epoch_unit: Some(unit), rounding: None })
    };
    proptest!(build_config(1_000), |(seconds in -62_135_596_800..253_402_000_000i64)| {
        let expected = TimeZone::UTC.to_datetime(Timestamp::from_second(seconds).unwrap()).to_string();
        let ticks = (i128::from(seconds) + 62_135_596_800) * 10_000_000;
        let numbers = [1, 1_000, 1_000_000, 1_000_000_000].map(|factor| i128::from(seconds) * factor);
        for (unit, number) in EpochUnit::ALL.into_iter().zip(numbers.into_iter().chain([ticks])) {
            prop_assert_eq!(convert(unit, &number.to_string()), Ok(expected.clone()));
        }
    });
    assert_eq!(convert(EpochUnit::Millis, "20240305").unwrap(), "1970-01-01T05:37:20.305");
    for text in ["1e12", "1e30", "-1e40"] {
        assert_eq!(convert(EpochUnit::Seconds, text), Err("it is outside the years 0 to 9999"));
    }
}

#[test]
fn rounding_agrees_with_exact_integer_arithmetic() {
    let thousandths = prop_oneof![-20_000..20_000i64, (-400..400i64).prop_map(|number| number * 50)];
    proptest!(build_config(3_000), |(thousandths in thousandths, scale in 0..3u32)| {
        let divisor = 10i64.pow(3 - scale);
        let (quotient, twice_remainder) = (thousandths.abs() / divisor, thousandths.abs() % divisor * 2);
        let increments = [twice_remainder + quotient % 2 > divisor, twice_remainder >= divisor, false];
        for (rounding, increment) in Rounding::ALL.into_iter().zip(increments) {
            let type_name = if scale == 0 { "int".to_owned() } else { format!("decimal(9,{scale})") };
            let rounded = format!("{}e-{scale}", (quotient + i64::from(increment)) * thousandths.signum());
            let options = ConversionOptions { epoch_unit: None, rounding: Some(rounding) };
            prop_assert_eq!(convert_with_options(&type_name, &format!("{thousandths}e-3"), options), convert_text(&type_name, &rounded));
        }
    });
    let options = ConversionOptions { epoch_unit: None, rounding: Some(Rounding::HalfEven) };
    assert_eq!(convert_with_options("decimal(12,2)", "30.299999999999997", options).unwrap(), "30.3");
    assert_matches!(convert_with_options("decimal(3,2)", "9.999", options), Err(reason) if reason.contains("too many digits"));
    assert_eq!(convert_with_options("tinyint", "127.5", options), Err("it is out of range"));
}

#[test]
fn a_path_round_trips_and_a_malformed_one_is_rejected() {
    for text in ["a", "customer.id", "items[0].sku", "[1][2]", "a['b.c'].d", "名 字"] {
        assert_eq!(text.parse::<FieldPath>().unwrap().to_string(), text);
    }
    assert_eq!("$.a".parse::<FieldPath>(), "['a']".parse());
    for text in ["", "a.", ".a", "a..b", "a[", "a[x]", "a[-1]", "a[0]b", "a]"] {
        assert!(text.parse::<FieldPath>().is_err(), "{text}");
    }
}
