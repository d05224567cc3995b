//! The few fields of a Node and of a CSINode that taint removal needs.
//!
//! A full Node takes tens of kilobytes, so all other fields are skipped during parsing.

use std::collections::BTreeMap;
use std::fmt;

use nodeplug_util::text::printable;
use serde::Deserialize;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Node {
    pub(super) name: String,
    pub(super) uid: String,
    /// All of the node's taints, in the order of `spec.taints`.
    pub(super) taints: Vec<Taint>,
    /// The allocatable quantity of each device resource.
    pub(super) allocatable: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub(super) struct Taint {
    pub(super) key: String,
    pub(super) effect: String,
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", printable(&self.key), printable(&self.effect))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct CsiNode {
    /// The UIDs of its owners.
    pub(super) owners: Vec<String>,
    pub(super) drivers: Vec<String>,
}

/// A Node or a CSINode from the API server, parsed with only the needed fields.
#[derive(Debug, Clone, Deserialize)]
pub(super) struct PartialObject {
    metadata: Metadata,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    uid: Option<String>,
    owner_references: Option<Vec<Owner>>,
}

#[derive(Debug, Clone, Deserialize)]
struct Owner {
    uid: String,
}

#[derive(Debug, Clone, Deserialize)]
struct Spec {
    taints: Option<Vec<Taint>>,
    drivers: Option<Vec<Driver>>,
}

#[derive(Debug, Clone, Deserialize)]
struct Driver {
    name: String,
}

#[derive(Debug, Clone, Deserialize)]
struct Status {
    allocatable: Option<BTreeMap<String, String>>,
}

impl PartialObject {
    pub(super) fn name(&self) -> String {
        self.metadata.name.clone().unwrap_or_default()
    }

    pub(super) fn into_node(self) -> Node {
        let allocatable = self.status.and_then(|status| status.allocatable);
        let mut allocatable = allocatable.unwrap_or_default();
        allocatable.retain(|name, _| name.contains('/'));
        // Rebuild the map, because `retain` may keep the memory of the removed entries.
        let allocatable = allocatable.into_iter().collect();
        Node {
            name: self.metadata.name.unwrap_or_default(),
            uid: self.metadata.uid.unwrap_or_default(),
            taints: self.spec.and_then(|spec| spec.taints).unwrap_or_default(),
            allocatable,
        }
    }

    pub(super) fn into_csinode(self) -> CsiNode {
        let owners = self.metadata.owner_references.unwrap_or_default();
        let drivers = self.spec.and_then(|spec| spec.drivers).unwrap_or_default();
        CsiNode {
            owners: owners.iter().map(|owner| owner.uid.clone()).collect(),
            drivers: drivers.into_iter().map(|driver| driver.name).collect(),
        }
    }
}
