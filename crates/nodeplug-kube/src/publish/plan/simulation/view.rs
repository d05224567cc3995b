//! Reads the Node and the CSINode as the scheduler would. This module shares no code with the plan
//! (the publisher's state machine), so that it can check the plan independently.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::api_server::entries;
use crate::migration::MIGRATED_PLUGINS;
use crate::publish::plan::DriverEntry;

pub(in crate::publish::plan) const NODE_IDS_ANNOTATION: &str = "csi.volume.kubernetes.io/nodeid";
/// The one device resource of the simulated host.
pub(in crate::publish::plan) const RESOURCE: &str = "example.com/gpu";

/// A snapshot of the Node and the CSINode. An object that does not exist is null.
#[derive(Debug, Clone, Default)]
pub(in crate::publish::plan) struct View {
    pub(in crate::publish::plan) node: Value,
    pub(in crate::publish::plan) csinode: Value,
}

impl View {
    pub(super) fn has_csinode_of_earlier_node(&self) -> bool {
        let owners = self.csinode["metadata"]["ownerReferences"].as_array();
        let node = owners
            .into_iter()
            .flatten()
            .find(|owner| owner["kind"] == "Node");
        node.is_some_and(|node| node["uid"] != self.node["metadata"]["uid"])
    }

    pub(in crate::publish::plan) fn labels(&self) -> BTreeMap<String, String> {
        serde_json::from_value(self.node["metadata"]["labels"].clone()).unwrap_or_default()
    }

    /// Returns the node IDs in the Node's annotation.
    pub(in crate::publish::plan) fn node_ids(&self) -> BTreeMap<String, String> {
        let text = self.node["metadata"]["annotations"][NODE_IDS_ANNOTATION].as_str();
        serde_json::from_str(text.unwrap_or_default()).unwrap_or_default()
    }

    /// Returns the sorted driver names in the CSINode.
    pub(in crate::publish::plan) fn drivers(&self) -> Vec<&str> {
        let entries = entries(&self.csinode).iter();
        let mut names: Vec<_> = entries
            .map(|entry| entry["name"].as_str().unwrap())
            .collect();
        names.sort_unstable();
        names
    }

    /// Returns the driver names in either object.
    pub(super) fn all_driver_names(&self) -> BTreeSet<String> {
        let mut names: BTreeSet<_> = self.node_ids().into_keys().collect();
        names.extend(self.drivers().into_iter().map(String::from));
        names
    }

    /// Returns whether the CSINode has this entry and the Node has its node ID.
    pub(in crate::publish::plan) fn has_driver(&self, name: &str, entry: &DriverEntry) -> bool {
        let Some(stored) = entries(&self.csinode)
            .iter()
            .find(|stored| stored["name"] == name)
        else {
            return false;
        };
        let keys: Vec<String> =
            serde_json::from_value(stored["topologyKeys"].clone()).unwrap_or_default();
        stored["nodeID"] == entry.node_id
            && stored["allocatable"]["count"] == json!(entry.max_volumes)
            && keys.iter().eq(entry.topology.keys())
            && self.node_ids().get(name) == Some(&entry.node_id)
    }

    /// Returns every field that the publisher must not change, by path. Labels are excluded,
    /// because their ownership depends on who wrote them.
    pub(super) fn foreign_fields(&self) -> BTreeMap<String, Value> {
        let mut fields = BTreeMap::new();
        flatten("node".into(), &self.node, &mut fields);
        flatten("csinode".into(), &self.csinode, &mut fields);
        let publisher_keys = [
            NODE_IDS_ANNOTATION,
            MIGRATED_PLUGINS,
            RESOURCE,
            "resourceVersion",
            "drivers",
            "ownerReferences",
        ];
        fields.retain(|path, _| {
            !path.starts_with("node.metadata.labels")
                && !publisher_keys.iter().any(|key| path.ends_with(key))
        });

        for owner in self.csinode["metadata"]["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten()
        {
            if owner["kind"] != "Node" {
                fields.insert(format!("owner {}", owner["uid"]), owner.clone());
            }
        }
        fields
    }
}

fn flatten(path: String, value: &Value, fields: &mut BTreeMap<String, Value>) {
    match value {
        Value::Null => {}
        Value::Object(map) => {
            for (key, value) in map {
                flatten(format!("{path}.{key}"), value, fields);
            }
        }
        _ => {
            fields.insert(path, value.clone());
        }
    }
}
