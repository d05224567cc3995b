//! The JSON format of a pod's record, version 3. A change to a released format requires a new version.
//! [`old_record`] reads the earlier versions.
//!
//! A record contains everything that is needed to release the pod without the API server, and it
//! contains no secrets. An unknown key is an error, since rewriting the file would lose it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use nodeplug_util::records::{InvalidRecordError, from_json, parse_version, to_json};
use serde::{Deserialize, Serialize};

use super::old_record;

const VERSION: u64 = 3;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Record<Volume = VolumeEntry> {
    version: u64,
    pub(super) uid: String,
    pub(super) namespace: String,
    pub(super) name: String,
    /// The pod's volumes, keyed by their names in the pod spec. An entry is added before the first
    /// driver call for the volume, and removed after the last.
    pub(super) volumes: BTreeMap<String, Volume>,
    /// Whether an unmount of the pod's volumes has been requested and has not finished.
    pub(super) unmounting: bool,
    /// The entries that still have to be removed from the Node's `volumesInUse`.
    pub(super) no_longer_in_use: BTreeSet<String>,
    /// The ResourceClaims that may have been prepared, keyed by the name of the DRA driver.
    pub(super) claims: BTreeMap<String, BTreeSet<ClaimRecord>>,
    /// The result of preparing all of those claims, until their release begins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) prepared: Option<Prepared>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Prepared {
    /// A reboot undoes what the drivers have prepared, such as their CDI files.
    pub(super) boot_id: String,
    pub(super) claims: Vec<PreparedClaim>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct PreparedClaim {
    /// The claim's name in the pod's `spec.resourceClaims`. It is `None` for the claim that provides
    /// the pod's extended resources.
    pub(super) pod_claim_name: Option<String>,
    /// The name of the ResourceClaim.
    pub(super) name: String,
    pub(super) devices: Vec<PreparedDevice>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct PreparedDevice {
    pub(super) driver: String,
    pub(super) pool: String,
    pub(super) name: String,
    pub(super) share_id: Option<String>,
    pub(super) request_names: Vec<String>,
    pub(super) cdi_device_ids: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct VolumeEntry {
    pub(super) plugin: Plugin,
    /// The volume's name in the Node's `volumesInUse`, if the volume requires attachment.
    pub(super) in_use_as: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Plugin {
    Csi(CsiReference),
    Flex(FlexMount),
}

/// Identifies a mount in the volume manager. The state of the mount is stored in the manager's own
/// record of the volume.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct CsiReference {
    /// The volume's name in the volume manager.
    pub(super) volume: String,
    /// The name of the PersistentVolume, or of the pod's volume if there is no PersistentVolume.
    /// The mount's paths, and its owner name in the volume manager, are derived from this name.
    pub(super) name: String,
    /// Whether the mount has to be requested again, even if the volume manager's record says that
    /// the mount is ready. A new mount that requires republishing has this flag until its
    /// republishing has started. The flag is also set for a mount that was not ready in an earlier
    /// version of the pod's record, and when republishing stops because the volume is found to be
    /// unmounted. The next successful mount clears the flag.
    pub(super) unfinished: bool,
    /// Whether the pod's background task republishes the volume, which means that it repeats
    /// `NodePublishVolume` periodically. The task does not do so while the pod is being unmounted.
    pub(super) republish: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct FlexMount {
    pub(super) driver: String,
    pub(super) path: PathBuf,
    /// The global mount point of the device, which all pods share. It is set only if the driver
    /// supports attach.
    pub(super) device_dir: Option<PathBuf>,
    /// Whether the driver has mounted the volume, and the pod's `fsGroup` has been applied to it.
    pub(super) ready: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ClaimRecord {
    pub(super) name: String,
    pub(super) uid: String,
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
            prepared: None,
        }
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, InvalidRecordError> {
        match parse_version(bytes)? {
            1 | 2 => from_json(bytes, VERSION).map(Self::from_old),
            _ => from_json(bytes, VERSION),
        }
    }

    fn from_old(old: Record<old_record::Volume>) -> Self {
        let volumes = old.volumes.into_iter();
        Self {
            version: VERSION,
            uid: old.uid,
            namespace: old.namespace,
            name: old.name,
            volumes: volumes
                .map(|(name, volume)| (name, volume.into()))
                .collect(),
            unmounting: old.unmounting,
            no_longer_in_use: old.no_longer_in_use,
            claims: old.claims,
            prepared: None,
        }
    }

    pub(super) fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        to_json(self)
    }

    /// Returns whether the pod may still have a mounted volume or a prepared ResourceClaim.
    pub(super) fn has_volumes_or_claims(&self) -> bool {
        !self.volumes.is_empty() || !self.claims.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_volumes_or_claims() && self.no_longer_in_use.is_empty()
    }

    /// Returns the names that this pod needs in the Node's `volumesInUse`.
    pub(super) fn volumes_in_use(&self) -> impl Iterator<Item = &String> {
        let volumes = self.volumes.values();
        volumes.filter_map(|volume| volume.in_use_as.as_ref())
    }
}

impl Plugin {
    /// Returns the name of the PersistentVolume, or of the pod's volume if there is none.
    pub(super) fn dir_name(&self) -> String {
        match self {
            Self::Csi(reference) => reference.name.clone(),
            Self::Flex(mount) => mount
                .path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
        }
    }
}

impl VolumeEntry {
    /// Returns whether both entries describe the same mount, so that undoing one undoes the other.
    pub(super) fn is_same_mount(&self, other: &Self) -> bool {
        match (&self.plugin, &other.plugin) {
            (Plugin::Csi(ours), Plugin::Csi(theirs)) => {
                ours.volume == theirs.volume && ours.name == theirs.name
            }
            (Plugin::Flex(ours), Plugin::Flex(theirs)) => {
                ours.path == theirs.path && ours.device_dir == theirs.device_dir
            }
            _ => false,
        }
    }

    pub(super) fn needs_republishing(&self) -> bool {
        matches!(&self.plugin, Plugin::Csi(reference) if reference.republish)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must be able to read these files without losing data. Never edit them.
    const VERSION_1: &str = include_str!("../../tests/fixtures/pod-record-v1.json");
    const VERSION_2: &str = include_str!("../../tests/fixtures/pod-record-v2.json");
    const VERSION_3: &str = include_str!("../../tests/fixtures/pod-record-v3.json");

    fn migrate(json: &str) -> String {
        let record = Record::parse(json.as_bytes()).unwrap();
        String::from_utf8(record.to_json().unwrap()).unwrap()
    }

    #[test]
    fn version_1_is_read_with_no_fs_group_pending() {
        let expected = VERSION_3.replace(r#"unfinished": true"#, r#"unfinished": false"#);

        assert_eq!(migrate(VERSION_1), expected);
    }

    #[test]
    fn version_2_is_migrated_without_loss() {
        assert_eq!(migrate(VERSION_2), VERSION_3);
    }

    #[test]
    fn a_migration_does_not_turn_on_republishing() {
        let without_republish = VERSION_1.replace(r#""republish": true"#, r#""republish": false"#);

        assert!(migrate(&without_republish).contains(r#""republish": false"#));
    }

    #[test]
    fn version_3_round_trips_unchanged() {
        let record = Record::parse(VERSION_3.as_bytes()).unwrap();

        assert_eq!(record.volumes_in_use().count(), 2);
        assert_eq!(record.to_json().unwrap(), VERSION_3.as_bytes());
    }

    #[test]
    fn version_3_with_prepared_claims_round_trips_unchanged() {
        let file = include_str!("../../tests/fixtures/pod-record-v3-prepared.json");

        assert_eq!(migrate(file), file);
    }

    #[test]
    fn a_newer_version_or_an_unknown_key_is_rejected() {
        let parse = |replacement| {
            Record::parse(VERSION_2.replace(r#""version": 2"#, replacement).as_bytes())
        };

        let newer = parse(r#""version": 4"#);
        assert!(matches!(
            newer,
            Err(InvalidRecordError::Version { found: 4, .. })
        ));
        let unknown = parse(r#""version": 2, "more": 1"#);
        assert!(matches!(
            unknown,
            Err(InvalidRecordError::Syntax { line: 2, .. })
        ));
    }
}
