//! Builds the patch and the Events that remove taints from one node.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::cached::{CsiNode, Node, Taint};
use super::rules::{Requirement, Rules};

/// The field manager of the patches, and the source component of the Events.
pub(super) const COMPONENT: &str = "nodeplug-untaint";

/// The removable taints of one node. There is always at least one.
#[derive(Debug)]
pub(super) struct Removal<'a> {
    node: &'a Node,
    pub(super) taints: Vec<RemovableTaint<'a>>,
}

#[derive(Debug)]
pub(super) struct RemovableTaint<'a> {
    /// The taint's index in the Node's `spec.taints`.
    index: usize,
    taint: &'a Taint,
    requirements: BTreeSet<Requirement>,
}

impl<'a> Removal<'a> {
    /// Returns the node's removable taints, or `None` if there are none.
    pub(super) fn new(node: &'a Node, csinode: Option<&CsiNode>, rules: &Rules) -> Option<Self> {
        let mut taints = Vec::new();
        for (index, taint) in node.taints.iter().enumerate() {
            if let Some(requirements) = rules.requirements(&taint.key)
                && requirements
                    .iter()
                    .all(|requirement| requirement.unmet_reason(node, csinode).is_none())
            {
                taints.push(RemovableTaint {
                    index,
                    taint,
                    requirements,
                });
            }
        }
        if taints.is_empty() {
            return None;
        }
        Some(Self { node, taints })
    }

    /// Returns a JSON patch, which the API server applies atomically to the current Node.
    ///
    /// The patch mentions neither the node's other taints nor the resource version. It therefore
    /// cannot undo another writer's change, and is not rejected because of an unrelated change.
    pub(super) fn patch(&self) -> Value {
        let test = |path: &str, value: &str| json!({"op": "test", "path": path, "value": value});
        let mut operations = vec![test("/metadata/uid", &self.node.uid)];

        // Remove from the end, because removing a taint shifts the indexes of those after it.
        for removable in self.taints.iter().rev() {
            for requirement in &removable.requirements {
                if let Requirement::Resource(name) = requirement
                    && let Some(quantity) = self.node.allocatable.get(name)
                {
                    let path = format!("/status/allocatable/{}", name.replace('/', "~1"));
                    operations.push(test(&path, quantity.as_str()));
                }
            }
            let path = format!("/spec/taints/{}", removable.index);
            operations.push(test(&format!("{path}/key"), &removable.taint.key));
            operations.push(json!({"op": "remove", "path": path}));
        }
        operations.into()
    }

    /// Returns the Event for one removed taint, which `kubectl describe node` shows.
    pub(super) fn event(&self, removed: &RemovableTaint<'_>, time: &Time) -> Value {
        let Node { name, uid, .. } = self.node;
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": format!("{COMPONENT}-")},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid},
            "type": "Normal",
            "reason": "TaintRemoved",
            "message": format!("Removed {}", removed.describe()),
            "source": {"component": COMPONENT},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        })
    }
}

impl RemovableTaint<'_> {
    /// Describes the taint and the reason why it can be removed.
    pub(super) fn describe(&self) -> String {
        let reasons: Vec<_> = self
            .requirements
            .iter()
            .map(Requirement::to_string)
            .collect();
        format!("{}, since {}", self.taint, reasons.join(" and "))
    }
}
