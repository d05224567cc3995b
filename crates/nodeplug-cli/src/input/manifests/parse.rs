//! Parses one document as JSON or YAML, with limits on its depth and on alias expansion.

use anyhow::anyhow;
use serde::de::{DeserializeSeed, IgnoredAny};
use serde_json::value::RawValue;

use super::bounded::{MAX_DEPTH, TOO_DEEP};
use super::documents::Document;

/// Aliases may expand a document to this many times its size.
const MAX_EXPANSION: usize = 32;
/// The parser needs a few events even for an empty document.
const BASE_BUDGET: usize = 64;
/// The number of parser events that aliases may replay for each byte of a document.
const MAX_REPLAYS_PER_BYTE: usize = 2;

/// The text of one value.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Json(&'a str),
    Yaml(Document<'a>),
}

/// Returns the text of each value in a document, up to the first syntax error. There may be several
/// values, since JSON objects need no `---` between them.
pub(super) fn split_into_sources(
    document: Document<'_>,
) -> Box<dyn Iterator<Item = anyhow::Result<Source<'_>>> + '_> {
    let body = document.text.strip_prefix("---").unwrap_or(document.text);
    if !is_json(body) {
        return Box::new([Ok(Source::Yaml(document))].into_iter());
    }
    let values = serde_json::Deserializer::from_str(body).into_iter::<&RawValue>();
    Box::new(values.map(|value| match value {
        Ok(value) => Ok(Source::Json(value.get())),
        Err(error) => Err(anyhow!("stopped reading at invalid JSON: {error}")),
    }))
}

/// Returns whether the text is one JSON value, or starts a series of JSON values. The first
/// character is not enough to decide, because YAML can also start with `{` or `[`.
fn is_json(text: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    if !matches!(values.next(), Some(Ok(_))) {
        return false;
    }
    let rest = text[values.byte_offset()..].trim_start();
    rest.is_empty() || rest.starts_with(['{', '['])
}

impl<'a> Source<'a> {
    pub(super) fn parse<S: DeserializeSeed<'a>>(self, seed: S) -> anyhow::Result<S::Value> {
        match self {
            Self::Json(text) => seed
                .deserialize(&mut serde_json::Deserializer::from_str(text))
                .map_err(|error| anyhow!(reword_parser_error(&error.to_string()))),
            Self::Yaml(document) => serde_saphyr::with_deserializer_from_str_with_options(
                document.text,
                yaml_options(document.text.len()),
                |parser| seed.deserialize(parser),
            )
            .map_err(|error| explain_yaml_error(&error, document)),
        }
    }
}

fn explain_yaml_error(error: &serde_saphyr::Error, document: Document<'_>) -> anyhow::Error {
    let reason = reword_parser_error(&error.to_string());
    match error.location() {
        // The parser counts lines from the start of the document.
        Some(location) => anyhow!(
            "line {}: {reason}",
            document.first_line + location.line() - 1
        ),
        None => anyhow!(reason),
    }
}

/// Returns parser limits that grow with the document. The parser's default limits are fixed, and
/// would reject a large list.
fn yaml_options(document_bytes: usize) -> serde_saphyr::Options {
    let limit = document_bytes.saturating_mul(MAX_EXPANSION) + BASE_BUDGET;
    let mut options = serde_saphyr::options! {
        // Kubernetes reads YAML 1.1.
        legacy_octal_numbers: true,
        // `BoundedReader` already keeps the last value of a duplicate key. With `LastWins`, the
        // parser would buffer a whole document to read a struct from it.
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::PassThrough,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_events: limit,
            max_nodes: limit,
            max_aliases: limit,
            max_anchors: limit,
            max_merge_keys: limit,
            max_total_scalar_bytes: limit,
            max_total_comment_bytes: limit,
            max_buffered_comment_events: limit,
            enforce_alias_anchor_ratio: false,
        },
    };
    options.alias_limits.max_total_replayed_events = document_bytes * MAX_REPLAYS_PER_BYTE;
    options
}

/// Strips the location from the parser's message, and rewrites messages that refer to parser
/// settings in terms that a user understands.
fn reword_parser_error(message: &str) -> String {
    if message.contains("Depth") || message.contains("recursion limit") {
        return TOO_DEEP.into();
    }
    if message.contains("budget") || message.contains("replay") {
        return "its YAML aliases expand too far".into();
    }
    if message.contains("non-finite") {
        return "a value is parsed as a number that is too large; put it in quotes".into();
    }
    match message.split_once(" at line ") {
        Some((reason, _location)) => reason.into(),
        None => message.into(),
    }
}
