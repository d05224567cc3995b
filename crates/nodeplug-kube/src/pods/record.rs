//! Version 2 of a pod's record, as JSON. Any change to these types is a new version.
//!
//! Version 1 lacks `fsGroupPending`. It is read as if that were false, and written as version 2.
//!
//! It has all that it takes to release the pod with no API server, and no secret. An unknown key is
//! an error, since writing the file again would lose it.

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
    /// By their names in the pod. Each is here from before its first call until after its last.
    pub(super) volumes: BTreeMap<String, VolumeRecord>,
    /// Whether the volumes are to be unmounted.
    pub(super) unmounting: bool,
    /// What is still to be taken out of the Node's `volumesInUse`.
    pub(super) no_longer_in_use: BTreeSet<String>,
    /// The claims that may be prepared, by driver.
    pub(super) claims: BTreeMap<String, BTreeSet<ClaimRecord>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct VolumeRecord {
    pub(super) driver: String,
    pub(super) path: PathBuf,
    pub(super) plugin: Plugin,
    /// Its name in the Node's `volumesInUse`, if it is attached.
    pub(super) in_use_as: Option<String>,
    /// Whether the pod has been given it.
    pub(super) ready: bool,
    /// Whether it is being mounted again after its mount was lost, and the pod's `fsGroup` has not
    /// been applied to the new mount yet.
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
        /// With `owner`, what the volume manager knows the mount by.
        volume: String,
        owner: String,
        block: bool,
        republish: bool,
    },
    Flex {
        /// Where its device is mounted for all pods, if the driver attaches.
        device_dir: Option<PathBuf>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ClaimRecord {
    pub(super) name: String,
    pub(super) uid: String,
}

/// What is wrong with a file. The message follows its path.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Invalid {
    #[error("is of version {0}, and this nodeplug knows only up to {VERSION}. Upgrade nodeplug")]
    Version(u64),
    #[error("is damaged at line {0}. Mend it")]
    Syntax(usize),
}

/// The part that every version has, which is read first.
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

    /// Whether the pod may still have something of a plugin.
    pub(super) fn holds_anything(&self) -> bool {
        !self.volumes.is_empty() || !self.claims.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.holds_anything() && self.no_longer_in_use.is_empty()
    }

    pub(super) fn in_use(&self) -> impl Iterator<Item = &String> {
        let volumes = self.volumes.values();
        volumes.filter_map(|volume| volume.in_use_as.as_ref())
    }
}

impl VolumeRecord {
    /// Whether undoing one would undo the other.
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

    /// Every later release has to read these files whole. Never edit them.
    const VERSION_1: &str = include_str!("../../tests/fixtures/pod-record-v1.json");
    const VERSION_2: &str = include_str!("../../tests/fixtures/pod-record-v2.json");

    #[test]
    fn version_1_is_read_whole_with_no_fs_group_pending() {
        let record = Record::parse(VERSION_1.as_bytes()).unwrap();

        let expected = VERSION_2.replace(r#"Pending": true"#, r#"Pending": false"#);
        assert_eq!(record.to_json().unwrap(), expected.as_bytes());
    }

    #[test]
    fn version_2_is_read_whole_and_written_as_it_was() {
        let record = Record::parse(VERSION_2.as_bytes()).unwrap();

        assert_eq!(record.in_use().count(), 2);
        assert_eq!(record.to_json().unwrap(), VERSION_2.as_bytes());
    }

    #[test]
    fn a_newer_version_or_an_unknown_key_is_refused() {
        let parse = |to| Record::parse(VERSION_2.replace(r#""version": 2"#, to).as_bytes());

        assert_eq!(parse(r#""version": 3"#), Err(Invalid::Version(3)));
        assert_eq!(parse(r#""version": 2, "more": 1"#), Err(Invalid::Syntax(2)));
    }
}
