//! Checks the kubelet itself: that it is running, watches the registry, listens on `kubelet.sock`,
//! and has each plugin's type enabled.
//!
//! Codes: `kubelet-down`, `registry-not-watched`, `kubelet-socket-missing`, `plugin-type-disabled`.

use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, DRA_PLUGIN};

use crate::doctor::facts::NodeContext;
use crate::doctor::facts::host::{
    Directories, HostFacts, HostState, INACCESSIBLE_PROCESSES_REASON, KubeletConfig, KubeletFacts,
    REGISTRY_DIR, SocketState,
};
use crate::doctor::facts::objects::Node;
use crate::doctor::report::{Finding, Fix, Report, Severity};
use crate::doctor::rules::chain::format_age;
use crate::doctor::rules::plugin::RespondingPlugin;

const SUBJECT: &str = "the kubelet";
const DRA_GATE: &str = "DynamicResourceAllocation";
const DRA_DEFAULT_SINCE_MINOR: u32 = 34;
const DRA_BETA_SINCE_MINOR: u32 = 32;
const RESTART_ADVICE: &str = "Restart the kubelet, or the service that embeds it:";
const RESTART_COMMAND: &str = "systemctl restart kubelet";

/// Returns a finding if the kubelet has stopped or hangs.
pub(crate) fn check_not_down(context: &NodeContext<'_>) -> Option<Finding> {
    let host = context.node.host.as_deref();
    let (subject, evidence) = match host.and_then(down_evidence_from_host) {
        Some(evidence) if host.is_some_and(HostFacts::is_nodeplug_root) => {
            ("the plugin host", evidence)
        }
        Some(evidence) => (SUBJECT, evidence),
        None => (
            context.node.name.as_str(),
            down_evidence_from_cluster(context)?,
        ),
    };
    let (program, fix) = match host {
        Some(host) if host.state == HostState::NodeplugStopped => (
            "the plugin host",
            Fix::with_command(
                "Start `nodeplug run` with its usual settings. If it is installed as a service:",
                "systemctl start nodeplug",
            ),
        ),
        Some(host) if host.state == HostState::NodeplugHangs => (
            "the plugin host",
            Fix::with_command(
                "Restart the host. Its volumes stay mounted:",
                "systemctl restart nodeplug",
            ),
        ),
        _ => ("the kubelet", fix_by_reading_log()),
    };
    let message = format!("{program} has stopped or is not responding, so no plugin can be used");
    Some(Finding::error("kubelet-down", subject, message, fix).with_evidence([evidence]))
}

pub(crate) fn fix_by_reading_log() -> Fix {
    Fix::with_command(
        "Check that the machine is up, and read the kubelet's log on it. Then fix the cause and \
         restart the kubelet. To read the log:",
        "journalctl -u kubelet -n 50",
    )
}

fn down_evidence_from_host(host: &HostFacts) -> Option<String> {
    let root = host.dirs.root.display();
    match host.state {
        HostState::Running | HostState::Unknown => None,
        HostState::Hangs => Some(format!(
            "the kubelet has a socket in {root}, but does not respond on it"
        )),
        HostState::NodeplugHangs => Some(format!(
            "nodeplug has a socket in {root}, but does not respond on it"
        )),
        HostState::KubeletStopped => Some(format!("the kubelet that used {root} is not running")),
        HostState::NodeplugStopped => Some(format!(
            "{root} is a nodeplug root directory, but neither nodeplug nor a kubelet is running in it"
        )),
    }
}

fn down_evidence_from_cluster(context: &NodeContext<'_>) -> Option<String> {
    if let Ok(Some(lease)) = &context.node.lease
        && let Some(lease_age) = lease.age_if_stale(context.now)
    {
        return Some(format!(
            "the node's Lease was last renewed {} ago",
            format_age(lease_age)
        ));
    }

    // The API server fetches logs from the kubelet, and its error shows when the kubelet refuses
    // connections.
    let logs = context.node.logs.values();
    let refusal = logs.filter_map(|log| log.as_ref().err()).find(|failure| {
        failure.reason.contains("/containerLogs/")
            && failure.reason.ends_with("connect: connection refused")
    })?;
    let (_, dial_error) = refusal.reason.rsplit_once("\": ")?;
    Some(format!(
        "the API server cannot reach the kubelet: {dial_error}"
    ))
}

/// Runs all rules of this module on the facts from the node itself.
pub(crate) fn check(
    context: &NodeContext<'_>,
    host: &HostFacts,
    plugins: &[RespondingPlugin],
    report: &mut Report,
) {
    if let Some(finding) = check_not_down(context) {
        report.add(finding);
    }
    if host.state == HostState::Unknown {
        let root = host.dirs.root.display();
        report.skip(SUBJECT, format!("found no kubelet running in {root}"));
    }

    // The remaining rules apply only to a kubelet. Other plugin hosts restore their watch on the
    // registry automatically, and need not serve device plugins.
    let Some(kubelet) = &host.kubelet else {
        return;
    };
    if host.state == HostState::Running {
        check_running_kubelet(&host.dirs, kubelet, plugins, report);
    }
    if let Some(config) = &kubelet.config {
        let minor_version = context
            .node
            .known_node()
            .and_then(Node::kubelet_minor_version);
        check_plugin_types_enabled(config, minor_version, plugins, report);
    }
}

fn check_running_kubelet(
    dirs: &Directories,
    kubelet: &KubeletFacts,
    plugins: &[RespondingPlugin],
    report: &mut Report,
) {
    match kubelet.watches_registry {
        Some(true) => {}
        Some(false) => {
            let message = "the kubelet is not watching this directory, so it cannot discover new \
                           plugins. The directory was recreated after the kubelet started, the \
                           kubelet ran out of inotify watches, or it is still waiting for its \
                           container runtime";
            let finding = Finding::error(
                "registry-not-watched",
                dirs.root.join(REGISTRY_DIR).display(),
                message,
                RESTART_ADVICE,
            );
            report.add(finding.with_command(RESTART_COMMAND.into()));
        }
        None => report.skip("the kubelet's watches", INACCESSIBLE_PROCESSES_REASON),
    }

    if kubelet.device_socket == SocketState::Absent {
        let is_needed = plugins
            .iter()
            .any(|plugin| plugin.socket.starts_with(&dirs.device_plugins));
        let severity = if is_needed {
            Severity::Error
        } else {
            Severity::Warning
        };
        let socket = dirs.device_plugins.join(KUBELET_SOCKET);
        let message = "the kubelet is running but not listening on this socket, so no device \
                       plugin can register. The kubelet creates the socket only at startup";
        let finding = Finding::new(
            severity,
            "kubelet-socket-missing",
            socket.display(),
            message,
            RESTART_ADVICE,
        );
        report.add(finding.with_command(RESTART_COMMAND.into()));
    }

    let Some(config) = &kubelet.config else {
        let reason = "the kubelet's arguments are erased or hidden, so the default Flexvolume \
                      directory and node name are assumed";
        report.skip("the kubelet's configuration", reason);
        return;
    };
    for (file, cause) in &config.unread {
        report.skip(format!("the kubelet's configuration in {file}"), cause);
    }
}

/// Reports each plugin whose type is disabled by a feature gate. `minor_version` is the kubelet's
/// minor version.
fn check_plugin_types_enabled(
    config: &KubeletConfig,
    minor_version: Option<u32>,
    plugins: &[RespondingPlugin],
    report: &mut Report,
) {
    for plugin in plugins {
        let Some(gate) = disabled_gate(&plugin.plugin_type, config, minor_version) else {
            continue;
        };
        let message = format!(
            "the kubelet does not accept plugins of type {}, because its feature gate {gate} is \
             off",
            plugin.plugin_type
        );
        let fix = format!(
            "Set {gate}: true under featureGates in the kubelet's configuration, and restart the \
             kubelet."
        );
        report.add(
            Finding::error("plugin-type-disabled", &plugin.name, message, fix)
                .with_plugin(&plugin.name),
        );
    }
}

fn disabled_gate(
    plugin_type: &str,
    config: &KubeletConfig,
    minor_version: Option<u32>,
) -> Option<&'static str> {
    let gate = match plugin_type {
        DRA_PLUGIN => DRA_GATE,
        DEVICE_PLUGIN => "DevicePlugins",
        _ => return None,
    };
    // A configuration file that we could not read may set the gate either way.
    if !config.unread.is_empty() {
        return None;
    }

    let gates = &config.feature_gates;
    let is_on = match (gates.get(gate), minor_version) {
        (Some(&is_on), _) => is_on,
        (None, Some(minor_version))
            if gate == DRA_GATE && minor_version < DRA_DEFAULT_SINCE_MINOR =>
        {
            let stage_gate = if minor_version >= DRA_BETA_SINCE_MINOR {
                "AllBeta"
            } else {
                "AllAlpha"
            };
            gates.get(stage_gate) == Some(&true)
        }
        (None, _) => true,
    };
    if is_on { None } else { Some(gate) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dra_is_off(gates: &[(&str, bool)], minor_version: Option<u32>) -> bool {
        let config = KubeletConfig {
            feature_gates: gates.iter().map(|&(gate, on)| (gate.into(), on)).collect(),
            unread: Vec::new(),
        };
        disabled_gate(DRA_PLUGIN, &config, minor_version).is_some()
    }

    #[test]
    fn dra_is_off_by_default_before_1_34() {
        assert!(dra_is_off(&[], Some(33)));
        assert!(!dra_is_off(&[], Some(34)));
        assert!(!dra_is_off(&[], None));
    }

    #[test]
    fn a_gate_that_is_set_overrides_the_default() {
        assert!(!dra_is_off(&[(DRA_GATE, true)], Some(33)));
        assert!(dra_is_off(&[(DRA_GATE, false)], None));
    }

    #[test]
    fn all_beta_enables_dra_only_where_it_is_beta() {
        assert!(!dra_is_off(&[("AllBeta", true)], Some(33)));
        assert!(dra_is_off(&[("AllBeta", true)], Some(31)));
    }
}
