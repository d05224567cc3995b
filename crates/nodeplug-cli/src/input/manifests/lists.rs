//! Takes arrays, `List`s and typed lists such as `PersistentVolumeList` apart into their objects.

use anyhow::anyhow;
use serde_json::Value;

/// Adds each object in `value` to `objects`, and an error for whatever is no Kubernetes object.
pub(super) fn flatten(value: Value, objects: &mut Vec<anyhow::Result<Value>>) {
    match value {
        // Such as a template that rendered to nothing but comments.
        Value::Null => {}
        Value::Array(items) => {
            for item in items {
                flatten(item, objects);
            }
        }
        list if is_list(&list) => flatten(into_items(list), objects),
        object if object["kind"].is_string() => objects.push(Ok(object)),
        other => {
            let name = match other["metadata"]["name"].as_str() {
                Some(name) => name.to_owned(),
                None => format!("item {}", objects.len() + 1),
            };
            let error = anyhow!("{name} is not a Kubernetes object, since it has no kind");
            objects.push(Err(error));
        }
    }
}

fn is_list(value: &Value) -> bool {
    let kind = value["kind"].as_str().unwrap_or_default();
    kind.ends_with("List") && value.get("items").is_some()
}

/// The items of a list. Those of a typed list get its type, which the API server leaves off them.
fn into_items(mut list: Value) -> Value {
    let mut items = list.get_mut("items").map(Value::take).unwrap_or_default();
    let list_kind = list["kind"].as_str().unwrap_or_default();
    let item_kind = list_kind.strip_suffix("List").unwrap_or_default();

    if !item_kind.is_empty()
        && let Value::Array(items) = &mut items
    {
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            item.entry("kind").or_insert_with(|| item_kind.into());
            item.entry("apiVersion")
                .or_insert_with(|| list["apiVersion"].clone());
        }
    }
    items
}
