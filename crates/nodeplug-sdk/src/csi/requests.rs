//! What a driver is told. `Debug` shows none of the maps and flags, which may hold secrets.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

type Map = BTreeMap<String, String>;

/// The volume that a call is about. What the call does not carry is empty.
#[derive(Clone)]
pub struct Volume {
    pub(super) id: String,
    pub(super) context: Map,
    pub(super) publish_context: Map,
    pub(super) secrets: Map,
    pub(super) access: Access,
}

impl Volume {
    /// The ID that `create` gave, or the `volumeHandle` of a PersistentVolume. It is never empty,
    /// but is anybody's text: check it before you use it in a path.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its attributes, in `attach`, `stage`, `publish` and `validate`. The kubelet adds what it
    /// tells of the pod.
    pub fn context(&self) -> &BTreeMap<String, String> {
        &self.context
    }

    /// What `attach` gave, in `stage` and `publish`.
    pub fn publish_context(&self) -> &BTreeMap<String, String> {
        &self.publish_context
    }

    /// The secrets for this call. `unpublish`, `unstage` and `stats` get none.
    pub fn secrets(&self) -> &BTreeMap<String, String> {
        &self.secrets
    }

    /// How it is to be used, in `attach`, `stage`, `publish` and `validate`, and mostly in the two
    /// expansions.
    pub fn access(&self) -> &Access {
        &self.access
    }
}

impl fmt::Debug for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Volume")
            .field("id", &self.id)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}

/// One way in which a volume is used.
#[derive(Clone, Default)]
pub struct Access {
    pub(super) mode: Option<AccessMode>,
    pub(super) is_block: bool,
    pub(super) fs_type: String,
    pub(super) mount_flags: Vec<String>,
    pub(super) mount_group: String,
}

impl Access {
    /// `None` if the call names no mode, or one that this crate does not know.
    pub fn mode(&self) -> Option<AccessMode> {
        self.mode
    }

    /// Whether it is wanted as a device, and not as a file system.
    pub fn is_block(&self) -> bool {
        self.is_block
    }

    /// The type of file system. Empty leaves the choice to the driver.
    pub fn fs_type(&self) -> &str {
        &self.fs_type
    }

    /// The options of the mount. They may hold secrets.
    pub fn mount_flags(&self) -> &[String] {
        &self.mount_flags
    }

    /// The pod's `fsGroup`, for a driver with [`MountGroup`](super::Capability::MountGroup).
    /// Otherwise it is empty.
    pub fn mount_group(&self) -> &str {
        &self.mount_group
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access")
            .field("mode", &self.mode)
            .field("is_block", &self.is_block)
            .field("fs_type", &self.fs_type)
            .finish_non_exhaustive()
    }
}

/// Who may use a volume at the same time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AccessMode {
    /// One node writes: `ReadWriteOnce`.
    SingleNodeWriter,
    /// One node reads.
    SingleNodeReaderOnly,
    /// Many nodes read: `ReadOnlyMany`.
    MultiNodeReaderOnly,
    /// Many nodes read, and one of them writes.
    MultiNodeSingleWriter,
    /// Many nodes write: `ReadWriteMany`.
    MultiNodeMultiWriter,
    /// One pod writes: `ReadWriteOncePod`.
    SingleNodeSingleWriter,
    /// Several pods on one node write: `ReadWriteOnce`, for a driver that tells the two apart.
    SingleNodeMultiWriter,
}

/// Where a volume is published.
#[derive(Debug, Clone)]
pub struct Target {
    pub(super) path: PathBuf,
    pub(super) staging_path: Option<PathBuf>,
    pub(super) is_read_only: bool,
}

impl Target {
    /// The absolute path at which the volume is to appear.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the volume is staged. The kubelet stages no inline volume.
    pub fn staging_path(&self) -> Option<&Path> {
        self.staging_path.as_deref()
    }

    /// Whether writes through this target must fail.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }
}

/// The sizes that will do, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub(super) at_least: Option<u64>,
    pub(super) at_most: Option<u64>,
}

impl Size {
    /// `None` leaves the choice to the driver.
    pub fn at_least(&self) -> Option<u64> {
        self.at_least
    }

    /// `None` sets no limit.
    pub fn at_most(&self) -> Option<u64> {
        self.at_most
    }
}

/// A volume that is to be made.
#[derive(Clone)]
pub struct NewVolume {
    pub(super) name: String,
    pub(super) size: Size,
    pub(super) accesses: Vec<Access>,
    pub(super) parameters: Map,
    pub(super) secrets: Map,
    pub(super) requisite_topology: Vec<Map>,
    pub(super) preferred_topology: Vec<Map>,
}

impl NewVolume {
    /// The name by which a repeated call is known. It is never empty.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How large it has to be.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Each way in which it must be usable. There is at least one.
    pub fn accesses(&self) -> &[Access] {
        &self.accesses
    }

    /// The parameters of its StorageClass.
    pub fn parameters(&self) -> &BTreeMap<String, String> {
        &self.parameters
    }

    /// The secrets for this call.
    pub fn secrets(&self) -> &BTreeMap<String, String> {
        &self.secrets
    }

    /// The places from at least one of which it must be reached, each as its segments.
    pub fn requisite_topology(&self) -> &[BTreeMap<String, String>] {
        &self.requisite_topology
    }

    /// The places to try first, in order.
    pub fn preferred_topology(&self) -> &[BTreeMap<String, String>] {
        &self.preferred_topology
    }
}

impl fmt::Debug for NewVolume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewVolume")
            .field("name", &self.name)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
