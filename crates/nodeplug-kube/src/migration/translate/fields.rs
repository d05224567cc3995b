//! Reading JSON with errors that name the field, and writing it as Kubernetes does.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Result, TranslateError};

pub(super) type Strings = BTreeMap<String, String>;

/// An object, or the absence of one. As in Go, a field that is absent or null reads as its zero value.
pub(super) struct Fields<'a> {
    object: &'a Value,
    path: String,
}

impl<'a> Fields<'a> {
    pub(super) fn new(object: &'a Value, path: &str) -> Result<Self> {
        let valid = object.is_object() || object.is_null();
        valid
            .then(|| Self {
                object,
                path: path.into(),
            })
            .ok_or_else(|| TranslateError::new(path, "it must be a map"))
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() {
            key.into()
        } else {
            format!("{}.{key}", self.path)
        }
    }

    pub(super) fn error(&self, key: &str, reason: impl Into<String>) -> TranslateError {
        TranslateError::new(self.path_of(key), reason)
    }

    pub(super) fn child(&self, key: &str) -> Result<Self> {
        Self::new(&self.object[key], &self.path_of(key))
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde::Deserialize::deserialize(&self.object[key])
            .map_err(|error| self.error(key, error.to_string()))
    }

    pub(super) fn required(&self, key: &str) -> Result<String> {
        self.optional(key)?
            .ok_or_else(|| self.error(key, "it is missing"))
    }

    pub(super) fn text(&self, key: &str) -> Result<String> {
        self.optional(key).map(Option::unwrap_or_default)
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        self.optional(key).map(Option::unwrap_or_default)
    }

    pub(super) fn strings(&self, key: &str) -> Result<Strings> {
        let map = self.child(key)?;
        let read = |key: &String| {
            Ok((
                key.clone(),
                map.text(key)
                    .map_err(|_| map.error(key, "it must be a string; put it in quotes"))?,
            ))
        };
        map.object
            .as_object()
            .into_iter()
            .flat_map(|object| object.keys())
            .map(read)
            .collect()
    }
}

/// Leaves out each field that has its zero value.
pub(super) fn without_zeros(mut object: Value) -> Value {
    let is_zero = |value: &Value| {
        value.is_null()
            || *value == ""
            || *value == false
            || *value == 0
            || value.as_object().is_some_and(|map| map.is_empty())
    };
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !is_zero(value));
    }
    object
}
