//! Finds the directories in which a node's plugins belong, and the node's name.
#![expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use nodeplug_wire::{disk, is_listening};

use super::host_root::HostRoot;
use super::kubelet::{DEFAULT_ROOT, Kubelet};
use crate::error::Step;

/// The kubelet's root in the common distributions, the most common first.
pub(crate) const USUAL_ROOTS: [&str; 7] = [
    DEFAULT_ROOT,
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
    "/opt/rke/var/lib/kubelet",
    "/var/vcap/data/kubelet",
    "/var/data/kubelet",
];

/// The directory in a root that the kubelet watches for registration sockets.
pub(crate) const REGISTRY: &str = "plugins_registry";

/// The kubelet uses this directory whatever its root.
const KUBELET_DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";
const DEFAULT_VOLUME_PLUGINS: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";

/// What the user has said of the node. Whatever is `None` is looked for.
#[derive(Debug, Default)]
pub(crate) struct Overrides {
    pub(crate) host_root: Option<PathBuf>,
    pub(crate) root: Option<PathBuf>,
    pub(crate) device_plugins: Option<PathBuf>,
    pub(crate) volume_plugins: Option<PathBuf>,
    pub(crate) name: Option<String>,
}

/// The node that is examined.
///
/// Its paths are as the node sees them. To open one, pass it through [`Node::reach`].
#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) host: Arc<HostRoot>,
    pub(crate) root: PathBuf,
    pub(crate) device_plugins: PathBuf,
    pub(crate) volume_plugins: PathBuf,
    pub(crate) name: Option<String>,
    /// The kubelet that runs in `root`. One that is built into k3s cannot be seen.
    pub(crate) kubelet: Option<Kubelet>,
}

impl Node {
    /// Fails unless the node has a registry that we may read. This blocks on the disk.
    pub(crate) fn locate(overrides: Overrides) -> Result<Self, Step> {
        let path = overrides.host_root.unwrap_or_else(|| "/".into());
        let host = HostRoot::open(&path).map_err(|source| Step::OpenHostRoot { path, source })?;

        let given_root = overrides.root.map(absolute).transpose()?;
        let kubelet = find_kubelet(&host, given_root.as_deref());
        let root = match (&given_root, kubelet.as_ref().and_then(Kubelet::root)) {
            (Some(given), _) => given.clone(),
            (None, Some(of_kubelet)) => of_kubelet.to_owned(),
            (None, None) => find_usual_root(&host).ok_or(Step::FindRoot)?,
        };

        let path = root.join(REGISTRY);
        if let Err(source) = fs::read_dir(host.resolve(&path)) {
            return Err(Step::ReadRegistry { path, source });
        }

        let found = match &kubelet {
            Some(kubelet) => PluginDirs::of_kubelet(kubelet, &host),
            None if given_root.is_some() => PluginDirs::inside(&root, &host),
            None => PluginDirs::default(),
        };
        Ok(Self {
            device_plugins: absolute(overrides.device_plugins.unwrap_or(found.device_plugins))?,
            volume_plugins: absolute(overrides.volume_plugins.unwrap_or(found.volume_plugins))?,
            name: overrides
                .name
                .or_else(|| kubelet.as_ref().map(Kubelet::node_name)),
            host: Arc::new(host),
            root,
            kubelet,
        })
    }

    /// The path by which we reach one of the node's. It fails if that leads into a mount that hangs.
    pub(crate) async fn reach(&self, path: &Path) -> io::Result<PathBuf> {
        let (host, owned) = (self.host.clone(), path.to_owned());
        let unresolved = self
            .host
            .path()
            .join(path.strip_prefix("/").unwrap_or(path));
        disk::run(&unresolved, move || {
            let resolved = host.resolve(owned);
            // Resolving does not look into a mount at the very end of the path.
            let _ = resolved.metadata();
            resolved
        })
        .await
    }

    pub(crate) fn registry(&self) -> PathBuf {
        self.root.join(REGISTRY)
    }
}

/// The directories that a kubelet keeps apart from its root.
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
    fn of_kubelet(kubelet: &Kubelet, host: &HostRoot) -> Self {
        let mut dirs = Self::default();
        if let Some(dir) = kubelet.volume_plugin_dir(host) {
            dirs.volume_plugins = dir;
        }
        dirs
    }

    /// For a root that is no kubelet's. It may be that of `nodeplug run`, which has both inside.
    fn inside(root: &Path, host: &HostRoot) -> Self {
        let mut dirs = Self::default();

        // The root is only listed, since either may be a mount that hangs.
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

fn absolute(path: PathBuf) -> Result<PathBuf, Step> {
    std::path::absolute(path).map_err(Step::System)
}

/// The first kubelet whose root has a registry, and is `wanted_root` if that is given.
fn find_kubelet(host: &HostRoot, wanted_root: Option<&Path>) -> Option<Kubelet> {
    for process in host.processes() {
        let Some(kubelet) = Kubelet::of_process(&process, host) else {
            continue;
        };
        let Some(root) = kubelet.root() else {
            continue;
        };

        let is_wanted = wanted_root.is_none_or(|wanted| host.resolve(wanted) == host.resolve(root));
        if is_wanted && host.resolve(root.join(REGISTRY)).exists() {
            return Some(kubelet);
        }
    }
    None
}

/// The first of the usual roots in which a kubelet answers, or else the first with a registry.
fn find_usual_root(host: &HostRoot) -> Option<PathBuf> {
    let mut first = None;
    for root in USUAL_ROOTS.map(PathBuf::from) {
        // A root that is closed to us counts as there, so that the user is told to run as root.
        let registry = host.resolve(root.join(REGISTRY));
        if !registry.try_exists().unwrap_or(true) {
            continue;
        }

        if is_listening(&host.resolve(root.join("pod-resources/kubelet.sock"))) {
            return Some(root);
        }
        first.get_or_insert(root);
    }
    first
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::super::host_root::fake::FakeHost;
    use super::*;

    fn locate(host: &FakeHost, root: Option<&str>) -> Node {
        let overrides = Overrides {
            host_root: Some(host.root().path().into()),
            root: root.map(PathBuf::from),
            ..Overrides::default()
        };
        Node::locate(overrides).unwrap()
    }

    #[test]
    fn a_running_kubelet_gives_the_root_and_the_name() {
        let host = FakeHost::new();
        host.dir("/var/lib/kubelet/plugins_registry");
        host.dir("/data/plugins_registry");
        host.process("kubelet --root-dir=/data --hostname-override=a");

        let node = locate(&host, None);
        assert_eq!(node.root, Path::new("/data"));
        assert_eq!(node.name.as_deref(), Some("a"));
    }

    #[test]
    fn a_kubelets_device_plugins_do_not_move_with_its_root() {
        let host = FakeHost::new();
        host.dir("/data/plugins_registry");
        host.dir("/data/device-plugins");
        host.process("kubelet --root-dir=/data");

        let node = locate(&host, Some("/data"));
        assert_eq!(node.device_plugins, Path::new(KUBELET_DEVICE_PLUGINS));
    }

    #[test]
    fn a_root_that_is_no_kubelets_has_its_own_device_plugins() {
        let host = FakeHost::new();
        host.dir("/var/lib/kubelet/plugins_registry");
        host.process("kubelet");
        host.dir("/data/plugins_registry");
        host.dir("/data/device-plugins");

        let node = locate(&host, Some("/data"));
        assert!(node.kubelet.is_none());
        assert_eq!(node.device_plugins, Path::new("/data/device-plugins"));
    }

    #[test]
    fn of_the_usual_roots_one_in_which_a_kubelet_answers_is_preferred() {
        let host = FakeHost::new();
        host.dir("/var/lib/kubelet/plugins_registry");
        host.dir("/var/data/kubelet/plugins_registry");
        assert_eq!(locate(&host, None).root, Path::new("/var/lib/kubelet"));

        let socket = host.path("/var/data/kubelet/pod-resources/kubelet.sock");
        let _kubelet = UnixListener::bind(socket).unwrap();
        assert_eq!(locate(&host, None).root, Path::new("/var/data/kubelet"));
    }
}
