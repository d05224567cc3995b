//! Decides which of the plugins that answer are healthy: those that this kubelet has taken.
//!
//! | Plugin | Evidence |
//! | --- | --- |
//! | CSI driver | The CSINode lists it, and the kubelet watches the registry |
//! | Device plugin | The kubelet is connected to it, or else the Node has its resource allocatable |
//! | DRA driver | The kubelet is connected to it, as it is from 1.34 |
//! | Flexvolume driver | Its `init` works, and the kubelet watches its directory |
//! | Any, under `nodeplug run` | The host says so |
//!
//! Code: `not-registered`.

use std::collections::HashSet;

use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN};

use super::advice::RESTART_PLUGIN;
use crate::doctor::facts::activity::{Activity, Presence};
use crate::doctor::facts::cluster::{NodeObjects, listed_driver};
use crate::doctor::facts::nodeplug_host::HostedPlugin;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::{Finding, Report};

/// From this release the kubelet keeps a connection to each DRA driver.
const DRA_CONNECTION_FROM: u32 = 34;

#[derive(Debug, PartialEq)]
enum Verdict {
    Taken,
    NotTaken(String),
    Unconfirmed(String),
}

/// Sorts the plugins that no other check has found fault with. It follows the checks of plugins.
pub(crate) fn check(
    plugins: &[Plugin],
    activity: &Activity,
    cluster: Option<&NodeObjects>,
    report: &mut Report,
) {
    let mut blamed = HashSet::new();
    for finding in report.findings() {
        blamed.insert(finding.subject().to_owned());
    }

    for plugin in plugins {
        if !plugin.passed_handshake || blamed.contains(&plugin.name) {
            continue;
        }
        let (name, socket) = (&plugin.name, plugin.socket.display());
        match verdict(plugin, activity, cluster) {
            Verdict::Taken => report.add_healthy(&plugin.plugin_type, name, socket),
            Verdict::Unconfirmed(reason) => report.add_unconfirmed(
                &plugin.plugin_type,
                name,
                socket,
                format!("it answers, but {reason}"),
            ),
            Verdict::NotTaken(reason) => {
                let message = format!("it answers at {socket}, but {reason}");
                report.add(
                    Finding::error("not-registered", name, message, RESTART_PLUGIN).about(name),
                );
            }
        }
    }
}

fn verdict(plugin: &Plugin, activity: &Activity, cluster: Option<&NodeObjects>) -> Verdict {
    if let Some(hosted) = &activity.hosted {
        return verdict_of_own_host(plugin, hosted);
    }
    match activity.presence {
        Presence::Running => {}
        Presence::Unknown => return unconfirmed("no kubelet was found"),
        _ => return unconfirmed("the kubelet is down"),
    }

    let is_connected = activity.is_connected_to(plugin);
    match plugin.plugin_type.as_str() {
        CSI_PLUGIN => csi_verdict(plugin, activity, cluster),
        DEVICE_PLUGIN => device_verdict(plugin, is_connected, cluster),
        DRA_PLUGIN => dra_verdict(is_connected, cluster),
        _ => flex_verdict(plugin, activity),
    }
}

fn verdict_of_own_host(plugin: &Plugin, hosted: &[HostedPlugin]) -> Verdict {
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
        ("registered", _) => Verdict::Taken,
        ("failed", Some(error)) => Verdict::NotTaken(format!("the host has refused it: {error}")),
        (state, _) => Verdict::Unconfirmed(format!("`nodeplug status` has it as {state}")),
    }
}

fn csi_verdict(plugin: &Plugin, activity: &Activity, cluster: Option<&NodeObjects>) -> Verdict {
    let Some(cluster) = cluster else {
        return unconfirmed("the CSINode could not be read");
    };
    if listed_driver(cluster.csinode.as_ref(), &plugin.name).is_none() {
        return unconfirmed("the CSINode does not list it");
    }
    // Such a kubelet does not see a socket go either.
    if activity.watches_registry() == Some(false) {
        return unconfirmed("the CSINode's entry may be that of an earlier socket");
    }
    Verdict::Taken
}

fn device_verdict(
    plugin: &Plugin,
    is_connected: Option<bool>,
    cluster: Option<&NodeObjects>,
) -> Verdict {
    match is_connected {
        Some(true) => Verdict::Taken,
        Some(false) => Verdict::NotTaken(
            "the kubelet has no connection to it: it was refused, has not registered, or its \
             stream of devices has ended"
                .into(),
        ),
        None if cluster.is_some_and(|cluster| cluster.node.allocatable(&plugin.name) > 0) => {
            Verdict::Taken
        }
        None => unconfirmed("the kubelet's connections cannot be seen from here"),
    }
}

fn dra_verdict(is_connected: Option<bool>, cluster: Option<&NodeObjects>) -> Verdict {
    let release = cluster.and_then(|cluster| cluster.node.kubelet_release());
    match is_connected {
        Some(true) => Verdict::Taken,
        Some(false) if release >= Some(DRA_CONNECTION_FROM) => {
            Verdict::NotTaken("the kubelet has no connection to it".into())
        }
        Some(false) => unconfirmed("the kubelet has no connection to it, as is normal before 1.34"),
        None => unconfirmed("the kubelet's connections cannot be seen from here"),
    }
}

fn flex_verdict(plugin: &Plugin, activity: &Activity) -> Verdict {
    match (&activity.watched, plugin.endpoint) {
        (Some(watched), Some(dir)) if watched.contains(&dir.inode) => Verdict::Taken,
        (Some(_), _) => unconfirmed("the kubelet does not watch its directory"),
        (None, _) => unconfirmed("the kubelet's watches cannot be seen from here"),
    }
}

fn unconfirmed(reason: &str) -> Verdict {
    Verdict::Unconfirmed(reason.into())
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
            presence: Presence::Running,
            connections: connected_to.map(Connections::to),
            ..Activity::default()
        }
    }

    /// A cluster that lists the plugin in every way.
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
        match verdict(&plugin, activity, cluster) {
            Verdict::Taken => "taken",
            Verdict::NotTaken(_) => "not taken",
            Verdict::Unconfirmed(_) => "unconfirmed",
        }
    }

    #[test]
    fn the_cluster_proves_nothing_while_the_kubelet_is_down() {
        let stopped = Activity {
            presence: Presence::KubeletStopped,
            ..Activity::default()
        };
        for plugin_type in [CSI_PLUGIN, DEVICE_PLUGIN] {
            let cluster = cluster("v1.34.0");
            assert_eq!(judged(plugin_type, &running(None), Some(&cluster)), "taken");
            assert_eq!(judged(plugin_type, &stopped, Some(&cluster)), "unconfirmed");
        }
    }

    #[test]
    fn a_csi_driver_needs_its_csinode() {
        assert_eq!(
            judged(CSI_PLUGIN, &running(Some(&[7])), None),
            "unconfirmed"
        );
    }

    #[test]
    fn a_device_plugin_with_no_connection_is_not_taken_whatever_the_node_says() {
        let cluster = cluster("v1.34.0");
        assert_eq!(
            judged(DEVICE_PLUGIN, &running(Some(&[8])), Some(&cluster)),
            "not taken"
        );
    }

    #[test]
    fn a_dra_driver_needs_a_connection_only_from_1_34() {
        let idle = running(Some(&[]));
        assert_eq!(
            judged(DRA_PLUGIN, &idle, Some(&cluster("v1.34.0"))),
            "not taken"
        );
        assert_eq!(
            judged(DRA_PLUGIN, &idle, Some(&cluster("v1.33.0"))),
            "unconfirmed"
        );
        assert_eq!(judged(DRA_PLUGIN, &idle, None), "unconfirmed");
    }
}
