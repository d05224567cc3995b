//! Flattens arrays, `List`s and typed lists such as `PersistentVolumeList` into their objects.

use anyhow::anyhow;
use serde::Deserialize;
use serde_json::Value;

use super::Callback;

/// The maximum length of a list's `kind` and of its `apiVersion`. No real value is longer. The
/// limit bounds memory, since each item of a typed list gets a copy of both fields.
const MAX_TYPE_BYTES: usize = 320;

/// The `kind` and `apiVersion` of a list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListType {
    kind: String,
    api_version: Option<String>,
}

impl ListType {
    /// Returns the type of `value`, if it is a list.
    fn from_value(value: &Value) -> Option<Self> {
        let kind = value["kind"].as_str()?;
        let is_list = kind.ends_with("List") && value.get("items").is_some();
        is_list.then(|| Self {
            kind: kind.into(),
            api_version: value["apiVersion"].as_str().map(String::from),
        })
    }

    pub(super) fn is_valid(&self) -> bool {
        let version_length = self.api_version.as_ref().map_or(0, String::len);
        self.kind.ends_with("List") && self.kind.len().max(version_length) <= MAX_TYPE_BYTES
    }

    /// Fills in the `kind` and `apiVersion` of an item, since the API server omits those fields
    /// from the items of a typed list.
    pub(super) fn apply_to(&self, mut item: Value) -> Value {
        let kind = self.kind.strip_suffix("List").unwrap_or_default();
        if !kind.is_empty()
            && let Value::Object(fields) = &mut item
        {
            fields.entry("kind").or_insert_with(|| kind.into());
            fields
                .entry("apiVersion")
                .or_insert_with(|| self.api_version.as_deref().into());
        }
        item
    }
}

/// Returns whether an item states its own type, and so needs nothing from its list.
pub(super) fn has_own_type(item: &Value) -> bool {
    item["kind"].is_string() && item["apiVersion"].is_string()
}

/// Passes each object of one document to a callback, or an error for any value that is not a
/// Kubernetes object.
pub(super) struct Flattener<'a, 'b> {
    callback: &'a mut Callback<'b>,
    /// The callback's error is kept here, because it cannot be returned through the parser.
    callback_error: Option<anyhow::Error>,
    emitted_count: usize,
}

impl<'a, 'b> Flattener<'a, 'b> {
    pub(super) fn new(callback: &'a mut Callback<'b>) -> Self {
        Self {
            callback,
            callback_error: None,
            emitted_count: 0,
        }
    }

    pub(super) fn add(&mut self, mut value: Value) {
        if let Some(list_type) = ListType::from_value(&value) {
            return self.add_items(&list_type, value["items"].take());
        }
        match value {
            // A null document is, for example, a template that rendered to nothing but comments.
            Value::Null => {}
            Value::Array(items) => items.into_iter().for_each(|item| self.add(item)),
            object if object["kind"].is_string() => self.emit(Ok(object)),
            other => {
                let name = match other["metadata"]["name"].as_str() {
                    Some(name) => name.to_owned(),
                    None => format!("item {}", self.emitted_count + 1),
                };
                self.emit(Err(anyhow!(
                    "{name} is not a Kubernetes object, since it has no kind"
                )));
            }
        }
    }

    fn add_items(&mut self, list_type: &ListType, items: Value) {
        if !list_type.is_valid() {
            return self.emit(Err(anyhow!(
                "the list's kind or apiVersion is too long to be valid"
            )));
        }
        let Value::Array(items) = items else {
            return self.add(items);
        };
        for item in items {
            self.add(list_type.apply_to(item));
        }
    }

    pub(super) fn emit(&mut self, object: anyhow::Result<Value>) {
        self.emitted_count += 1;
        if self.callback_error.is_none() {
            self.callback_error = (self.callback)(object).err();
        }
    }

    /// Returns the callback's error, if it has failed.
    pub(super) fn take_callback_error(&mut self) -> anyhow::Result<()> {
        self.callback_error.take().map_or(Ok(()), Err)
    }
}
