//! What has to change on the Node: topology labels, the node ID annotation and device counts.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::desired::{Entry, Target};
use super::{csinode, devices};

const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";

/// `None` if the annotation is not a JSON object of strings.
pub(super) fn node_ids(node: &Value) -> Option<BTreeMap<String, String>> {
    match node["metadata"]["annotations"][NODE_IDS].as_str() {
        None | Some("") => Some(BTreeMap::new()),
        Some(text) => serde_json::from_str(text).ok(),
    }
}

/// Why a driver's topology cannot become labels. A label is never overwritten: volumes may be bound by it.
pub(super) fn collision(
    node: &Value,
    target: &Target,
    name: &str,
    entry: &Entry,
) -> Option<String> {
    let node_name = node["metadata"]["name"].as_str().unwrap_or_default();
    entry.topology.iter().find_map(|(key, wanted)| {
        let start = format!("topology label collision: the driver reports {key}={wanted}");
        let mut others = target.drivers.iter().filter(|(other, _)| *other != name);
        let rival = others.find_map(|(other, entry)| Some((other, entry.topology.get(key).filter(|value| *value != wanted)?)));
        let command = label_command(node_name, key, wanted);
        if let Some((other, value)) = rival {
            return Some(format!("{start}, but the driver {other} reports {key}={value}. Correct one of them, or remove {other} and run: {command}"));
        }
        let is_stray = |value: &str| target.stray_labels.get(key).is_some_and(|stray| stray == value);
        let present = node["metadata"]["labels"][key].as_str().filter(|value| value != wanted && !is_stray(value))?;
        Some(format!("{start}, but the Node has {key}={present}. If the driver is right, run: {command}"))
    })
}

pub(super) fn label_command(node: &str, key: &str, value: &str) -> String {
    format!("kubectl label node {node} {key}={value} --overwrite")
}

/// A merge patch, or `None` if nothing differs.
pub(super) fn patch(node: &Value, csinode: Option<&Value>, target: &Target) -> Option<Value> {
    let mut metadata = Map::new();
    let labels = label_changes(node, target);
    if !labels.is_empty() {
        metadata.insert("labels".into(), labels.into());
    }
    if let Some(annotation) = annotation_change(node, csinode, target) {
        metadata.insert("annotations".into(), json!({NODE_IDS: annotation}));
    }
    let status = devices::status_change(node, &target.resources);
    if metadata.is_empty() && status.is_none() {
        return None;
    }
    metadata.insert(
        "resourceVersion".into(),
        node["metadata"]["resourceVersion"].clone(),
    );
    Some(json!({"metadata": metadata, "status": status.unwrap_or_else(|| json!({}))}))
}

pub(super) fn label_changes(node: &Value, target: &Target) -> Map<String, Value> {
    let label = |key: &str| node["metadata"]["labels"][key].as_str();
    let strays = target
        .stray_labels
        .iter()
        .filter(|(key, value)| label(key) == Some(value));
    let mut changes: Map<_, _> = strays.map(|(key, _)| (key.clone(), Value::Null)).collect();
    let labels = target
        .drivers
        .iter()
        .flat_map(|(name, entry)| entry.topology.iter().map(move |label| (name, label)));
    for (_, (key, value)) in labels.filter(|(name, (key, _))| {
        !target
            .withheld_labels
            .contains(&((*name).clone(), (*key).clone()))
    }) {
        if label(key) == Some(value) {
            changes.remove(key);
        } else if label(key).is_none() || changes.contains_key(key) {
            changes.insert(key.clone(), value.as_str().into());
        }
    }
    changes
}

fn annotation_change(node: &Value, csinode: Option<&Value>, target: &Target) -> Option<Value> {
    let present = node_ids(node);
    let mut wanted = present.clone().unwrap_or_else(|| {
        let id = |entry: &Value| {
            Some((
                entry["name"].as_str()?.into(),
                entry["nodeID"].as_str()?.into(),
            ))
        };
        csinode::entries(csinode).iter().filter_map(id).collect()
    });
    wanted.retain(|name, _| target.spared.contains(name));
    wanted.extend(
        target
            .drivers
            .iter()
            .map(|(name, entry)| (name.clone(), entry.node_id.clone())),
    );
    let text = || nodeplug_wire::text::escape_like_go(json!(wanted).to_string());
    (present.as_ref() != Some(&wanted)).then(|| {
        if wanted.is_empty() {
            Value::Null
        } else {
            text().into()
        }
    })
}
