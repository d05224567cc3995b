//! Finds the node's plugin directories and the node's name.
#![expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_util::FileId;
use nodeplug_wire::is_listening;
use nodeplug_wire::proto::device::KUBELET_SOCKET;

use super::host_root::HostRoot;
use super::kubelet::{Kubelet, POD_RESOURCES, Settings};
use super::mounts::MountTable;
use crate::doctor::error::FailedStep;
use crate::doctor::facts::host::{DEFAULT_ROOT, Directories, KUBELET_DEVICE_PLUGINS, REGISTRY_DIR};
use nodeplug_util::procfs::Process;

/// The kubelet's root directory in common distributions, most common first. `doctor` checks these
/// directories when no process reveals a path: when the kubelet is down, or when we may not inspect
/// the plugins' processes.
pub(crate) const WELL_KNOWN_ROOTS: [&str; 7] = [
    DEFAULT_ROOT,
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
    "/opt/rke/var/lib/kubelet",
    "/var/vcap/data/kubelet",
    "/var/data/kubelet",
];

/// The name of the socket, in its root directory, on which `nodeplug run` serves its control API.
pub(crate) const CONTROL_SOCKET: &str = "nodeplug.sock";

pub(super) const DEFAULT_VOLUME_PLUGINS: &str =
    "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";

/// The user's settings for the node. Each one that is `None` is detected automatically. All paths
/// except `host_root` are as the node sees them.
#[derive(Debug, Default)]
pub struct Overrides {
    /// Where the node's file system is mounted, such as `/host` in a debug container.
    pub host_root: Option<PathBuf>,
    /// The kubelet's root directory, which contains `plugins_registry`.
    pub root: Option<PathBuf>,
    /// The default root of `nodeplug run`. It is examined if `root` is `None`, and no kubelet has run
    /// on the node.
    pub nodeplug_root: Option<PathBuf>,
    /// The directory that contains `kubelet.sock`.
    pub device_plugins: Option<PathBuf>,
    /// The directory of Flexvolume drivers.
    pub volume_plugins: Option<PathBuf>,
    /// The node's name in the cluster.
    pub name: Option<String>,
}

/// The node that `doctor` runs on.
///
/// Its paths are as the kubelet sees them. Resolve a path through `kubelet_view` before opening it.
#[derive(Debug)]
pub(crate) struct LocalNode {
    /// The node's own file system, against which hostPath volumes are resolved.
    pub(crate) host_root: Arc<HostRoot>,
    /// The kubelet's file system. It is `host_root`, unless the kubelet runs in a container.
    pub(crate) kubelet_view: Arc<HostRoot>,
    pub(crate) dirs: Directories,
    pub(crate) name: Option<String>,
    /// The kubelet whose root directory is `dirs.root`.
    pub(crate) kubelet: Option<Kubelet>,
    has_node_proc: bool,
}

impl LocalNode {
    /// Finds the kubelet and its directories. Fails unless the node has a readable
    /// `plugins_registry`. This does blocking I/O.
    pub(crate) fn locate(overrides: Overrides) -> Result<Self, FailedStep> {
        let path = overrides.host_root.unwrap_or_else(|| "/".into());
        let host =
            HostRoot::open(&path).map_err(|source| FailedStep::OpenHostRoot { path, source })?;
        let host = Arc::new(host);

        let given_root = overrides.root.map(absolute).transpose()?;
        let kubelet = find_kubelet(&host, given_root.as_deref());
        let (view, root) = match (&kubelet, &given_root) {
            // If the user and the kubelet have different paths for the root, use the kubelet's. The
            // kubelet connects to sockets by its own path, which may be longer and so exceed the
            // length limit for socket paths.
            (Some(kubelet), _) => (Arc::clone(&kubelet.view), kubelet.root.clone()),
            (None, Some(given)) => (Arc::clone(&host), given.clone()),
            (None, None) => (
                Arc::clone(&host),
                find_well_known_root(&host, overrides.nodeplug_root.as_deref())
                    .ok_or(FailedStep::FindRoot)?,
            ),
        };

        let path = root.join(REGISTRY_DIR);
        if let Err(source) = fs::read_dir(view.resolve(&path)) {
            return Err(FailedStep::ReadRegistry { path, source });
        }

        let detected = match &kubelet {
            Some(kubelet) if is_node_agent(kubelet) => PluginDirs::find_in_root(&root, &view),
            Some(kubelet) => PluginDirs::from_kubelet(kubelet),
            None if given_root.is_some() || overrides.nodeplug_root.as_ref() == Some(&root) => {
                PluginDirs::find_in_root(&root, &host)
            }
            None => PluginDirs::default(),
        };
        let device_plugins = absolute(overrides.device_plugins.unwrap_or(detected.device_plugins))?;
        let dirs = Directories {
            root_on_host: translate_to_node(&root, kubelet.as_ref(), &host),
            device_plugins_on_host: translate_to_node(&device_plugins, kubelet.as_ref(), &host),
            device_plugins,
            volume_plugins: absolute(overrides.volume_plugins.unwrap_or(detected.volume_plugins))?,
            root,
        };
        Ok(Self {
            dirs,
            name: overrides
                .name
                .or_else(|| kubelet.as_ref().map(Kubelet::node_name)),
            has_node_proc: host.has_proc(),
            host_root: host,
            kubelet_view: view,
            kubelet,
        })
    }

    pub(crate) fn kubelet_process(&self) -> Option<&Process> {
        self.kubelet.as_ref()?.process.as_ref()
    }

    pub(crate) fn settings(&self) -> Option<&Settings> {
        self.kubelet.as_ref()?.settings.as_ref()
    }

    /// Whether the processes that we see are the node's, and not just those of our container.
    pub(crate) fn are_all_processes_visible(&self) -> bool {
        match &self.kubelet {
            Some(kubelet) => kubelet.process.is_some(),
            None => self.has_node_proc,
        }
    }

    pub(crate) fn registry(&self) -> PathBuf {
        self.dirs.root.join(REGISTRY_DIR)
    }
}

/// The plugin directories that are configured separately from the kubelet's root.
struct PluginDirs {
    device_plugins: PathBuf,
    volume_plugins: PathBuf,
}

impl Default for PluginDirs {
    fn default() -> Self {
        Self {
            device_plugins: KUBELET_DEVICE_PLUGINS.into(),
            volume_plugins: DEFAULT_VOLUME_PLUGINS.into(),
        }
    }
}

impl PluginDirs {
    fn from_kubelet(kubelet: &Kubelet) -> Self {
        let mut dirs = Self::default();
        if let Some(settings) = &kubelet.settings
            && let Some(dir) = &settings.volume_plugin_dir
        {
            dirs.volume_plugins.clone_from(dir);
        }
        dirs
    }

    /// Returns the directories for a root in which no kubelet runs. It may be the root of
    /// `nodeplug run`, which keeps both directories inside its root.
    fn find_in_root(root: &Path, host: &HostRoot) -> Self {
        let mut dirs = Self::default();

        // List the root and do not `stat` the two directories, because either may be a hung mount.
        let Ok(entries) = fs::read_dir(host.resolve(root)) else {
            return dirs;
        };
        for name in entries.flatten().map(|entry| entry.file_name()) {
            if name == "device-plugins" {
                dirs.device_plugins = root.join(name);
            } else if name == "volumeplugins" {
                dirs.volume_plugins = root.join(name);
            }
        }
        dirs
    }
}

/// A node agent that is built on nodeplug serves the kubelet's sockets, but keeps the device plugin
/// directory inside its root. A real kubelet never moves that directory.
fn is_node_agent(kubelet: &Kubelet) -> bool {
    let dir = kubelet.root.join("device-plugins");
    kubelet.settings.is_none()
        && kubelet.process.as_ref().is_some_and(|process| {
            process
                .listeners_in_namespace()
                .iter()
                .any(|socket| socket.bound_path.starts_with(&dir))
        })
}

fn absolute(path: PathBuf) -> Result<PathBuf, FailedStep> {
    std::path::absolute(path).map_err(FailedStep::System)
}

/// Returns the first kubelet whose root contains a `plugins_registry`. If `wanted_root` is given,
/// the kubelet's root must also be that directory.
fn find_kubelet(host: &Arc<HostRoot>, wanted_root: Option<&Path>) -> Option<Kubelet> {
    for kubelet in Kubelet::find_all(host) {
        let Ok(registry) = FileId::at(&kubelet.view.resolve(kubelet.root.join(REGISTRY_DIR)))
        else {
            continue;
        };
        let Some(wanted) = wanted_root else {
            return Some(kubelet);
        };

        // The user may specify the root as the node sees it, or as the kubelet does.
        let is_wanted = match FileId::at(&host.resolve(wanted.join(REGISTRY_DIR))) {
            Ok(wanted_registry) => wanted_registry == registry,
            Err(_) => wanted == kubelet.root,
        };
        if is_wanted {
            return Some(kubelet);
        }
    }
    None
}

/// Translates one of the kubelet's directories to its path on the node.
fn translate_to_node(dir: &Path, kubelet: Option<&Kubelet>, host: &Arc<HostRoot>) -> PathBuf {
    if let Some(Kubelet {
        process: Some(process),
        view,
        ..
    }) = kubelet
        && !Arc::ptr_eq(view, host)
    {
        let node_mounts = MountTable::read(&host.process_in_node_namespaces());
        let translated = MountTable::read(process).translate(&view.real_path(dir), &node_mounts);
        return translated.unwrap_or_else(|| dir.to_owned());
    }
    dir.to_owned()
}

/// Chooses among the well-known roots that have a registry. A registry alone proves little, because
/// a plugin whose Helm chart sets the wrong root creates a registry there too. So this prefers a
/// root in which a kubelet is listening, then one in which a kubelet has run, then nodeplug's own,
/// then the first in the list.
fn find_well_known_root(host: &HostRoot, nodeplug_root: Option<&Path>) -> Option<PathBuf> {
    let mut roots = Vec::from_iter(nodeplug_root.map(PathBuf::from));
    roots.extend(WELL_KNOWN_ROOTS.map(PathBuf::from));
    // A root that we may not read counts as existing, so that the user is told to run as root.
    roots.retain(|root| {
        host.resolve(root.join(REGISTRY_DIR))
            .try_exists()
            .unwrap_or(true)
    });

    roots.into_iter().min_by_key(|root| {
        let dir = host.resolve(root.join(POD_RESOURCES));
        (!is_listening(&dir.join(KUBELET_SOCKET)), !dir.exists())
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;

    fn locate(host: &FakeHost, root: Option<&str>) -> LocalNode {
        let overrides = Overrides {
            host_root: Some(host.root().path().into()),
            root: root.map(PathBuf::from),
            nodeplug_root: Some("/var/lib/nodeplug".into()),
            ..Overrides::default()
        };
        LocalNode::locate(overrides).unwrap()
    }

    #[test]
    fn the_root_and_node_name_come_from_the_running_kubelet() {
        let host = FakeHost::new();
        host.create_dir("/var/lib/kubelet/plugins_registry");
        host.create_dir("/data/plugins_registry");
        host.add_process("kubelet --root-dir=/data --hostname-override=a");

        let node = locate(&host, None);
        assert_eq!(node.dirs.root, Path::new("/data"));
        assert_eq!(node.name.as_deref(), Some("a"));
    }

    #[test]
    fn a_kubelets_device_plugins_do_not_move_with_its_root() {
        let host = FakeHost::new();
        host.create_dir("/data/plugins_registry");
        host.create_dir("/data/device-plugins");
        host.add_process("kubelet --root-dir=/data");

        let node = locate(&host, Some("/data"));
        assert_eq!(node.dirs.device_plugins, Path::new(KUBELET_DEVICE_PLUGINS));
    }

    #[test]
    fn a_root_without_a_kubelet_uses_its_own_device_plugin_directory() {
        let host = FakeHost::new();
        host.create_dir("/var/lib/kubelet/plugins_registry");
        host.add_process("kubelet");
        host.create_dir("/data/plugins_registry");
        host.create_dir("/data/device-plugins");

        let node = locate(&host, Some("/data"));
        assert!(node.kubelet.is_none());
        assert_eq!(node.dirs.device_plugins, Path::new("/data/device-plugins"));
    }

    #[test]
    fn nodeplugs_own_root_is_examined_unless_a_kubelet_has_run() {
        let host = FakeHost::new();
        host.create_dir("/var/lib/nodeplug/plugins_registry");
        host.create_dir("/var/lib/nodeplug/device-plugins");
        host.create_dir("/var/lib/kubelet/plugins_registry");
        let dirs = locate(&host, None).dirs;
        assert_eq!(dirs.root, Path::new("/var/lib/nodeplug"));
        assert_eq!(dirs.device_plugins, dirs.root.join("device-plugins"));

        host.create_dir("/var/lib/kubelet/pod-resources");
        assert_eq!(locate(&host, None).dirs.root, Path::new("/var/lib/kubelet"));
    }

    #[test]
    fn a_well_known_root_with_a_listening_kubelet_is_preferred() {
        let host = FakeHost::new();
        host.create_dir("/var/lib/kubelet/plugins_registry");
        host.create_dir("/var/data/kubelet/plugins_registry");
        assert_eq!(locate(&host, None).dirs.root, Path::new("/var/lib/kubelet"));

        let socket = host.path("/var/data/kubelet/pod-resources/kubelet.sock");
        let _kubelet = UnixListener::bind(socket).unwrap();
        assert_eq!(
            locate(&host, None).dirs.root,
            Path::new("/var/data/kubelet")
        );
    }
}
