//! The JSON format of a volume's record. Any change to these types requires a new version.
//!
//! Version 2 adds `creator`, `createdAs.refused`, and a mount's `resolvedTarget` and `identity`.
//! Version 1 is read as if each of them were null. Version 3 adds `createdAt`, `options`, `retained`,
//! `uncheckedIdentities`, `teardownIdentity` and a mount's `setupPending`. In a record of an earlier
//! version, these default to empty, null or false.
//!
//! These types duplicate the fields of the state machine's [`Volume`], so that `Volume` can change
//! without changing the file format. An unknown key is an error, because rewriting the file would
//! lose it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use nodeplug_util::records::{InvalidRecordError, from_json, to_json};
use serde::{Deserialize, Serialize};

use super::machine::{
    AttachmentState, ExpansionService, ExpansionState, Mount, MountKind, Origin, Phase, Progress,
    StagingState, UnsavedChanges, Volume,
};
use super::options::Options;
use crate::csi::{self, AccessMode};

/// The version that is written. All earlier versions can be read.
const VERSION: u64 = 3;

type Map = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Record {
    version: u64,
    name: String,
    driver: String,
    /// The kernel's boot ID at the time that the record was written.
    boot_id: String,
    creator: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    created_at: Option<String>,
    #[serde(default, skip_serializing_if = "Options::is_default")]
    options: Options,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    retained: bool,
    /// `None` for an imported volume and for a node-only volume.
    created_as: Option<CreationRecord>,
    /// Whether the volume is node-only ([`Origin::NodeOnly`]).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    for_pods: bool,
    /// `None` until `CreateVolume` has succeeded.
    handle: Option<String>,
    attributes: Map,
    capacity: Option<u64>,
    access: AccessRecord,
    secrets_file: Option<PathBuf>,
    attachment: Option<AttachmentRecord>,
    staging: Option<StagingRecord>,
    mounts: BTreeMap<String, MountRecord>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    unchecked_identities: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    teardown_identity: Option<String>,
    expansion: Option<ExpansionRecord>,
    expanded_to: Option<u64>,
    removing: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct CreationRecord {
    name: String,
    size: Option<u64>,
    parameters: Map,
    #[serde(default)]
    refused: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AccessRecord {
    block: bool,
    fs_type: String,
    mount_flags: Vec<String>,
    mount_group: Option<i64>,
    mode: AccessMode,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AttachmentRecord {
    done: bool,
    node_id: String,
    context: Map,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct StagingRecord {
    done: bool,
    path: PathBuf,
    mount_point: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct MountRecord {
    phase: PhaseRecord,
    target: PathBuf,
    resolved_target: Option<PathBuf>,
    read_only: bool,
    was_published: bool,
    #[serde(rename = "form")]
    kind: KindRecord,
    identity: Option<String>,
    users: Option<BTreeMap<String, u32>>,
    #[serde(default)]
    setup_pending: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum PhaseRecord {
    Publishing,
    Published,
    Lost,
    Unpublishing,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum KindRecord {
    Unseen,
    MountPoint,
    Files,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ExpansionRecord {
    size: u64,
    on_node: bool,
    earlier_size: Option<u64>,
}

pub(super) fn encode(volume: &Volume, boot_id: &str) -> serde_json::Result<Vec<u8>> {
    to_json(&Record::from_volume(volume.clone(), boot_id))
}

/// Parses a record. If it is from an earlier boot, the effects of the reboot are applied to the
/// volume.
pub(super) fn decode(bytes: &[u8], boot_id: &str) -> Result<Volume, InvalidRecordError> {
    let record: Record = from_json(bytes, VERSION)?;
    record.validate().map_err(InvalidRecordError::content)?;

    let has_rebooted = record.boot_id != boot_id;
    let mut volume = record.into_volume();
    if has_rebooted {
        volume.on_reboot();
    }
    Ok(volume)
}

fn progress_from_done(is_done: bool) -> Progress {
    if is_done {
        Progress::Done
    } else {
        Progress::Uncertain
    }
}

impl Record {
    fn from_volume(volume: Volume, boot_id: &str) -> Self {
        let for_pods = volume.is_node_only();
        let created_as = match volume.origin {
            Origin::Created {
                request_name,
                size,
                parameters,
            } => Some(CreationRecord {
                name: request_name,
                size,
                parameters,
                refused: volume.creation == Progress::Refused,
            }),
            Origin::Imported | Origin::NodeOnly => None,
        };
        let access = volume.csi.access;
        let mounts = volume.mounts.into_iter();

        Self {
            version: VERSION,
            name: volume.name,
            driver: volume.driver,
            boot_id: boot_id.to_owned(),
            creator: volume.creator,
            created_at: volume.created_at,
            options: volume.options,
            retained: volume.is_retained,
            created_as,
            for_pods,
            handle: Some(volume.csi.handle).filter(|handle| !handle.is_empty()),
            attributes: volume.csi.attributes,
            capacity: volume.csi.capacity,
            access: AccessRecord {
                block: access.is_block,
                fs_type: access.fs_type,
                mount_flags: access.mount_flags,
                mount_group: access.mount_group,
                mode: access.mode,
            },
            secrets_file: volume.secrets_file,
            attachment: volume.attachment.map(|step| AttachmentRecord {
                done: step.progress == Progress::Done,
                node_id: step.attachment.node_id,
                context: step.attachment.context,
            }),
            staging: volume.staging.map(|step| StagingRecord {
                done: step.progress == Progress::Done,
                path: step.path,
                mount_point: step.is_mount_point,
            }),
            mounts: mounts
                .map(|(owner, mount)| (owner, MountRecord::from_mount(mount)))
                .collect(),
            unchecked_identities: volume.unchecked_identities,
            teardown_identity: volume.teardown_identity,
            expansion: volume.expansion.map(|step| ExpansionRecord {
                size: step.size,
                on_node: step.side == ExpansionService::Node,
                earlier_size: step.earlier_size,
            }),
            expanded_to: volume.expanded_to,
            removing: volume.removal.is_some(),
        }
    }

    /// Rejects a record that a host would never write and that would cause a harmful CSI call, such
    /// as deleting a mounted volume.
    fn validate(&self) -> Result<(), &'static str> {
        let is_on_node =
            self.attachment.is_some() || self.staging.is_some() || !self.mounts.is_empty();
        let has_handle = self
            .handle
            .as_ref()
            .is_some_and(|handle| !handle.is_empty());
        if !has_handle && (self.handle.is_some() || self.created_as.is_none() || is_on_node) {
            return Err("it has no handle");
        }
        if self.removing && (is_on_node || self.created_as.is_none()) {
            return Err("it would delete a volume that is mounted or imported");
        }
        if self.attachment.iter().any(|step| step.node_id.is_empty()) {
            return Err("its attachment has no node ID");
        }

        let targets = self.mounts.values().map(|mount| &mount.target);
        let mut paths = targets.chain(self.staging.iter().map(|step| &step.path));
        if paths.any(|path| !path.is_absolute()) {
            return Err("one of its paths is not absolute");
        }
        Ok(())
    }

    fn into_volume(self) -> Volume {
        let creation = match &self.created_as {
            Some(creation) if creation.refused && self.handle.is_none() => Progress::Refused,
            _ => progress_from_done(self.handle.is_some()),
        };
        let origin = match self.created_as {
            Some(creation) => Origin::Created {
                request_name: creation.name,
                size: creation.size,
                parameters: creation.parameters,
            },
            None if self.for_pods => Origin::NodeOnly,
            None => Origin::Imported,
        };
        let access = csi::Access {
            is_block: self.access.block,
            fs_type: self.access.fs_type,
            mount_flags: self.access.mount_flags,
            mount_group: self.access.mount_group,
            mode: self.access.mode,
        };
        let mounts = self.mounts.into_iter();

        Volume {
            name: self.name,
            driver: self.driver,
            origin,
            creation,
            csi: csi::Volume {
                handle: self.handle.unwrap_or_default(),
                attributes: self.attributes,
                access,
                capacity: self.capacity,
            },
            secrets_file: self.secrets_file,
            creator: self.creator,
            options: self.options,
            created_at: self.created_at,
            is_retained: self.retained,
            lacks_source_data: false,
            attachment: self.attachment.map(|step| AttachmentState {
                progress: progress_from_done(step.done),
                attachment: csi::Attachment::new(step.node_id, step.context),
            }),
            staging: self.staging.map(|step| StagingState {
                progress: progress_from_done(step.done),
                path: step.path,
                is_mount_point: step.mount_point,
            }),
            mounts: mounts
                .map(|(owner, mount)| (owner, mount.into_mount()))
                .collect(),
            unchecked_identities: self.unchecked_identities,
            teardown_identity: self.teardown_identity,
            expansion: self.expansion.map(|step| ExpansionState {
                size: step.size,
                side: if step.on_node {
                    ExpansionService::Node
                } else {
                    ExpansionService::Controller
                },
                progress: Progress::Uncertain,
                earlier_size: step.earlier_size,
            }),
            expanded_to: self.expanded_to,
            removal: self.removing.then_some(Progress::Uncertain),
            reset: None,
            unsaved: UnsavedChanges::Nothing,
            is_save_deferred: false,
        }
    }
}

impl MountRecord {
    fn from_mount(mount: Mount) -> Self {
        Self {
            phase: match mount.phase {
                Phase::Publishing { .. } => PhaseRecord::Publishing,
                Phase::Published => PhaseRecord::Published,
                Phase::Lost { .. } => PhaseRecord::Lost,
                Phase::Unpublishing => PhaseRecord::Unpublishing,
            },
            resolved_target: Some(mount.resolved_target).filter(|path| *path != mount.target),
            target: mount.target,
            identity: mount.identity,
            read_only: mount.is_read_only,
            was_published: mount.was_published,
            kind: match mount.kind {
                MountKind::NotVisible => KindRecord::Unseen,
                MountKind::MountPoint => KindRecord::MountPoint,
                MountKind::Files => KindRecord::Files,
            },
            users: mount.users,
            setup_pending: mount.is_setup_pending,
        }
    }

    fn into_mount(self) -> Mount {
        Mount {
            phase: match self.phase {
                PhaseRecord::Publishing => Phase::Publishing {
                    may_be_published: true,
                    is_retry: true,
                },
                PhaseRecord::Published => Phase::Published,
                PhaseRecord::Lost => Phase::Lost { is_cleared: false },
                PhaseRecord::Unpublishing => Phase::Unpublishing,
            },
            resolved_target: self.resolved_target.unwrap_or_else(|| self.target.clone()),
            target: self.target,
            identity: self.identity,
            was_refused: false,
            is_read_only: self.read_only,
            was_published: self.was_published,
            kind: match self.kind {
                KindRecord::Unseen => MountKind::NotVisible,
                KindRecord::MountPoint => MountKind::MountPoint,
                KindRecord::Files => MountKind::Files,
            },
            users: self.users,
            is_setup_pending: self.setup_pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// Every later release must be able to read these fixtures without losing a field. Never edit
    /// the files.
    const VERSION_3: &str = include_str!("../../tests/fixtures/volume-record-v3.json");
    const VERSION_2: &str = include_str!("../../tests/fixtures/volume-record-v2.json");
    const VERSION_1: &str = include_str!("../../tests/fixtures/volume-record-v1.json");
    const BOOT_ID: &str = "5f1d7c1e-0b52-4a8e-9d0c-3a6f4e2b7c90";

    fn decode_edited_v1(from: &str, to: &str) -> Result<Volume, InvalidRecordError> {
        assert!(VERSION_1.contains(from));
        decode(VERSION_1.replace(from, to).as_bytes(), BOOT_ID)
    }

    fn remove_and_assert(object: &mut Value, key: &str, expected: Value) {
        assert_eq!(object.as_object_mut().unwrap().remove(key), Some(expected));
    }

    /// Reads an older record and writes it again. Checks that the field that version 3 adds is
    /// false, and returns the result without it.
    fn migrate_and_strip_to_version_2(json: &str) -> Value {
        let written = encode(&decode(json.as_bytes(), BOOT_ID).unwrap(), BOOT_ID).unwrap();
        let mut record: Value = serde_json::from_slice(&written).unwrap();

        assert_eq!(std::mem::replace(&mut record["version"], 2.into()), 3);
        for mount in record["mounts"].as_object_mut().unwrap().values_mut() {
            remove_and_assert(mount, "setupPending", false.into());
        }
        record
    }

    /// Like `migrate_and_strip_to_version_2`, but also checks and removes the fields that version 2
    /// adds.
    fn migrate_and_strip_to_version_1(json: &str) -> Value {
        let mut record = migrate_and_strip_to_version_2(json);
        record["version"] = 1.into();
        remove_and_assert(&mut record, "creator", Value::Null);
        if !record["createdAs"].is_null() {
            remove_and_assert(&mut record["createdAs"], "refused", false.into());
        }
        for mount in record["mounts"].as_object_mut().unwrap().values_mut() {
            remove_and_assert(mount, "resolvedTarget", Value::Null);
            remove_and_assert(mount, "identity", Value::Null);
        }
        record
    }

    #[test]
    fn version_1_is_migrated_without_loss() {
        let for_pods = include_str!("../../tests/fixtures/volume-record-v1-for-pods.json");

        for json in [VERSION_1, for_pods] {
            let original: Value = serde_json::from_str(json).unwrap();
            assert_eq!(migrate_and_strip_to_version_1(json), original);
        }
    }

    #[test]
    fn version_2_is_migrated_without_loss() {
        let volume = decode(VERSION_2.as_bytes(), BOOT_ID).unwrap();

        assert_eq!(volume.csi.handle, "vol-0123");
        assert_eq!(volume.creator.as_deref(), Some("container-engines"));
        assert_eq!(volume.any_published_owner(), Some("container-engines"));
        assert_eq!(
            volume.mounts["web"].resolved_target,
            PathBuf::from("/data/srv/web")
        );
        let original: Value = serde_json::from_str(VERSION_2).unwrap();
        assert_eq!(migrate_and_strip_to_version_2(VERSION_2), original);
    }

    #[test]
    fn version_3_round_trips_unchanged() {
        let volume = decode(VERSION_3.as_bytes(), BOOT_ID).unwrap();

        assert!(volume.mounts["backup"].is_setup_pending);
        assert_eq!(encode(&volume, BOOT_ID).unwrap(), VERSION_3.as_bytes());
    }

    #[test]
    fn the_options_of_version_3_round_trip_unchanged() {
        let json = include_str!("../../tests/fixtures/volume-record-v3-retained.json");

        let volume = decode(json.as_bytes(), BOOT_ID).unwrap();

        assert!(volume.is_retained);
        assert_eq!(encode(&volume, BOOT_ID).unwrap(), json.as_bytes());
    }

    #[test]
    fn a_newer_version_or_an_unknown_key_is_refused() {
        let newer = decode_edited_v1(r#""version": 1"#, r#""version": 4"#);
        assert!(matches!(
            newer,
            Err(InvalidRecordError::Version { found: 4, .. })
        ));

        let unknown = decode_edited_v1(r#""version": 1"#, r#""version": 1, "more": 1"#);
        assert!(matches!(
            unknown,
            Err(InvalidRecordError::Syntax { line: 2, .. })
        ));
    }

    #[test]
    fn a_record_that_would_lead_to_a_harmful_call_is_refused() {
        for (from, to) in [
            (r#""node-a""#, r#""""#),
            (r#""removing": false"#, r#""removing": true"#),
            (r#""vol-0123""#, "null"),
            (r#""/srv/web""#, r#""web""#),
        ] {
            assert!(
                matches!(
                    decode_edited_v1(from, to),
                    Err(InvalidRecordError::Content(_))
                ),
                "{to}"
            );
        }
    }
}
