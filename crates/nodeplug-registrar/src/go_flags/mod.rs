//! Parses the syntax of Go's `flag` package, which all manifests for the upstream sidecars use.
//!
//! One dash and two dashes are equivalent. A flag's value follows `=`. Without `=`, a boolean flag
//! is true, and any other flag takes the next argument as its value. Parsing stops at `--`, or at
//! the first argument that is not a flag.

#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use value::Kind;
use value::Value;

/// The reason why parsing did not produce flags.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ParseError {
    /// `-h` or `-help` was given.
    Help,
    BadUsage(String),
}

/// A parsed command line. If a flag is repeated, the last value wins.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags {
    values: BTreeMap<String, Value>,
    /// The arguments that were not parsed. They start after `--`, or at the first argument that is
    /// not a flag.
    pub(crate) rest: Vec<String>,
}

impl Flags {
    /// Parses `args`. `flag_kind` returns a flag's value type, or `None` for an unknown flag.
    pub(crate) fn parse(
        args: impl IntoIterator<Item = String>,
        flag_kind: impl Fn(&str) -> Option<Kind>,
    ) -> Result<Self, ParseError> {
        let mut args = args.into_iter();
        let mut flags = Self::default();
        while let Some(arg) = args.next() {
            if arg == "--" {
                break;
            }
            let Some(flag) = without_dashes(&arg) else {
                flags.rest.push(arg);
                break;
            };
            if flag.starts_with(['-', '=']) {
                return Err(ParseError::BadUsage(format!("bad flag syntax: {arg}")));
            }

            let (name, inline_value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (flag, None),
            };
            let Some(kind) = flag_kind(name) else {
                return Err(unknown_flag_error(name));
            };
            let text = match inline_value {
                Some(text) => Some(text.to_owned()),
                None if kind.is_boolean() => Some("true".to_owned()),
                None => args.next(),
            };
            let value = parse_value(name, kind, text)?;
            flags.values.insert(name.to_owned(), value);
        }
        flags.rest.extend(args);
        Ok(flags)
    }

    /// Returns the names of the flags that were given, sorted.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub(crate) fn is_true(&self, name: &str) -> bool {
        self.values.get(name) == Some(&Value::Bool(true))
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        match self.values.get(name) {
            Some(Value::Text(text)) => Some(text),
            _ => None,
        }
    }

    /// Returns a text flag's value, treating an empty value as unset.
    pub(crate) fn non_empty_text(&self, name: &str) -> Option<&str> {
        self.text(name).filter(|text| !text.is_empty())
    }

    pub(crate) fn integer(&self, name: &str) -> Option<i64> {
        match self.values.get(name) {
            Some(Value::Integer(number)) => Some(*number),
            _ => None,
        }
    }

    pub(crate) fn duration(&self, name: &str) -> Option<Duration> {
        match self.values.get(name) {
            Some(Value::Duration(duration)) => Some(*duration),
            _ => None,
        }
    }
}

/// Strips the one or two leading dashes. Returns `None` if `arg` is not a flag.
fn without_dashes(arg: &str) -> Option<&str> {
    if arg == "-" {
        return None;
    }
    arg.strip_prefix("--").or(arg.strip_prefix('-'))
}

fn unknown_flag_error(name: &str) -> ParseError {
    match name {
        "h" | "help" => ParseError::Help,
        _ => ParseError::BadUsage(format!("flag provided but not defined: -{name}")),
    }
}

fn parse_value(name: &str, kind: Kind, text: Option<String>) -> Result<Value, ParseError> {
    let Some(text) = text else {
        let message = format!("flag needs an argument: -{name}");
        return Err(ParseError::BadUsage(message));
    };
    kind.parse(&text).ok_or_else(|| {
        let expected = kind.description();
        ParseError::BadUsage(format!(
            "invalid value {text:?} for flag -{name}: expected {expected}"
        ))
    })
}
