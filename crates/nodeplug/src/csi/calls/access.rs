//! How a volume is accessed. CSI calls this the volume capability.

use std::fmt;
use std::str::FromStr;

use nodeplug_wire::proto::csi::VolumeCapability;
use nodeplug_wire::proto::csi::volume_capability::access_mode::Mode;
use nodeplug_wire::proto::csi::volume_capability::{self, AccessType, BlockVolume, MountVolume};
use serde::{Deserialize, Serialize};

/// Who may use a volume concurrently, in Kubernetes' terms. An *owner* is the user of a mount, such
/// as a pod. See [`Access`] for an example.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
// Volume records store these names, so a new variant requires a new version of the record format.
#[non_exhaustive]
pub enum AccessMode {
    /// Any number of owners on one node.
    #[default]
    ReadWriteOnce,
    /// One owner.
    ReadWriteOncePod,
    /// Readers on any number of nodes.
    ReadOnlyMany,
    /// Writers on any number of nodes.
    ReadWriteMany,
}

/// The error for a string that is not the name of an [`AccessMode`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("expected ReadWriteOnce, ReadWriteOncePod, ReadOnlyMany or ReadWriteMany")]
#[non_exhaustive]
pub struct UnknownAccessMode;

impl FromStr for AccessMode {
    type Err = UnknownAccessMode;

    /// Parses a mode's name or kubectl's abbreviation for it, ignoring case.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "readwriteonce" | "rwo" => Ok(Self::ReadWriteOnce),
            "readwriteoncepod" | "rwop" => Ok(Self::ReadWriteOncePod),
            "readonlymany" | "rox" => Ok(Self::ReadOnlyMany),
            "readwritemany" | "rwx" => Ok(Self::ReadWriteMany),
            _ => Err(UnknownAccessMode),
        }
    }
}

/// Whether a volume is a file system or a block device, and who may use it.
///
/// The default is a file system of the driver's choice, with the mode `ReadWriteOnce`. The `Debug`
/// output omits the mount flags, which may contain secrets.
///
/// ```
/// use nodeplug::csi::{Access, AccessMode};
///
/// let shared = Access::file_system()
///     .fs_type("nfs")
///     .mount_flags(["nfsvers=4.1"])
///     .mode(AccessMode::ReadWriteMany);
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Access {
    pub(crate) is_block: bool,
    pub(crate) fs_type: String,
    pub(crate) mount_flags: Vec<String>,
    pub(crate) mount_group: Option<i64>,
    pub(crate) mode: AccessMode,
}

impl Access {
    /// Returns whether the access mode and the mount flags allow an owner to write.
    pub(crate) fn allows_writes(&self) -> bool {
        let mut flags = self.mount_flags.iter().flat_map(|flag| flag.split(','));
        self.mode != AccessMode::ReadOnlyMany && !flags.any(|flag| flag == "ro")
    }

    /// Returns the access for a volume that is mounted as a directory.
    pub fn file_system() -> Self {
        Self::default()
    }

    /// Returns the access for a volume that is published as a device file. The file system type,
    /// the mount flags and the mount group do not apply to it.
    pub fn block() -> Self {
        Self {
            is_block: true,
            ..Self::default()
        }
    }

    /// Sets the file system type, such as `ext4`.
    pub fn fs_type(mut self, name: impl Into<String>) -> Self {
        self.fs_type = name.into();
        self
    }

    /// Sets the options for `mount`.
    pub fn mount_flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.mount_flags = flags.into_iter().map(Into::into).collect();
        self
    }

    /// Sets the group that should own the files. It is sent only to a driver that [supports
    /// it](super::Capabilities::sets_mount_group).
    pub fn mount_group(mut self, id: i64) -> Self {
        self.mount_group = Some(id);
        self
    }

    /// Sets the access mode.
    pub fn mode(mut self, mode: AccessMode) -> Self {
        self.mode = mode;
        self
    }

    /// Converts to the CSI message. The message goes to either the node service or the controller
    /// service. The arguments say whether that service has the capabilities
    /// SINGLE_NODE_MULTI_WRITER and VOLUME_MOUNT_GROUP.
    pub(super) fn to_capability(
        &self,
        has_single_node_multi_writer: bool,
        sets_mount_group: bool,
    ) -> VolumeCapability {
        let mode = match self.mode {
            AccessMode::ReadWriteOnce if has_single_node_multi_writer => {
                Mode::SingleNodeMultiWriter
            }
            AccessMode::ReadWriteOncePod if has_single_node_multi_writer => {
                Mode::SingleNodeSingleWriter
            }
            AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod => Mode::SingleNodeWriter,
            AccessMode::ReadOnlyMany => Mode::MultiNodeReaderOnly,
            AccessMode::ReadWriteMany => Mode::MultiNodeMultiWriter,
        };
        let group = match self.mount_group {
            Some(id) if sets_mount_group => id.to_string(),
            _ => String::new(),
        };
        let access_type = if self.is_block {
            AccessType::Block(BlockVolume {})
        } else {
            AccessType::Mount(MountVolume {
                fs_type: self.fs_type.clone(),
                mount_flags: self.mount_flags.clone(),
                volume_mount_group: group,
            })
        };

        VolumeCapability {
            access_mode: Some(volume_capability::AccessMode { mode: mode.into() }),
            access_type: Some(access_type),
        }
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access")
            .field("is_block", &self.is_block)
            .field("fs_type", &self.fs_type)
            .field("mode", &self.mode)
            .finish_non_exhaustive()
    }
}
