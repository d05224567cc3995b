//! Kubernetes objects from YAML or JSON, read as leniently as kubectl reads them.
//!
//! The text is [split](documents) into documents, each is [parsed](parse), and [lists] are taken
//! apart. Only one document is in parsed form at a time.

mod documents;
mod lists;
mod parse;

use anyhow::Context;
use serde_json::Value;

use documents::{Document, Documents};

/// Each object in `text`. A broken document or item is one error, and the others are still read.
pub(crate) fn objects(text: &str) -> impl Iterator<Item = anyhow::Result<Value>> {
    Documents::new(text).flat_map(objects_in)
}

fn objects_in(document: Document<'_>) -> Vec<anyhow::Result<Value>> {
    let mut objects = Vec::new();
    for value in parse::values(document) {
        match value {
            Ok(value) => lists::flatten(value, &mut objects),
            Err(error) => objects.push(Err(error)),
        }
    }

    let place = || format!("the document at line {}", document.first_line);
    objects
        .into_iter()
        .map(|object| object.with_context(place))
        .collect()
}
