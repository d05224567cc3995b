//! Parses one document as JSON or YAML, with limits on its depth and on alias expansion.

use anyhow::anyhow;
use serde::de::IgnoredAny;

use super::bounded::{MAX_DEPTH, TOO_DEEP};
use super::documents::Document;
use super::outermost::Outermost;

/// Aliases may expand a document to this many times its size.
const MAX_EXPANSION: usize = 32;
/// The parser needs a few events even for an empty document.
const BASE_BUDGET: usize = 64;
/// The number of parser events that aliases may replay for each byte of a document.
const MAX_REPLAYS_PER_BYTE: usize = 2;

type Values<'a> = Box<dyn Iterator<Item = anyhow::Result<Outermost>> + 'a>;

/// Returns the values in a document. There may be several, since JSON objects need no `---` between
/// them.
pub(super) fn values(document: Document<'_>) -> Values<'_> {
    let body = document.text.strip_prefix("---").unwrap_or(document.text);
    let mut good_json_values = 0;
    if body.trim_start().starts_with(['{', '[']) {
        let mut checked = serde_json::Deserializer::from_str(body).into_iter::<IgnoredAny>();
        let is_json = checked.all(|value| {
            good_json_values += usize::from(value.is_ok());
            value.is_ok()
        });
        if is_json {
            return json(body);
        }
    }

    // YAML can also start with `{` or `[`.
    match yaml(document) {
        Ok(values) => Box::new(values.into_iter().map(Ok)),
        // Keep the values that are valid JSON, and report the JSON error.
        Err(_) if good_json_values > 0 => json(body),
        Err(error) => Box::new([Err(error)].into_iter()),
    }
}

/// Returns the JSON values up to the first error, followed by that error.
fn json(text: &str) -> Values<'_> {
    let values = serde_json::Deserializer::from_str(text).into_iter();
    Box::new(
        values.map(|value| {
            value.map_err(|error| anyhow!("stopped reading at invalid JSON: {error}"))
        }),
    )
}

fn yaml(document: Document<'_>) -> anyhow::Result<Vec<Outermost>> {
    let options = yaml_options(document.text.len());
    let error = match serde_saphyr::from_multiple_with_options(document.text, options) {
        Ok(values) => return Ok(values),
        Err(error) => error,
    };

    let reason = reword(&error.to_string());
    match error.location() {
        // The parser counts lines from the start of the document.
        Some(location) => Err(anyhow!(
            "line {}: {reason}",
            document.first_line + location.line() - 1
        )),
        None => Err(anyhow!(reason)),
    }
}

/// Returns parser limits that grow with the document. The parser's default limits are fixed, and
/// would reject a large list.
fn yaml_options(document_bytes: usize) -> serde_saphyr::Options {
    let limit = document_bytes.saturating_mul(MAX_EXPANSION) + BASE_BUDGET;
    let mut options = serde_saphyr::options! {
        // Kubernetes reads YAML 1.1.
        legacy_octal_numbers: true,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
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
fn reword(message: &str) -> String {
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
        Some((reason, _place)) => reason.into(),
        None => message.into(),
    }
}
