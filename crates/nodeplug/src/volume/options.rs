//! The settings of a volume that the host applies itself, as Kubernetes does for a
//! PersistentVolume. Their serialised form is part of the [record format](super::record).

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::secrets::{SecretRef, SecretUse};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Options {
    pub(crate) class: Option<String>,
    pub(crate) reclaim_policy: ReclaimPolicy,
    pub(crate) secrets: BTreeMap<SecretUse, SecretRef>,
    pub(crate) ownership: Ownership,
    pub(crate) source: Option<ResolvedSource>,
    /// Whether the name for `CreateVolume` is the same on a reinstalled host. The call may then
    /// return a volume that already contains data.
    pub(crate) has_stable_name: bool,
    /// For a copy, the SHA-256 of [its user's options](super::Definition::user_options).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request_digest: Option<String>,
}

impl Options {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// What happens to a volume's data when the volume is removed.
///
/// ```
/// use nodeplug::volume::ReclaimPolicy;
///
/// assert_eq!("Retain".parse(), Ok(ReclaimPolicy::Retain));
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReclaimPolicy {
    /// The driver deletes the data.
    #[default]
    Delete,
    /// The data and the record are kept, and the volume becomes
    /// [retained](super::State::Retained).
    Retain,
}

impl FromStr for ReclaimPolicy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "delete" => Ok(Self::Delete),
            "retain" => Ok(Self::Retain),
            _ => Err("expected Delete or Retain"),
        }
    }
}

/// The owner and the mode that the host gives to a volume's top directory each time it mounts the
/// volume. A field that is `None` is left as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ownership {
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) mode: Option<u32>,
}

/// The snapshot or the volume whose data a new volume starts with, by its name on this host. See
/// [`Definition::copy_of`](super::Definition::copy_of).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum DataSource {
    /// The new volume is restored from this snapshot.
    Snapshot(String),
    /// The new volume is a clone of this volume.
    Volume(String),
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshot(name) => write!(f, "the snapshot {name}"),
            Self::Volume(name) => write!(f, "the volume {name}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ResolvedSource {
    pub(crate) name: DataSource,
    /// The driver's ID for the snapshot or the volume.
    pub(crate) handle: String,
}
