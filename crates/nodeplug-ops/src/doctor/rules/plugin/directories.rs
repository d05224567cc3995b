//! Checks that a plugin puts its socket in a directory that the kubelet watches.
//!
//! On the node, the socket's path is known. Through the API server, its directory is inferred from
//! the pod's spec. Some distributions connect the kubelet's directories with symlinks, which a spec
//! does not show, so a path that looks wrong may still work. A path in a spec is therefore reported
//! only if the plugin is not registered.
//!
//! Code: `unwatched-directory`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::driver_pod::DriverPod;
use super::instance::{Instance, Presence};
use super::{RespondingPlugin, kubelet_root};
use crate::doctor::facts::host::{
    DEFAULT_ROOT, KUBELET_DEVICE_PLUGINS, PluginApi, REGISTRY_DIR, UnwatchedSocket,
};
use crate::doctor::facts::{Location, Log, NodeContext, RegistrationState};
use crate::doctor::report::{Finding, Fix, Report};
use crate::doctor::rules::chain::{ChainResult, fail_link_if_some};
use crate::doctor::rules::kubectl;

const LINK: &str = "paths";

/// The directory of the socket through which the kubelet should discover a plugin.
struct SocketDir<'a> {
    /// Whether the plugin registers through `kubelet.sock`, and not through the registry.
    is_for_device_plugins: bool,
    path: &'a Path,
    /// Whether `path` exists only inside the plugin's container.
    is_in_container: bool,
    /// The name of the pod's hostPath volume that contains `path`, if it is known.
    volume: Option<&'a str>,
}

impl<'a> SocketDir<'a> {
    fn from_spec(location: &'a Location, is_for_device_plugins: bool) -> Self {
        let (path, volume) = match location {
            Location::OnNode { volume, path } => (path, Some(volume.as_str())),
            Location::InPod(path) => (path, None),
        };
        Self {
            is_for_device_plugins,
            path,
            is_in_container: volume.is_none(),
            volume,
        }
    }

    /// Returns the kubelet root that the plugin assumes: the parent of this directory. Returns
    /// `None` unless this is a `plugins_registry` directory on the node.
    fn assumed_root(&self) -> Option<&'a Path> {
        let is_registry = !self.is_for_device_plugins && self.path.ends_with(REGISTRY_DIR);
        self.path
            .parent()
            .filter(|_| is_registry && !self.is_in_container)
    }

    /// Returns the directory that the kubelet uses for this kind of socket, if it is known.
    fn watched_dir(&self, context: &NodeContext<'_>, plugin: &str) -> Option<PathBuf> {
        if !self.is_for_device_plugins {
            return Some(
                kubelet_root::known_root(context, plugin)?
                    .path
                    .join(REGISTRY_DIR),
            );
        }
        match &context.node.host {
            Some(host) => Some(host.dirs.device_plugins_on_host.clone()),
            None => Some(KUBELET_DEVICE_PLUGINS.into()),
        }
    }
}

/// Returns the finding for a plugin whose socket is in `dir`, which the kubelet does not watch.
fn unwatched_finding(
    context: &NodeContext<'_>,
    plugin: &Instance<'_>,
    dir: &SocketDir<'_>,
) -> Finding {
    const PROBABLE_CAUSE: &str = "The kubelet probably does not watch that directory";
    let watched = dir.watched_dir(context, plugin.name);
    let why = match &watched {
        Some(watched) if dir.is_for_device_plugins => format!(
            "the kubelet listens in {}, regardless of its root directory",
            watched.display()
        ),
        Some(watched) => format!("the kubelet watches only {}", watched.display()),
        None if dir.assumed_root().is_none() => {
            format!("the kubelet watches only its {REGISTRY_DIR}")
        }
        None if plugin.pod().is_some_and(was_never_called) => {
            format!("the kubelet has never called it. {PROBABLE_CAUSE}")
        }
        None => format!("it is not registered. {PROBABLE_CAUSE}"),
    };
    let socket_kind = if dir.is_for_device_plugins {
        "socket"
    } else {
        "registration socket"
    };
    let container_note = if dir.is_in_container {
        " inside its container, where no hostPath is mounted"
    } else {
        ""
    };

    let message = format!(
        "{} puts its {socket_kind} in {}{container_note}, but {why}",
        plugin.describe(),
        dir.path.display()
    );
    plugin.socket_error(
        "unwatched-directory",
        message,
        suggest_fix(plugin, dir, watched),
    )
}

fn suggest_fix(plugin: &Instance<'_>, dir: &SocketDir<'_>, watched: Option<PathBuf>) -> Fix {
    // A Helm chart uses its kubelet root in many paths, which all have to change together.
    if let (Some(pod), Some(root)) = (plugin.pod(), dir.assumed_root()) {
        return kubelet_root::fix_by_changing_root(pod, root);
    }

    let watched = watched.unwrap_or_else(|| match dir.path.parent() {
        Some(root) if !dir.is_in_container => root.join(REGISTRY_DIR),
        _ => Path::new(DEFAULT_ROOT).join(REGISTRY_DIR),
    });
    let advice = format!(
        "Mount {} in place of that directory. Set the kubelet directory in the plugin's chart, or \
         change the hostPath",
        watched.display()
    );
    let Some(pod) = plugin.pod() else {
        return format!("{advice}.").into();
    };

    // A volume that also contains other directories cannot simply be pointed elsewhere.
    let volume = pod.pod.spec.volumes.iter().find(|volume| {
        let host_path = volume.host_path.as_ref();
        Some(volume.name.as_str()) == dir.volume
            && host_path.is_some_and(|host_path| Path::new(&host_path.path) == dir.path)
    });
    let command = match volume {
        Some(volume) => {
            let host_path = json!({"path": watched.to_string_lossy()});
            let patch = json!({"volumes": [{"name": volume.name, "hostPath": host_path}]});
            kubectl::patch(pod.workload, patch)
        }
        None => kubectl::edit(pod.workload),
    };
    Fix::with_command(format!("{advice}:"), command)
}

fn was_never_called(driver: &DriverPod<'_, '_>) -> bool {
    driver.registration_state() == Some(RegistrationState::Waiting) && !driver.has_just_started()
}

/// Checks that the pod mounts the registry directory that the kubelet watches. Set
/// `may_be_registered` if the plugin appears to be registered, or if that is unknown. The check
/// then fails only if the plugin's log shows that the kubelet has never called it.
pub(crate) fn check_registry(driver: &DriverPod<'_, '_>, may_be_registered: bool) -> ChainResult {
    let was_called = driver
        .workload
        .log()
        .is_some_and(Log::has_any_registration_result);
    // `may_be_registered` alone does not prove that the path is right. It may be based on a CSINode
    // entry, which remains after the kubelet's root has been moved.
    if was_called || (may_be_registered && !was_never_called(driver)) {
        return Ok(());
    }
    let Some(location) = driver.workload.spec.registry() else {
        return Ok(());
    };

    let dir = SocketDir::from_spec(&location, false);
    let is_unwatched = match (
        dir.assumed_root(),
        dir.watched_dir(driver.context, driver.plugin),
    ) {
        (None, _) => true,
        (Some(_), Some(watched)) => watched != dir.path,
        (Some(root), None) if root == Path::new(DEFAULT_ROOT) => {
            // If the old and new pods overlapped during an update, the old registrar may have
            // deleted the new one's socket on exit, because both use the same path. That would
            // explain why the kubelet never called, so the path is not reported.
            was_never_called(driver) && !driver.may_have_overlapped_old_pod()
        }
        (Some(_), None) => {
            was_never_called(driver)
                || (driver.registration_state().is_none() && !driver.has_just_started())
        }
    };
    fail_link_if_some(
        LINK,
        is_unwatched.then(|| unwatched_finding(driver.context, &driver.instance(), &dir)),
    )
}

/// Checks that the pod mounts the directory in which the kubelet listens on `kubelet.sock`.
pub(crate) fn check_device_plugins(driver: &DriverPod<'_, '_>) -> ChainResult {
    let Some(location @ Location::OnNode { .. }) = driver.workload.spec.device_plugins() else {
        return Ok(());
    };
    let dir = SocketDir::from_spec(&location, true);
    let is_unwatched = dir.path != Path::new(KUBELET_DEVICE_PLUGINS)
        && dir.watched_dir(driver.context, driver.plugin).as_deref() != Some(dir.path);
    fail_link_if_some(
        LINK,
        is_unwatched.then(|| unwatched_finding(driver.context, &driver.instance(), &dir)),
    )
}

/// Reports each of the unwatched `sockets`. Skips a socket if its plugin also has a socket in a
/// watched directory, or is reported through another of its sockets.
pub(crate) fn check_sockets(
    context: &NodeContext<'_>,
    sockets: &[UnwatchedSocket],
    watched_plugins: &[RespondingPlugin],
    report: &mut Report,
) {
    for socket in sockets {
        if is_accounted_for(socket, sockets, watched_plugins) {
            continue;
        }
        let name = match &socket.api {
            PluginApi::Registration(info) => &info.name,
            PluginApi::DevicePlugin => "",
        };
        let dir = SocketDir {
            is_for_device_plugins: matches!(socket.api, PluginApi::DevicePlugin),
            path: socket.path.parent().unwrap_or(&socket.path),
            is_in_container: socket.is_in_container,
            volume: None,
        };
        let plugin = Instance::new(name, Presence::Socket(&socket.path));
        report.add(unwatched_finding(context, &plugin, &dir));
    }
}

fn is_accounted_for(
    socket: &UnwatchedSocket,
    all_unwatched: &[UnwatchedSocket],
    watched_plugins: &[RespondingPlugin],
) -> bool {
    match &socket.api {
        // A plugin may serve the registration API on its endpoint too.
        PluginApi::Registration(info) => watched_plugins
            .iter()
            .any(|plugin| plugin.name == info.name && plugin.plugin_type == info.r#type),
        // A device plugin that has a registration socket may have its endpoint anywhere.
        PluginApi::DevicePlugin => all_unwatched.iter().any(|other| {
            matches!(&other.api, PluginApi::Registration(info) if socket.path == Path::new(&info.endpoint))
        }),
    }
}

#[cfg(test)]
mod tests {
    use nodeplug_wire::proto::registration::PluginInfo;

    use super::*;

    fn socket(path: &str, api: PluginApi) -> UnwatchedSocket {
        UnwatchedSocket {
            path: path.into(),
            is_in_container: false,
            api,
        }
    }

    fn registration(name: &str, endpoint: &str) -> UnwatchedSocket {
        let info = PluginInfo {
            name: name.into(),
            endpoint: endpoint.into(),
            ..PluginInfo::default()
        };
        socket("/registration", PluginApi::Registration(info))
    }

    #[test]
    fn a_plugin_that_is_also_in_the_registry_is_not_reported() {
        let watched = [RespondingPlugin {
            name: "a".into(),
            ..RespondingPlugin::default()
        }];
        assert!(is_accounted_for(&registration("a", ""), &[], &watched));
        assert!(!is_accounted_for(&registration("b", ""), &[], &watched));
    }

    #[test]
    fn a_misplaced_plugins_endpoint_is_not_reported_separately() {
        let all = [registration("a", "/a")];
        let device_plugin = |path| socket(path, PluginApi::DevicePlugin);
        assert!(is_accounted_for(&device_plugin("/a"), &all, &[]));
        assert!(!is_accounted_for(&device_plugin("/b"), &all, &[]));
    }
}
