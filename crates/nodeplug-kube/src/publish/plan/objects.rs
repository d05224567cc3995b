//! The Node and the CSINode, as last read or written.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::{ApiError, csinode, devices, node};
use crate::objects::Node;

/// Identifies the Node or the CSINode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::publish) enum ObjectKind {
    Node,
    CsiNode,
}

/// The Node and the CSINode.
#[derive(Debug, Clone)]
pub(super) struct Objects {
    pub(super) node: Node,
    /// The resources whose capacity on the Node was written for a device plugin.
    pub(super) device_plugin_resources: Vec<String>,
    /// `None` if the CSINode does not exist. The publisher creates a missing CSINode, but not a
    /// missing Node. The CSINode is kept as raw JSON, because a write replaces the whole object and
    /// must preserve fields that nodeplug does not know.
    pub(super) csinode: Option<Value>,
}

impl Objects {
    pub(super) fn parse(node: &Value, csinode: Option<Value>) -> Result<Self, ApiError> {
        Ok(Self {
            node: Node::deserialize(node).map_err(ApiError::malformed)?,
            device_plugin_resources: devices::parse_device_plugin_resources(node)
                .map_err(ApiError::malformed)?,
            csinode,
        })
    }

    /// Replaces the Node with the result of a write.
    pub(super) fn set_node(&mut self, node: &Value) -> Result<(), ApiError> {
        *self = Self::parse(node, self.csinode.clone())?;
        Ok(())
    }

    /// Returns the drivers that are listed in the Node's annotation or in the CSINode.
    pub(super) fn listed_drivers(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        names.extend(node::node_ids(&self.node).unwrap_or_default().into_keys());
        for entry in csinode::entries(self.csinode.as_ref()) {
            names.insert(csinode::entry_name(entry).to_owned());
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
        owners.any(|owner| owner["kind"] == "Node" && owner["uid"] != self.node.metadata.uid)
    }

    pub(super) fn has_label(&self, key: &str) -> bool {
        node::label(&self.node, key).is_some()
    }

    pub(super) fn resource_versions(&self) -> BTreeMap<ObjectKind, Option<String>> {
        BTreeMap::from([
            (
                ObjectKind::Node,
                Some(self.node.metadata.resource_version.clone()),
            ),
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
