//! Reads the file of `run --config`, whose keys are the names of `run`'s flags.
//!
//! Each setting becomes a flag on the command line, so the file and the flags share one definition,
//! one parser and one set of defaults.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use nodeplug_util::spelling::suggest;
use serde_json::Value;

use crate::input;
use crate::terminal::exit::InconclusiveError;

const NOT_SETTINGS: [&str; 3] = ["config", "help", "version"];
/// The placeholders in the help text of flags whose value is a path.
const PATH_VALUE_NAMES: [&str; 4] = ["DIR", "FILE", "PATH", "SOCKET"];

/// If `args` run a host with `--config`, appends the flags that the file stands for. A setting that
/// is also on the command line, or in the environment, is left out.
pub(crate) fn append_flags(program: &Command, args: &mut Vec<OsString>) -> anyhow::Result<()> {
    if !args
        .iter()
        .any(|arg| arg.as_encoded_bytes().starts_with(b"--config"))
    {
        return Ok(());
    }
    // The command line may lack a flag that another flag requires, and that the file provides.
    let mut lenient = program.clone().ignore_errors(true);
    let matches = lenient.try_get_matches_from_mut(args.iter()).ok();
    let (Some(given), Some(run)) = (
        matches
            .as_ref()
            .and_then(|matches| matches.subcommand_matches("run")),
        lenient.find_subcommand("run"),
    ) else {
        return Ok(());
    };
    let Some(file) = given.get_one::<PathBuf>("config") else {
        return Ok(());
    };

    let flags = read_flags(file, program, run, given);
    let context = || InconclusiveError(format!("cannot use {}", file.display()));
    args.extend(flags.with_context(context)?.into_iter().map(OsString::from));
    Ok(())
}

fn read_flags(
    file: &Path,
    program: &Command,
    run: &Command,
    given: &ArgMatches,
) -> anyhow::Result<Vec<String>> {
    let known: BTreeMap<&str, &Arg> = (run.get_arguments())
        .filter_map(|arg| Some((arg.get_long()?, arg)))
        .filter(|(name, _)| !NOT_SETTINGS.contains(name))
        .collect();
    let file_path = std::path::absolute(file)?;
    let dir = file_path.parent().unwrap_or(&file_path);

    let mut flags = Vec::new();
    for (key, value) in parse(&input::read_small_text(file)?)? {
        let Some(arg) = known.get(key.as_str()) else {
            let names = Vec::from_iter(known.keys().copied());
            bail!(
                "unknown key {key:?}; {}",
                suggest(key.trim_start_matches('-'), "keys", &names)
            );
        };
        let for_key = to_flags(&key, arg, value, dir)
            .and_then(|flags| check_values(program, flags))
            .with_context(|| format!("the key {key} is not valid"))?;
        let source = given.value_source(arg.get_id().as_str());
        if source.is_none_or(|source| source == ValueSource::DefaultValue) {
            flags.extend(for_key);
        }
    }
    Ok(flags)
}

fn parse(text: &str) -> anyhow::Result<BTreeMap<String, Value>> {
    let options = serde_saphyr::options! { with_snippet: false };
    let settings: Option<_> = serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let at_line = error.location().map(|at| format!(" at line {}", at.line()));
        anyhow!(
            "it is not valid{}; write one YAML document with a line `KEY: VALUE` for each setting, \
             with each key once and no tabs",
            at_line.unwrap_or_default()
        )
    })?;
    Ok(settings.unwrap_or_default())
}

/// Converts one setting. Relative paths start from `dir`.
fn to_flags(key: &str, arg: &Arg, value: Value, dir: &Path) -> anyhow::Result<Vec<String>> {
    let value_name = arg
        .get_value_names()
        .and_then(<[_]>::first)
        .map_or("", |name| name);
    let is_repeatable = matches!(arg.get_action(), ArgAction::Append);
    let to_text = |value: Value| match value {
        Value::String(text) => Ok(text),
        Value::Number(number) if ["N", "DURATION"].contains(&value_name) => Ok(number.to_string()),
        Value::Array(_) | Value::Object(_) | Value::Null => Err(anyhow!("expected {value_name}")),
        _ => Err(anyhow!(
            "expected {value_name}; if that is what it is, put it in quotes"
        )),
    };

    let texts: Vec<String> = match value {
        Value::Null => Vec::new(),
        Value::Bool(is_on) if !arg.get_action().takes_values() => {
            return Ok(Vec::from_iter(is_on.then(|| format!("--{key}"))));
        }
        _ if !arg.get_action().takes_values() => bail!("expected true or false"),
        Value::Array(items) if is_repeatable => {
            items.into_iter().map(to_text).collect::<Result<_, _>>()?
        }
        Value::Array(items) if value_name == "LIST" => {
            vec![
                items
                    .into_iter()
                    .map(to_text)
                    .collect::<Result<Vec<_>, _>>()?
                    .join(","),
            ]
        }
        Value::Object(pairs) if value_name.contains('=') => (pairs.into_iter())
            .map(|(name, value)| Ok(format!("{name}={}", to_text(value)?)))
            .collect::<anyhow::Result<_>>()?,
        single => vec![to_text(single)?],
    };

    let resolve = |path: &str| {
        if path.is_empty() || path.contains("://") {
            return path.to_owned();
        }
        dir.join(path).display().to_string()
    };
    let to_flag = |text: String| match text.split_once('=') {
        Some((name, path)) if value_name.ends_with("=SOCKET") => {
            format!("--{key}={name}={}", resolve(path))
        }
        _ if PATH_VALUE_NAMES.contains(&value_name) => format!("--{key}={}", resolve(&text)),
        _ => format!("--{key}={text}"),
    };
    Ok(texts.into_iter().map(to_flag).collect())
}

/// Parses the flags of one setting on their own, so that an error can name the file and the key.
fn check_values(program: &Command, flags: Vec<String>) -> anyhow::Result<Vec<String>> {
    let args = ["nodeplug", "run"]
        .into_iter()
        .chain(flags.iter().map(String::as_str));
    match program.clone().try_get_matches_from(args) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::ValueValidation | ErrorKind::InvalidValue
            ) =>
        {
            let message = error.to_string();
            let first_paragraph = message.split("\n\n").next().unwrap_or_default();
            let words = Vec::from_iter(first_paragraph.split_whitespace().skip(1));
            bail!("{}", words.join(" "))
        }
        _ => Ok(flags),
    }
}
