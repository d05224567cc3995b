//! Reads and writes JSON fields the way Go does, where a missing field equals its zero value.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{Result, TranslateError};

/// The length limit, in bytes, for a namespace, a label or a list of zones. Real values are far
/// shorter.
pub(super) const MAX_STRING_LEN: usize = 1024;
pub(super) const TOO_LONG_REASON: &str = "it is longer than 1,024 bytes";

pub(super) type StringMap = BTreeMap<String, String>;

/// Reads the fields of a JSON object, and returns errors that name the field. The object itself may
/// be missing, and then so are all of its fields.
///
/// A null field counts as missing. A field of the wrong type is an error.
pub(super) struct Fields<'a> {
    object: &'a Value,
    /// The object's path in the manifest, such as `spec.csi`. It is empty for the manifest itself.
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

    /// Creates an error about the field `key`.
    pub(super) fn error(&self, key: &str, reason: impl Into<String>) -> TranslateError {
        TranslateError::new(self.field_path(key), reason)
    }

    /// Returns the nested object in the field `key`.
    pub(super) fn child(&self, key: &str) -> Result<Self> {
        Self::new(&self.object[key], &self.field_path(key))
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Option::deserialize(&self.object[key]).map_err(|error| self.error(key, error.to_string()))
    }

    /// Returns a string, or an error if it is longer than [`MAX_STRING_LEN`]. Use this for strings
    /// that translation splits or copies many times.
    pub(super) fn bounded_string(&self, key: &str) -> Result<Option<String>> {
        let text: Option<String> = self.optional(key)?;
        if text
            .as_ref()
            .is_some_and(|text| text.len() > MAX_STRING_LEN)
        {
            return Err(self.error(key, TOO_LONG_REASON));
        }
        Ok(text)
    }

    /// Returns a string that must be present, though it may be empty.
    pub(super) fn required_string(&self, key: &str) -> Result<String> {
        self.optional(key)?
            .ok_or_else(|| self.error(key, "it is missing"))
    }

    /// Returns a string, or an empty one if the field is missing.
    pub(super) fn string_or_empty(&self, key: &str) -> Result<String> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    /// Returns a boolean, or false if the field is missing.
    pub(super) fn bool_or_false(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    /// Returns a map of strings, or an empty one if the field is missing.
    pub(super) fn string_map(&self, key: &str) -> Result<StringMap> {
        let map = self.child(key)?;
        let mut strings = StringMap::new();
        let Value::Object(entries) = map.object else {
            return Ok(strings);
        };
        for name in entries.keys() {
            let Ok(value) = map.string_or_empty(name) else {
                return Err(map.error(name, "it must be a string; put it in quotes"));
            };
            strings.insert(name.clone(), value);
        }
        Ok(strings)
    }

    fn field_path(&self, key: &str) -> String {
        if self.path.is_empty() {
            key.into()
        } else {
            format!("{}.{key}", self.path)
        }
    }
}

/// Removes each field that has its zero value, as Go's `omitempty` does.
pub(super) fn omit_empty(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !is_zero_value(value));
    }
    object
}

fn is_zero_value(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}
