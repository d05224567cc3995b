//! Parses one document as JSON or as YAML, within limits on its depth and its expansion.

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;

use super::documents::Document;

/// What reads, translates and prints a value is recursive, so this bounds the stack.
const MAX_DEPTH: usize = 100;
/// Aliases may expand a document to this many times its size.
const MAX_EXPANSION: usize = 32;
/// Even an empty document takes the parser a few events.
const BASE_BUDGET: usize = 64;
/// Aliases may repeat this many of the parser's events for each byte of a document.
const MAX_REPLAYS_PER_BYTE: usize = 2;

/// The values in a document. There may be several, since JSON objects need no `---` between them.
pub(super) fn values(document: Document<'_>) -> impl Iterator<Item = anyhow::Result<Value>> {
    json_or_yaml(document).into_iter().map(|value| {
        let value = value?;
        ensure!(fits(&value, MAX_DEPTH), too_deep());
        Ok(value)
    })
}

fn json_or_yaml(document: Document<'_>) -> Vec<anyhow::Result<Value>> {
    let body = document.text.strip_prefix("---").unwrap_or(document.text);
    let mut as_json = Vec::new();
    if body.trim_start().starts_with(['{', '[']) {
        as_json = json(body);
        if as_json.iter().all(Result::is_ok) {
            return as_json;
        }
    }

    // YAML can start like JSON.
    match yaml(document) {
        Ok(values) => values.into_iter().map(Ok).collect(),
        // At least one value was good JSON, so keep those, and report JSON's error.
        Err(_) if as_json.len() > 1 => as_json,
        Err(error) => vec![Err(error)],
    }
}

/// The values up to the first error, and that error.
fn json(text: &str) -> Vec<anyhow::Result<Value>> {
    serde_json::Deserializer::from_str(text)
        .into_iter()
        .map(|value| value.context("reading JSON stopped"))
        .collect()
}

fn yaml(document: Document<'_>) -> anyhow::Result<Vec<Value>> {
    let options = yaml_options(document.text.len());
    let error = match serde_saphyr::from_multiple_with_options(document.text, options) {
        Ok(values) => return Ok(values),
        Err(error) => error,
    };

    let reason = reword(&error.to_string());
    match error.location() {
        // The parser counts lines from the start of the document.
        Some(place) => Err(anyhow!(
            "line {}: {reason}",
            document.first_line + place.line() - 1
        )),
        None => Err(anyhow!(reason)),
    }
}

/// The parser's own limits are fixed, and would refuse a large list. These grow with the document.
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

/// The parser's message without its place, and in a user's words where it names a setting.
fn reword(message: &str) -> String {
    if message.contains("Depth") || message.contains("recursion limit") {
        return too_deep();
    }
    if message.contains("budget") || message.contains("replay") {
        return "its YAML aliases expand too far".into();
    }
    if message.contains("non-finite") {
        return "a value reads as a number that is too large; put it in quotes".into();
    }
    match message.split_once(" at line ") {
        Some((reason, _place)) => reason.into(),
        None => message.into(),
    }
}

fn too_deep() -> String {
    format!("it is nested over {MAX_DEPTH} levels deep")
}

/// Whether `value` has at most `depth` levels of arrays and objects.
fn fits(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth > 0 && items.iter().all(|item| fits(item, depth - 1)),
        Value::Object(fields) => depth > 0 && fields.values().all(|field| fits(field, depth - 1)),
        _ => true,
    }
}
