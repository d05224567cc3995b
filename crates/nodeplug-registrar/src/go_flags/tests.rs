//! Tests that command lines and values are parsed as Go parses them.

use std::time::Duration;

use super::value::{parse_duration, parse_integer};
use super::{Flags, Kind, ParseError};

/// Parses `line` for a program that has the level flag `-v`, the boolean `-b` and the text flag
/// `-s`.
fn parse(line: &str) -> Result<Flags, ParseError> {
    Flags::parse(line.split(' ').map(String::from), |name| match name {
        "v" => Some(Kind::Level),
        "b" => Some(Kind::Bool),
        "s" => Some(Kind::Text),
        _ => None,
    })
}

#[test]
fn all_spellings_of_a_flag_parse_to_the_same_value() {
    for line in ["-v=5", "--v=5", "-v 5", "--v 5", "-v 1 -v 5"] {
        assert_eq!(parse(line).unwrap().integer("v"), Some(5), "{line}");
    }
}

#[test]
fn a_value_may_look_like_a_flag() {
    assert_eq!(parse("-s -v").unwrap().text("s"), Some("-v"));
}

#[test]
fn a_value_after_a_boolean_flag_is_an_argument_and_ends_parsing() {
    let flags = parse("--b false --v=5").unwrap();

    assert_eq!(flags.names().count(), 1);
    assert!(flags.is_true("b"));
    assert_eq!(flags.rest, ["false", "--v=5"]);
}

#[test]
fn two_dashes_end_the_flags() {
    assert_eq!(parse("-- -x").unwrap().rest, ["-x"]);
}

#[test]
fn one_dash_is_an_argument() {
    assert_eq!(parse("- -x").unwrap().rest, ["-", "-x"]);
}

#[test]
fn a_usage_error_names_the_flag() {
    for (line, name) in [
        ("-v5", "-v5"),
        ("-v", "-v"),
        ("-v=-1", "-v"),
        ("-b=yes", "-b"),
        ("---v", "---v"),
        ("-=", "-="),
    ] {
        let Err(ParseError::BadUsage(message)) = parse(line) else {
            panic!("{line} was not rejected as bad usage");
        };
        assert!(message.contains(name), "{line}: {message}");
    }
}

#[test]
fn help_is_recognized_without_being_defined() {
    assert_eq!(parse("--help"), Err(ParseError::Help));
}

#[test]
fn integers_may_have_a_sign_a_base_prefix_and_underscores() {
    for (text, number) in [
        ("0", 0),
        ("-7", -7),
        ("010", 8),
        ("0x1F", 31),
        ("1_000", 1000),
    ] {
        assert_eq!(parse_integer(text), Some(number), "{text}");
    }
}

#[test]
fn malformed_and_huge_integers_are_rejected() {
    for text in ["", "08", "1_", "+-1", "0x", "9223372036854775808"] {
        assert_eq!(parse_integer(text), None, "{text}");
    }
}

#[test]
fn durations_may_have_fractions_and_several_units() {
    for (text, expected) in [
        ("0", Duration::ZERO),
        ("1m30s", Duration::from_secs(90)),
        ("1.5s", Duration::from_millis(1500)),
        (".5ms", Duration::from_micros(500)),
        ("3µs", Duration::from_micros(3)),
    ] {
        assert_eq!(parse_duration(text), Some(expected), "{text}");
    }
}

#[test]
fn malformed_and_huge_durations_are_rejected() {
    for text in ["", "1", "s", "1d", "1s2", "1.2.3s", "9999999h"] {
        assert_eq!(parse_duration(text), None, "{text}");
    }
}
