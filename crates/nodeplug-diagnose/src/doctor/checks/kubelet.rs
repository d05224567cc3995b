//! Checks the kubelet's half: that it runs, serves what plugins need, and takes their type.
//!
//! Codes: `kubelet-down`, `registry-not-watched`, `kubelet-socket-missing`, `plugin-type-disabled`.

use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, DRA_PLUGIN};

use super::advice::CLOSED_PROCESSES;
use crate::doctor::facts::activity::{Activity, Answer, Presence};
use crate::doctor::facts::kubelet::Settings;
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::{Finding, Report, Severity};
use crate::doctor::shell::quote;

const SUBJECT: &str = "the kubelet";
const DRA_GATE: &str = "DynamicResourceAllocation";
const DRA_ON_BY_DEFAULT_FROM: u32 = 34;
const DRA_BETA_FROM: u32 = 32;
const RESTART: &str = "Restart the kubelet, or the service that has it built in:";
const RESTART_COMMAND: &str = "systemctl restart kubelet";

pub(crate) fn check(node: &Node, activity: &Activity, plugins: &[Plugin], report: &mut Report) {
    let root = node.root.display();
    let down = |message: String, advice, command: String| {
        Finding::error("kubelet-down", SUBJECT, message, advice).with_command(command)
    };
    match activity.presence {
        Presence::Running => check_running(node, activity, plugins, report),
        Presence::Hangs => report.add(down(
            format!("the kubelet has its socket in {root}, but does not answer there"),
            RESTART,
            RESTART_COMMAND.into(),
        )),
        Presence::KubeletStopped => report.add(down(
            format!("a kubelet has run in {root}, but none runs now, so no plugin is registered"),
            "Read why the kubelet has stopped, and start it:",
            "journalctl -u kubelet -n 50".into(),
        )),
        Presence::OwnHostStopped => report.add(down(
            format!("{root} is a root of nodeplug, and neither that nor a kubelet runs in it"),
            "Start the host:",
            format!("nodeplug run --root-dir {}", quote(&root)),
        )),
        Presence::Unknown => report.skip(SUBJECT, format!("found no kubelet that runs in {root}")),
    }
}

fn check_running(node: &Node, activity: &Activity, plugins: &[Plugin], report: &mut Report) {
    // Other hosts watch the registry again by themselves, and need not serve device plugins.
    let Some(kubelet) = &node.kubelet else {
        return;
    };

    match activity.watches_registry() {
        Some(true) => {}
        Some(false) => {
            let message = "the kubelet does not watch this directory, so it sees no new plugin. \
                           The directory was made again after its start, it had no inotify watch \
                           left, or it still waits for its container runtime";
            let finding = Finding::error(
                "registry-not-watched",
                node.registry().display(),
                message,
                RESTART,
            );
            report.add(finding.with_command(RESTART_COMMAND.into()));
        }
        None => report.skip("the kubelet's watches", CLOSED_PROCESSES),
    }

    if activity.device_socket == Answer::Absent {
        let is_needed = plugins
            .iter()
            .any(|plugin| plugin.socket.starts_with(&node.device_plugins));
        let severity = if is_needed {
            Severity::Error
        } else {
            Severity::Warning
        };
        let socket = node.device_plugins.join(KUBELET_SOCKET);
        let message = "the kubelet runs, but does not listen here, so no device plugin can \
                       register. It makes this socket only at its start";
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
        let reason = "its arguments are erased or hidden, so the Flexvolume directory and the \
                      node's name are taken to be the defaults";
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

/// Finds the plugins of a type that a kubelet of this minor `release` has turned off.
pub(crate) fn check_types(
    settings: &Settings,
    release: Option<u32>,
    plugins: &[Plugin],
    report: &mut Report,
) {
    for plugin in plugins {
        let Some(gate) = closed_gate(&plugin.plugin_type, settings, release) else {
            continue;
        };
        let message = format!(
            "the kubelet takes no {}, since its feature gate {gate} is off",
            plugin.plugin_type
        );
        let fix = format!(
            "Set {gate}: true under featureGates in the kubelet's configuration, and restart it."
        );
        report.add(
            Finding::error("plugin-type-disabled", &plugin.name, message, fix).about(&plugin.name),
        );
    }
}

fn closed_gate(
    plugin_type: &str,
    settings: &Settings,
    release: Option<u32>,
) -> Option<&'static str> {
    let gate = match plugin_type {
        DRA_PLUGIN => DRA_GATE,
        DEVICE_PLUGIN => "DevicePlugins",
        _ => return None,
    };
    // A file that we could not read may set it either way.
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
        closed_gate(DRA_PLUGIN, &settings, release).is_some()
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
    fn a_whole_stage_may_be_turned_on() {
        assert!(!dra_is_off(&[("AllBeta", true)], Some(33)));
        assert!(dra_is_off(&[("AllBeta", true)], Some(31)));
    }
}
