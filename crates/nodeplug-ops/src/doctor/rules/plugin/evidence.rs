//! Determines which of the responding plugins are healthy, which means that this kubelet has
//! registered them.
//!
//! | Plugin | Evidence |
//! | --- | --- |
//! | CSI driver | The CSINode lists it, and the kubelet watches the registry |
//! | Device plugin | The kubelet is connected to it, or else the Node has its resource allocatable |
//! | DRA driver | The kubelet is connected to it. Kubelets keep that connection open since 1.34 |
//! | Flexvolume driver | Its `init` works, and the kubelet watches its directory |
//! | Any, under `nodeplug run` | The host reports it as registered |
//!
//! Code: `not-registered`.

use std::collections::HashSet;

use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN};

use super::advice::RESTART_PLUGIN;
use crate::doctor::facts::activity::{Activity, HostState};
use crate::doctor::facts::cluster::{NodeObjects, listed_driver};
use crate::doctor::facts::nodeplug_host::HostedPlugin;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::{Finding, Report};

/// Since this minor version, the kubelet keeps a connection open to each DRA driver.
const DRA_CONNECTION_FROM: u32 = 34;

#[derive(Debug, PartialEq)]
enum RegistrationState {
    Registered,
    NotRegistered(String),
    Unconfirmed(String),
}

/// Classifies each plugin that has no finding yet as healthy, unconfirmed or not registered. Call
/// this after the other plugin checks.
pub(crate) fn check(
    plugins: &[Plugin],
    activity: &Activity,
    cluster: Option<&NodeObjects>,
    report: &mut Report,
) {
    let mut with_findings = HashSet::new();
    for finding in report.findings() {
        with_findings.insert(finding.subject().to_owned());
    }

    for plugin in plugins {
        if !plugin.passed_handshake || with_findings.contains(&plugin.name) {
            continue;
        }
        let (name, socket) = (&plugin.name, plugin.socket.display());
        match registration_state(plugin, activity, cluster) {
            RegistrationState::Registered => report.add_healthy(&plugin.plugin_type, name, socket),
            RegistrationState::Unconfirmed(reason) => report.add_unconfirmed(
                &plugin.plugin_type,
                name,
                socket,
                format!("the plugin responds, but {reason}"),
            ),
            RegistrationState::NotRegistered(reason) => {
                let message = format!("the plugin responds at {socket}, but {reason}");
                report.add(
                    Finding::error("not-registered", name, message, RESTART_PLUGIN)
                        .with_plugin(name),
                );
            }
        }
    }
}

fn registration_state(
    plugin: &Plugin,
    activity: &Activity,
    cluster: Option<&NodeObjects>,
) -> RegistrationState {
    if let Some(hosted) = &activity.hosted {
        return status_from_nodeplug_host(plugin, hosted);
    }
    match activity.host_state {
        HostState::Running => {}
        HostState::Unknown => return unconfirmed("no kubelet was found"),
        _ => return unconfirmed("the kubelet is down"),
    }

    let is_connected = activity.is_connected_to(plugin);
    match plugin.plugin_type.as_str() {
        CSI_PLUGIN => csi_state(plugin, activity, cluster),
        DEVICE_PLUGIN => device_state(plugin, is_connected, cluster),
        DRA_PLUGIN => dra_state(is_connected, cluster),
        _ => flex_state(plugin, activity),
    }
}

fn status_from_nodeplug_host(plugin: &Plugin, hosted: &[HostedPlugin]) -> RegistrationState {
    let row = hosted.iter().find(|row| {
        // The host may know its root by another path.
        let is_same_file = row.path.file_name() == plugin.socket.file_name();
        row.path.starts_with(&plugin.socket)
            || (is_same_file && row.name.as_ref() == Some(&plugin.name))
    });
    let Some(row) = row else {
        return unconfirmed("`nodeplug status` does not list it");
    };
    match (row.state.as_str(), &row.error) {
        ("registered", _) => RegistrationState::Registered,
        ("failed", Some(error)) => {
            RegistrationState::NotRegistered(format!("the host rejected it: {error}"))
        }
        (state, _) => {
            RegistrationState::Unconfirmed(format!("`nodeplug status` shows it as {state}"))
        }
    }
}

fn csi_state(
    plugin: &Plugin,
    activity: &Activity,
    cluster: Option<&NodeObjects>,
) -> RegistrationState {
    let Some(cluster) = cluster else {
        return unconfirmed("the CSINode could not be read");
    };
    if listed_driver(cluster.csinode.as_ref(), &plugin.name).is_none() {
        return unconfirmed("the CSINode does not list it");
    }
    // A kubelet that does not watch the registry does not notice a removed socket either.
    if activity.watches_registry() == Some(false) {
        return unconfirmed("the CSINode entry may be left over from an earlier socket");
    }
    RegistrationState::Registered
}

fn device_state(
    plugin: &Plugin,
    is_connected: Option<bool>,
    cluster: Option<&NodeObjects>,
) -> RegistrationState {
    match is_connected {
        Some(true) => RegistrationState::Registered,
        Some(false) => RegistrationState::NotRegistered(
            "the kubelet has no connection to it: the plugin was rejected, has not registered, or \
             its ListAndWatch stream has ended"
                .into(),
        ),
        None if cluster.is_some_and(|cluster| cluster.node.allocatable(&plugin.name) > 0) => {
            RegistrationState::Registered
        }
        None => unconfirmed("the kubelet's connections cannot be seen from here"),
    }
}

fn dra_state(is_connected: Option<bool>, cluster: Option<&NodeObjects>) -> RegistrationState {
    let release = cluster.and_then(|cluster| cluster.node.kubelet_release());
    match is_connected {
        Some(true) => RegistrationState::Registered,
        Some(false) if release >= Some(DRA_CONNECTION_FROM) => {
            RegistrationState::NotRegistered("the kubelet has no connection to it".into())
        }
        Some(false) => {
            unconfirmed("the kubelet has no connection to it, which is normal before 1.34")
        }
        None => unconfirmed("the kubelet's connections cannot be seen from here"),
    }
}

fn flex_state(plugin: &Plugin, activity: &Activity) -> RegistrationState {
    match (&activity.watched, plugin.endpoint) {
        (Some(watched), Some(dir)) if watched.contains(&dir.inode) => RegistrationState::Registered,
        (Some(_), _) => unconfirmed("the kubelet does not watch its directory"),
        (None, _) => unconfirmed("the kubelet's watches cannot be seen from here"),
    }
}

fn unconfirmed(reason: &str) -> RegistrationState {
    RegistrationState::Unconfirmed(reason.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::doctor::facts::cluster::csinode_with;
    use crate::doctor::facts::connections::Connections;
    use crate::doctor::facts::plugin::SocketFile;

    const NAME: &str = "a.com/b";

    fn running(connected_to: Option<&[u32]>) -> Activity {
        Activity {
            host_state: HostState::Running,
            connections: connected_to.map(Connections::to),
            ..Activity::default()
        }
    }

    /// Returns objects that list the plugin both as a CSI driver and as an allocatable resource.
    fn cluster(version: &str) -> NodeObjects {
        let status = json!({"nodeInfo": {"kubeletVersion": version}, "allocatable": {NAME: "1"}});
        NodeObjects {
            node: serde_json::from_value(json!({"status": status})).unwrap(),
            csinode: Some(csinode_with(&[NAME])),
        }
    }

    fn judged(
        plugin_type: &str,
        activity: &Activity,
        cluster: Option<&NodeObjects>,
    ) -> &'static str {
        let plugin = Plugin {
            plugin_type: plugin_type.into(),
            name: NAME.into(),
            endpoint: Some(SocketFile::with_inode(7)),
            ..Plugin::default()
        };
        match registration_state(&plugin, activity, cluster) {
            RegistrationState::Registered => "registered",
            RegistrationState::NotRegistered(_) => "not registered",
            RegistrationState::Unconfirmed(_) => "unconfirmed",
        }
    }

    #[test]
    fn plugins_are_unconfirmed_while_the_kubelet_is_down() {
        let stopped = Activity {
            host_state: HostState::KubeletStopped,
            ..Activity::default()
        };
        for plugin_type in [CSI_PLUGIN, DEVICE_PLUGIN] {
            let cluster = cluster("v1.34.0");
            assert_eq!(
                judged(plugin_type, &running(None), Some(&cluster)),
                "registered"
            );
            assert_eq!(judged(plugin_type, &stopped, Some(&cluster)), "unconfirmed");
        }
    }

    #[test]
    fn a_csi_driver_is_unconfirmed_without_a_csinode() {
        assert_eq!(
            judged(CSI_PLUGIN, &running(Some(&[7])), None),
            "unconfirmed"
        );
    }

    #[test]
    fn a_device_plugin_with_no_connection_is_not_registered_even_if_allocatable() {
        let cluster = cluster("v1.34.0");
        assert_eq!(
            judged(DEVICE_PLUGIN, &running(Some(&[8])), Some(&cluster)),
            "not registered"
        );
    }

    #[test]
    fn a_dra_driver_needs_a_connection_only_from_1_34() {
        let idle = running(Some(&[]));
        assert_eq!(
            judged(DRA_PLUGIN, &idle, Some(&cluster("v1.34.0"))),
            "not registered"
        );
        assert_eq!(
            judged(DRA_PLUGIN, &idle, Some(&cluster("v1.33.0"))),
            "unconfirmed"
        );
        assert_eq!(judged(DRA_PLUGIN, &idle, None), "unconfirmed");
    }
}
