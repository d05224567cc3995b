//! The types of flag values. Each is parsed as Go or Kubernetes parses it.

use std::time::Duration;

/// The letters of a Kubernetes quantity's unit, such as `k` or `Mi`.
const QUANTITY_UNIT_LETTERS: [char; 9] = ['k', 'K', 'm', 'M', 'G', 'T', 'P', 'E', 'i'];

/// The type of a flag's value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Bool,
    /// A `Bool` for which an empty value means true.
    BoolOrEmpty,
    Text,
    Integer,
    /// A verbosity, which is decimal and has no sign.
    Level,
    Duration,
    /// A comma-separated list of `pattern=level`, as `-vmodule` takes.
    ModuleLevels,
    /// A Kubernetes quantity. It is parsed to a `Bool` that is true if the quantity is not zero.
    Quantity,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Value {
    Bool(bool),
    Text(String),
    Integer(i64),
    /// A negative duration is parsed as zero.
    Duration(Duration),
}

impl Kind {
    /// Returns whether the flag means true without a value. Such a flag never consumes the next
    /// argument.
    pub(super) fn is_boolean(self) -> bool {
        matches!(self, Self::Bool | Self::BoolOrEmpty)
    }

    /// Parses `text`. Returns `None` if it is not a valid value of this type.
    pub(super) fn parse(self, text: &str) -> Option<Value> {
        match self {
            Self::BoolOrEmpty if text.is_empty() => Some(Value::Bool(true)),
            Self::Bool | Self::BoolOrEmpty => parse_bool(text).map(Value::Bool),
            Self::Text => Some(Value::Text(text.into())),
            Self::Integer => parse_integer(text).map(Value::Integer),
            Self::Level => parse_level(text).map(Value::Integer),
            Self::Duration => parse_duration(text).map(Value::Duration),
            Self::ModuleLevels => parse_module_levels(text).map(Value::Text),
            Self::Quantity => {
                let number: f64 = text.trim_end_matches(QUANTITY_UNIT_LETTERS).parse().ok()?;
                Some(Value::Bool(number != 0.0))
            }
        }
    }

    /// Describes the expected value, for an error message.
    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Bool | Self::BoolOrEmpty => "true or false",
            Self::Text => "text",
            Self::Integer => "a whole number",
            Self::Level => "a non-negative integer",
            Self::Duration => "a duration such as 1m30s",
            Self::ModuleLevels => "a comma-separated list of pattern=N",
            Self::Quantity => "a size such as 1Ki",
        }
    }
}

fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Some(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Some(false),
        _ => None,
    }
}

fn parse_level(text: &str) -> Option<i64> {
    // Rust's `parse` would also accept a sign.
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let level: i32 = text.parse().ok()?;
    Some(level.into())
}

/// Validates a list of levels. The result is empty if the list has only commas.
fn parse_module_levels(text: &str) -> Option<String> {
    for item in text.split(',') {
        if item.is_empty() {
            continue;
        }
        let (pattern, number) = item.split_once('=')?;
        if pattern.is_empty() || parse_level(number).is_none() {
            return None;
        }
    }
    Some(text.trim_matches(',').into())
}

/// Parses an integer in Go's literal syntax: an optional sign, an optional base prefix, and `_`
/// between digits.
pub(super) fn parse_integer(text: &str) -> Option<i64> {
    let is_negative = text.starts_with('-');
    let text = without_sign(text);
    if text.starts_with('_') || text.ends_with('_') || text.contains("__") {
        return None;
    }

    let (radix, digits) = match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if text.starts_with('0') => (8, text),
        _ => (10, text),
    };
    // `from_str_radix` would accept a second sign.
    if digits.contains(['+', '-']) {
        return None;
    }

    // The magnitude of `i64::MIN` does not fit an `i64`.
    let magnitude = i128::from_str_radix(&digits.replace('_', ""), radix).ok()?;
    let number = if is_negative { -magnitude } else { magnitude };
    i64::try_from(number).ok()
}

/// Parses a duration such as `1m30s`: an optional sign, followed by numbers that each have a unit.
pub(super) fn parse_duration(text: &str) -> Option<Duration> {
    let is_negative = text.starts_with('-');
    let mut rest = without_sign(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }

    let is_number_char = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanoseconds = 0.0;
    loop {
        let unit_start = rest.find(|c| !is_number_char(c))?;
        let (number, after_number) = rest.split_at(unit_start);
        let unit_end = after_number.find(is_number_char);
        let (unit, after_unit) = after_number.split_at(unit_end.unwrap_or(after_number.len()));

        let number: f64 = number.parse().ok()?;
        nanoseconds += number * nanoseconds_in(unit)?;
        rest = after_unit;
        if rest.is_empty() {
            break;
        }
    }

    // Go stores a duration as an `i64` of nanoseconds.
    if nanoseconds >= i64::MAX as f64 {
        return None;
    }
    if is_negative {
        return Some(Duration::ZERO);
    }
    Some(Duration::from_nanos(nanoseconds as u64))
}

fn nanoseconds_in(unit: &str) -> Option<f64> {
    match unit {
        "ns" => Some(1.0),
        // Go accepts both the micro sign and the Greek letter mu.
        "us" | "\u{b5}s" | "\u{3bc}s" => Some(1e3),
        "ms" => Some(1e6),
        "s" => Some(1e9),
        "m" => Some(60.0 * 1e9),
        "h" => Some(3600.0 * 1e9),
        _ => None,
    }
}

fn without_sign(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}
