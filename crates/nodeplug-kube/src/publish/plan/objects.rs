//! The Node and the CSINode, as last read or written.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{csinode, node};

/// One of the two objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::publish) enum ObjectKind {
    Node,
    CsiNode,
}

/// Both stay raw JSON, so that fields which we do not know survive a write.
#[derive(Debug, Clone)]
pub(in crate::publish) struct Objects {
    pub(in crate::publish) node: Value,
    /// `None` if it does not exist. Unlike the Node, it is ours to create.
    pub(in crate::publish) csinode: Option<Value>,
}

impl Objects {
    /// Every driver that either object names.
    pub(super) fn listed_drivers(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        names.extend(node::node_ids(&self.node).unwrap_or_default().into_keys());
        for entry in csinode::entries(self.csinode.as_ref()) {
            names.insert(csinode::name_of(entry).to_owned());
        }
        names
    }

    /// Whether the CSINode is left from an earlier Node of this name.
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
