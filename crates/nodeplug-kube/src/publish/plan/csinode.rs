//! What has to change on the CSINode.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::desired::{Entry, Target};
use crate::migration::MIGRATED_PLUGINS;

pub(super) fn entries(csinode: Option<&Value>) -> &[Value] {
    csinode
        .and_then(|csinode| csinode["spec"]["drivers"].as_array())
        .map_or(&[], Vec::as_slice)
}

pub(super) fn name_of(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

/// The whole object as it should be, or `None` if it is so.
pub(super) fn update(node: &Value, present: Option<&Value>, target: &Target) -> Option<Value> {
    let name = &node["metadata"]["name"];
    let fresh = || json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": name}});
    let mut csinode = present.cloned().unwrap_or_else(fresh);
    set_owner(&mut csinode, node);
    set_migrated_plugins(&mut csinode, &target.migrated_plugins);

    let stays = |entry: &&Value| match target.drivers.get(name_of(entry)) {
        Some(wanted) => matches(entry, wanted),
        None => target.spared.contains(name_of(entry)),
    };
    let mut drivers: Vec<_> = entries(present).iter().filter(stays).cloned().collect();
    let kept: BTreeSet<_> = entries(present).iter().filter(stays).map(name_of).collect();
    drivers.extend(
        target
            .drivers
            .iter()
            .filter(|(name, _)| !kept.contains(name.as_str()))
            .map(to_json),
    );
    if drivers != entries(present) || present.is_none() {
        csinode["spec"]["drivers"] = drivers.into();
    }
    Some(csinode).filter(|csinode| Some(csinode) != present)
}

/// Entries are immutable, so one that changes has to be removed first. This is the object for that first write, if
/// any is needed. `frozen` picks the part of an entry that cannot change.
pub(super) fn without_changed(
    present: Option<&Value>,
    update: &Value,
    frozen: fn(&Value) -> Value,
) -> Option<Value> {
    let is_changed = |old: &Value| {
        entries(Some(update))
            .iter()
            .any(|new| name_of(new) == name_of(old) && frozen(new) != frozen(old))
    };
    let remaining: Vec<_> = entries(present)
        .iter()
        .filter(|old| !is_changed(old))
        .cloned()
        .collect();
    let mut first = present
        .filter(|_| remaining.len() < entries(present).len())?
        .clone();
    first["spec"]["drivers"] = remaining.into();
    Some(first)
}

/// What is frozen where the API server lets counts change.
pub(super) fn identity(entry: &Value) -> Value {
    json!([entry["nodeID"], entry["topologyKeys"]])
}

fn matches(entry: &Value, wanted: &Entry) -> bool {
    let keys: BTreeSet<_> = entry["topologyKeys"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    entry["nodeID"] == wanted.node_id
        && keys.into_iter().eq(wanted.topology.keys())
        && entry["allocatable"]["count"].as_i64() == wanted.max_volumes.map(i64::from)
}

fn to_json((name, entry): (&String, &Entry)) -> Value {
    let keys = Some(Vec::from_iter(entry.topology.keys())).filter(|keys| !keys.is_empty());
    let mut json = json!({"name": name, "nodeID": entry.node_id, "topologyKeys": keys});
    if let Some(count) = entry.max_volumes {
        json["allocatable"] = json!({"count": count});
    }
    json
}

/// With the UID of an earlier Node as its owner, the CSINode would be collected as garbage.
fn set_owner(csinode: &mut Value, node: &Value) {
    let (name, uid) = (&node["metadata"]["name"], &node["metadata"]["uid"]);
    let mut owners = csinode["metadata"]["ownerReferences"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    owners.retain(|owner| owner["kind"] != "Node" || owner["uid"] == *uid);
    if !owners.iter().any(|owner| owner["uid"] == *uid) {
        owners.push(json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}));
    }
    csinode["metadata"]["ownerReferences"] = owners.into();
}

fn set_migrated_plugins(csinode: &mut Value, wanted: &str) {
    let present = csinode["metadata"]["annotations"][MIGRATED_PLUGINS].as_str();
    match present {
        None if wanted.is_empty() => {}
        Some(_) if wanted.is_empty() => drop(
            csinode["metadata"]["annotations"]
                .as_object_mut()
                .map(|map| map.remove(MIGRATED_PLUGINS)),
        ),
        Some(present) if BTreeSet::from_iter(present.split(',')) == wanted.split(',').collect() => {
        }
        _ => csinode["metadata"]["annotations"][MIGRATED_PLUGINS] = wanted.into(),
    }
}
