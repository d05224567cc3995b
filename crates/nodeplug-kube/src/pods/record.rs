//! The JSON format of a pod's record, version 2. Any change to these types requires a new version.
//!
//! Version 1 has no `fsGroupPending` field. It is read as if the field were false, and written back
//! as version 2.
//!
//! A record contains everything that is needed to release the pod without the API server, and it
//! contains no secrets. An unknown key is an error, since rewriting the file would lose it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

const VERSION: u64 = 2;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Record {
    version: u64,
    pub(super) uid: String,
    pub(super) namespace: String,
    pub(super) name: String,
    /// The pod's volumes, keyed by their names in the pod spec. An entry is added before the first
    /// driver call for the volume, and removed after the last.
    pub(super) volumes: BTreeMap<String, VolumeRecord>,
    /// Whether an unmount of the pod's volumes has been requested and has not finished.
    pub(super) unmounting: bool,
    /// The entries that still have to be removed from the Node's `volumesInUse`.
    pub(super) no_longer_in_use: BTreeSet<String>,
    /// The claims that may have been prepared, keyed by driver name.
    pub(super) claims: BTreeMap<String, BTreeSet<ClaimRecord>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct VolumeRecord {
    pub(super) driver: String,
    pub(super) path: PathBuf,
    pub(super) plugin: Plugin,
    /// The volume's name in the Node's `volumesInUse`, if the volume requires attachment.
    pub(super) in_use_as: Option<String>,
    /// Whether the volume has been reported to the caller as mounted.
    pub(super) ready: bool,
    /// Whether the volume is being remounted after its mount was lost, and the pod's `fsGroup` has
    /// not been applied to the new mount yet.
    #[serde(default)]
    pub(super) fs_group_pending: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    rename_all = "camelCase",
    rename_all_fields = "camelCase",
    deny_unknown_fields
)]
pub(super) enum Plugin {
    Csi {
        /// The volume's name in the volume manager. Together with `owner`, it identifies the mount.
        volume: String,
        owner: String,
        block: bool,
        republish: bool,
    },
    Flex {
        /// The global mount point of the device, which all pods share. It is set only if the driver
        /// supports attach.
        device_dir: Option<PathBuf>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ClaimRecord {
    pub(super) name: String,
    pub(super) uid: String,
}

/// The reason why a record file is invalid. The message is displayed after the file's path.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Invalid {
    #[error("has version {0}, but this nodeplug supports only up to {VERSION}. Upgrade nodeplug")]
    Version(u64),
    #[error("is damaged at line {0}. Repair it")]
    Syntax(usize),
}

/// The fields that all versions have in common. They are parsed first.
#[derive(Deserialize)]
struct Header {
    version: u64,
}

impl Record {
    pub(super) fn new(uid: &str, namespace: &str, name: &str) -> Self {
        Self {
            version: VERSION,
            uid: uid.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            volumes: BTreeMap::new(),
            unmounting: false,
            no_longer_in_use: BTreeSet::new(),
            claims: BTreeMap::new(),
        }
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let syntax = |error: serde_json::Error| Invalid::Syntax(error.line());
        match serde_json::from_slice(bytes).map_err(syntax)? {
            Header {
                version: 1..=VERSION,
            } => Ok(Self {
                version: VERSION,
                ..serde_json::from_slice(bytes).map_err(syntax)?
            }),
            Header { version } => Err(Invalid::Version(version)),
        }
    }

    pub(super) fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec_pretty(self)?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    /// Returns whether the pod may still have a mounted volume or a prepared claim.
    pub(super) fn has_volumes_or_claims(&self) -> bool {
        !self.volumes.is_empty() || !self.claims.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_volumes_or_claims() && self.no_longer_in_use.is_empty()
    }

    pub(super) fn in_use(&self) -> impl Iterator<Item = &String> {
        let volumes = self.volumes.values();
        volumes.filter_map(|volume| volume.in_use_as.as_ref())
    }
}

impl VolumeRecord {
    /// Returns whether both records describe the same mount, so that undoing one undoes the other.
    pub(super) fn is_same_mount(&self, other: &Self) -> bool {
        let is_same_volume = match (&self.plugin, &other.plugin) {
            (Plugin::Csi { volume: ours, .. }, Plugin::Csi { volume: theirs, .. }) => {
                ours == theirs
            }
            (ours, theirs) => ours == theirs,
        };
        is_same_volume && self.path == other.path
    }

    pub(super) fn needs_republishing(&self) -> bool {
        self.ready
            && matches!(
                self.plugin,
                Plugin::Csi {
                    republish: true,
                    ..
                }
            )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must be able to read these files without losing data. Never edit them.
    const VERSION_1: &str = include_str!("../../tests/fixtures/pod-record-v1.json");
    const VERSION_2: &str = include_str!("../../tests/fixtures/pod-record-v2.json");

    #[test]
    fn version_1_is_read_with_fs_group_pending_false() {
        let record = Record::parse(VERSION_1.as_bytes()).unwrap();

        let expected = VERSION_2.replace(r#"Pending": true"#, r#"Pending": false"#);
        assert_eq!(record.to_json().unwrap(), expected.as_bytes());
    }

    #[test]
    fn version_2_round_trips_unchanged() {
        let record = Record::parse(VERSION_2.as_bytes()).unwrap();

        assert_eq!(record.in_use().count(), 2);
        assert_eq!(record.to_json().unwrap(), VERSION_2.as_bytes());
    }

    #[test]
    fn a_newer_version_or_an_unknown_key_is_rejected() {
        let parse = |to| Record::parse(VERSION_2.replace(r#""version": 2"#, to).as_bytes());

        assert_eq!(parse(r#""version": 3"#), Err(Invalid::Version(3)));
        assert_eq!(parse(r#""version": 2, "more": 1"#), Err(Invalid::Syntax(2)));
    }
}
