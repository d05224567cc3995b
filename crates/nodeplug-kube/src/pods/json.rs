//! Helpers that read fields of Kubernetes objects in JSON form. As in Go, a missing field reads as
//! the zero value of its type.

use std::collections::BTreeMap;

use serde_json::Value;

pub(super) fn text(field: &Value) -> &str {
    field.as_str().unwrap_or_default()
}

pub(super) fn items(field: &Value) -> &[Value] {
    field.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn map(field: &Value) -> BTreeMap<String, String> {
    let entries = field.as_object().into_iter().flatten();
    entries
        .map(|(key, value)| (key.clone(), text(value).to_owned()))
        .collect()
}

pub(super) fn is_being_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}
