//! Reads Kubernetes objects from YAML or JSON, as leniently as kubectl does.
//!
//! The text is [split](mod@documents) into documents, each document is [parsed](parse), and [lists] are
//! flattened. A parsed value takes up to a hundred times as much memory as its text. So each item
//! of a list is passed to the caller as soon as it is parsed, and the size of one object is
//! [bounded].

mod bounded;
mod documents;
mod lists;
mod parse;

use std::cell::LazyCell;
use std::marker::PhantomData;

use anyhow::Context;
use serde::de::IgnoredAny;
use serde_json::Value;

use bounded::{BoundedReader, Parent, Size};
use documents::Documents;
use lists::{Flattener, ListType};
use parse::Source;

/// A callback that receives each object, or the error that occurred in its place. If the callback
/// returns an error, it is not called again.
type Callback<'a> = dyn FnMut(anyhow::Result<Value>) -> anyhow::Result<()> + 'a;

/// Passes each object in `text` to `callback`. An invalid document or item is passed as one error,
/// and the remaining ones are still read.
pub(crate) fn for_each_object(text: &str, callback: &mut Callback<'_>) -> anyhow::Result<()> {
    for document in Documents::new(text) {
        let location = || format!("the document at line {}", document.first_line);
        let mut callback_with_location =
            |object: anyhow::Result<Value>| callback(object.with_context(location));
        let mut flattener = Flattener::new(&mut callback_with_location);
        for source in parse::split_into_sources(document) {
            match source.and_then(|source| parse_and_emit_items(source, &mut flattener)) {
                Ok(value) => flattener.add(value),
                Err(error) => flattener.emit(Err(error)),
            }
            flattener.take_callback_error()?;
        }
    }
    Ok(())
}

/// Returns the text of each document, with the number of its first line.
pub(crate) fn documents(text: &str) -> impl Iterator<Item = (u64, &str)> {
    Documents::new(text).map(|document| (document.first_line, document.text))
}

/// Parses one value. If it is a list, its items go to `flattener`, and the returned list is empty.
fn parse_and_emit_items(
    source: Source<'_>,
    flattener: &mut Flattener<'_, '_>,
) -> anyhow::Result<Value> {
    // A list's `kind` may come after its `items`, so finding it takes another pass over the text.
    // kubectl's output does not need that pass, because each item states its own type.
    let list_type = LazyCell::new(|| {
        let list_type = source.parse(PhantomData::<ListType>).ok();
        list_type.filter(ListType::is_valid)
    });
    // A wrongly indented line ends an item early, and the parser reports the syntax error only
    // afterwards. So that such a truncated item is not passed on, each item is held back until the
    // next item, or the whole value, has been parsed.
    let mut held_item = None;
    let mut take_item = |parent, item: Value| {
        let item = if parent == Parent::Array || lists::has_own_type(&item) {
            item
        } else if let Some(list_type) = &*list_type {
            list_type.apply_to(item)
        } else {
            // This is an object that is not a list, but has a field named `items`.
            return Some(item);
        };
        if let Some(previous_item) = held_item.replace(item) {
            flattener.add(previous_item);
        }
        None
    };
    let parsed = source.parse(BoundedReader::new(&mut Size::default(), &mut take_item));

    // If the text has a syntax error, the list's type cannot be read. The list then counts as one
    // object, and may exceed the size limit before the parser reaches the syntax error. Parse again
    // without that limit, to report the syntax error.
    if parsed.is_err() && LazyCell::get(&list_type).is_some_and(Option::is_none) {
        source.parse(PhantomData::<IgnoredAny>)?;
    }
    let value = parsed?;
    if let Some(item) = held_item {
        flattener.add(item);
    }
    Ok(value)
}
