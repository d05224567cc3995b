//! Computes the changes to the CSINode: its driver entries, its owner reference and its
//! migrated-plugins annotation.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::target::{Entry, Target};
use crate::migration::MIGRATED_PLUGINS;
use crate::objects::{CsiNodeDriver, Node};

/// Whether the API server allows an entry's volume limit to be updated in place, which requires the
/// feature gate `MutableCSINodeAllocatableCount`. The other fields of an entry are always
/// immutable.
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

/// Returns the node ID of each listed driver, by driver name.
pub(super) fn node_ids(csinode: Option<&Value>) -> BTreeMap<String, String> {
    let mut ids = BTreeMap::new();
    for entry in entries(csinode) {
        if let Some(id) = entry["nodeID"].as_str() {
            ids.insert(name_of(entry).to_owned(), id.to_owned());
        }
    }
    ids
}

/// Returns the desired CSINode, or `None` if `present` already equals it.
pub(super) fn update(node: &Node, present: Option<&Value>, target: &Target) -> Option<Value> {
    let mut csinode = match present {
        Some(present) => present.clone(),
        None => json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSINode",
            "metadata": {"name": node.name()},
            "spec": {"drivers": []},
        }),
    };
    set_owner(&mut csinode, node);
    set_migrated_plugins(&mut csinode, &target.migrated_plugins);
    // The API server returns an empty list as null, which must not count as a difference.
    let wanted = wanted_entries(entries(present), target);
    if wanted != entries(present) {
        csinode["spec"]["drivers"] = wanted.into();
    }
    if present == Some(&csinode) {
        return None;
    }
    Some(csinode)
}

/// Returns `present` without the entries that cannot be updated in place to match `update`. Returns
/// `None` if there is no such entry.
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

/// Returns `csinode` with the resource version of `present`. If `present` is `None`, the result has
/// no resource version, so sending it creates the object.
pub(super) fn with_version_of(present: Option<&Value>, csinode: &Value) -> Value {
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

/// Returns the desired driver entries. An entry that is already correct keeps its position, and
/// also keeps any fields that nodeplug does not know.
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
    let Ok(entry) = CsiNodeDriver::deserialize(entry) else {
        return false;
    };
    // A kubelet may have written the keys, in any order.
    let keys = BTreeSet::from_iter(&entry.topology_keys);
    entry.node_id == driver.node_id
        && keys.into_iter().eq(driver.topology.keys())
        && entry.allocatable.and_then(|limit| limit.count) == driver.max_volumes
}

fn new_entry(name: &str, driver: &Entry) -> Value {
    // For a driver without topology, the kubelet writes null instead of an empty list.
    let mut entry = json!({"name": name, "nodeID": driver.node_id, "topologyKeys": null});
    if !driver.topology.is_empty() {
        entry["topologyKeys"] = driver.topology.keys().cloned().collect();
    }
    if let Some(count) = driver.max_volumes {
        entry["allocatable"] = json!({"count": count});
    }
    entry
}

/// Makes `node` the CSINode's only Node owner. A CSINode that is still owned by an earlier Node
/// with the same name would be garbage collected.
fn set_owner(csinode: &mut Value, node: &Node) {
    let name = node.name();
    let uid = &node.metadata.uid;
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

/// Parses the annotation as a set, because the order of its list is irrelevant.
fn plugin_set(list: &str) -> BTreeSet<&str> {
    list.split(',').collect()
}
