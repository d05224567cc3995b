//! The taints that can go from one node, as a patch and as Events.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::objects::{CsiNode, Node, Taint};
use super::rules::{Need, Rules};

/// The name under which the cluster shows our writes and our Events.
pub(super) const COMPONENT: &str = "nodeplug-untaint";

/// It has at least one taint.
#[derive(Debug)]
pub(super) struct Removal<'a> {
    node: &'a Node,
    pub(super) taints: Vec<Removable<'a>>,
}

#[derive(Debug)]
pub(super) struct Removable<'a> {
    /// Its place in the Node's list.
    index: usize,
    taint: &'a Taint,
    needs: BTreeSet<Need>,
}

impl<'a> Removal<'a> {
    /// `None` if no taint can go.
    pub(super) fn of(node: &'a Node, csinode: Option<&CsiNode>, rules: &Rules) -> Option<Self> {
        let mut taints = Vec::new();
        for (index, taint) in node.taints.iter().enumerate() {
            if let Some(needs) = rules.needs_of(&taint.key)
                && needs.iter().all(|need| need.lack(node, csinode).is_none())
            {
                taints.push(Removable {
                    index,
                    taint,
                    needs,
                });
            }
        }
        if taints.is_empty() {
            return None;
        }
        Some(Self { node, taints })
    }

    /// A JSON patch, which the API server applies to the present Node as a whole or not at all.
    ///
    /// It names no other taint and no resource version. So it can undo no other writer's change,
    /// and is not refused for one that does not matter.
    pub(super) fn patch(&self) -> Value {
        let test = |path: &str, value: &str| json!({"op": "test", "path": path, "value": value});
        let mut steps = vec![test("/metadata/uid", &self.node.uid)];

        // From the end, since removing a taint moves those after it.
        for removable in self.taints.iter().rev() {
            for need in &removable.needs {
                if let Need::Resource(name) = need
                    && let Some(quantity) = self.node.allocatable.get(name)
                {
                    let path = format!("/status/allocatable/{}", name.replace('/', "~1"));
                    steps.push(test(&path, quantity));
                }
            }
            let path = format!("/spec/taints/{}", removable.index);
            steps.push(test(&format!("{path}/key"), &removable.taint.key));
            steps.push(json!({"op": "remove", "path": path}));
        }
        steps.into()
    }

    /// What `kubectl describe node` shows of one removal.
    pub(super) fn event(&self, removed: &Removable<'_>, time: &Time) -> Value {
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

impl Removable<'_> {
    /// The taint, and why it can go.
    pub(super) fn describe(&self) -> String {
        let reasons: Vec<_> = self.needs.iter().map(Need::to_string).collect();
        format!("{}, since {}", self.taint, reasons.join(" and "))
    }
}
