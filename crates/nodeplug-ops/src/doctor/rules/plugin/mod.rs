//! The rules about a plugin: its pod, its sockets and its registration.
//!
//! A plugin can be seen as a pod through the API server, or as a socket on its node. The rules that
//! apply to both views take an [`Instance`].

pub(super) mod csi;
pub(super) mod csinode;
pub(super) mod directories;
pub(super) mod driver_pod;
pub(super) mod duplicates;
pub(super) mod endpoint;
pub(super) mod flex;
pub(super) mod health;
pub(super) mod instance;
mod kubelet_root;
pub(super) mod placement;
pub(super) mod registration;
pub(super) mod sockets;
pub(super) mod topology;

use std::path::PathBuf;

use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use crate::doctor::facts::host::NodeInfo;
use instance::{Instance, Presence};

/// A plugin that responds in a directory that the kubelet uses.
#[derive(Debug, Default)]
pub(crate) struct RespondingPlugin {
    /// The plugin's socket, or a Flexvolume driver's directory.
    pub(crate) socket: PathBuf,
    pub(crate) plugin_type: String,
    /// A plugin in the device plugin directory is named after its socket, until its resource name
    /// is [determined](super::device::resource_name).
    pub(crate) name: String,
    /// Whether the kubelet is connected to the plugin's endpoint, or watches the Flexvolume
    /// driver's directory. `None` if we cannot see that.
    pub(crate) is_used_by_kubelet: Option<bool>,
    /// A CSI driver's response to `NodeGetInfo`, if it is valid.
    pub(crate) node_info: Option<NodeInfo>,
    /// Whether the plugin completed the handshake without a finding.
    pub(crate) passed_handshake: bool,
}

impl RespondingPlugin {
    /// Whether this is a device plugin whose resource name is unknown.
    pub(crate) fn has_unknown_resource(&self) -> bool {
        self.plugin_type == DEVICE_PLUGIN && self.socket.file_name() == Some(self.name.as_ref())
    }

    pub(crate) fn instance(&self) -> Instance<'_> {
        Instance::new(&self.name, Presence::Socket(&self.socket))
    }
}
