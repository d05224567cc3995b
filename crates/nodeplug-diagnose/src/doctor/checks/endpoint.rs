//! Makes the kubelet's first call to the endpoint that a registration socket names.
//!
//! Codes: `endpoint-unreachable`, `invalid-node-info`, `plugin-hangs`.

use std::path::Path;

use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, PluginInfo};
use nodeplug_wire::rules;

use super::advice::RESTART_PLUGIN;
use super::hung;
use super::socket::{CALLER, check_path_length};
use crate::doctor::facts::node::Node;
use crate::doctor::report::Report;
use crate::handshake::{self, CallFailure, CallFailureKind};

/// Gives a CSI driver's answer to `NodeGetInfo`, if it is valid.
pub(super) async fn check(
    node: &Node,
    socket: &Path,
    info: &PluginInfo,
    report: &mut Report,
) -> Option<NodeGetInfoResponse> {
    let endpoint = handshake::endpoint(info, socket);
    if !endpoint.is_absolute() {
        let message = format!("its endpoint {endpoint:?} is not a plain absolute path");
        report_unreachable(node, socket, info, &message, report);
        return None;
    }
    if endpoint != socket {
        check_path_length(endpoint, report);
    }

    let resolved = hung::reach(node, endpoint, report).await?;
    let node_info = match CALLER.probe_endpoint(&info.r#type, &resolved).await {
        Ok(Some(node_info)) => node_info,
        Ok(None) => return None,
        Err(failure) => {
            report_failure(node, socket, info, &failure, report);
            return None;
        }
    };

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
        CallFailureKind::Inaccessible => report.skip(subject, failure),
        CallFailureKind::TimedOut => report.error("plugin-hangs", subject, failure, RESTART_PLUGIN),
        CallFailureKind::BadAnswer if info.r#type == CSI_PLUGIN => {
            report.error("invalid-node-info", subject, failure, RESTART_PLUGIN);
        }
        _ => {
            let name = &info.name;
            let message = format!("{name} registers, but its endpoint is of no use: {failure}");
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
            "Start the driver. If it runs, set the registrar's --kubelet-registration-path to its \
             socket on the host, usually under {}/plugins.",
            node.root.display()
        )
    } else {
        "Start the plugin's service. If it runs, have the plugin report that socket's path on the \
         host."
            .to_owned()
    };
    report.error("endpoint-unreachable", socket.display(), message, fix);
}
