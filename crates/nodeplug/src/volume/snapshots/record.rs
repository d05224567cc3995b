//! The state of a snapshot, which is also the JSON format of its record. Any change to these types
//! requires a new version.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::SystemTime;

use nodeplug_util::records::{FileKind, Format, InvalidRecordError, from_json, to_json};
use nodeplug_wire::names::check_driver_name;
use serde::{Deserialize, Serialize};

use crate::csi;
use crate::volume::layout;
use crate::volume::options::ReclaimPolicy;
use crate::volume::secrets::SecretRef;
use crate::volume::template::Template;

const VERSION: u64 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Snapshot {
    version: u64,
    pub(super) name: String,
    pub(super) driver: String,
    /// `None` for an imported snapshot, which the host never deletes.
    pub(super) created_as: Option<Creation>,
    pub(super) template: Template,
    /// `None` until `CreateSnapshot` has succeeded.
    pub(super) handle: Option<String>,
    pub(super) size: Option<u64>,
    /// In RFC 3339 format.
    pub(super) created_at: Option<String>,
    pub(super) phase: Phase,
    pub(super) removing: bool,
    /// Whether only the record is left to delete.
    #[serde(skip)]
    pub(super) is_removed: bool,
}

/// The arguments of `CreateSnapshot`, and the name of the volume.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Creation {
    pub(super) name: String,
    pub(super) volume: String,
    pub(super) volume_handle: String,
    pub(super) parameters: BTreeMap<String, String>,
    pub(super) secret: Option<SecretRef>,
    pub(super) deletion_policy: ReclaimPolicy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Phase {
    /// `CreateSnapshot` has to be repeated.
    Creating,
    Ready,
    /// The driver returned a final error. The call is repeated only on request.
    Failed,
}

impl Snapshot {
    pub(super) fn new(name: String, driver: String, template: Template) -> Self {
        Self {
            version: VERSION,
            name,
            driver,
            created_as: None,
            template,
            handle: None,
            size: None,
            created_at: None,
            phase: Phase::Creating,
            removing: false,
            is_removed: false,
        }
    }

    pub(super) fn apply_reply(&mut self, reply: csi::Snapshot) {
        let format = |time: SystemTime| humantime::format_rfc3339_seconds(time).to_string();
        self.handle = Some(reply.handle);
        self.size = reply.size;
        self.created_at = reply.taken_at.map(format).or(self.created_at.take());
        if reply.is_ready {
            self.phase = Phase::Ready;
        }
    }

    pub(super) fn has_work_left(&self) -> bool {
        self.removing || self.is_removed || self.phase == Phase::Creating
    }
}

/// Omits the parameters, because they may contain secrets.
impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(super) struct SnapshotFormat;

impl Format for SnapshotFormat {
    type Record = Snapshot;

    const SUBJECT: &'static str = "snapshot";
    const FILE_KIND: FileKind = FileKind {
        max_bytes: 16 << 20,
        removal_condition: "you no longer need its snapshot",
        effect_while_unusable: "that snapshot is left untouched",
    };

    fn is_valid_name(name: &str) -> bool {
        layout::is_valid_name(name)
    }

    fn name(snapshot: &Snapshot) -> &str {
        &snapshot.name
    }

    fn parse(&self, bytes: &[u8]) -> Result<Snapshot, Box<dyn Error>> {
        let snapshot: Snapshot = from_json(bytes, VERSION)?;
        let needs_handle = snapshot.phase == Phase::Ready || snapshot.created_as.is_none();
        let defect = if check_driver_name(&snapshot.driver).is_err() {
            "its driver's name is not valid"
        } else if snapshot
            .handle
            .as_ref()
            .map_or(needs_handle, String::is_empty)
        {
            "it has no handle"
        } else if snapshot.created_as.is_none() && snapshot.has_work_left() {
            "it would create or delete a snapshot that is imported"
        } else {
            return Ok(snapshot);
        };
        Err(InvalidRecordError::content(defect).into())
    }

    fn to_json(&self, snapshot: &Snapshot) -> serde_json::Result<Vec<u8>> {
        to_json(snapshot)
    }

    fn is_obsolete(snapshot: &Snapshot) -> bool {
        snapshot.is_removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must be able to read this fixture without losing a field. Never edit the
    /// file.
    const VERSION_1: &str = include_str!("../../../tests/fixtures/snapshot-record-v1.json");

    #[test]
    fn version_1_round_trips_unchanged() {
        let snapshot = SnapshotFormat.parse(VERSION_1.as_bytes()).unwrap();

        assert_eq!(snapshot.phase, Phase::Ready);
        assert_eq!(
            SnapshotFormat.to_json(&snapshot).unwrap(),
            VERSION_1.as_bytes()
        );
    }

    #[test]
    fn a_ready_snapshot_without_a_handle_is_refused() {
        let edited = VERSION_1.replace(r#""snap-0123""#, "null");

        let error = SnapshotFormat.parse(edited.as_bytes()).unwrap_err();

        assert!(error.to_string().contains("it has no handle"));
    }
}
