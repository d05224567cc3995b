//! What has to change on the CSINode: its entries, its owner and the migrated-plugins annotation.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::target::{Entry, Target};
use crate::migration::MIGRATED_PLUGINS;

/// Whether the API server lets an entry's volume limit change in place. That takes the feature gate
/// `MutableCSINodeAllocatableCount`. The rest of an entry is always immutable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum VolumeLimits {
    Mutable,
    Immutable,
}

pub(super) fn entries(csinode: Option<&Value>) -> &[Value] {
    match csinode.map(|csinode| &csinode["spec"]["drivers"]) {
        Some(Value::Array(entries)) => entries,
        _ => &[],
    }
}

pub(super) fn name_of(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

/// Each listed driver's node ID, by its name.
pub(super) fn node_ids(csinode: Option<&Value>) -> BTreeMap<String, String> {
    let mut ids = BTreeMap::new();
    for entry in entries(csinode) {
        if let Some(id) = entry["nodeID"].as_str() {
            ids.insert(name_of(entry).to_owned(), id.to_owned());
        }
    }
    ids
}

/// The whole object as it should be, or `None` if it is so.
pub(super) fn update(node: &Value, present: Option<&Value>, target: &Target) -> Option<Value> {
    let mut csinode = match present {
        Some(present) => present.clone(),
        None => json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSINode",
            "metadata": {"name": node["metadata"]["name"]},
            "spec": {"drivers": []},
        }),
    };
    set_owner(&mut csinode, node);
    set_migrated_plugins(&mut csinode, &target.migrated_plugins);
    // The API server gives an empty list back as null, which must not count as a difference.
    let wanted = wanted_entries(entries(present), target);
    if wanted != entries(present) {
        csinode["spec"]["drivers"] = wanted.into();
    }
    if present == Some(&csinode) {
        return None;
    }
    Some(csinode)
}

/// `present` without the entries that cannot change in place into those of `update`, or `None` if
/// there are none such.
pub(super) fn without_changed_entries(
    present: Option<&Value>,
    update: &Value,
    limits: VolumeLimits,
) -> Option<Value> {
    let mut remaining = Vec::new();
    for old in entries(present) {
        let new = entries(Some(update))
            .iter()
            .find(|new| name_of(new) == name_of(old));
        if new.is_none_or(|new| can_change_in_place(old, new, limits)) {
            remaining.push(old.clone());
        }
    }
    if remaining.len() == entries(present).len() {
        return None;
    }
    let mut csinode = present?.clone();
    csinode["spec"]["drivers"] = remaining.into();
    Some(csinode)
}

/// `csinode` with the resource version of `present`. With none, sending it is a create.
pub(super) fn replacing(present: Option<&Value>, csinode: &Value) -> Value {
    let mut csinode = csinode.clone();
    csinode["metadata"]["resourceVersion"] = match present {
        Some(present) => present["metadata"]["resourceVersion"].clone(),
        None => Value::Null,
    };
    csinode
}

fn can_change_in_place(old: &Value, new: &Value, limits: VolumeLimits) -> bool {
    match limits {
        VolumeLimits::Mutable => {
            old["nodeID"] == new["nodeID"] && old["topologyKeys"] == new["topologyKeys"]
        }
        VolumeLimits::Immutable => old == new,
    }
}

/// Entries that are right keep their place, and any fields that we do not know.
fn wanted_entries(present: &[Value], target: &Target) -> Vec<Value> {
    let mut wanted = Vec::new();
    let mut kept = BTreeSet::new();
    for entry in present {
        let name = name_of(entry);
        let stays = match target.drivers.get(name) {
            Some(driver) => is_entry_of(entry, driver),
            None => target.kept_orphans.contains(name),
        };
        if stays {
            wanted.push(entry.clone());
            kept.insert(name);
        }
    }
    for (name, driver) in &target.drivers {
        if !kept.contains(name.as_str()) {
            wanted.push(new_entry(name, driver));
        }
    }
    wanted
}

fn is_entry_of(entry: &Value, driver: &Entry) -> bool {
    // A kubelet may have written the keys, in any order.
    let keys = entry["topologyKeys"].as_array().into_iter().flatten();
    let keys: BTreeSet<_> = keys.filter_map(Value::as_str).collect();
    entry["nodeID"] == driver.node_id
        && keys.into_iter().eq(driver.topology.keys())
        && entry["allocatable"]["count"].as_i64() == driver.max_volumes.map(i64::from)
}

fn new_entry(name: &str, driver: &Entry) -> Value {
    // With no topology the kubelet writes null, and not an empty list.
    let mut entry = json!({"name": name, "nodeID": driver.node_id, "topologyKeys": null});
    if !driver.topology.is_empty() {
        entry["topologyKeys"] = driver.topology.keys().cloned().collect();
    }
    if let Some(count) = driver.max_volumes {
        entry["allocatable"] = json!({"count": count});
    }
    entry
}

/// With the UID of an earlier Node as its owner, the CSINode would be collected as garbage.
fn set_owner(csinode: &mut Value, node: &Value) {
    let name = &node["metadata"]["name"];
    let uid = &node["metadata"]["uid"];
    let references = &mut csinode["metadata"]["ownerReferences"];
    let mut owners = references.as_array().cloned().unwrap_or_default();
    owners.retain(|owner| owner["kind"] != "Node" || owner["uid"] == *uid);
    if !owners.iter().any(|owner| owner["uid"] == *uid) {
        owners.push(json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}));
    }
    *references = owners.into();
}

fn set_migrated_plugins(csinode: &mut Value, wanted: &str) {
    let present = csinode["metadata"]["annotations"][MIGRATED_PLUGINS].as_str();
    if wanted.is_empty() {
        if present.is_some()
            && let Some(annotations) = csinode["metadata"]["annotations"].as_object_mut()
        {
            annotations.remove(MIGRATED_PLUGINS);
        }
    } else if present.map(plugin_set) != Some(plugin_set(wanted)) {
        csinode["metadata"]["annotations"][MIGRATED_PLUGINS] = wanted.into();
    }
}

/// The order of the annotation's list means nothing.
fn plugin_set(list: &str) -> BTreeSet<&str> {
    list.split(',').collect()
}
