//! The request for a node-only mount, and its result.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::machine::Volume;
use super::status::MountStatus;
use crate::csi::{self, Secrets};

type Map = BTreeMap<String, String>;

/// Everything that the driver's node service needs to stage and publish a volume. See
/// [`Manager::mount_on_node`](super::Manager::mount_on_node) for an example.
///
/// The secrets, the attributes, the publish context and the mount flags are never written to disk.
#[derive(Clone)]
#[must_use]
pub struct NodeMountRequest {
    pub(super) driver: String,
    pub(super) volume: csi::Volume,
    pub(super) owner: String,
    pub(super) target: PathBuf,
    pub(super) is_read_only: bool,
    pub(super) is_inline: bool,
    pub(super) staging: Option<PathBuf>,
    pub(super) publish_context: Map,
    pub(super) publish_attributes: Map,
    pub(super) stage_secrets: Secrets,
    pub(super) publish_secrets: Secrets,
    pub(super) vol_data: Option<Map>,
    pub(super) needs_setup: bool,
    pub(super) adopts_target: bool,
    pub(super) adopts_staging: bool,
}

impl NodeMountRequest {
    /// Requests a mount of a volume of `driver` for `owner`, which is a name of your choice.
    ///
    /// `target` is an absolute path that does not exist or is an empty directory. Its parent
    /// directory is created if necessary, and an unmount removes the parent if it is then empty.
    pub fn new(
        driver: impl Into<String>,
        volume: csi::Volume,
        owner: impl Into<String>,
        target: impl Into<PathBuf>,
    ) -> Self {
        Self {
            driver: driver.into(),
            volume,
            owner: owner.into(),
            target: target.into(),
            is_read_only: false,
            is_inline: false,
            staging: None,
            publish_context: Map::new(),
            publish_attributes: Map::new(),
            stage_secrets: Secrets::none(),
            publish_secrets: Secrets::none(),
            vol_data: None,
            needs_setup: false,
            adopts_target: false,
            adopts_staging: false,
        }
    }

    /// Sets whether the mount is read-only.
    pub fn read_only(mut self, is_read_only: bool) -> Self {
        self.is_read_only = is_read_only;
        self
    }

    /// Sets whether the volume exists only while it is published, like a pod's inline `csi` volume.
    /// Such a volume is never staged, and a repair unpublishes it only if its mount is dead.
    pub fn inline(mut self, is_inline: bool) -> Self {
        self.is_inline = is_inline;
        self
    }

    /// Sets the staging directory. The default is the one that a kubelet with the same root uses
    /// for a file system volume.
    pub fn staging(mut self, path: impl Into<PathBuf>) -> Self {
        self.staging = Some(path.into());
        self
    }

    /// Sets the directory at which the caller has already staged the volume. The request fails if the
    /// manager has staged the volume elsewhere, since one of the two would never be unstaged.
    pub fn adopt_staging(mut self, path: impl Into<PathBuf>) -> Self {
        self.adopts_staging = true;
        self.staging(path)
    }

    /// Sets the publish context that `ControllerPublishVolume` returned.
    pub fn publish_context(mut self, context: BTreeMap<String, String>) -> Self {
        self.publish_context = context;
        self
    }

    /// Sets the keys that `NodePublishVolume` receives in addition to the volume's attributes, such
    /// as the name of a pod.
    pub fn publish_attributes(mut self, attributes: BTreeMap<String, String>) -> Self {
        self.publish_attributes = attributes;
        self
    }

    /// Sets the secrets for `NodeStageVolume`.
    pub fn stage_secrets(mut self, secrets: Secrets) -> Self {
        self.stage_secrets = secrets;
        self
    }

    /// Sets the secrets for `NodePublishVolume`.
    pub fn publish_secrets(mut self, secrets: Secrets) -> Self {
        self.publish_secrets = secrets;
        self
    }

    /// Treats the target as a kubelet does. Use this only for a path in the kubelet's layout.
    ///
    /// Anything that is already at the target is taken over, and the container runtime is expected
    /// to enforce the read-only flag. Except for a block volume, `vol_data` is written to
    /// `vol_data.json` next to the target.
    pub fn like_kubelet(mut self, vol_data: BTreeMap<String, String>) -> Self {
        self.vol_data = Some(vol_data);
        self.adopt()
    }

    /// Takes over the mount that is already at the target. The driver's calls are repeated, but
    /// nothing is undone if they fail, because the mount may be in use. The manager cannot verify
    /// that the mount belongs to this volume.
    pub fn adopt(mut self) -> Self {
        self.adopts_target = true;
        self
    }

    /// Sets whether the caller will prepare the files of each new or repaired mount, for example by
    /// changing their group. The mount then has [a pending setup](NodeMount::is_setup_pending),
    /// even after a crash, until you call [`finish_setup`](super::Manager::finish_setup).
    pub fn needs_setup(mut self, needs_setup: bool) -> Self {
        self.needs_setup = needs_setup;
        self
    }

    pub(super) fn is_like_kubelet(&self) -> bool {
        self.vol_data.is_some()
    }
}

/// Omits the attributes and the publish context, because they may contain tokens.
impl fmt::Debug for NodeMountRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeMountRequest")
            .field("driver", &self.driver)
            .field("volume", &self.volume)
            .field("owner", &self.owner)
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}

/// One owner's mount of a node-only volume, as its record describes it. See
/// [`Manager::mount_on_node`](super::Manager::mount_on_node) for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeMount {
    status: MountStatus,
    driver: String,
    is_block: bool,
    is_setup_pending: bool,
    pub(super) driver_applied_mount_group: bool,
}

impl NodeMount {
    pub(super) fn from_volume(volume: &Volume, owner: &str) -> Option<Self> {
        let mount = volume.mounts.get(owner).filter(|_| volume.is_node_only())?;
        Some(Self {
            status: MountStatus::new(owner, mount, None),
            driver: volume.driver.clone(),
            is_block: volume.csi.access.is_block,
            is_setup_pending: mount.is_setup_pending,
            driver_applied_mount_group: false,
        })
    }

    /// Returns the name of the volume's driver.
    pub fn driver(&self) -> &str {
        &self.driver
    }

    /// Returns the target: a directory, or a device file for a block volume.
    pub fn path(&self) -> &Path {
        self.status.path()
    }

    /// Returns whether the volume is a block device.
    pub fn is_block(&self) -> bool {
        self.is_block
    }

    /// Returns a warning if data that is written to the mount may not reach the volume. The warning
    /// gives the reason, and is safe to print.
    pub fn warning(&self) -> Option<&str> {
        self.status.warning()
    }

    /// Returns whether the [setup](NodeMountRequest::needs_setup) of the mount has not finished.
    pub fn is_setup_pending(&self) -> bool {
        self.is_setup_pending
    }

    /// Returns whether the driver has just applied the request's mount group (a pod's `fsGroup`) to
    /// the files. This is not recorded, so only the result of `mount_on_node` can return true.
    pub fn driver_applied_mount_group(&self) -> bool {
        self.driver_applied_mount_group
    }
}
