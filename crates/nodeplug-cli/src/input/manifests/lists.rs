//! Flattens arrays, `List`s and typed lists such as `PersistentVolumeList` into their objects.

use std::io;

use anyhow::anyhow;
use serde_json::Value;

use super::Callback;
use super::bounded::TOO_LARGE;
use super::outermost::Outermost;

/// No API group and version is longer than this. The limit bounds memory, since each item of a
/// typed list gets a copy.
const MAX_TYPE_BYTES: usize = 320;

/// Passes each object of one document to a callback, or an error for any value that is not a
/// Kubernetes object.
pub(super) struct Flattener<'a, 'b> {
    callback: &'a mut Callback<'b>,
    count: usize,
}

impl<'a, 'b> Flattener<'a, 'b> {
    pub(super) fn new(callback: &'a mut Callback<'b>) -> Self {
        Self { callback, count: 0 }
    }

    pub(super) fn add_outermost(&mut self, value: anyhow::Result<Outermost>) -> anyhow::Result<()> {
        let (mut rest, items) = match value {
            Err(error) => return self.emit(Err(error)),
            Ok(Outermost { rest, items: None }) => return self.add(rest),
            Ok(Outermost {
                rest,
                items: Some(items),
            }) => (rest, items),
        };
        if rest.is_null() || is_list(&rest) {
            return self.add_items(&rest, items.read());
        }

        // The object is not a list, but has a field named `items`. Put that field back.
        if items.size.is_too_large() {
            return self.emit(Err(anyhow!(TOO_LARGE)));
        }
        match items.read().collect() {
            Ok(items) => rest["items"] = items,
            Err(error) => return self.emit(Err(anyhow!(error))),
        }
        self.add(rest)
    }

    fn add(&mut self, mut value: Value) -> anyhow::Result<()> {
        if is_list(&value) {
            return match value["items"].take() {
                Value::Array(items) => self.add_items(&value, items.into_iter().map(Ok)),
                other => self.add(other),
            };
        }
        match value {
            // A null document is, for example, a template that rendered to nothing but comments.
            Value::Null => Ok(()),
            Value::Array(items) => self.add_items(&Value::Null, items.into_iter().map(Ok)),
            object if object["kind"].is_string() => self.emit(Ok(object)),
            other => {
                let name = match other["metadata"]["name"].as_str() {
                    Some(name) => name.to_owned(),
                    None => format!("item {}", self.count + 1),
                };
                self.emit(Err(anyhow!(
                    "{name} is not a Kubernetes object, since it has no kind"
                )))
            }
        }
    }

    /// Adds the items of a list. Items of a typed list get their `kind` and `apiVersion` from the
    /// list, since the API server omits those fields from them.
    fn add_items(
        &mut self,
        list: &Value,
        items: impl Iterator<Item = io::Result<Value>>,
    ) -> anyhow::Result<()> {
        let list_kind = list["kind"].as_str().unwrap_or_default();
        let kind = list_kind.strip_suffix("List").unwrap_or_default();
        let api_version = list["apiVersion"].as_str();
        if kind.len().max(api_version.map_or(0, str::len)) > MAX_TYPE_BYTES {
            return self.emit(Err(anyhow!(
                "the list's kind or apiVersion is too long to be valid"
            )));
        }

        for item in items {
            let mut item = match item {
                Ok(item) => item,
                Err(error) => return self.emit(Err(anyhow!(error))),
            };
            if !kind.is_empty()
                && let Value::Object(fields) = &mut item
            {
                fields.entry("kind").or_insert_with(|| kind.into());
                fields
                    .entry("apiVersion")
                    .or_insert_with(|| api_version.into());
            }
            self.add(item)?;
        }
        Ok(())
    }

    fn emit(&mut self, object: anyhow::Result<Value>) -> anyhow::Result<()> {
        self.count += 1;
        (self.callback)(object)
    }
}

fn is_list(value: &Value) -> bool {
    let kind = value["kind"].as_str().unwrap_or_default();
    kind.ends_with("List") && value.get("items").is_some()
}
