//! The result of the handshake with a plugin, which later checks use.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nodeplug_util::disk;
use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

/// A plugin that responds in a directory that the kubelet uses.
#[derive(Debug, Default)]
pub(crate) struct Plugin {
    pub(crate) socket: PathBuf,
    pub(crate) plugin_type: String,
    /// A plugin in the device plugin directory is named after its socket, until its resource name
    /// is [determined](super::resource_name).
    pub(crate) name: String,
    /// The socket on which the kubelet calls the plugin, or a Flexvolume driver's directory.
    pub(crate) endpoint: Option<SocketFile>,
    /// A CSI driver's response to `NodeGetInfo`, if it is valid.
    pub(crate) node_info: Option<NodeGetInfoResponse>,
    /// Whether the plugin completed the handshake without a finding.
    pub(crate) passed_handshake: bool,
}

impl Plugin {
    /// Whether this is a device plugin whose resource name is unknown.
    pub(crate) fn is_known_by_socket(&self) -> bool {
        self.plugin_type == DEVICE_PLUGIN && self.socket.file_name() == Some(self.name.as_ref())
    }
}

/// The identity of the file that a socket's path resolves to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SocketFile {
    device: u64,
    pub(crate) inode: u64,
}

impl SocketFile {
    /// `path` must already be resolved to our own file system.
    pub(crate) async fn at(path: &Path) -> Option<Self> {
        let metadata = disk::metadata(path).await.ok()?;
        Some(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
        })
    }

    #[cfg(test)]
    pub(crate) fn with_inode(inode: u64) -> Self {
        Self { device: 0, inode }
    }
}
