//! Calls a socket in the device plugin directory, whose plugin registers through `kubelet.sock`.
//!
//! The finding codes are listed in [`super::socket`].

use std::path::Path;

use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use super::hung;
use super::socket::{CALLER, check_path_length, report_no_answer};
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::{Plugin, SocketFile};
use crate::doctor::report::Report;
use nodeplug_wire::handshake::CallFailureKind;

/// Returns the plugin if it passes all checks. `report` must be a separate report for this socket.
pub(crate) async fn check(node: &Node, socket: &Path, report: &mut Report) -> Option<Plugin> {
    let resolved = hung::reach(&node.view, socket, report).await?;
    if let Err(failure) = CALLER.probe_endpoint(DEVICE_PLUGIN, &resolved).await {
        match failure.kind {
            // Other programs keep sockets here too, and the kubelet only calls a socket whose
            // plugin has registered.
            CallFailureKind::Unimplemented | CallFailureKind::NotGrpc => {}
            _ => report_no_answer(socket, &failure, report),
        }
        return None;
    }

    check_path_length(socket, report);
    if !report.is_clean() {
        return None;
    }
    Some(Plugin {
        socket: socket.to_owned(),
        plugin_type: DEVICE_PLUGIN.into(),
        name: socket.file_name()?.to_string_lossy().into_owned(),
        endpoint: SocketFile::at(&resolved).await,
        node_info: None,
        passed_handshake: true,
    })
}
