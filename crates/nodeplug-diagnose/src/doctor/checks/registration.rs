//! Goes through the kubelet's handshake with one socket, as far as that changes nothing.

use std::path::{Path, PathBuf};

use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, PluginInfo};
use nodeplug_wire::{MAX_SOCKET_PATH, rules};

use crate::doctor::{CALL_DEADLINE, Node, Report};
use crate::handshake::{self, Fault, FaultKind, GET_INFO_DEADLINE};

const RESTART: &str = "Read the plugin's log, and restart its pod.";
const CORRECT: &str = "Correct what the plugin reports, or upgrade it.";

/// A plugin that has said what it is.
#[derive(Debug)]
pub(crate) struct Plugin {
    pub(crate) socket: PathBuf,
    /// One in the device plugin directory names its resource only to the kubelet, so it has its file's name.
    pub(crate) info: PluginInfo,
    pub(crate) node_info: Option<NodeGetInfoResponse>,
    pub(crate) is_sound: bool,
}

pub(crate) async fn examine(node: &Node, socket: PathBuf, report: &mut Report) -> Option<Plugin> {
    let (real, subject) = (node.reach(&socket), socket.display());
    let info = handshake::get_info(&real, None, GET_INFO_DEADLINE)
        .await
        .map_err(|fault| report_silence(&socket, &fault, report))
        .ok()?;
    check_length(&socket, report);
    if let Err(reason) = handshake::check_type(&info) {
        report.error("unknown-type", &subject, reason, CORRECT);
        return Some(Plugin {
            socket,
            info,
            node_info: None,
            is_sound: false,
        });
    }
    if let Err(reason) = handshake::check_name(&info) {
        report.error(
            "invalid-name",
            &subject,
            reason,
            "Give the driver or the resource a valid name.",
        );
    }
    if let Err(reason) = handshake::choose_version(&info) {
        report.error("unsupported-version", &subject, reason, CORRECT);
    }

    let authority = handshake::kubelet_authority(&socket);
    let (as_kubelet, node_info) = tokio::join!(
        handshake::get_info(&real, Some(&authority), CALL_DEADLINE),
        examine_endpoint(node, &socket, &info, report)
    );
    match as_kubelet {
        Ok(_) => {}
        Err(fault) if fault.kind == FaultKind::CannotLook => report.skip(&subject, fault),
        Err(fault) if matches!(fault.kind, FaultKind::Hangs | FaultKind::Dead) => {
            report_silence(&socket, &fault, report)
        }
        Err(_) => {
            let message = "it answers us, but rejects the kubelet, which sends the socket's path as :authority";
            report.error(
                "authority-rejected",
                &subject,
                message,
                "In Rust, serve through nodeplug-sdk. For a CSI driver, register through a registrar sidecar.",
            );
        }
    }
    Some(Plugin {
        socket,
        info,
        node_info,
        is_sound: report.findings.is_empty() && report.skipped.is_empty(),
    })
}

async fn examine_endpoint(
    node: &Node,
    socket: &Path,
    info: &PluginInfo,
    report: &mut Report,
) -> Option<NodeGetInfoResponse> {
    let (endpoint, subject) = (
        if info.endpoint.is_empty() {
            socket
        } else {
            info.endpoint.as_ref()
        },
        socket.display(),
    );
    let fix = if info.r#type == CSI_PLUGIN {
        format!(
            "Start the driver. If it runs, set the registrar's --kubelet-registration-path to its socket on the host, usually under {}/plugins.",
            node.root.display()
        )
    } else {
        "Start the plugin's service. If it runs, have the plugin report that socket's path on the host.".into()
    };
    if !endpoint.is_absolute() {
        report.error(
            "endpoint-unreachable",
            subject,
            format!("its endpoint {endpoint:?} is not a plain absolute path"),
            fix,
        );
        return None;
    }
    if endpoint != socket {
        check_length(endpoint, report);
    }
    match handshake::ask_endpoint(&info.r#type, &node.reach(endpoint), None, CALL_DEADLINE).await {
        Ok(node_info) => match node_info.as_ref().map_or(Ok(()), rules::check_node_info) {
            Ok(()) => return node_info,
            Err(reason) => report.error(
                "invalid-node-info",
                subject,
                reason,
                "Correct the driver's node ID or topology settings.",
            ),
        },
        Err(fault) => match fault.kind {
            FaultKind::CannotLook => report.skip(subject, fault),
            FaultKind::Hangs => report.error("plugin-hangs", subject, fault, RESTART),
            FaultKind::Failed if info.r#type == CSI_PLUGIN => {
                report.error("invalid-node-info", subject, fault, RESTART)
            }
            _ => report.error(
                "endpoint-unreachable",
                subject,
                format!(
                    "{} registers, but its endpoint is of no use: {fault}",
                    info.name
                ),
                fix,
            ),
        },
    }
    None
}

pub(crate) async fn examine_device_socket(
    node: &Node,
    socket: PathBuf,
    report: &mut Report,
) -> Option<Plugin> {
    match handshake::ask_endpoint(DEVICE_PLUGIN, &node.reach(&socket), None, CALL_DEADLINE).await {
        Ok(_) => check_length(&socket, report),
        // Other programs keep sockets here too, and the kubelet calls none unasked.
        Err(fault) if matches!(fault.kind, FaultKind::Unimplemented | FaultKind::NotGrpc) => {
            return None;
        }
        Err(fault) => report_silence(&socket, &fault, report),
    }
    let name = socket.file_name()?.to_string_lossy().into();
    let info = PluginInfo {
        r#type: DEVICE_PLUGIN.into(),
        name,
        ..PluginInfo::default()
    };
    (report.findings.is_empty() && report.skipped.is_empty()).then_some(Plugin {
        socket,
        info,
        node_info: None,
        is_sound: true,
    })
}

fn report_silence(socket: &Path, fault: &Fault, report: &mut Report) {
    let subject = socket.display();
    match fault.kind {
        FaultKind::CannotLook => {
            report.skip(subject, fault);
            report.locked_out = true;
        }
        FaultKind::Dead => {
            let fix = format!("Restart the plugin's pod. If it was uninstalled, run: rm {subject}");
            report.error(
                "stale-socket",
                subject,
                "no process listens here: the plugin died and left its socket",
                fix,
            );
        }
        FaultKind::Hangs | FaultKind::Failed => {
            report.error("plugin-hangs", subject, fault, RESTART)
        }
        FaultKind::Unimplemented | FaultKind::NotGrpc => {
            let message = "it serves no registration API, and the kubelet will keep trying it";
            report.warning(
                "not-a-registration-socket",
                subject,
                message,
                "Move it out of the registry. A driver's own socket belongs under plugins/.",
            );
        }
    }
}

fn check_length(socket: &Path, report: &mut Report) {
    let length = socket.as_os_str().len();
    if length > MAX_SOCKET_PATH {
        let message =
            format!("its path has {length} bytes, and the kubelet can dial only {MAX_SOCKET_PATH}");
        report.error(
            "socket-path-too-long",
            socket.display(),
            message,
            "Shorten the socket's name, or the kubelet's --root-dir.",
        );
    }
}
