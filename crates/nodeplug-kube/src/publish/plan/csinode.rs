//! Computes the changes to the CSINode: its driver entries, its owner reference and its
//! migrated-plugins annotation.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::target::{DriverEntry, Target};
use crate::migration::MIGRATED_PLUGINS;
use crate::objects::{CsiNodeDriver, Node};

/// Whether the API server allows an entry's volume limit to be updated in place, which requires the
/// feature gate `MutableCSINodeAllocatableCount`. The other fields of an entry are always
/// immutable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LimitMutability {
    Mutable,
    Immutable,
}

pub(super) fn entries(csinode: Option<&Value>) -> &[Value] {
    match csinode.map(|csinode| &csinode["spec"]["drivers"]) {
        Some(Value::Array(entries)) => entries,
        _ => &[],
    }
}

pub(super) fn entry_name(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

/// Returns the node ID of each listed driver, by driver name.
pub(super) fn node_ids(csinode: Option<&Value>) -> BTreeMap<String, String> {
    let mut ids = BTreeMap::new();
    for entry in entries(csinode) {
        if let Some(id) = entry["nodeID"].as_str() {
            ids.insert(entry_name(entry).to_owned(), id.to_owned());
        }
    }
    ids
}

/// Returns the desired CSINode, or `None` if `current` already equals it.
pub(super) fn compute_update(
    node: &Node,
    current: Option<&Value>,
    target: &Target,
) -> Option<Value> {
    let mut csinode = match current {
        Some(current) => current.clone(),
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
    let wanted = wanted_entries(entries(current), target);
    if wanted != entries(current) {
        csinode["spec"]["drivers"] = wanted.into();
    }
    if current == Some(&csinode) {
        return None;
    }
    Some(csinode)
}

/// Returns `current` without the entries that cannot be updated in place to match `wanted`. Returns
/// `None` if there is no such entry.
pub(super) fn without_changed_entries(
    current: Option<&Value>,
    wanted: &Value,
    mutability: LimitMutability,
) -> Option<Value> {
    let mut remaining = Vec::new();
    for old in entries(current) {
        let new = entries(Some(wanted))
            .iter()
            .find(|new| entry_name(new) == entry_name(old));
        if new.is_none_or(|new| can_change_in_place(old, new, mutability)) {
            remaining.push(old.clone());
        }
    }
    if remaining.len() == entries(current).len() {
        return None;
    }
    let mut csinode = current?.clone();
    csinode["spec"]["drivers"] = remaining.into();
    Some(csinode)
}

/// Returns `csinode` with the resource version of `current`. If `current` is `None`, the result has
/// no resource version, so sending it creates the object.
pub(super) fn with_resource_version(current: Option<&Value>, csinode: &Value) -> Value {
    let mut csinode = csinode.clone();
    csinode["metadata"]["resourceVersion"] = match current {
        Some(current) => current["metadata"]["resourceVersion"].clone(),
        None => Value::Null,
    };
    csinode
}

fn can_change_in_place(old: &Value, new: &Value, mutability: LimitMutability) -> bool {
    match mutability {
        LimitMutability::Mutable => {
            old["nodeID"] == new["nodeID"] && old["topologyKeys"] == new["topologyKeys"]
        }
        LimitMutability::Immutable => old == new,
    }
}

/// Returns the desired driver entries. An entry that is already correct keeps its position, and
/// also keeps any fields that nodeplug does not know.
fn wanted_entries(current: &[Value], target: &Target) -> Vec<Value> {
    let mut wanted = Vec::new();
    let mut kept = BTreeSet::new();
    for entry in current {
        let name = entry_name(entry);
        let should_keep = match target.drivers.get(name) {
            Some(driver) => entry_matches(entry, driver),
            None => target.kept_orphans.contains(name),
        };
        if should_keep {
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

fn entry_matches(entry: &Value, driver: &DriverEntry) -> bool {
    let Ok(entry) = CsiNodeDriver::deserialize(entry) else {
        return false;
    };
    // A kubelet may have written the keys, in any order.
    let keys = BTreeSet::from_iter(&entry.topology_keys);
    entry.node_id == driver.node_id
        && keys.into_iter().eq(driver.topology.keys())
        && entry.allocatable.and_then(|limit| limit.count) == driver.max_volumes
}

fn new_entry(name: &str, driver: &DriverEntry) -> Value {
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

/// Sets the CSINode's owner reference to `node`, and removes references to any other Node. A
/// CSINode that is still owned by an earlier Node with the same name would be garbage collected.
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
    let current = csinode["metadata"]["annotations"][MIGRATED_PLUGINS].as_str();
    if wanted.is_empty() {
        if current.is_some()
            && let Some(annotations) = csinode["metadata"]["annotations"].as_object_mut()
        {
            annotations.remove(MIGRATED_PLUGINS);
        }
    } else if current.map(parse_plugin_set) != Some(parse_plugin_set(wanted)) {
        csinode["metadata"]["annotations"][MIGRATED_PLUGINS] = wanted.into();
    }
}

/// Parses the annotation as a set, because the order of its list is irrelevant.
fn parse_plugin_set(list: &str) -> BTreeSet<&str> {
    list.split(',').collect()
}
