//! Computes the changes to the Node: topology labels, the node ID annotation and device counts.

use std::collections::BTreeMap;

use nodeplug_util::text::escape_like_go;
use serde_json::{Map, Value, json};

use super::csinode;
use super::target::{DeviceCounts, DriverEntry, DriverLabel, Target};
use crate::objects::{Node, Quantity};

/// The annotation that maps each driver's name to its node ID, as JSON.
pub(super) const NODE_IDS_ANNOTATION: &str = "csi.volume.kubernetes.io/nodeid";

/// Parses [`NODE_IDS_ANNOTATION`]. Returns `None` if it is not a JSON object of strings.
pub(super) fn node_ids(node: &Node) -> Option<BTreeMap<String, String>> {
    match node
        .metadata
        .annotations
        .get(NODE_IDS_ANNOTATION)
        .map(String::as_str)
    {
        None | Some("") => Some(BTreeMap::new()),
        Some(text) => serde_json::from_str(text).ok(),
    }
}

pub(super) fn label<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.metadata.labels.get(key).map(String::as_str)
}

/// Returns a merge patch that makes the Node match `target`, or `None` if it already does.
pub(super) fn compute_patch(
    node: &Node,
    csinode: Option<&Value>,
    target: &Target,
) -> Option<Value> {
    let mut metadata = Map::new();
    let labels = label_changes(node, target);
    if !labels.is_empty() {
        metadata.insert("labels".into(), labels.into());
    }
    if let Some(annotation) = annotation_change(node, csinode, target) {
        metadata.insert(
            "annotations".into(),
            json!({NODE_IDS_ANNOTATION: annotation}),
        );
    }
    let status = status_changes(node, &target.device_counts);
    if metadata.is_empty() && status.is_empty() {
        return None;
    }
    // The resource version makes the patch fail with a conflict if the Node has changed since it
    // was read.
    let version = node.metadata.resource_version.as_str();
    metadata.insert("resourceVersion".into(), version.into());
    Some(json!({"metadata": metadata, "status": status}))
}

/// Returns whether the patch for `target` changes a label or sets a driver's node ID.
pub(super) fn needs_label_or_node_id_write(node: &Node, target: &Target) -> bool {
    let ids = node_ids(node).unwrap_or_default();
    let mut drivers = target.drivers.iter();
    drivers.any(|(name, entry)| ids.get(name) != Some(&entry.node_id))
        || !label_changes(node, target).is_empty()
}

/// Returns the labels that a patch from [`compute_patch`] sets to a value.
pub(super) fn labels_set_by(patch: &Value) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    for (key, value) in patch["metadata"]["labels"]
        .as_object()
        .into_iter()
        .flatten()
    {
        if let Some(value) = value.as_str() {
            labels.insert(key.clone(), value.to_owned());
        }
    }
    labels
}

/// Returns the `labels` of the patch, in which null removes a label.
///
/// A volume's node affinity may depend on a label. An existing label is therefore never
/// overwritten, and like the kubelet, the publisher keeps a driver's labels after the driver is
/// removed. The exception is a label that was added for a driver that then failed to be published.
fn label_changes(node: &Node, target: &Target) -> Map<String, Value> {
    let mut changes = Map::new();
    for key in target.unconfirmed_labels.keys() {
        if has_unconfirmed_value(node, target, key) {
            changes.insert(key.clone(), Value::Null);
        }
    }
    for wanted in target.writable_labels() {
        let current = label(node, &wanted.key);
        if current == Some(&wanted.value) {
            changes.remove(&wanted.key);
        } else if current.is_none() || changes.contains_key(&wanted.key) {
            changes.insert(wanted.key, wanted.value.into());
        }
    }
    changes
}

/// Returns whether the Node's label still has an unconfirmed value: one that the publisher has
/// written since its last successful pass (one round of reconciliation).
fn has_unconfirmed_value(node: &Node, target: &Target, key: &str) -> bool {
    let written = target.unconfirmed_labels.get(key);
    written.is_some_and(|value| label(node, key) == Some(value))
}

/// Returns the new value of [`NODE_IDS_ANNOTATION`], where null removes the annotation. Returns
/// `None` if the current value is correct.
fn annotation_change(node: &Node, csinode: Option<&Value>, target: &Target) -> Option<Value> {
    let current = node_ids(node);
    let mut wanted = current.clone().unwrap_or_default();
    // For an orphan (a driver that has not registered again since startup), the node ID in the
    // CSINode takes precedence over the annotation. The annotation may be corrupt, or may contain
    // the ID from a registration that was later rejected.
    wanted.extend(csinode::node_ids(csinode));
    wanted.retain(|name, _| target.kept_orphans.contains(name));
    for (name, entry) in &target.drivers {
        wanted.insert(name.clone(), entry.node_id.clone());
    }
    if current.as_ref() == Some(&wanted) {
        None
    } else if wanted.is_empty() {
        Some(Value::Null)
    } else {
        Some(escape_like_go(json!(wanted).to_string()).into())
    }
}

/// Returns the `status` of the patch.
fn status_changes(node: &Node, counts: &DeviceCounts) -> Map<String, Value> {
    let mut changes = Map::new();
    for (name, count) in counts {
        for (field, current, count) in [
            ("capacity", &node.status.capacity, count.capacity),
            ("allocatable", &node.status.allocatable, count.allocatable),
        ] {
            let wanted = format_quantity(count);
            if current.get(name).map(Quantity::as_str) != Some(&wanted) {
                changes.entry(field).or_insert_with(|| json!({}))[name] = wanted.into();
            }
        }
    }
    changes
}

/// Formats a count in the API server's canonical form, so that equal counts compare as equal.
fn format_quantity(count: usize) -> String {
    match count {
        1.. if count.is_multiple_of(1_000_000) => format!("{}M", count / 1_000_000),
        1.. if count.is_multiple_of(1000) => format!("{}k", count / 1000),
        _ => count.to_string(),
    }
}

/// Returns an error message if a driver's topology conflicts with another driver in `target`, or
/// with an existing label of the Node.
pub(super) fn find_label_collision(
    node: &Node,
    target: &Target,
    name: &str,
    entry: &DriverEntry,
) -> Option<String> {
    for (key, wanted) in &entry.topology {
        let message_start = format!("topology label collision: the driver reports {key}={wanted}");
        let command = label_command(node.name(), key, wanted);
        for (other, other_entry) in &target.drivers {
            if other != name
                && let Some(value) = other_entry.topology.get(key)
                && value != wanted
            {
                return Some(format!(
                    "{message_start}, but the driver {other} reports {key}={value}. \
                     Correct one of them, or remove {other} and run: {command}"
                ));
            }
        }
        if let Some(current) = label(node, key)
            && current != wanted
            && !has_unconfirmed_value(node, target, key)
        {
            return Some(format!(
                "{message_start}, but the Node has {key}={current}. If the driver is right, run: {command}"
            ));
        }
    }
    None
}

/// Returns a warning for each wrong or missing label of a published driver, if the publisher cannot
/// fix the label. The driver stays published, because it has volumes to serve.
pub(super) fn label_warnings(node: &Node, target: &Target) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, entry) in &target.drivers {
        if let Some(reason) = find_label_collision(node, &Target::default(), name, entry) {
            warnings.push(format!("{name}: {reason}"));
        }
    }
    for label in target.reported_labels() {
        if !target.forbidden_labels.contains(&label) {
            continue;
        }
        let DriverLabel { driver, key, .. } = &label;
        let remedy = forbidden_label_remedy(node.name(), &label);
        warnings.push(format!(
            "{driver}: the host's credentials are not allowed to restore the label {key}. {remedy}"
        ));
    }
    warnings
}

pub(super) fn forbidden_label_remedy(node_name: &str, label: &DriverLabel) -> String {
    let command = label_command(node_name, &label.key, &label.value);
    format!("Use another topology key, or run as an administrator: {command}")
}

fn label_command(node_name: &str, key: &str, value: &str) -> String {
    format!("kubectl label node {node_name} {key}={value} --overwrite")
}
