//! The public view of a snapshot's state.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::record::{Phase, Snapshot};
use super::store::Entry;
use crate::csi;
use crate::runtime::Revision;
use crate::volume::template::Template;

/// The state of one snapshot at one moment. It contains no secrets.
///
/// The handles come from the driver, so escape them before printing them. The serialised form may
/// gain keys.
///
/// ```
/// fn show(snapshot: &nodeplug::volume::SnapshotStatus) {
///     println!("{} is {}", snapshot.name(), snapshot.state());
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStatus {
    name: String,
    driver: String,
    handle: Option<String>,
    volume: Option<String>,
    volume_handle: Option<String>,
    class: Option<String>,
    #[serde(skip)]
    has_volume_parameters: bool,
    state: SnapshotState,
    error: Option<String>,
    size: Option<u64>,
    created_at: Option<String>,
}

/// The state of a snapshot. See [`SnapshotStatus`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SnapshotState {
    /// The driver has not taken the snapshot yet, or is still processing it.
    Creating,
    /// The snapshot can be restored.
    Ready,
    /// The driver returned a final error. Creating the snapshot again repeats the call.
    Failed,
    /// The snapshot is being deleted.
    Removing,
}

impl fmt::Display for SnapshotState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Creating => "creating",
            Self::Ready => "ready",
            Self::Failed => "failed",
            Self::Removing => "removing",
        })
    }
}

impl SnapshotStatus {
    pub(super) fn new(entry: &Entry) -> Self {
        let snapshot = entry.snapshot.clone();
        let source = snapshot.created_as.map(|it| (it.volume, it.volume_handle));
        let (volume, volume_handle) = source.unzip();
        Self {
            state: match snapshot.phase {
                _ if snapshot.removing || snapshot.is_removed => SnapshotState::Removing,
                Phase::Creating => SnapshotState::Creating,
                Phase::Ready => SnapshotState::Ready,
                Phase::Failed => SnapshotState::Failed,
            },
            name: snapshot.name,
            driver: snapshot.driver,
            handle: snapshot.handle,
            volume,
            volume_handle,
            has_volume_parameters: !snapshot.template.parameters.is_empty(),
            class: snapshot.template.options.class,
            error: entry.error.as_ref().map(ToString::to_string),
            size: snapshot.size,
            created_at: snapshot.created_at,
        }
    }

    /// Returns whether the snapshot's volume was created with parameters, which a restored volume
    /// inherits. The parameters of an imported volume are not known.
    pub fn has_volume_parameters(&self) -> bool {
        self.has_volume_parameters
    }

    /// Describes a snapshot that the host has no record of. Its name is empty.
    pub(super) fn unknown(driver: &str, reply: csi::Snapshot) -> Self {
        let volume_handle = Some(reply.volume_handle.clone());
        let mut snapshot = Snapshot::new(String::new(), driver.to_owned(), Template::default());
        snapshot.apply_reply(reply);
        Self {
            volume_handle,
            ..Self::new(&Entry::new(snapshot, Revision::Missing))
        }
    }

    /// Returns the snapshot's name on this host.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the name of the snapshot's driver.
    pub fn driver(&self) -> &str {
        &self.driver
    }

    /// Returns the driver's ID for the snapshot, once the driver has taken it.
    pub fn handle(&self) -> Option<&str> {
        self.handle.as_deref()
    }

    /// Returns the name of the volume that the snapshot was taken of. That volume may no longer
    /// exist. The name is unknown for an imported snapshot.
    pub fn volume(&self) -> Option<&str> {
        self.volume.as_deref()
    }

    /// Returns the driver's ID for the volume that the snapshot was taken of, if it is known.
    pub fn volume_handle(&self) -> Option<&str> {
        self.volume_handle.as_deref()
    }

    /// Returns the class of the volume that the snapshot was taken of, if it had one.
    pub fn class(&self) -> Option<&str> {
        self.class.as_deref()
    }

    /// Returns the snapshot's state.
    pub fn state(&self) -> SnapshotState {
        self.state
    }

    /// Returns the error of the last step, if that step failed. The text is safe to print.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Returns the smallest size in bytes that a restored volume may have, if the driver has
    /// reported it.
    pub fn size(&self) -> Option<u64> {
        self.size
    }

    /// Returns when the snapshot was taken, in RFC 3339 format.
    pub fn created_at(&self) -> Option<&str> {
        self.created_at.as_deref()
    }
}
