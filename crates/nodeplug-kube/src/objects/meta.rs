//! The metadata and conditions that all kinds of object share.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer, Serialize};

/// An object's labels, or a selector that requires exactly these labels.
pub type Labels = BTreeMap<String, String>;

/// An object's `metadata`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Metadata {
    /// The object's name.
    pub name: String,
    /// The object's namespace. It is empty for a cluster-scoped object.
    pub namespace: String,
    /// The UID, which differs between two objects that had the same name.
    pub uid: String,
    /// The resource version, which a conditional write must include.
    pub resource_version: String,
    /// The labels.
    #[serde(deserialize_with = "null_as_default")]
    pub labels: Labels,
    /// The annotations.
    #[serde(deserialize_with = "null_as_default")]
    pub annotations: BTreeMap<String, String>,
    /// When the object was created.
    pub creation_timestamp: Option<Timestamp>,
    /// Set once the object's deletion has been requested.
    pub deletion_timestamp: Option<Timestamp>,
    /// The seconds between the request for the deletion and `deletion_timestamp`.
    pub deletion_grace_period_seconds: Option<i64>,
    /// The finalizers, which block the deletion.
    pub finalizers: Vec<String>,
    /// The objects that own this object.
    #[serde(deserialize_with = "null_as_default")]
    pub owner_references: Vec<OwnerReference>,
}

/// An entry in `metadata.ownerReferences`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct OwnerReference {
    /// The owner's kind, such as `DaemonSet`.
    pub kind: String,
    /// The owner's name.
    pub name: String,
    /// The owner's UID.
    pub uid: String,
    /// Whether the owner is the object's controller.
    pub controller: bool,
}

/// A reference to another object, such as a `claimRef` or a `secretRef`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ObjectReference {
    /// The object's namespace. It is empty if the object is in the same namespace as the referrer.
    pub namespace: String,
    /// The object's name.
    pub name: String,
    /// The object's UID, if the reference includes it.
    pub uid: String,
}

/// An entry in `status.conditions`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Condition {
    /// The condition's `type`, such as `Ready`.
    #[serde(rename = "type")]
    pub kind: String,
    /// `True`, `False` or `Unknown`.
    pub status: String,
    /// A short reason, such as `Unschedulable`.
    pub reason: String,
    /// The explanation for a human reader.
    pub message: String,
    /// When the status last changed.
    pub last_transition_time: Option<Timestamp>,
}

impl Metadata {
    /// Returns `namespace/name`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Returns whether the object's deletion has been requested.
    pub fn is_being_deleted(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    /// Returns when the object's deletion was requested.
    pub fn deletion_requested_at(&self) -> Option<Timestamp> {
        let grace = SignedDuration::from_secs(self.deletion_grace_period_seconds.unwrap_or(0));
        self.deletion_timestamp?.checked_sub(grace).ok()
    }

    /// Returns the owner that is the object's controller.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller)
    }

    /// Returns whether the object with this UID is one of the owners.
    pub fn is_owned_by(&self, uid: &str) -> bool {
        self.owner_references.iter().any(|owner| owner.uid == uid)
    }

    /// Returns whether the object with this UID is the controller.
    pub fn is_controlled_by(&self, uid: &str) -> bool {
        let mut owners = self.owner_references.iter();
        owners.any(|owner| owner.uid == uid && owner.controller)
    }
}

impl Condition {
    /// Returns the condition whose type is `kind`.
    pub fn find<'a>(conditions: &'a [Self], kind: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.kind == kind)
    }

    /// Returns whether the status is `True`.
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

/// Reads `null` as the default value. Go writes some empty lists and maps as `null`.
pub(crate) fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
