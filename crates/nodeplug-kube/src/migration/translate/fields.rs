//! The fields of JSON objects as Go treats them, where an absent field equals its zero value.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{Result, TranslateError};

/// Far more than any real namespace, label or list of zones has.
pub(super) const MAX_SHORT_TEXT: usize = 1024;
pub(super) const TOO_LONG: &str = "it has over 1,024 bytes";

pub(super) type StringMap = BTreeMap<String, String>;

/// Reads an object that may be absent, with errors that name the field.
///
/// A field that is null counts as absent, and one of the wrong type is an error.
pub(super) struct Fields<'a> {
    object: &'a Value,
    /// Where the object is, such as `spec.csi`. It is empty for the whole manifest.
    path: String,
}

impl<'a> Fields<'a> {
    pub(super) fn new(object: &'a Value, path: &str) -> Result<Self> {
        if !object.is_object() && !object.is_null() {
            return Err(TranslateError::new(path, "it must be a map"));
        }
        Ok(Self {
            object,
            path: path.into(),
        })
    }

    /// An error about the field `key`.
    pub(super) fn error(&self, key: &str, reason: impl Into<String>) -> TranslateError {
        TranslateError::new(self.path_of(key), reason)
    }

    /// An object inside this one.
    pub(super) fn child(&self, key: &str) -> Result<Self> {
        Self::new(&self.object[key], &self.path_of(key))
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Option::deserialize(&self.object[key]).map_err(|error| self.error(key, error.to_string()))
    }

    /// A string that translation splits or copies many times, and so may not be of any length.
    pub(super) fn short_text(&self, key: &str) -> Result<Option<String>> {
        let text: Option<String> = self.optional(key)?;
        if text
            .as_ref()
            .is_some_and(|text| text.len() > MAX_SHORT_TEXT)
        {
            return Err(self.error(key, TOO_LONG));
        }
        Ok(text)
    }

    /// A string that must be there, though it may be empty.
    pub(super) fn required(&self, key: &str) -> Result<String> {
        self.optional(key)?
            .ok_or_else(|| self.error(key, "it is missing"))
    }

    /// A string, which is empty if absent.
    pub(super) fn text(&self, key: &str) -> Result<String> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    /// A boolean, which is false if absent.
    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    /// A map of strings, which is empty if absent.
    pub(super) fn string_map(&self, key: &str) -> Result<StringMap> {
        let map = self.child(key)?;
        let mut strings = StringMap::new();
        let Value::Object(entries) = map.object else {
            return Ok(strings);
        };
        for name in entries.keys() {
            let Ok(value) = map.text(name) else {
                return Err(map.error(name, "it must be a string; put it in quotes"));
            };
            strings.insert(name.clone(), value);
        }
        Ok(strings)
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() {
            key.into()
        } else {
            format!("{}.{key}", self.path)
        }
    }
}

/// Leaves out each field that has its zero value, as Go's `omitempty` does.
pub(super) fn omit_empty(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !is_empty(value));
    }
    object
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}
