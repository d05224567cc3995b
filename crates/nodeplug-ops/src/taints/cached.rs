//! The few fields of each Node and CSINode that stay in memory.
//!
//! A Node's status changes every few minutes. Keeping only these fields saves memory in a large
//! cluster, and lets the state machine in `plan` ignore changes to all other fields.

use std::collections::BTreeMap;
use std::fmt;

use nodeplug_kube::objects::{self, Quantity};
use nodeplug_util::text::printable;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Node {
    pub(super) name: String,
    pub(super) uid: String,
    /// All of the node's taints, in the order of `spec.taints`.
    pub(super) taints: Vec<Taint>,
    /// The allocatable quantity of each device resource.
    pub(super) allocatable: BTreeMap<String, Quantity>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Taint {
    pub(super) key: String,
    effect: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct CsiNode {
    /// The UIDs in the CSINode's owner references.
    pub(super) owner_uids: Vec<String>,
    pub(super) drivers: Vec<String>,
}

// These conversions borrow the object and copy its fields. If they consumed a vector instead,
// `collect` would reuse its allocation, which is larger than the result needs.
impl From<&objects::Node> for Node {
    fn from(node: &objects::Node) -> Self {
        let taints = node.spec.taints.iter().map(|taint| Taint {
            key: taint.key.clone(),
            effect: taint.effect.clone(),
        });
        let mut allocatable = BTreeMap::new();
        for (name, quantity) in &node.status.allocatable {
            if name.contains('/') {
                allocatable.insert(name.clone(), quantity.clone());
            }
        }
        Self {
            name: node.metadata.name.clone(),
            uid: node.metadata.uid.clone(),
            taints: taints.collect(),
            allocatable,
        }
    }
}

impl From<&objects::CsiNode> for CsiNode {
    fn from(csinode: &objects::CsiNode) -> Self {
        let (owners, drivers) = (&csinode.metadata.owner_references, &csinode.spec.drivers);
        Self {
            owner_uids: owners.iter().map(|owner| owner.uid.clone()).collect(),
            drivers: drivers.iter().map(|driver| driver.name.clone()).collect(),
        }
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", printable(&self.key), printable(&self.effect))
    }
}
