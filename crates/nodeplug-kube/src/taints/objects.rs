//! The few fields of a Node and of a CSINode that matter here.
//!
//! A whole Node takes tens of kilobytes, so the rest is skipped while it is parsed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use kube::core::ObjectMeta;
use nodeplug_wire::text::printable;
use serde::{Deserialize, Deserializer};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Node {
    pub(super) name: String,
    pub(super) uid: String,
    /// All of them, in the order of the list.
    pub(super) taints: Vec<Taint>,
    /// The quantity of each device resource.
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

/// An object of the kind `K`, which is Node or CSINode, as it comes from the API server.
#[derive(Debug, Clone, Deserialize)]
pub(super) struct Trimmed<K> {
    #[serde(deserialize_with = "trimmed_metadata")]
    metadata: ObjectMeta,
    spec: Option<Spec>,
    status: Option<Status>,
    #[serde(skip)]
    watched_kind: PhantomData<K>,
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

fn trimmed_metadata<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        owner_references: Option<Vec<OwnerReference>>,
    }

    let metadata = Metadata::deserialize(input)?;
    Ok(ObjectMeta {
        name: metadata.name,
        uid: metadata.uid,
        resource_version: metadata.resource_version,
        owner_references: metadata.owner_references,
        ..ObjectMeta::default()
    })
}

impl<K> Trimmed<K> {
    pub(super) fn name(&self) -> String {
        self.metadata.name.clone().unwrap_or_default()
    }

    pub(super) fn into_node(self) -> Node {
        let allocatable = self.status.and_then(|status| status.allocatable);
        let mut allocatable = allocatable.unwrap_or_default();
        allocatable.retain(|name, _| name.contains('/'));
        // An empty map may still hold the memory of its entries.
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

impl<K: Resource<DynamicType = ()>> Resource for Trimmed<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(dynamic_type: &()) -> Cow<'_, str> {
        K::kind(dynamic_type)
    }

    fn group(dynamic_type: &()) -> Cow<'_, str> {
        K::group(dynamic_type)
    }

    fn version(dynamic_type: &()) -> Cow<'_, str> {
        K::version(dynamic_type)
    }

    fn plural(dynamic_type: &()) -> Cow<'_, str> {
        K::plural(dynamic_type)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
