//! What a program can see of a volume.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::health::Health;
use super::machine::{Mount, MountKind, Origin, Phase, Progress, Volume};
use super::table::Faults;

/// A copy of what is known of one volume. It has no secret, mount flag or attribute.
///
/// Its handle comes from the driver, so escape that before printing. The serialised form may gain
/// keys.
///
/// ```
/// fn show(volume: &nodeplug::volume::Status) {
///     println!("{} is {}", volume.name(), volume.state());
///     for mount in volume.mounts() {
///         println!("  {:?} has it at {:?}", mount.owner(), mount.path());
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
    /// The driver has not given its handle yet.
    Creating,
    /// The driver has refused to create it. Adding it again repeats the call under the same name.
    Failed,
    /// It exists, and is not on this node.
    Ready,
    /// It is being attached, staged or published.
    Mounting,
    /// It is published.
    Mounted,
    /// It was published, and has gone or died, as with a reboot or a failed disk. Mounting it again repairs it.
    Lost,
    /// It is being unpublished, unstaged or detached.
    Unmounting,
    /// It is being deleted.
    Removing,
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
        })
    }
}

impl Status {
    pub(super) fn of(
        volume: &Volume,
        error: Option<String>,
        call: Option<&str>,
        faults: &Faults,
    ) -> Self {
        let mounts = volume.mounts.iter();
        let mounts = Vec::from_iter(
            mounts.map(|(owner, mount)| MountStatus::of(owner, mount, faults.get(owner).copied())),
        );
        let is_created = volume.creation == Progress::Done;
        Self {
            name: volume.name.clone(),
            driver: volume.driver.clone(),
            handle: is_created.then(|| volume.csi.handle.clone()),
            state: state_of(volume, &mounts),
            error,
            call: call.map(String::from),
            capacity: volume.csi.capacity,
            creator: volume.creator.clone(),
            imported: !matches!(volume.origin, Origin::Created { .. }),
            for_pods: volume.origin == Origin::Pod,
            block: volume.csi.access.is_block,
            mounts,
        }
    }

    /// The name that it was given here.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its driver's name.
    pub fn driver(&self) -> &str {
        &self.driver
    }

    /// The driver's ID for it, once it is created.
    pub fn handle(&self) -> Option<&str> {
        self.handle.as_deref()
    }

    /// With several mounts, this is the state of the one that most needs attention.
    pub fn state(&self) -> State {
        self.state
    }

    /// Why its last step failed, until one succeeds. It is safe to print.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// The call that is in flight, such as `NodeStageVolume`.
    pub fn call(&self) -> Option<&str> {
        self.call.as_deref()
    }

    /// Its size in bytes, if the driver has said.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }

    /// The name from [`Definition::creator`](super::Definition::creator), if it was given one.
    pub fn creator(&self) -> Option<&str> {
        self.creator.as_deref()
    }

    /// Whether removing it leaves its data.
    pub fn is_imported(&self) -> bool {
        self.imported
    }

    /// Whether it belongs to Kubernetes, and is listed only while a pod has it.
    pub fn is_for_pods(&self) -> bool {
        self.for_pods
    }

    /// Whether it is a block device.
    pub fn is_block(&self) -> bool {
        self.block
    }

    /// Its mounts, ordered by owner.
    pub fn mounts(&self) -> &[MountStatus] {
        &self.mounts
    }
}

fn state_of(volume: &Volume, mounts: &[MountStatus]) -> State {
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
    State::Ready
}

impl MountStatus {
    pub(super) fn of(owner: &str, mount: &Mount, fault: Option<Health>) -> Self {
        let fault = fault.filter(|_| mount.phase == Phase::Published);
        let state = match (mount.phase, fault) {
            (Phase::Publishing { .. }, _) => State::Mounting,
            (Phase::Published, _) if fault.is_none_or(Health::is_in_place) => State::Mounted,
            (Phase::Published | Phase::Lost { .. }, _) => State::Lost,
            (Phase::Unpublishing, _) => State::Unmounting,
        };
        let mut warning = fault.and_then(|fault| fault.describe(&mount.target));
        if state == State::Mounted && mount.kind != MountKind::MountPoint {
            warning = Some(format!(
                "{:?} is a plain directory and no mount point, so what is written there stays on \
                 this node's own disk",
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

    /// Who has it.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// Its target: a directory, or a device file for a block volume.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How far it has come.
    pub fn state(&self) -> State {
        self.state
    }

    /// Whether the owner can only read it.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// What is wrong with it, or why what is written there may not reach the volume.
    /// It is safe to print.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }
}
