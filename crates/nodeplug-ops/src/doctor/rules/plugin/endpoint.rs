//! Makes the kubelet's first call to the endpoint that a registration socket names.
//!
//! Codes: `endpoint-unreachable`, `wrong-endpoint`, `invalid-node-info`, `plugin-hangs`.

use std::path::Path;

use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, PluginInfo};
use nodeplug_wire::rules;

use super::advice::RESTART_PLUGIN;
use super::hung;
use super::socket::{CALLER, check_path_length};
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::SocketFile;
use crate::doctor::report::Report;
use nodeplug_wire::handshake::{self, CallFailure, CallFailureKind};

/// The result of calling a plugin's endpoint.
#[derive(Default)]
pub(super) struct Endpoint {
    pub(super) file: Option<SocketFile>,
    /// A CSI driver's response to `NodeGetInfo`, if it is valid.
    pub(super) node_info: Option<NodeGetInfoResponse>,
}

pub(super) async fn check(
    node: &Node,
    socket: &Path,
    info: &PluginInfo,
    report: &mut Report,
) -> Endpoint {
    let endpoint = handshake::endpoint(info, socket);
    if !endpoint.is_absolute() {
        let message = format!("the plugin's endpoint {endpoint:?} is not a plain absolute path");
        report_unreachable(node, socket, info, &message, report);
        return Endpoint::default();
    }
    if endpoint != socket {
        check_path_length(endpoint, report);
    }
    let Some(resolved) = hung::reach(&node.view, endpoint, report).await else {
        return Endpoint::default();
    };

    let (file, answer, other_driver) = tokio::join!(
        SocketFile::at(&resolved),
        CALLER.probe_endpoint(&info.r#type, &resolved),
        other_driver_at(&resolved, info),
    );
    if let Some(other_driver) = other_driver {
        report_other_driver(socket, info, &other_driver, report);
    }

    let node_info = match answer {
        Ok(Some(node_info)) => keep_if_valid(node_info, socket, report),
        Ok(None) => None,
        Err(failure) => {
            report_failure(node, socket, info, &failure, report);
            None
        }
    };
    Endpoint { file, node_info }
}

/// Returns the name of the CSI driver at `endpoint`, if it differs from the name in `info`.
async fn other_driver_at(endpoint: &Path, info: &PluginInfo) -> Option<String> {
    if info.r#type != CSI_PLUGIN {
        return None;
    }
    // The kubelet never makes this call, so a failure is not a problem.
    let name = CALLER.driver_name(endpoint).await.ok()?;
    if name == info.name {
        return None;
    }
    Some(name)
}

fn report_other_driver(socket: &Path, info: &PluginInfo, other_driver: &str, report: &mut Report) {
    let message = format!(
        "this socket registers {}, but its endpoint {} is the socket of {other_driver}. The \
         kubelet does not check this, and sends volume requests to the wrong driver",
        info.name, info.endpoint
    );
    let fix = "Set the registrar's --kubelet-registration-path to the host path of its own \
               driver's socket, and give each driver its own directory.";
    report.error("wrong-endpoint", socket.display(), message, fix);
}

fn keep_if_valid(
    node_info: NodeGetInfoResponse,
    socket: &Path,
    report: &mut Report,
) -> Option<NodeGetInfoResponse> {
    if let Err(reason) = rules::check_node_info(&node_info) {
        let fix = "Correct the driver's node ID or topology settings.";
        report.error("invalid-node-info", socket.display(), reason, fix);
        return None;
    }
    Some(node_info)
}

fn report_failure(
    node: &Node,
    socket: &Path,
    info: &PluginInfo,
    failure: &CallFailure,
    report: &mut Report,
) {
    let subject = socket.display();
    match failure.kind {
        CallFailureKind::Inaccessible => report.miss_sockets(subject, failure),
        CallFailureKind::TimedOut => report.error("plugin-hangs", subject, failure, RESTART_PLUGIN),
        CallFailureKind::BadAnswer if info.r#type == CSI_PLUGIN => {
            report.error("invalid-node-info", subject, failure, RESTART_PLUGIN);
        }
        _ => {
            let name = &info.name;
            let message = format!(
                "the registration socket of {name} responds, but the call to its endpoint failed: \
                 {failure}"
            );
            report_unreachable(node, socket, info, &message, report);
        }
    }
}

fn report_unreachable(
    node: &Node,
    socket: &Path,
    info: &PluginInfo,
    message: &str,
    report: &mut Report,
) {
    let fix = if info.r#type == CSI_PLUGIN {
        format!(
            "Start the driver. If it is already running, set the registrar's \
             --kubelet-registration-path to the host path of the driver's socket, usually under \
             {}/plugins.",
            node.root.display()
        )
    } else {
        "Start the plugin's service. If it is already running, make the plugin report the host \
         path of its socket as the endpoint."
            .to_owned()
    };
    report.error("endpoint-unreachable", socket.display(), message, fix);
}
