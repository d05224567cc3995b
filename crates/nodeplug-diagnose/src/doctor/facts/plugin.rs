//! What the handshake has shown of a plugin, for the checks that come after it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nodeplug_wire::disk;
use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

/// A plugin that answers where the kubelet looks for it.
#[derive(Debug, Default)]
pub(crate) struct Plugin {
    pub(crate) socket: PathBuf,
    pub(crate) plugin_type: String,
    /// A plugin in the device plugin directory has the name of its socket, until its resource is
    /// [worked out](super::resource_name).
    pub(crate) name: String,
    /// The socket at which the kubelet calls it, or a Flexvolume driver's directory.
    pub(crate) endpoint: Option<SocketFile>,
    /// A CSI driver's answer to `NodeGetInfo`, if it is valid.
    pub(crate) node_info: Option<NodeGetInfoResponse>,
    /// Whether it went through the whole handshake with no finding.
    pub(crate) passed_handshake: bool,
}

impl Plugin {
    /// Whether it is a device plugin whose resource is not known.
    pub(crate) fn is_known_by_socket(&self) -> bool {
        self.plugin_type == DEVICE_PLUGIN && self.socket.file_name() == Some(self.name.as_ref())
    }
}

/// Which file a socket's path leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SocketFile {
    device: u64,
    pub(crate) inode: u64,
}

impl SocketFile {
    /// `path` is ours.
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
