//! Kubernetes objects from YAML or JSON, read as leniently as kubectl reads them.
//!
//! The text is [split](documents) into documents, each is [parsed](parse), and [lists] are taken
//! apart. A parsed value takes up to a hundred times the memory of its text, so only one object is
//! in that form at a time, and its size is [bounded].

mod bounded;
mod documents;
mod lists;
mod outermost;
mod parse;

use anyhow::Context;
use serde_json::Value;

use documents::Documents;

/// Takes an object, or the error that stands in its place. Its own error ends the reading.
type Take<'a> = dyn FnMut(anyhow::Result<Value>) -> anyhow::Result<()> + 'a;

/// Gives each object in `text` to `take`. A broken document or item is one error, and the others
/// are still read.
pub(crate) fn for_each(text: &str, take: &mut Take<'_>) -> anyhow::Result<()> {
    for document in Documents::new(text) {
        let place = || format!("the document at line {}", document.first_line);
        let mut take_in_place = |object: anyhow::Result<Value>| take(object.with_context(place));
        let mut flattener = lists::Flattener::new(&mut take_in_place);
        for value in parse::values(document) {
            flattener.add_outermost(value)?;
        }
    }
    Ok(())
}
