//! The syntax of Go's `flag` package.

use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Bool,
    /// A `Bool` that may also be given an empty value.
    Switch,
    Text,
    Integer,
    /// Decimal, and not negative.
    Level,
    Duration,
    /// `pattern=level`, joined by commas.
    Levels,
    /// A Kubernetes quantity, which reads as a `Bool` that says whether it is other than zero.
    Quantity,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Value {
    Bool(bool),
    Text(String),
    Integer(i64),
    /// A negative one reads as zero.
    Duration(Duration),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Help,
    Usage(String),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Parsed {
    pub(crate) flags: BTreeMap<String, Value>,
    /// What follows `--`, or starts at the first argument that is no flag.
    pub(crate) rest: Vec<String>,
}

pub(crate) fn parse(
    args: impl IntoIterator<Item = String>,
    kind_of: impl Fn(&str) -> Option<Kind>,
) -> Result<Parsed, Stop> {
    let (mut args, mut flags) = (args.into_iter().peekable(), BTreeMap::new());
    while let Some(arg) = args
        .next_if(|arg| arg.len() >= 2 && arg.starts_with('-'))
        .filter(|arg| arg != "--")
    {
        let body = arg.strip_prefix("--").unwrap_or(&arg[1..]);
        if body.starts_with(['-', '=']) {
            return Err(Stop::Usage(format!("bad flag syntax: {arg}")));
        }
        let (name, inline) = body
            .split_once('=')
            .map_or((body, None), |(name, value)| (name, Some(value.to_owned())));
        let kind = kind_of(name).ok_or_else(|| match name {
            "h" | "help" => Stop::Help,
            _ => Stop::Usage(format!("flag provided but not defined: -{name}")),
        })?;
        let text = inline.or_else(|| {
            if matches!(kind, Kind::Bool | Kind::Switch) {
                Some("true".into())
            } else {
                args.next()
            }
        });
        let text = text.ok_or_else(|| Stop::Usage(format!("flag needs an argument: -{name}")))?;
        let invalid = || {
            Stop::Usage(format!(
                "invalid value {text:?} for flag -{name}: expected {}",
                kind.example()
            ))
        };
        flags.insert(name.to_owned(), kind.read(&text).ok_or_else(invalid)?);
    }
    Ok(Parsed {
        flags,
        rest: args.collect(),
    })
}

impl Kind {
    fn read(self, text: &str) -> Option<Value> {
        Some(match self {
            Self::Switch => Self::Bool.read(if text.is_empty() { "true" } else { text })?,
            Self::Bool if ["1", "t", "T", "true", "TRUE", "True"].contains(&text) => {
                Value::Bool(true)
            }
            Self::Bool => ["0", "f", "F", "false", "FALSE", "False"]
                .contains(&text)
                .then_some(Value::Bool(false))?,
            Self::Text => Value::Text(text.into()),
            Self::Integer => Value::Integer(integer(text)?),
            Self::Level => Value::Integer(level(text)?),
            Self::Duration => Value::Duration(duration(text)?),
            Self::Levels => {
                let is_valid = |item: &str| {
                    item.split_once('=')
                        .is_some_and(|(pattern, n)| !pattern.is_empty() && level(n).is_some())
                };
                text.split(',')
                    .all(|item| item.is_empty() || is_valid(item))
                    .then(|| Value::Text(text.trim_matches(',').into()))?
            }
            Self::Quantity => Value::Bool(
                text.trim_end_matches(['k', 'K', 'm', 'M', 'G', 'T', 'P', 'E', 'i'])
                    .parse::<f64>()
                    .ok()?
                    != 0.0,
            ),
        })
    }

    pub(crate) fn example(self) -> &'static str {
        match self {
            Self::Bool | Self::Switch => "true or false",
            Self::Text => "text",
            Self::Integer => "a whole number",
            Self::Level => "a number from 0",
            Self::Duration => "a duration such as 1m30s",
            Self::Levels => "pattern=N, joined by commas",
            Self::Quantity => "a size such as 1Ki",
        }
    }
}

fn split_sign(text: &str) -> (bool, &str) {
    (
        text.starts_with('-'),
        text.strip_prefix(['-', '+']).unwrap_or(text),
    )
}

fn level(text: &str) -> Option<i64> {
    text.parse::<i32>()
        .ok()
        .filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
        .map(i64::from)
}

fn integer(text: &str) -> Option<i64> {
    let (negative, text) = split_sign(text);
    let (radix, digits) = match text.get(..2).map(str::to_ascii_lowercase).as_deref() {
        Some("0x") => (16, &text[2..]),
        Some("0o") => (8, &text[2..]),
        Some("0b") => (2, &text[2..]),
        _ if text.starts_with('0') => (8, text),
        _ => (10, text),
    };
    let misplaced = text.starts_with('_')
        || text.ends_with('_')
        || text.contains("__")
        || digits.contains(['+', '-']);
    let magnitude = i128::from_str_radix(&digits.replace('_', ""), radix)
        .ok()
        .filter(|_| !misplaced)?;
    (if negative { -magnitude } else { magnitude })
        .try_into()
        .ok()
}

fn duration(text: &str) -> Option<Duration> {
    let (negative, mut rest) = split_sign(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanoseconds = 0.0;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, after) = after.split_at(after.find(in_number).unwrap_or(after.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 6e10,
            "h" => 3.6e12,
            _ => return None,
        };
        nanoseconds += number.parse::<f64>().ok()? * scale;
        rest = after;
        if rest.is_empty() {
            return (nanoseconds < i64::MAX as f64)
                .then(|| Duration::from_nanos(if negative { 0 } else { nanoseconds as u64 }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_line(line: &str) -> Result<Parsed, Stop> {
        let kinds = [("v", Kind::Level), ("b", Kind::Bool), ("s", Kind::Text)];
        parse(line.split(' ').map(Into::into), |name| {
            kinds.iter().find(|kind| kind.0 == name).map(|kind| kind.1)
        })
    }

    #[test]
    fn spellings_of_one_flag_are_equal() {
        for line in ["-v=5", "--v=5", "-v 5", "--v 5", "-v 1 -v 5"] {
            assert_eq!(parse_line(line).unwrap().flags["v"], Value::Integer(5));
        }
        assert_eq!(
            parse_line("-s -v").unwrap().flags["s"],
            Value::Text("-v".into())
        );
    }

    #[test]
    fn parsing_stops_at_the_first_other_argument() {
        let parsed = parse_line("--b false --v=5").unwrap();
        assert_eq!(
            (parsed.flags.len(), &parsed.flags["b"], parsed.rest.len()),
            (1, &Value::Bool(true), 2)
        );
        assert_eq!(parse_line("-- -x").unwrap().rest, ["-x"]);
    }

    #[test]
    fn bad_usage_names_the_flag() {
        for (line, name) in [
            ("-v5", "-v5"),
            ("-v", "-v"),
            ("-v=-1", "-v"),
            ("-b=yes", "-b"),
            ("---v", "---v"),
            ("-=", "-="),
        ] {
            assert!(
                matches!(parse_line(line), Err(Stop::Usage(message)) if message.contains(name)),
                "{line}"
            );
        }
        assert_eq!(parse_line("--help"), Err(Stop::Help));
    }

    #[test]
    fn numbers_and_durations_read_as_in_go() {
        assert_eq!(
            ["0", "-7", "010", "0x1F", "1_000"].map(integer),
            [0, -7, 8, 31, 1000].map(Some)
        );
        assert_eq!(
            ["", "08", "1_", "+-1", "0x", "9223372036854775808"].map(integer),
            [None; 6]
        );
        assert_eq!(
            ["0", "1m30s", "1.5s", ".5ms", "3µs"].map(|text| duration(text).unwrap().as_micros()),
            [0, 90_000_000, 1_500_000, 500, 3]
        );
        assert_eq!(
            ["", "1", "s", "1d", "1s2", "1.2.3s", "9999999h"].map(duration),
            [None; 7]
        );
    }
}
