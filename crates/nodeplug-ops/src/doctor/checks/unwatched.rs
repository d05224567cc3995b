//! Finds plugins whose socket is in a directory that the kubelet does not use.
//!
//! Code: `unwatched-directory`.

use std::path::{Path, PathBuf};

use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::registration::{DEVICE_PLUGIN, PluginInfo};

use super::hung;
use super::socket::CALLER;
use crate::doctor::facts::kubelet::POD_RESOURCES;
use crate::doctor::facts::node::{CONTROL_SOCKET, Node, REGISTRY};
use crate::doctor::facts::plugin::{Plugin, SocketFile};
use crate::doctor::facts::sockets::{Place, Socket};
use crate::doctor::report::{Finding, Report};
use nodeplug_wire::handshake::CallFailureKind;

/// A socket that serves a plugin API in a directory that the kubelet does not use.
#[derive(Debug)]
pub(crate) struct UnwatchedSocket {
    path: PathBuf,
    place: Place,
    api: Api,
}

#[derive(Debug)]
enum Api {
    Registration(PluginInfo),
    /// Only the device plugin API, served at this file.
    DevicePlugin(Option<SocketFile>),
}

/// Finds out which API a socket outside the kubelet's directories serves. Most such sockets are CSI
/// endpoints, for which this returns `None`.
pub(crate) async fn probe(socket: Socket, report: &mut Report) -> Option<UnwatchedSocket> {
    let resolved = hung::reach(&socket.view, &socket.path, report).await?;
    let (info, device_options) = tokio::join!(
        CALLER.get_info(&resolved),
        CALLER.probe_endpoint(DEVICE_PLUGIN, &resolved),
    );

    let api = match (info, device_options) {
        (Ok(info), _) => Api::Registration(info),
        (Err(_), Ok(_)) => Api::DevicePlugin(SocketFile::at(&resolved).await),
        (Err(failure), Err(_)) => {
            if failure.kind == CallFailureKind::Inaccessible {
                report.skip(socket.path.display(), failure);
            }
            return None;
        }
    };
    if has_another_host(&resolved).await {
        return None;
    }
    Some(UnwatchedSocket {
        path: socket.path,
        place: socket.place,
        api,
    })
}

/// Whether a second kubelet, or `nodeplug run`, serves the directory of `socket`.
async fn has_another_host(socket: &Path) -> bool {
    let mut sockets_of_hosts = vec![socket.with_file_name(KUBELET_SOCKET)];
    if let Some(registry) = socket.ancestors().find(|dir| dir.ends_with(REGISTRY)) {
        sockets_of_hosts.push(registry.with_file_name(CONTROL_SOCKET));
        sockets_of_hosts.push(registry.with_file_name(POD_RESOURCES).join(KUBELET_SOCKET));
    }

    for socket in sockets_of_hosts {
        if nodeplug_wire::connect(&socket).await.is_ok() {
            return true;
        }
    }
    false
}

/// Reports each of the `sockets`, unless it belongs to a plugin that is in a watched directory or
/// is reported through another socket.
pub(crate) fn check(
    node: &Node,
    sockets: &[UnwatchedSocket],
    watched: &[Plugin],
    report: &mut Report,
) {
    for socket in sockets {
        if is_accounted_for(socket, sockets, watched) {
            continue;
        }
        report.add(match &socket.api {
            Api::Registration(info) => misplaced_registration(node, socket, &info.name),
            Api::DevicePlugin(_) => misplaced_device_plugin(node, socket),
        });
    }
}

fn is_accounted_for(socket: &UnwatchedSocket, all: &[UnwatchedSocket], watched: &[Plugin]) -> bool {
    match &socket.api {
        // A plugin may serve the registration API on its endpoint too.
        Api::Registration(info) => watched
            .iter()
            .any(|plugin| plugin.name == info.name && plugin.plugin_type == info.r#type),
        // A device plugin that has a registration socket may have its endpoint anywhere.
        Api::DevicePlugin(file) => {
            let names_it = |other: &UnwatchedSocket| match &other.api {
                Api::Registration(info) => socket.path == Path::new(&info.endpoint),
                Api::DevicePlugin(_) => false,
            };
            let is_endpoint =
                file.is_some() && watched.iter().any(|plugin| plugin.endpoint == *file);
            is_endpoint || all.iter().any(names_it)
        }
    }
}

fn misplaced_registration(node: &Node, socket: &UnwatchedSocket, name: &str) -> Finding {
    let registry = node.root_on_host.join(REGISTRY);
    let registry = registry.display();
    let message = format!(
        "{name} has its registration socket {}, but the kubelet watches only {registry}",
        here(socket)
    );
    let fix = format!(
        "Mount {registry} as the plugin's registration directory. Change the hostPath, or the \
         kubelet directory setting of the plugin's chart."
    );
    Finding::error("unwatched-directory", socket.path.display(), message, fix).with_plugin(name)
}

fn misplaced_device_plugin(node: &Node, socket: &UnwatchedSocket) -> Finding {
    let dir = node.device_plugins_on_host.display();
    let message = format!(
        "a device plugin has its socket {}, but the kubelet listens in {dir}, regardless of its \
         root directory",
        here(socket)
    );
    let fix = format!("Mount {dir} into the plugin's container.");
    Finding::error("unwatched-directory", socket.path.display(), message, fix)
}

fn here(socket: &UnwatchedSocket) -> &'static str {
    match socket.place {
        Place::InContainer => "at this path inside its container, where no hostPath is mounted",
        _ => "at this path",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn socket(path: &str, api: Api) -> UnwatchedSocket {
        UnwatchedSocket {
            path: path.into(),
            place: Place::Unwatched,
            api,
        }
    }

    fn registration(name: &str, endpoint: &str) -> UnwatchedSocket {
        let info = PluginInfo {
            name: name.into(),
            endpoint: endpoint.into(),
            ..PluginInfo::default()
        };
        socket("/registration", Api::Registration(info))
    }

    #[test]
    fn a_plugin_that_is_also_in_the_registry_is_not_reported() {
        let watched = [Plugin {
            name: "a".into(),
            ..Plugin::default()
        }];
        assert!(is_accounted_for(&registration("a", ""), &[], &watched));
        assert!(!is_accounted_for(&registration("b", ""), &[], &watched));
    }

    #[test]
    fn a_misplaced_plugins_endpoint_is_not_reported_separately() {
        let all = [registration("a", "/a")];
        let device_plugin = |path| socket(path, Api::DevicePlugin(None));
        assert!(is_accounted_for(&device_plugin("/a"), &all, &[]));
        assert!(!is_accounted_for(&device_plugin("/b"), &all, &[]));
    }
}
