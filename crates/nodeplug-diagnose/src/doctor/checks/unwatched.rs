//! Finds plugins that wait in a directory which the kubelet does not use.
//!
//! Code: `unwatched-directory`.

use std::path::{Path, PathBuf};

use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use super::hung;
use super::socket::CALLER;
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::Plugin;
use crate::doctor::report::Report;
use crate::handshake::CallFailureKind;

/// A socket outside the registry that answers `GetInfo`.
#[derive(Debug)]
pub(crate) struct UnwatchedSocket {
    path: PathBuf,
    plugin_name: String,
}

/// Asks a socket outside the registry whether it is a registration socket. Most are endpoints.
pub(crate) async fn get_info(
    node: &Node,
    socket: &Path,
    report: &mut Report,
) -> Option<UnwatchedSocket> {
    let resolved = hung::reach(node, socket, report).await?;
    match CALLER.get_info(&resolved).await {
        Ok(info) => Some(UnwatchedSocket {
            path: socket.to_owned(),
            plugin_name: info.name,
        }),
        Err(failure) => {
            if failure.kind == CallFailureKind::Inaccessible {
                report.skip(socket.display(), failure);
            }
            None
        }
    }
}

/// Reports the `sockets` whose plugin is not also among the `watched` ones.
pub(crate) fn check_registration_sockets(
    registry: &Path,
    sockets: &[UnwatchedSocket],
    watched: &[Plugin],
    report: &mut Report,
) {
    let registry = registry.display();
    for socket in sockets {
        // A plugin may serve the registration API on its endpoint too.
        let name = &socket.plugin_name;
        if watched.iter().any(|plugin| plugin.name == *name) {
            continue;
        }

        let message = format!("{name} waits here, but the kubelet watches only {registry}");
        let fix = format!(
            "Mount {registry} as the plugin's registration directory, by the hostPath or the \
             kubelet directory setting of its chart."
        );
        report.error("unwatched-directory", socket.path.display(), message, fix);
    }
}

/// Reports a device plugin that serves in a `device-plugins` where the kubelet does not listen.
pub(crate) async fn check_device_socket(node: &Node, socket: &Path, report: &mut Report) {
    let Some(resolved) = hung::reach(node, socket, report).await else {
        return;
    };
    let answer = CALLER.probe_endpoint(DEVICE_PLUGIN, &resolved).await;
    if answer.is_err() {
        return;
    }

    let dir = node.device_plugins.display();
    let message =
        format!("a device plugin waits here, but the kubelet listens in {dir} whatever its root");
    let fix = format!("Mount {dir} into the plugin.");
    report.error("unwatched-directory", socket.display(), message, fix);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_that_is_also_in_the_registry_is_not_reported() {
        let sockets = ["a", "b"].map(|name| UnwatchedSocket {
            path: format!("/plugins/{name}").into(),
            plugin_name: name.into(),
        });
        let watched = Plugin {
            name: "a".into(),
            ..Plugin::default()
        };

        let mut report = Report::default();
        check_registration_sockets(Path::new("/registry"), &sockets, &[watched], &mut report);
        assert_eq!(report.summary(), ["unwatched-directory /plugins/b"]);
    }
}
