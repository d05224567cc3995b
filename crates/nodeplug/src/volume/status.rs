//! The public view of a volume's state.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::health::Health;
use super::machine::{Mount, MountKind, Origin, Phase, Progress, Volume};
use super::options::ReclaimPolicy;
use super::table::Faults;

/// A snapshot of one volume's state. It contains no secrets, mount flags or attributes.
///
/// The handle comes from the driver, so escape it before printing it. The serialised form may gain
/// keys.
///
/// ```
/// fn show(volume: &nodeplug::volume::Status) {
///     println!("{} is {}", volume.name(), volume.state());
///     for mount in volume.mounts() {
///         println!("  mounted for {:?} at {:?}", mount.owner(), mount.path());
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    name: String,
    driver: String,
    handle: Option<String>,
    state: State,
    error: Option<String>,
    call: Option<String>,
    capacity: Option<u64>,
    creator: Option<String>,
    class: Option<String>,
    reclaim_policy: ReclaimPolicy,
    created_at: Option<String>,
    imported: bool,
    for_pods: bool,
    block: bool,
    mounts: Vec<MountStatus>,
}

/// One owner's mount. See [`Status`] for an example.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MountStatus {
    owner: String,
    path: PathBuf,
    state: State,
    read_only: bool,
    warning: Option<String>,
}

/// The state of a volume, or of one of its mounts. See [`Status`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// The driver has not returned the volume's handle yet.
    Creating,
    /// The driver refused to create the volume. Adding the volume again repeats `CreateVolume` with
    /// the same name.
    Failed,
    /// The volume exists, and is not attached or mounted on this node.
    Ready,
    /// The volume is being attached, staged or published.
    Mounting,
    /// The volume is published.
    Mounted,
    /// The volume was published, but its mount is missing or dead, for example after a reboot or a
    /// disk failure. Mounting the volume again repairs it.
    Lost,
    /// The volume is being unpublished, unstaged or detached.
    Unmounting,
    /// The volume is being deleted.
    Removing,
    /// The volume has been removed, but its data is kept because its reclaim policy is `Retain`.
    /// Adding or mounting the volume again brings it back into use.
    Retained,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Creating => "creating",
            Self::Failed => "failed",
            Self::Ready => "ready",
            Self::Mounting => "mounting",
            Self::Mounted => "mounted",
            Self::Lost => "lost",
            Self::Unmounting => "unmounting",
            Self::Removing => "removing",
            Self::Retained => "retained",
        })
    }
}

impl Status {
    pub(super) fn new(
        volume: &Volume,
        error: Option<String>,
        call: Option<&str>,
        faults: &Faults,
    ) -> Self {
        let mounts = volume.mounts.iter();
        let mounts = Vec::from_iter(
            mounts.map(|(owner, mount)| MountStatus::new(owner, mount, faults.get(owner).copied())),
        );
        let is_created = volume.creation == Progress::Done;
        Self {
            name: volume.name.clone(),
            driver: volume.driver.clone(),
            handle: is_created.then(|| volume.csi.handle.clone()),
            state: derive_state(volume, &mounts),
            error,
            call: call.map(String::from),
            capacity: volume.csi.capacity,
            creator: volume.creator.clone(),
            class: volume.options.class.clone(),
            reclaim_policy: match volume.origin {
                Origin::Created { .. } => volume.options.reclaim_policy,
                Origin::Imported | Origin::NodeOnly => ReclaimPolicy::Retain,
            },
            created_at: volume.created_at.clone(),
            imported: !matches!(volume.origin, Origin::Created { .. }),
            for_pods: volume.is_node_only(),
            block: volume.csi.access.is_block,
            mounts,
        }
    }

    /// Returns the volume's name on this host.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the name of the volume's driver.
    pub fn driver(&self) -> &str {
        &self.driver
    }

    /// Returns the driver's ID for the volume, once the volume has been created.
    pub fn handle(&self) -> Option<&str> {
        self.handle.as_deref()
    }

    /// Returns the volume's state. With several mounts, this is the state of the mount that most
    /// needs attention.
    pub fn state(&self) -> State {
        self.state
    }

    /// Returns the error of the last step that failed, such as a call to the driver. The error is
    /// cleared when a step succeeds. The text is safe to print.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Returns the name of the CSI call that is in flight, such as `NodeStageVolume`.
    pub fn call(&self) -> Option<&str> {
        self.call.as_deref()
    }

    /// Returns the volume's size in bytes, if the driver has reported it.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }

    /// Returns the name from [`Definition::creator`](super::Definition::creator), if one was set.
    pub fn creator(&self) -> Option<&str> {
        self.creator.as_deref()
    }

    /// Returns the name from [`Definition::class`](super::Definition::class), if one was set.
    pub fn class(&self) -> Option<&str> {
        self.class.as_deref()
    }

    /// Returns what a removal does to the data. This is always `Retain` for an imported volume.
    pub fn reclaim_policy(&self) -> ReclaimPolicy {
        self.reclaim_policy
    }

    /// Returns when the volume was added to this host, in RFC 3339 format. Records before format
    /// version 3 lack that time.
    pub fn created_at(&self) -> Option<&str> {
        self.created_at.as_deref()
    }

    /// Returns whether the volume was created elsewhere, so that removing it leaves its data.
    pub fn is_imported(&self) -> bool {
        self.imported
    }

    /// Returns whether the volume is [node-only](super::Manager::mount_on_node), as a pod's volume
    /// is. Such a volume is listed only while it is mounted.
    pub fn is_for_pods(&self) -> bool {
        self.for_pods
    }

    /// Returns whether the volume is a block device.
    pub fn is_block(&self) -> bool {
        self.block
    }

    /// Returns the volume's mounts, ordered by owner.
    pub fn mounts(&self) -> &[MountStatus] {
        &self.mounts
    }
}

fn derive_state(volume: &Volume, mounts: &[MountStatus]) -> State {
    if volume.removal.is_some() {
        return State::Removing;
    }
    match volume.creation {
        Progress::Done => {}
        Progress::Refused => return State::Failed,
        Progress::Planned | Progress::Uncertain => return State::Creating,
    }
    for state in [
        State::Mounting,
        State::Unmounting,
        State::Lost,
        State::Mounted,
    ] {
        if mounts.iter().any(|mount| mount.state == state) {
            return state;
        }
    }
    if volume.staging.is_some() || volume.attachment.is_some() {
        return State::Unmounting;
    }
    if volume.is_retained {
        return State::Retained;
    }
    State::Ready
}

impl MountStatus {
    pub(super) fn new(owner: &str, mount: &Mount, fault: Option<Health>) -> Self {
        let fault = fault.filter(|_| mount.phase == Phase::Published);
        let state = match (mount.phase, fault) {
            (Phase::Publishing { .. }, _) => State::Mounting,
            (Phase::Published, _) if fault.is_none_or(Health::is_alive) => State::Mounted,
            (Phase::Published | Phase::Lost { .. }, _) => State::Lost,
            (Phase::Unpublishing, _) => State::Unmounting,
        };
        let mut warning = fault.and_then(|fault| fault.describe(&mount.target));
        if state == State::Mounted && mount.kind != MountKind::MountPoint {
            warning = Some(format!(
                "{:?} is a plain directory and not a mount point, so data that is written there \
                 stays on this node's own disk",
                mount.target
            ));
        }

        Self {
            owner: owner.to_owned(),
            path: mount.target.clone(),
            state,
            read_only: mount.is_read_only,
            warning,
        }
    }

    /// Returns the owner of the mount.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// Returns the target: a directory, or a device file for a block volume.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the state of the mount.
    pub fn state(&self) -> State {
        self.state
    }

    /// Returns whether the mount is read-only.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Returns a warning if the mount has a problem, or if data that is written to the mount may
    /// not reach the volume. The text is safe to print.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }
}
