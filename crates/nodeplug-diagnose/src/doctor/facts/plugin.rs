//! What the handshake has shown of a plugin, for the checks that come after it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::{FileId, disk};

/// A plugin that answers where the kubelet looks for it.
#[derive(Debug, Default)]
pub(crate) struct Plugin {
    pub(crate) socket: PathBuf,
    pub(crate) plugin_type: String,
    /// A plugin in the device plugin directory tells its resource's name only to the kubelet, so
    /// here it has the name of its socket.
    pub(crate) name: String,
    /// The file at which the kubelet calls it, if that is there.
    pub(crate) endpoint: Option<SocketFile>,
    /// A CSI driver's answer to `NodeGetInfo`, if it is valid.
    pub(crate) node_info: Option<NodeGetInfoResponse>,
    /// Whether it went through the whole handshake with no finding.
    pub(crate) passed_handshake: bool,
}

/// Which file a socket's path leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SocketFile {
    id: FileId,
    pub(crate) inode: u64,
}

impl SocketFile {
    /// `path` is ours.
    pub(crate) async fn at(path: &Path) -> Option<Self> {
        let metadata = disk::metadata(path).await.ok()?;
        Some(Self {
            id: FileId::of(&metadata),
            inode: metadata.ino(),
        })
    }
}
