//! Kubernetes objects from files as people really have them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde_json::Value;

const MAX_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 100;
/// Aliases may expand a document to this many times its size.
const MAX_EXPANSION: usize = 32;

pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let too_large = "it is over 256 MiB; split it";
    ensure!(
        path == "-" || path.metadata().map_or(true, |file| file.len() <= MAX_BYTES),
        too_large
    );
    let mut bytes = Vec::new();
    crate::input::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, too_large);
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or(match bytes[..] {
        [0, 1..=255, ..] => (UTF_16BE, 0),
        [1..=255, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    let text = text.context("it is neither UTF-8 nor UTF-16; save it as UTF-8")?;
    // Files that were joined keep a byte order mark each.
    Ok(text
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace("\n\u{feff}", "\n"))
}

/// Each object, with lists taken apart. A broken document or item is one error, and the others are still read.
pub(crate) fn objects(text: &str) -> impl Iterator<Item = anyhow::Result<Value>> {
    documents(text).flat_map(|(line, document)| {
        let mut objects = Vec::new();
        for value in parse(document, line) {
            match value {
                Ok(value) if fits(&value, MAX_DEPTH) => flatten(value, &mut objects),
                Ok(_) => objects.push(Err(too_deep())),
                Err(error) => objects.push(Err(error)),
            }
        }
        objects
            .into_iter()
            .map(move |object| object.with_context(|| format!("the document at line {line}")))
    })
}

fn too_deep() -> anyhow::Error {
    anyhow!("it is nested over {MAX_DEPTH} levels deep")
}

/// Splits at `---` as kubectl does, and gives the number of each part's first line.
fn documents(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let is_marker = |line: &str| {
        line.strip_prefix("---")
            .is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace))
    };
    let mut lines = text.split_inclusive('\n').enumerate().peekable();
    let mut rest = text;
    std::iter::from_fn(move || {
        let (index, first) = lines.next()?;
        // A directive such as %YAML belongs to the document after it.
        let (mut length, mut in_directives) = (first.len(), first.starts_with('%'));
        while let Some((_, line)) = lines.next_if(|(_, line)| in_directives || !is_marker(line)) {
            length += line.len();
            in_directives = (in_directives || line.starts_with('%')) && !is_marker(line);
        }
        let document;
        (document, rest) = rest.split_at(length);
        Some((index + 1, document))
    })
}

fn parse(document: &str, first_line: usize) -> Vec<anyhow::Result<Value>> {
    let body = document.strip_prefix("---").unwrap_or(document);
    let mut json = Vec::new();
    if body.trim_start().starts_with(['{', '[']) {
        json.extend(
            serde_json::Deserializer::from_str(body)
                .into_iter()
                .map(|value| value.context("reading JSON stopped")),
        );
        if json.iter().all(Result::is_ok) {
            return json;
        }
    }
    // YAML can start like JSON.
    match parse_yaml(document, first_line) {
        Ok(values) => values.into_iter().map(Ok).collect(),
        Err(_) if json.len() > 1 => json,
        Err(error) => vec![Err(error)],
    }
}

fn parse_yaml(document: &str, first_line: usize) -> anyhow::Result<Vec<Value>> {
    let limit = document.len().saturating_mul(MAX_EXPANSION) + 64;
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
    options.alias_limits.max_total_replayed_events = document.len() * 2;
    serde_saphyr::from_multiple_with_options(document, options).map_err(|error| {
        let message = error.to_string();
        let reason = message.split(" at line ").next().unwrap_or_default();
        let reason = match reason {
            _ if message.contains("Depth") || message.contains("recursion limit") => {
                too_deep().to_string()
            }
            _ if message.contains("budget") || message.contains("replay") => {
                "its YAML aliases expand too far".into()
            }
            _ if message.contains("non-finite") => {
                "a value reads as a number that is too large; put it in quotes".into()
            }
            reason => reason.into(),
        };
        match error.location() {
            Some(place) => anyhow!("line {}: {reason}", place.line() + first_line as u64 - 1),
            None => anyhow!(reason),
        }
    })
}

fn fits(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth > 0 && items.iter().all(|item| fits(item, depth - 1)),
        Value::Object(fields) => depth > 0 && fields.values().all(|field| fits(field, depth - 1)),
        _ => true,
    }
}

fn flatten(mut value: Value, objects: &mut Vec<anyhow::Result<Value>>) {
    let item_kind = value["kind"]
        .as_str()
        .and_then(|kind| kind.strip_suffix("List"))
        .map(str::to_owned);
    match (&mut value, item_kind) {
        (Value::Null, _) => {}
        (Value::Array(items), _) => std::mem::take(items)
            .into_iter()
            .for_each(|item| flatten(item, objects)),
        (Value::Object(list), Some(kind)) if list.contains_key("items") => {
            let mut items = list.remove("items").unwrap_or_default();
            // The API server leaves the type off the items of a typed list.
            for item in items
                .as_array_mut()
                .into_iter()
                .flatten()
                .filter_map(Value::as_object_mut)
                .filter(|_| !kind.is_empty())
            {
                item.entry("kind").or_insert_with(|| kind.as_str().into());
                item.entry("apiVersion")
                    .or_insert_with(|| list.get("apiVersion").cloned().unwrap_or_default());
            }
            flatten(items, objects);
        }
        (Value::Object(object), _) if object.get("kind").is_some_and(Value::is_string) => {
            objects.push(Ok(value))
        }
        _ => {
            let name = value["metadata"]["name"]
                .as_str()
                .map_or_else(|| format!("item {}", objects.len() + 1), Into::into);
            objects.push(Err(anyhow!(
                "{name} is not a Kubernetes object, since it has no kind"
            )));
        }
    }
}
