//! Evaluates how the sockets in the kubelet's directories responded when `doctor` made the calls
//! that the kubelet makes first.
//!
//! Codes: `stale-socket`, `plugin-hangs`, `not-a-registration-socket`, `socket-path-too-long`,
//! `unknown-type`, `invalid-name`, `unsupported-version`, `authority-rejected`,
//! `invalid-node-info`.

use std::path::Path;

use nodeplug_wire::handshake::{self, CallFailureKind};
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, PluginInfo};
use nodeplug_wire::{MAX_SOCKET_PATH, rules};

use super::RespondingPlugin;
use super::endpoint::{self, EndpointFacts};
use super::instance::{Instance, Presence};
use crate::doctor::facts::host::{
    EndpointProbe, FailedCall, Handshake, NodeInfo, Probe, SocketFacts,
};
use crate::doctor::report::{Finding, Report};
use crate::doctor::rules::node::file_system;
use crate::doctor::shell::quote;

const RESTART_ADVICE: &str = "Check the plugin's log, and restart its pod.";
const GET_INFO_ADVICE: &str = "Fix the plugin's GetInfo response, or upgrade the plugin.";

/// Reports the socket's problems. Returns the plugin that responds on the socket, if there is one.
pub(crate) fn check(socket: &SocketFacts, report: &mut Report) -> Option<RespondingPlugin> {
    // Write to a separate report first, so that we can tell whether this socket has a finding.
    let mut socket_report = Report::default();
    let plugin = evaluate_probe(socket, &mut socket_report).map(|plugin| {
        socket_report.attribute_findings_to(&plugin.name);
        RespondingPlugin {
            socket: socket.path.clone(),
            is_used_by_kubelet: socket.is_connected,
            passed_handshake: socket_report.is_clean(),
            ..plugin
        }
    });
    report.merge(socket_report);
    plugin
}

/// Evaluates the socket's responses. Returns a plugin in which only the type, the name and the node
/// info are set.
fn evaluate_probe(socket: &SocketFacts, report: &mut Report) -> Option<RespondingPlugin> {
    let path = &socket.path;
    match &socket.probe {
        // Other programs keep sockets in the device plugin directory too, and they do no harm: the
        // kubelet only calls a socket there once its plugin has registered.
        Probe::DevicePlugin(Err(FailedCall {
            kind: CallFailureKind::Unimplemented | CallFailureKind::NotGrpc,
            ..
        })) => None,
        Probe::DevicePlugin(Err(failure)) | Probe::Registration(Err(failure)) => {
            report_failed_call(path, failure, report);
            None
        }
        Probe::DevicePlugin(Ok(())) => {
            check_path_length(path, report);
            let name = path.file_name()?.to_string_lossy();
            report.is_clean().then(|| RespondingPlugin {
                plugin_type: DEVICE_PLUGIN.into(),
                name: name.into_owned(),
                ..RespondingPlugin::default()
            })
        }
        Probe::Registration(Ok(result)) => {
            check_path_length(path, report);
            Some(RespondingPlugin {
                plugin_type: result.info.r#type.clone(),
                name: result.info.name.clone(),
                node_info: check_handshake(path, result, report),
                ..RespondingPlugin::default()
            })
        }
    }
}

/// Checks the plugin's `GetInfo` response and its endpoint. Returns a CSI driver's node info, if it
/// is valid.
fn check_handshake(socket: &Path, result: &Handshake, report: &mut Report) -> Option<NodeInfo> {
    // Every later rule depends on the type.
    if let Err(reason) = handshake::check_type(&result.info) {
        report.add_error("unknown-type", socket.display(), reason, GET_INFO_ADVICE);
        return None;
    }
    check_name_and_version(socket, &result.info, report);
    if let Some(failure) = &result.failure_as_kubelet {
        report_failure_as_kubelet(socket, failure, report);
    }
    check_endpoint(socket, result, report)
}

fn check_name_and_version(socket: &Path, info: &PluginInfo, report: &mut Report) {
    let subject = socket.display();
    if let Err(reason) = handshake::check_name(info) {
        let fix = "Give the driver or the resource a valid name.";
        report.add_error("invalid-name", &subject, reason, fix);
    }
    if let Err(reason) = handshake::choose_version(info) {
        report.add_error("unsupported-version", &subject, reason, GET_INFO_ADVICE);
    }
}

/// Checks how the plugin's endpoint responded. Returns a CSI driver's node info, if it is valid.
fn check_endpoint(socket: &Path, result: &Handshake, report: &mut Report) -> Option<NodeInfo> {
    let info = &result.info;
    let path = handshake::endpoint_path(info, socket);
    if path.is_absolute() && path != socket {
        check_path_length(path, report);
    }

    let mut facts = EndpointFacts {
        path: Some(path),
        ..EndpointFacts::default()
    };
    let mut node_info = None;
    match &result.endpoint {
        EndpointProbe::NotCalled => facts.failure = Some("the path is not absolute"),
        EndpointProbe::Hung(hung) => report.add(file_system::hung_path_finding(hung)),
        EndpointProbe::Called {
            response,
            driver_name,
        } => {
            facts.other_driver = driver_name.as_deref().filter(|name| *name != info.name);
            match response {
                Ok(response) => node_info = response.clone(),
                Err(FailedCall { kind, message }) => match kind {
                    CallFailureKind::Inaccessible => {
                        report.record_missed_sockets(socket.display(), message)
                    }
                    CallFailureKind::TimedOut => {
                        report.add_error("plugin-hangs", socket.display(), message, RESTART_ADVICE);
                    }
                    CallFailureKind::BadAnswer if info.r#type == CSI_PLUGIN => {
                        report.add_error(
                            "invalid-node-info",
                            socket.display(),
                            message,
                            RESTART_ADVICE,
                        );
                    }
                    _ => facts.failure = Some(message),
                },
            }
        }
    }
    let plugin = Instance::new(&info.name, Presence::Socket(socket));
    if let Some(finding) = endpoint::check(&plugin, &facts) {
        report.add(finding);
    }

    let node_info = node_info?;
    if let Err(reason) = rules::check_node_info(&node_info.clone().into()) {
        let fix = "Correct the driver's node ID or topology settings.";
        report.add_error("invalid-node-info", socket.display(), reason, fix);
        return None;
    }
    Some(node_info)
}

/// Reports a socket that responded to `GetInfo`, but not when the call used the kubelet's
/// `:authority`.
fn report_failure_as_kubelet(socket: &Path, failure: &FailedCall, report: &mut Report) {
    match failure.kind {
        CallFailureKind::Inaccessible => {
            report.record_missed_sockets(socket.display(), &failure.message)
        }
        // The plugin has died or stalled since the first call.
        CallFailureKind::Absent | CallFailureKind::TimedOut => {
            report_failed_call(socket, failure, report)
        }
        CallFailureKind::NotGrpc | CallFailureKind::Unimplemented | CallFailureKind::BadAnswer => {
            let message = "the plugin responds to doctor, but rejects calls from the kubelet, \
                           which sends the socket's path as the :authority header";
            let fix = "For a plugin in Rust, serve it with nodeplug-sdk. For a CSI driver, \
                       register it through a registrar sidecar.";
            report.add_error("authority-rejected", socket.display(), message, fix);
        }
    }
}

/// Reports a socket that failed the first call that the kubelet would make.
fn report_failed_call(socket: &Path, failure: &FailedCall, report: &mut Report) {
    let subject = socket.display();
    match failure.kind {
        CallFailureKind::Inaccessible => report.record_missed_sockets(subject, &failure.message),
        CallFailureKind::Absent => {
            let message =
                "no process is listening on this socket: the plugin exited without removing it";
            let advice = "Restart the plugin's pod. If the plugin was uninstalled, remove the \
                          socket on the node:";
            let command = format!("rm {}", quote(&subject));
            report.add(
                Finding::error("stale-socket", subject, message, advice).with_command(command),
            );
        }
        CallFailureKind::TimedOut | CallFailureKind::BadAnswer => {
            report.add_error("plugin-hangs", subject, &failure.message, RESTART_ADVICE);
        }
        CallFailureKind::Unimplemented | CallFailureKind::NotGrpc => {
            let message = "this socket does not serve the registration API, and the kubelet will \
                           keep retrying it";
            let fix = "Move the socket out of the registry. A driver's own socket belongs under \
                       plugins/.";
            report.add_warning("not-a-registration-socket", subject, message, fix);
        }
    }
}

/// Reports a path that is too long for the kubelet. `doctor` can connect to a path of any length,
/// but the kubelet cannot.
fn check_path_length(socket: &Path, report: &mut Report) {
    let length = socket.as_os_str().len();
    if length > MAX_SOCKET_PATH {
        let message = format!(
            "the socket's path is {length} bytes long, but the kubelet can dial at most \
             {MAX_SOCKET_PATH}"
        );
        let fix = "Shorten the socket's name, or the kubelet's --root-dir.";
        report.add_error("socket-path-too-long", socket.display(), message, fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inaccessible_socket_is_skipped_and_has_no_finding() {
        let failure = FailedCall {
            kind: CallFailureKind::Inaccessible,
            message: "forbidden".into(),
        };
        let mut report = Report::default();
        report_failed_call(Path::new("/a"), &failure, &mut report);

        assert!(report.findings.is_empty());
        assert!(report.missed_sockets);
    }

    #[test]
    fn a_path_may_have_107_bytes_and_no_more() {
        let mut report = Report::default();
        check_path_length(Path::new(&"a".repeat(107)), &mut report);
        assert!(report.is_clean());

        check_path_length(Path::new(&"a".repeat(108)), &mut report);
        assert!(report.has_errors());
    }
}
