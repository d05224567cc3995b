//! Performs the kubelet's handshake with a socket in the registry, except for the final
//! `NotifyRegistrationStatus`.
//!
//! Codes: `unknown-type`, `invalid-name`, `unsupported-version`, `authority-rejected`.

use std::path::Path;

use nodeplug_wire::client::limits::KUBELET_GET_INFO_DEADLINE;
use nodeplug_wire::proto::registration::PluginInfo;

use super::endpoint;
use super::hung;
use super::socket::{CALLER, check_path_length, report_no_answer};
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::Report;
use nodeplug_wire::handshake::{self, CallFailure, CallFailureKind, Caller};

const CORRECT_PLUGIN: &str = "Fix the plugin's GetInfo response, or upgrade the plugin.";

/// Returns the plugin if it responds to `GetInfo`. `report` must be a separate report for this
/// socket.
pub(crate) async fn check(node: &Node, socket: &Path, report: &mut Report) -> Option<Plugin> {
    let resolved = hung::reach(&node.view, socket, report).await?;
    let caller = Caller::within(KUBELET_GET_INFO_DEADLINE);
    let info = match caller.get_info(&resolved).await {
        Ok(info) => info,
        Err(failure) => {
            report_no_answer(socket, &failure, report);
            return None;
        }
    };
    check_path_length(socket, report);

    let mut plugin = Plugin {
        socket: socket.to_owned(),
        plugin_type: info.r#type.clone(),
        name: info.name.clone(),
        endpoint: None,
        node_info: None,
        passed_handshake: false,
    };
    // Every later rule depends on the type.
    if let Err(reason) = handshake::check_type(&info) {
        report.error("unknown-type", socket.display(), reason, CORRECT_PLUGIN);
        return Some(plugin);
    }
    check_name_and_version(socket, &info, report);

    // These two calls run concurrently, so that a slow plugin costs one deadline and not two.
    let authority = handshake::kubelet_authority(socket);
    let (answer_to_kubelet, endpoint) = tokio::join!(
        CALLER.with_authority(&authority).get_info(&resolved),
        endpoint::check(node, socket, &info, report),
    );
    if let Err(failure) = answer_to_kubelet {
        report_no_answer_to_kubelet(socket, &failure, report);
    }

    plugin.endpoint = endpoint.file;
    plugin.node_info = endpoint.node_info;
    plugin.passed_handshake = report.is_clean();
    Some(plugin)
}

fn check_name_and_version(socket: &Path, info: &PluginInfo, report: &mut Report) {
    let subject = socket.display();
    if let Err(reason) = handshake::check_name(info) {
        let fix = "Give the driver or the resource a valid name.";
        report.error("invalid-name", &subject, reason, fix);
    }
    if let Err(reason) = handshake::choose_version(info) {
        report.error("unsupported-version", &subject, reason, CORRECT_PLUGIN);
    }
}

/// Reports a socket that responded to `GetInfo`, but not when the call used the kubelet's
/// `:authority`.
fn report_no_answer_to_kubelet(socket: &Path, failure: &CallFailure, report: &mut Report) {
    match failure.kind {
        CallFailureKind::Inaccessible => report.miss_sockets(socket.display(), failure),
        // The plugin has died or stalled since the first call.
        CallFailureKind::Absent | CallFailureKind::TimedOut => {
            report_no_answer(socket, failure, report)
        }
        CallFailureKind::NotGrpc | CallFailureKind::Unimplemented | CallFailureKind::BadAnswer => {
            let message = "the plugin responds to doctor, but rejects calls from the kubelet, \
                           which sends the socket's path as the :authority header";
            let fix = "For a plugin in Rust, serve it with nodeplug-sdk. For a CSI driver, \
                       register it through a registrar sidecar.";
            report.error("authority-rejected", socket.display(), message, fix);
        }
    }
}
