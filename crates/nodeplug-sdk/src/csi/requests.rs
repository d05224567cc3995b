//! The arguments that a CSI driver receives. `Debug` omits all maps and mount flags, because they
//! may contain secrets.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

type Map = BTreeMap<String, String>;

/// The volume that a call refers to. Fields that the call does not carry are empty.
#[derive(Clone)]
pub struct Volume {
    pub(super) id: String,
    pub(super) context: Map,
    pub(super) publish_context: Map,
    pub(super) secrets: Map,
    pub(super) access: Access,
}

impl Volume {
    /// Returns the ID from `create`, or the `volumeHandle` of a PersistentVolume. It is never
    /// empty, but it is untrusted input: validate it before you use it in a path.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the volume's attributes. Only `attach`, `stage`, `publish` and `validate` receive
    /// them. The kubelet adds information about the pod to them.
    pub fn context(&self) -> &BTreeMap<String, String> {
        &self.context
    }

    /// Returns the publish context that `attach` returned. Only `stage` and `publish` receive it.
    pub fn publish_context(&self) -> &BTreeMap<String, String> {
        &self.publish_context
    }

    /// Returns the secrets for this call. `unpublish`, `unstage` and `stats` never receive secrets.
    pub fn secrets(&self) -> &BTreeMap<String, String> {
        &self.secrets
    }

    /// Returns how the volume will be used. `attach`, `stage`, `publish` and `validate` always
    /// receive this information, and `expand` and `expand_on_node` usually do.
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

/// How a volume is accessed. CSI calls this a volume capability.
#[derive(Clone, Default)]
pub struct Access {
    pub(super) mode: Option<AccessMode>,
    pub(super) is_block: bool,
    pub(super) fs_type: String,
    pub(super) mount_flags: Vec<String>,
    pub(super) mount_group: String,
}

impl Access {
    /// Returns the access mode, or `None` if the request has no mode or one that this crate does
    /// not know.
    pub fn mode(&self) -> Option<AccessMode> {
        self.mode
    }

    /// Returns true if a raw block device is requested, and false for a file system.
    pub fn is_block(&self) -> bool {
        self.is_block
    }

    /// Returns the file system type. If it is empty, the driver chooses.
    pub fn fs_type(&self) -> &str {
        &self.fs_type
    }

    /// Returns the mount options. They may contain secrets.
    pub fn mount_flags(&self) -> &[String] {
        &self.mount_flags
    }

    /// Returns the pod's `fsGroup` if the driver has the
    /// [`MountGroup`](super::Capability::MountGroup) capability. Otherwise it is empty.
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

/// Which nodes and pods may use a volume concurrently.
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
    /// Several pods on one node write: `ReadWriteOnce`, for a driver that distinguishes it from
    /// `ReadWriteOncePod`.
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
    /// Returns the absolute path at which to publish the volume.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the staging directory, if any. The kubelet does not stage inline volumes.
    pub fn staging_path(&self) -> Option<&Path> {
        self.staging_path.as_deref()
    }

    /// Returns whether the volume must be published read-only.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }
}

/// The acceptable range of sizes, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub(super) at_least: Option<u64>,
    pub(super) at_most: Option<u64>,
}

impl Size {
    /// Returns the minimum size. With `None`, the driver chooses.
    pub fn at_least(&self) -> Option<u64> {
        self.at_least
    }

    /// Returns the maximum size. `None` means no limit.
    pub fn at_most(&self) -> Option<u64> {
        self.at_most
    }
}

/// A request to create a volume.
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
    /// Returns the volume's name, which is never empty. A repeated request for the same volume has
    /// the same name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the acceptable range of sizes.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Returns the kinds of access that the volume must support. There is at least one.
    pub fn accesses(&self) -> &[Access] {
        &self.accesses
    }

    /// Returns the StorageClass parameters.
    pub fn parameters(&self) -> &BTreeMap<String, String> {
        &self.parameters
    }

    /// Returns the secrets for this call.
    pub fn secrets(&self) -> &BTreeMap<String, String> {
        &self.secrets
    }

    /// Returns the requisite topologies, each as a map of segments. The volume must be accessible
    /// from at least one of them.
    pub fn requisite_topology(&self) -> &[BTreeMap<String, String>] {
        &self.requisite_topology
    }

    /// Returns the topologies to try first, in order of preference.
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

/// Where the data of a new volume is copied from. Each ID is untrusted input.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// The snapshot with this ID is restored.
    Snapshot(String),
    /// The volume with this ID is cloned.
    Volume(String),
}

/// The kind of volume that a caller wants to know the available capacity for.
#[derive(Clone)]
pub struct CapacityQuery {
    pub(super) accesses: Vec<Access>,
    pub(super) parameters: Map,
    pub(super) topology: Map,
}

impl CapacityQuery {
    /// Returns the kinds of access that the volumes must support. Kubernetes sends none.
    pub fn accesses(&self) -> &[Access] {
        &self.accesses
    }

    /// Returns the StorageClass parameters.
    pub fn parameters(&self) -> &BTreeMap<String, String> {
        &self.parameters
    }

    /// Returns the topology segments from which the volumes must be accessible. The map is empty if
    /// any topology will do.
    pub fn topology(&self) -> &BTreeMap<String, String> {
        &self.topology
    }
}

impl fmt::Debug for CapacityQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CapacityQuery")
            .field("topology", &self.topology)
            .finish_non_exhaustive()
    }
}
