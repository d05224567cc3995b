//! Checks the kubelet itself: that it is running, watches the registry, listens on `kubelet.sock`,
//! and has each plugin's type enabled.
//!
//! Codes: `kubelet-down`, `registry-not-watched`, `kubelet-socket-missing`, `plugin-type-disabled`.

use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, DRA_PLUGIN};

use super::advice::INACCESSIBLE_PROCESSES;
use crate::doctor::facts::activity::{Activity, HostState, SocketState};
use crate::doctor::facts::kubelet::Settings;
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::{Finding, Report, Severity};
use crate::doctor::shell::quote;

const SUBJECT: &str = "the kubelet";
const DRA_GATE: &str = "DynamicResourceAllocation";
const DRA_ON_BY_DEFAULT_FROM: u32 = 34;
const DRA_BETA_FROM: u32 = 32;
const RESTART: &str = "Restart the kubelet, or the service that embeds it:";
const RESTART_COMMAND: &str = "systemctl restart kubelet";

pub(crate) fn check(node: &Node, activity: &Activity, plugins: &[Plugin], report: &mut Report) {
    let root = node.root.display();
    let down = |message: String, advice, command: String| {
        Finding::error("kubelet-down", SUBJECT, message, advice).with_command(command)
    };
    match activity.host_state {
        HostState::Running => check_running(node, activity, plugins, report),
        HostState::Hangs => report.add(down(
            format!("the kubelet has a socket in {root}, but does not respond on it"),
            RESTART,
            RESTART_COMMAND.into(),
        )),
        HostState::KubeletStopped => report.add(down(
            format!("the kubelet that used {root} is not running, so no plugin is registered"),
            "Check why the kubelet stopped, and start it:",
            "journalctl -u kubelet -n 50".into(),
        )),
        HostState::NodeplugStopped => report.add(down(
            format!(
                "{root} is a nodeplug root directory, but neither nodeplug nor a kubelet is \
                 running in it"
            ),
            "Start the host:",
            format!("nodeplug run --root-dir {}", quote(&root)),
        )),
        HostState::Unknown => report.skip(SUBJECT, format!("found no kubelet running in {root}")),
    }
}

fn check_running(node: &Node, activity: &Activity, plugins: &[Plugin], report: &mut Report) {
    // Other hosts restore their watch on the registry automatically, and need not serve device
    // plugins.
    let Some(kubelet) = &node.kubelet else {
        return;
    };

    match activity.watches_registry() {
        Some(true) => {}
        Some(false) => {
            let message = "the kubelet is not watching this directory, so it cannot discover new \
                           plugins. The directory was recreated after the kubelet started, the \
                           kubelet ran out of inotify watches, or it is still waiting for its \
                           container runtime";
            let finding = Finding::error(
                "registry-not-watched",
                node.registry().display(),
                message,
                RESTART,
            );
            report.add(finding.with_command(RESTART_COMMAND.into()));
        }
        None => report.skip("the kubelet's watches", INACCESSIBLE_PROCESSES),
    }

    if activity.device_socket == SocketState::Absent {
        let is_needed = plugins
            .iter()
            .any(|plugin| plugin.socket.starts_with(&node.device_plugins));
        let severity = if is_needed {
            Severity::Error
        } else {
            Severity::Warning
        };
        let socket = node.device_plugins.join(KUBELET_SOCKET);
        let message = "the kubelet is running but not listening on this socket, so no device \
                       plugin can register. The kubelet creates the socket only at startup";
        let finding = Finding::new(
            severity,
            "kubelet-socket-missing",
            socket.display(),
            message,
            RESTART,
        );
        report.add(finding.with_command(RESTART_COMMAND.into()));
    }

    let Some(settings) = &kubelet.settings else {
        let reason = "the kubelet's arguments are erased or hidden, so the default Flexvolume \
                      directory and node name are assumed";
        report.skip("the kubelet's configuration", reason);
        return;
    };
    for (file, cause) in &settings.unread {
        report.skip(
            format!("the kubelet's configuration in {}", file.display()),
            cause,
        );
    }
}

/// Finds the plugins whose type is disabled by a feature gate. `release` is the kubelet's minor
/// version.
pub(crate) fn check_types(
    settings: &Settings,
    release: Option<u32>,
    plugins: &[Plugin],
    report: &mut Report,
) {
    for plugin in plugins {
        let Some(gate) = disabled_gate(&plugin.plugin_type, settings, release) else {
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
    settings: &Settings,
    release: Option<u32>,
) -> Option<&'static str> {
    let gate = match plugin_type {
        DRA_PLUGIN => DRA_GATE,
        DEVICE_PLUGIN => "DevicePlugins",
        _ => return None,
    };
    // A configuration file that we could not read may set the gate either way.
    if !settings.unread.is_empty() {
        return None;
    }

    let gates = &settings.feature_gates;
    let is_on = match (gates.get(gate), release) {
        (Some(&is_on), _) => is_on,
        (None, Some(release)) if gate == DRA_GATE && release < DRA_ON_BY_DEFAULT_FROM => {
            let stage = if release >= DRA_BETA_FROM {
                "AllBeta"
            } else {
                "AllAlpha"
            };
            gates.get(stage) == Some(&true)
        }
        (None, _) => true,
    };
    if is_on { None } else { Some(gate) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dra_is_off(gates: &[(&str, bool)], release: Option<u32>) -> bool {
        let mut settings = Settings::default();
        settings.feature_gates = gates.iter().map(|&(gate, on)| (gate.into(), on)).collect();
        disabled_gate(DRA_PLUGIN, &settings, release).is_some()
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
