//! Determines which of the responding plugins are healthy, which means that this kubelet has
//! registered them.
//!
//! | Plugin | Evidence |
//! | --- | --- |
//! | CSI driver | The CSINode lists it, and the kubelet watches the registry |
//! | Device plugin | The kubelet is connected to it |
//! | Device plugin, if `doctor` cannot list socket connections | Its resource is allocatable |
//! | DRA driver | The kubelet is connected to it. Kubelets keep that connection open since 1.34 |
//! | Flexvolume driver | Its `init` works, and the kubelet watches its directory |
//! | Any type, if the host is `nodeplug run` | `nodeplug status` shows it as registered |

use std::collections::HashSet;

use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN};

use super::{RespondingPlugin, registration};
use crate::doctor::facts::NodeFacts;
use crate::doctor::facts::host::{HostFacts, HostState, HostedPlugin};
use crate::doctor::facts::objects::Node;
use crate::doctor::report::Report;

/// Since this minor version, the kubelet keeps a connection open to each DRA driver.
const DRA_CONNECTION_SINCE_MINOR: u32 = 34;

#[derive(Debug, PartialEq)]
enum Conclusion {
    Registered,
    NotRegistered(String),
    Unconfirmed(String),
}

/// Classifies each plugin that has no finding yet as healthy, unconfirmed or not registered. Call
/// this after the other plugin checks.
pub(crate) fn check(
    plugins: &[RespondingPlugin],
    host: &HostFacts,
    node: &NodeFacts,
    report: &mut Report,
) {
    let mut reported_subjects = HashSet::new();
    for finding in &report.findings {
        reported_subjects.insert(finding.subject.clone());
    }

    for plugin in plugins {
        if !plugin.passed_handshake || reported_subjects.contains(&plugin.name) {
            continue;
        }
        let (name, socket) = (&plugin.name, plugin.socket.display());
        match determine_status(plugin, host, node) {
            Conclusion::Registered => report.add_healthy(&plugin.plugin_type, name, socket),
            Conclusion::Unconfirmed(reason) => report.add_unconfirmed(
                &plugin.plugin_type,
                name,
                socket,
                format!("the plugin responds, but {reason}"),
            ),
            Conclusion::NotRegistered(reason) => {
                report.add(registration::not_registered_finding(
                    &plugin.instance(),
                    &reason,
                ));
            }
        }
    }
}

fn determine_status(plugin: &RespondingPlugin, host: &HostFacts, node: &NodeFacts) -> Conclusion {
    if let Some(hosted) = &host.hosted {
        return status_from_nodeplug_host(plugin, hosted);
    }
    match host.state {
        HostState::Running => {}
        HostState::Unknown => return unconfirmed("no kubelet was found"),
        _ => return unconfirmed("the kubelet is down"),
    }

    let is_connected = plugin.is_used_by_kubelet;
    match plugin.plugin_type.as_str() {
        CSI_PLUGIN => csi_status(plugin, host, node),
        DEVICE_PLUGIN => device_status(plugin, is_connected, node),
        DRA_PLUGIN => dra_status(is_connected, node),
        _ => flex_status(plugin),
    }
}

fn status_from_nodeplug_host(plugin: &RespondingPlugin, hosted: &[HostedPlugin]) -> Conclusion {
    let row = hosted.iter().find(|row| {
        // `nodeplug run` and `doctor` may see the root directory at different paths, so a match of
        // the file name and the plugin name is enough.
        let is_same_file = row.path.file_name() == plugin.socket.file_name();
        row.path.starts_with(&plugin.socket)
            || (is_same_file && row.name.as_ref() == Some(&plugin.name))
    });
    let Some(row) = row else {
        return unconfirmed("`nodeplug status` does not list it");
    };
    match (row.state.as_str(), &row.error) {
        ("registered", _) => Conclusion::Registered,
        ("failed", Some(error)) => {
            Conclusion::NotRegistered(format!("the host rejected it: {error}"))
        }
        (state, _) => Conclusion::Unconfirmed(format!("`nodeplug status` shows it as {state}")),
    }
}

fn csi_status(plugin: &RespondingPlugin, host: &HostFacts, node: &NodeFacts) -> Conclusion {
    if node.csinode.is_err() {
        return unconfirmed("the CSINode could not be read");
    }
    if node.listed_driver(&plugin.name).is_none() {
        return unconfirmed("the CSINode does not list it");
    }
    // A kubelet that does not watch the registry notices neither new sockets nor removed ones. The
    // CSINode entry may then be stale, and does not prove that this socket is registered.
    if host
        .kubelet
        .as_ref()
        .and_then(|kubelet| kubelet.watches_registry)
        == Some(false)
    {
        return unconfirmed("the CSINode entry may be left over from an earlier socket");
    }
    Conclusion::Registered
}

fn device_status(
    plugin: &RespondingPlugin,
    is_connected: Option<bool>,
    node: &NodeFacts,
) -> Conclusion {
    match is_connected {
        Some(true) => Conclusion::Registered,
        Some(false) => Conclusion::NotRegistered(
            "the kubelet has no connection to it: the plugin was rejected, has not registered, or \
             its ListAndWatch stream has ended"
                .into(),
        ),
        None if node
            .known_node()
            .is_some_and(|node| node.allocatable(&plugin.name) > 0) =>
        {
            Conclusion::Registered
        }
        None => unconfirmed("the kubelet's connections cannot be seen from here"),
    }
}

fn dra_status(is_connected: Option<bool>, node: &NodeFacts) -> Conclusion {
    let minor_version = node.known_node().and_then(Node::kubelet_minor_version);
    match is_connected {
        Some(true) => Conclusion::Registered,
        Some(false) if minor_version >= Some(DRA_CONNECTION_SINCE_MINOR) => {
            Conclusion::NotRegistered("the kubelet has no connection to it".into())
        }
        Some(false) => {
            unconfirmed("the kubelet has no connection to it, which is normal before 1.34")
        }
        None => unconfirmed("the kubelet's connections cannot be seen from here"),
    }
}

fn flex_status(plugin: &RespondingPlugin) -> Conclusion {
    match plugin.is_used_by_kubelet {
        Some(true) => Conclusion::Registered,
        Some(false) => unconfirmed("the kubelet does not watch its directory"),
        None => unconfirmed("the kubelet's watches cannot be seen from here"),
    }
}

fn unconfirmed(reason: &str) -> Conclusion {
    Conclusion::Unconfirmed(reason.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::doctor::facts::{ReadFailure, csinode_with_drivers};

    const NAME: &str = "a.com/b";

    /// Returns a node that lists the plugin both as a CSI driver and as an allocatable resource.
    fn node(version: &str) -> NodeFacts {
        let status = json!({"nodeInfo": {"kubeletVersion": version}, "allocatable": {NAME: "1"}});
        NodeFacts {
            node: Ok(serde_json::from_value(json!({"status": status})).unwrap()),
            csinode: Ok(Some(csinode_with_drivers(&[NAME]))),
            ..NodeFacts::empty("n")
        }
    }

    fn node_without_api_access() -> NodeFacts {
        let failure = ReadFailure {
            what: "the cluster".into(),
            reason: "forbidden".into(),
        };
        NodeFacts {
            node: Err(failure.clone()),
            csinode: Err(failure),
            ..NodeFacts::empty("n")
        }
    }

    fn status_name(
        plugin_type: &str,
        state: HostState,
        is_connected: Option<bool>,
        node: &NodeFacts,
    ) -> &'static str {
        let plugin = RespondingPlugin {
            plugin_type: plugin_type.into(),
            name: NAME.into(),
            is_used_by_kubelet: is_connected,
            ..RespondingPlugin::default()
        };
        let host = HostFacts {
            state,
            ..HostFacts::default()
        };
        match determine_status(&plugin, &host, node) {
            Conclusion::Registered => "registered",
            Conclusion::NotRegistered(_) => "not registered",
            Conclusion::Unconfirmed(_) => "unconfirmed",
        }
    }

    #[test]
    fn plugins_are_unconfirmed_while_the_kubelet_is_down() {
        for plugin_type in [CSI_PLUGIN, DEVICE_PLUGIN] {
            let status_with_kubelet =
                |state| status_name(plugin_type, state, None, &node("v1.34.0"));
            assert_eq!(status_with_kubelet(HostState::Running), "registered");
            assert_eq!(
                status_with_kubelet(HostState::KubeletStopped),
                "unconfirmed"
            );
        }
    }

    #[test]
    fn a_csi_driver_is_unconfirmed_without_a_csinode() {
        let node = node_without_api_access();
        assert_eq!(
            status_name(CSI_PLUGIN, HostState::Running, Some(true), &node),
            "unconfirmed"
        );
    }

    #[test]
    fn a_device_plugin_with_no_connection_is_not_registered_even_if_allocatable() {
        let node = node("v1.34.0");
        assert_eq!(
            status_name(DEVICE_PLUGIN, HostState::Running, Some(false), &node),
            "not registered"
        );
    }

    #[test]
    fn a_dra_driver_needs_a_connection_only_from_1_34() {
        let status_on = |node| status_name(DRA_PLUGIN, HostState::Running, Some(false), &node);
        assert_eq!(status_on(node("v1.34.0")), "not registered");
        assert_eq!(status_on(node("v1.33.0")), "unconfirmed");
        assert_eq!(status_on(node_without_api_access()), "unconfirmed");
    }
}
