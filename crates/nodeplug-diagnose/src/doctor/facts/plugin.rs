//! What the handshake has shown of a plugin, for the checks that come after it.

use std::path::PathBuf;

use nodeplug_wire::proto::csi::NodeGetInfoResponse;

/// A plugin that answers where the kubelet looks for it.
#[derive(Debug, Default)]
pub(crate) struct Plugin {
    pub(crate) socket: PathBuf,
    pub(crate) plugin_type: String,
    /// A plugin in the device plugin directory tells its resource's name only to the kubelet, so
    /// here it has the name of its socket.
    pub(crate) name: String,
    /// A CSI driver's answer to `NodeGetInfo`, if it is valid.
    pub(crate) node_info: Option<NodeGetInfoResponse>,
    /// Whether it went through the whole handshake with no finding.
    pub(crate) passed_handshake: bool,
}
