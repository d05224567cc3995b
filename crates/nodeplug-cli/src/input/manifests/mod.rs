//! Reads Kubernetes objects from YAML or JSON, as leniently as kubectl does.
//!
//! The text is [split](documents) into documents, each document is [parsed](parse), and [lists] are
//! flattened. A parsed value takes up to a hundred times as much memory as its text, so only one
//! object at a time is held in parsed form, and its size is [bounded].

mod bounded;
mod documents;
mod lists;
mod outermost;
mod parse;

use anyhow::Context;
use serde_json::Value;

use documents::Documents;

/// A callback that receives each object, or the error that occurred in its place. If the callback
/// returns an error, reading stops.
type Callback<'a> = dyn FnMut(anyhow::Result<Value>) -> anyhow::Result<()> + 'a;

/// Passes each object in `text` to `callback`. An invalid document or item is passed as one error,
/// and the remaining ones are still read.
pub(crate) fn for_each(text: &str, callback: &mut Callback<'_>) -> anyhow::Result<()> {
    for document in Documents::new(text) {
        let location = || format!("the document at line {}", document.first_line);
        let mut callback_with_location =
            |object: anyhow::Result<Value>| callback(object.with_context(location));
        let mut flattener = lists::Flattener::new(&mut callback_with_location);
        for value in parse::values(document) {
            flattener.add_outermost(value)?;
        }
    }
    Ok(())
}
