//! Interprets a plugin's pod spec: the role of each container, and the location of its sockets.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use nodeplug_wire::names::check_driver_name;

use super::contains_whole_name;
use super::host::REGISTRY_DIR;
use super::objects::{Container, PodSpec};

/// The registrar's flag that gives the path of the driver's socket on the node. The registrar is
/// the sidecar that registers a CSI driver with the kubelet.
pub(crate) const REGISTRATION_PATH_FLAG: &str = "kubelet-registration-path";
const DEVICE_PLUGINS: &str = "device-plugins";
/// Words in a container's name or image that identify a CSI sidecar.
const SIDECAR_KEYWORDS: [&str; 6] = [
    "liveness",
    "provisioner",
    "attacher",
    "resizer",
    "snapshotter",
    "health-monitor",
];

#[derive(Debug, Clone, Copy)]
pub(crate) struct PluginSpec<'a>(pub(crate) &'a PodSpec);

/// The type of plugin that a pod spec suggests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PluginKind {
    /// The pod has a registrar container.
    Csi,
    /// The pod mounts the directory of `kubelet.sock`.
    Device,
    /// The pod mounts the registry and has no registrar, as is usual for a DRA driver.
    SelfRegistering,
    /// The pod mounts the kubelet's whole root. Many programs that are not plugins do that too.
    MaybePlugin,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Registrar,
    /// The plugin itself, or an init container that it waits for.
    Driver,
    /// A container that the plugin does not need in order to work.
    Other,
}

/// Where a path in a container is stored.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Location {
    OnNode {
        volume: String,
        path: PathBuf,
    },
    /// The path is not on a hostPath volume, so it exists only in the pod.
    InPod(PathBuf),
}

impl Location {
    pub(crate) fn on_node(&self) -> Option<&Path> {
        match self {
            Self::OnNode { path, .. } => Some(path),
            Self::InPod(_) => None,
        }
    }
}

impl<'a> PluginSpec<'a> {
    /// Returns the type of plugin, or `None` if the pod is not a plugin.
    pub(crate) fn kind(self) -> Option<PluginKind> {
        // Require a hostPath. Otherwise any user's pod could pose as a driver, and control the fix
        // that `doctor` suggests.
        let mut volumes = self.0.volumes.iter();
        if !volumes.any(|volume| volume.host_path.is_some()) {
            return None;
        }

        if self.registrar().is_some() {
            Some(PluginKind::Csi)
        } else if self.find_mount(DEVICE_PLUGINS).is_some()
            || self.find_mount("device-plugin").is_some()
        {
            Some(PluginKind::Device)
        } else if self.find_mount(REGISTRY_DIR).is_some() {
            Some(PluginKind::SelfRegistering)
        } else {
            self.find_mount("kubelet").map(|_| PluginKind::MaybePlugin)
        }
    }

    /// Whether the pod is known to be a plugin.
    pub(crate) fn is_plugin(self) -> bool {
        self.kind()
            .is_some_and(|kind| kind != PluginKind::MaybePlugin)
    }

    pub(crate) fn registrar(self) -> Option<&'a Container> {
        self.0.all_containers().find(|container| {
            let mut args = container.command.iter().chain(&container.args);
            args.any(|arg| arg.contains(REGISTRATION_PATH_FLAG))
        })
    }

    pub(crate) fn role(self, container: &Container) -> Role {
        if self.is_registrar(container) {
            return Role::Registrar;
        }
        if self.0.is_regular_init_container(container) {
            return Role::Driver;
        }
        if !self.mounts_a_socket(container) {
            return Role::Other;
        }

        // A driver's own name may look like a sidecar's, as hostpath-provisioner does. So a
        // container with a sidecar's name counts as a sidecar only if another container can be the
        // driver.
        let has_non_sidecar_driver = self.0.containers.iter().any(|other| {
            !is_named_as_sidecar(other) && !self.is_registrar(other) && self.mounts_a_socket(other)
        });
        if has_non_sidecar_driver && is_named_as_sidecar(container) {
            Role::Other
        } else {
            Role::Driver
        }
    }

    fn is_registrar(self, container: &Container) -> bool {
        self.registrar()
            .is_some_and(|registrar| registrar.name == container.name)
    }

    fn mounts_a_socket(self, container: &Container) -> bool {
        let sockets = match self.endpoint() {
            Some(endpoint) => [Some(endpoint), None],
            None => [self.registry(), self.device_plugins()],
        };
        sockets.iter().flatten().any(|location| match location {
            Location::OnNode { path, .. } => self
                .mounted_host_paths(container)
                .any(|dir| path.starts_with(dir)),
            Location::InPod(_) => true,
        })
    }

    /// Whether mounts that are created in the pod can propagate to the node.
    pub(crate) fn propagates_mounts(self) -> bool {
        let containers = self.0.all_containers();
        let mut mounts = containers.flat_map(|container| &container.volume_mounts);
        mounts.any(|mount| mount.mount_propagation == "Bidirectional")
    }

    /// Returns the socket on which the registrar connects to its driver.
    pub(crate) fn endpoint(self) -> Option<Location> {
        let registrar = self.registrar()?;
        let address =
            flag_value(registrar, "csi-address").unwrap_or_else(|| "/run/csi/socket".into());
        self.locate(registrar, address.trim_start_matches("unix://"))
    }

    /// Returns the driver's socket path that the registrar reports to the kubelet.
    pub(crate) fn registration_path(self) -> Option<String> {
        flag_value(self.registrar()?, REGISTRATION_PATH_FLAG).filter(|path| !path.contains('$'))
    }

    /// Returns the directory that the plugin uses as the kubelet's registry.
    pub(crate) fn registry(self) -> Option<Location> {
        let Some(registrar) = self.registrar() else {
            return self
                .find_mount(REGISTRY_DIR)
                .or_else(|| self.kubelet_root_subdir(REGISTRY_DIR));
        };
        let dir = flag_value(registrar, "plugin-registration-path")
            .unwrap_or_else(|| "/registration".into());
        self.locate(registrar, &dir)
    }

    /// Returns the directory in which the plugin expects `kubelet.sock`.
    pub(crate) fn device_plugins(self) -> Option<Location> {
        let mounted = self
            .find_mount(DEVICE_PLUGINS)
            .or_else(|| self.find_mount("device-plugin"));
        mounted.or_else(|| self.kubelet_root_subdir(DEVICE_PLUGINS))
    }

    /// Returns the driver's name, if one of the usual flags or environment variables sets it.
    pub(super) fn configured_driver_name(self) -> Option<String> {
        self.0.containers.iter().find_map(driver_name_in)
    }

    /// Returns candidates for the driver's name, most likely first. The registration path comes
    /// last, because it is often copied from another driver's manifest.
    pub(super) fn candidate_driver_names(self) -> Vec<String> {
        let mut names = Vec::new();
        for container in &self.0.containers {
            names.extend(flag_value(container, "name"));
        }
        let endpoint = self.endpoint();
        let endpoint = endpoint.as_ref().and_then(Location::on_node);
        let endpoint = endpoint.map(|path| path.display().to_string());
        for path in [endpoint, self.registration_path()].into_iter().flatten() {
            // Split at backslashes too, because a Helm chart may include a DaemonSet for Windows.
            names.extend(path.split(['/', '\\']).map(String::from));
        }
        names
    }

    /// Returns arguments that say as much about the plugin as the container's own arguments and
    /// environment do, and nothing else. `names` are those of the known drivers and resources.
    pub(crate) fn identifying_arguments(
        container: &Container,
        names: &BTreeSet<String>,
    ) -> Vec<String> {
        let mut arguments = Vec::new();
        for flag in [
            REGISTRATION_PATH_FLAG,
            "csi-address",
            "plugin-registration-path",
        ] {
            arguments.extend(flag_value(container, flag).map(|path| format!("--{flag}={path}")));
        }
        let driver = driver_name_in(container).filter(|name| check_driver_name(name).is_ok());
        arguments.extend(driver.map(|name| format!("--drivername={name}")));
        arguments.extend(
            flag_value(container, "name")
                .filter(|it| names.contains(it))
                .map(|name| format!("--name={name}")),
        );

        let mut settings = command_words(container);
        settings.extend(container.env.iter().map(|variable| variable.value.clone()));
        let is_mentioned = |name: &&String| {
            settings
                .iter()
                .any(|setting| contains_whole_name(setting, name))
        };
        arguments.extend(names.iter().filter(is_mentioned).cloned());
        arguments
    }

    /// Returns the pod's arguments, environment variable values and host paths.
    pub(super) fn settings(self) -> Vec<String> {
        let mut settings = Vec::new();
        for container in self.0.all_containers() {
            settings.extend(command_words(container));
            settings.extend(container.env.iter().map(|variable| variable.value.clone()));
            settings.extend(self.mounted_host_paths(container).map(String::from));
        }
        settings
    }

    /// Maps a container's path to its location. Returns `None` if the path contains a variable
    /// whose value is not in the spec.
    fn locate(self, container: &Container, path: &str) -> Option<Location> {
        if path.contains('$') {
            return None;
        }
        let path = Path::new(path);
        let mounts = container
            .volume_mounts
            .iter()
            .filter(|mount| path.starts_with(&mount.mount_path));
        if let Some(mount) = mounts.max_by_key(|mount| mount.mount_path.len())
            && let Some(dir) = self.host_path(&mount.name)
            && let Ok(rest) = path.strip_prefix(&mount.mount_path)
        {
            return Some(Location::OnNode {
                volume: mount.name.clone(),
                path: Path::new(dir)
                    .join(&mount.sub_path)
                    .iter()
                    .chain(rest)
                    .collect(),
            });
        }
        Some(Location::InPod(path.to_owned()))
    }

    /// Finds a hostPath mount whose last path component is `name`, on the node or in the container.
    fn find_mount(self, name: &str) -> Option<Location> {
        for container in &self.0.containers {
            for mount in &container.volume_mounts {
                if let Some(dir) = self.host_path(&mount.name)
                    && (Path::new(dir).ends_with(name)
                        || Path::new(&mount.mount_path).ends_with(name))
                {
                    return self.locate(container, &mount.mount_path);
                }
            }
        }
        None
    }

    /// Returns a subdirectory of the kubelet's root, if the pod mounts the whole root.
    fn kubelet_root_subdir(self, name: &str) -> Option<Location> {
        let Location::OnNode { volume, path } = self.find_mount("kubelet")? else {
            return None;
        };
        let path = path.join(name);
        Some(Location::OnNode { volume, path })
    }

    fn mounted_host_paths(self, container: &Container) -> impl Iterator<Item = &'a str> {
        container
            .volume_mounts
            .iter()
            .filter_map(move |mount| self.host_path(&mount.name))
    }

    fn host_path(self, volume: &str) -> Option<&'a str> {
        let volume = self
            .0
            .volumes
            .iter()
            .find(|candidate| candidate.name == volume)?;
        Some(&volume.host_path.as_ref()?.path)
    }
}

fn driver_name_in(container: &Container) -> Option<String> {
    let mut variables = container
        .env
        .iter()
        .filter(|variable| !variable.value.is_empty());
    let variable = variables.find(|variable| variable.name.ends_with("DRIVER_NAME"));
    let flag = ["drivername", "driver-name", "driver_name"]
        .iter()
        .find_map(|name| flag_value(container, name));
    flag.or_else(|| Some(variable?.value.clone()))
}

fn is_named_as_sidecar(container: &Container) -> bool {
    let has_keyword = |word: &&str| container.name.contains(word) || container.image.contains(word);
    SIDECAR_KEYWORDS.iter().any(has_keyword)
}

/// Returns a container's command line as words, with its variables expanded. An inline shell script
/// is split into words too.
fn command_words(container: &Container) -> Vec<String> {
    let mut line = [container.command.join(" "), container.args.join(" ")].join(" ");
    // Expand in reverse order, because a variable may refer to earlier ones.
    for variable in container.env.iter().rev() {
        // The limit prevents exponential expansion from using up all memory.
        if !variable.value.is_empty() && line.len() < 1 << 16 {
            line = line.replacen(&format!("$({})", variable.name), &variable.value, 16);
        }
    }
    line.split_whitespace()
        .map(|word| word.replace(['"', '\''], ""))
        .collect()
}

/// Returns a flag's value as Go parses it: the flag has one or two dashes, and the last occurrence
/// wins.
fn flag_value(container: &Container, name: &str) -> Option<String> {
    let words = command_words(container);
    let mut found = None;
    for (index, word) in words.iter().enumerate() {
        let Some(flag) = word.strip_prefix("--").or(word.strip_prefix('-')) else {
            continue;
        };
        match flag.split_once('=') {
            Some((key, value)) if key == name => found = Some(value.to_owned()),
            None if flag == name => found = words.get(index + 1).cloned(),
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    /// Returns a pod spec in the style of the cloud providers' Helm charts.
    fn chart_pod_spec() -> PodSpec {
        let endpoint = json!({"name": "plugin", "mountPath": "/csi/"});
        let spec = json!({
            "containers": [
                {"name": "disk", "volumeMounts": [endpoint]},
                {
                    "name": "registrar",
                    "args": ["-csi-address", "$(ADDRESS)", "--kubelet-registration-path=$(SOCKET)"],
                    "env": [
                        {"name": "ADDRESS", "value": "unix:///csi/csi.sock"},
                        {"name": "ROOT", "value": "/k"},
                        {"name": "SOCKET", "value": "$(ROOT)/plugins/a.b/csi.sock"},
                    ],
                    "volumeMounts": [endpoint],
                },
                {"name": "liveness-probe", "volumeMounts": [endpoint]},
                {"name": "log-shipper"},
            ],
            "volumes": [{"name": "plugin", "hostPath": {"path": "/k/plugins/a.b/"}}],
        });
        PodSpec::deserialize(spec).unwrap()
    }

    #[test]
    fn paths_are_followed_through_variables_and_mounts() {
        let chart = chart_pod_spec();
        let spec = PluginSpec(&chart);
        let expected = "/k/plugins/a.b/csi.sock";

        assert_eq!(spec.registration_path().unwrap(), expected);
        assert_eq!(
            spec.endpoint().unwrap().on_node().unwrap().as_os_str(),
            expected
        );
        assert_eq!(
            spec.registry(),
            Some(Location::InPod("/registration".into()))
        );
    }

    #[test]
    fn a_value_from_a_config_map_is_not_known() {
        let mut chart = chart_pod_spec();
        chart.containers[1].env[2].value.clear();
        assert_eq!(PluginSpec(&chart).registration_path(), None);
    }

    #[test]
    fn only_the_container_that_serves_the_socket_is_the_driver() {
        let chart = chart_pod_spec();
        let roles = chart
            .containers
            .iter()
            .map(|container| PluginSpec(&chart).role(container));
        assert_eq!(
            Vec::from_iter(roles),
            [Role::Driver, Role::Registrar, Role::Other, Role::Other]
        );
    }
}
