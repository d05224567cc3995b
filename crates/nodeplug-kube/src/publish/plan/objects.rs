//! The Node and the CSINode, as last read or written.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{csinode, node};

/// Identifies the Node or the CSINode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::publish) enum ObjectKind {
    Node,
    CsiNode,
}

/// The Node and the CSINode. Both are kept as raw JSON, so that a write preserves fields that
/// nodeplug does not know.
#[derive(Debug, Clone)]
pub(in crate::publish) struct Objects {
    pub(in crate::publish) node: Value,
    /// `None` if the CSINode does not exist. The publisher creates it, unlike the Node.
    pub(in crate::publish) csinode: Option<Value>,
}

impl Objects {
    /// Returns the drivers that are listed in the Node's annotation or in the CSINode.
    pub(super) fn listed_drivers(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        names.extend(node::node_ids(&self.node).unwrap_or_default().into_keys());
        for entry in csinode::entries(self.csinode.as_ref()) {
            names.insert(csinode::name_of(entry).to_owned());
        }
        names
    }

    /// Returns whether the CSINode is left over from an earlier Node with the same name.
    pub(super) fn has_stale_csinode(&self) -> bool {
        let Some(csinode) = &self.csinode else {
            return false;
        };
        let mut owners = csinode["metadata"]["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten();
        owners.any(|owner| owner["kind"] == "Node" && owner["uid"] != self.node["metadata"]["uid"])
    }

    pub(super) fn has_label(&self, key: &str) -> bool {
        node::label(&self.node, key).is_some()
    }

    pub(super) fn resource_versions(&self) -> BTreeMap<ObjectKind, Option<String>> {
        BTreeMap::from([
            (ObjectKind::Node, resource_version(&self.node)),
            (
                ObjectKind::CsiNode,
                self.csinode.as_ref().and_then(resource_version),
            ),
        ])
    }
}

fn resource_version(object: &Value) -> Option<String> {
    object["metadata"]["resourceVersion"]
        .as_str()
        .map(String::from)
}
