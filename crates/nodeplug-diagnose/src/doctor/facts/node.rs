//! Where the kubelet keeps things. Paths are as the node sees them until [`Node::reach`] is asked.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use serde_json::Value;

use crate::CouldNotLook;

pub(crate) const USUAL_ROOTS: [&str; 7] = [
    "/var/lib/kubelet",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
    "/opt/rke/var/lib/kubelet",
    "/var/vcap/data/kubelet",
    "/var/data/kubelet",
];
const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";
const VOLUME_PLUGINS: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
pub(crate) const REGISTRY: &str = "plugins_registry";
const MAX_LINKS: usize = 40;

pub struct RootArgs {
    pub root_dir: Option<PathBuf>,
    pub device_plugin_dir: Option<PathBuf>,
    pub volume_plugin_dir: Option<PathBuf>,
}

#[derive(Debug, Default)]
pub struct Node {
    pub(crate) host_root: PathBuf,
    pub(crate) root: PathBuf,
    pub(crate) device_plugins: PathBuf,
    pub(crate) volume_plugins: PathBuf,
    pub name: Option<String>,
    pub(crate) kubelet: Option<Kubelet>,
}

/// A running kubelet, or a program that has one built in.
#[derive(Debug)]
pub(crate) struct Kubelet {
    pub(crate) uid: u32,
    args: Vec<String>,
}

impl Kubelet {
    fn read(process: &Path, node: &Node) -> Option<Self> {
        let line = fs::read(process.join("cmdline")).ok()?;
        let words: Vec<String> = String::from_utf8_lossy(&line)
            .split('\0')
            .map(Into::into)
            .collect();
        let outer = Self {
            uid: process.metadata().ok()?.uid(),
            args: words,
        };
        let args = match Path::new(outer.args.first()?).file_name()?.to_str()? {
            "kubelet" => return Some(outer),
            "kubelite" => {
                fs::read_to_string(node.reach(Path::new(outer.flag("kubelet-args-file")?)))
                    .ok()?
                    .split_whitespace()
                    .map(|word| word.replace('"', ""))
                    .collect()
            }
            _ => return None,
        };
        Some(Self { args, ..outer })
    }

    /// The last one wins. A value that a wrapper has yet to expand is of no use.
    pub(crate) fn flag(&self, name: &str) -> Option<&str> {
        let value = |(index, arg): (usize, &String)| match arg
            .strip_prefix("--")?
            .replace('_', "-")
            .strip_prefix(name)?
        {
            "" => Some((index + 1, 0)),
            rest => rest.starts_with('=').then_some((index, name.len() + 3)),
        };
        let (index, start) = self.args.iter().enumerate().rev().find_map(value)?;
        self.args
            .get(index)?
            .get(start..)
            .filter(|value| !value.is_empty() && !value.contains('$'))
    }

    fn root(&self, node: &Node) -> Option<PathBuf> {
        let is_set = self.args.iter().any(|arg| arg.starts_with("--root-dir"));
        let root = PathBuf::from(
            self.flag("root-dir")
                .or((!is_set).then_some(USUAL_ROOTS[0]))?,
        );
        node.reach(&root.join(REGISTRY)).exists().then_some(root)
    }

    /// The flag wins over drop-in files, and those over the configuration file.
    fn volume_plugins(&self, node: &Node) -> Option<PathBuf> {
        let listed = self
            .flag("config-dir")
            .and_then(|dir| fs::read_dir(node.reach(dir.as_ref())).ok());
        let mut files: Vec<_> = listed
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .filter(|file| file.extension() == Some("conf".as_ref()))
            .collect();
        files.sort();
        let configured = |file: PathBuf| {
            Some(
                serde_saphyr::from_str::<Value>(&fs::read_to_string(file).ok()?).ok()?["volumePluginDir"]
                    .as_str()?
                    .into(),
            )
        };
        let files = self
            .flag("config")
            .map(|file| node.reach(file.as_ref()))
            .into_iter()
            .chain(files);
        self.flag("volume-plugin-dir")
            .map(Into::into)
            .or_else(|| files.rev().find_map(configured))
    }
}

impl Node {
    pub fn locate(host_root: PathBuf, dirs: RootArgs) -> anyhow::Result<Self> {
        let real = host_root.canonicalize().with_context(|| {
            CouldNotLook(format!("cannot use --host-root {}", host_root.display()))
        })?;
        let mut node = Self {
            host_root: real,
            ..Self::default()
        };
        let given = dirs.root_dir.map(std::path::absolute).transpose()?;
        let kubelets = node
            .processes()
            .filter_map(|process| Kubelet::read(&process, &node));
        let running = kubelets
            .filter_map(|kubelet| Some((kubelet.root(&node)?, kubelet)))
            .find(|(root, _)| {
                given
                    .as_ref()
                    .is_none_or(|given| node.reach(given) == node.reach(root))
            });
        let (running_root, kubelet) = running.unzip();
        // A root that was given, and is no kubelet's, may be that of `nodeplug run`.
        let own = |name: &str| {
            given
                .as_ref()
                .filter(|_| kubelet.is_none())
                .map(|root| root.join(name))
                .filter(|dir| node.reach(dir).is_dir())
        };
        let device_plugins = dirs
            .device_plugin_dir
            .or_else(|| own("device-plugins"))
            .unwrap_or(DEVICE_PLUGINS.into());
        let volume_plugins = dirs
            .volume_plugin_dir
            .or_else(|| own("volumeplugins"))
            .or_else(|| kubelet.as_ref()?.volume_plugins(&node));
        node.device_plugins = std::path::absolute(device_plugins)?;
        node.volume_plugins = std::path::absolute(volume_plugins.unwrap_or(VOLUME_PLUGINS.into()))?;

        let advice = "no kubelet is running here, and none of the usual roots has a plugins_registry; pass --root-dir, --host-root or --cluster";
        node.root = given
            .or(running_root)
            .or_else(|| node.usual_root())
            .context(CouldNotLook(advice.into()))?;
        let registry = node.root.join(REGISTRY);
        fs::read_dir(node.reach(&registry)).with_context(|| {
            CouldNotLook(format!(
                "cannot read {}; check the root, and run as root",
                registry.display()
            ))
        })?;

        let hostname = || {
            rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned()
        };
        node.name = kubelet.as_ref().map(|kubelet| {
            kubelet
                .flag("hostname-override")
                .map_or_else(hostname, Into::into)
                .trim()
                .to_lowercase()
        });
        Ok(Self { kubelet, ..node })
    }

    /// Prefers one in which a kubelet answers. A root that is closed to us counts as there.
    fn usual_root(&self) -> Option<PathBuf> {
        let present = USUAL_ROOTS.iter().map(Path::new).filter(|root| {
            self.reach(&root.join(REGISTRY))
                .try_exists()
                .unwrap_or(true)
        });
        present
            .min_by_key(|root| {
                !nodeplug_wire::is_listening(&self.reach(&root.join("pod-resources/kubelet.sock")))
            })
            .map(Into::into)
    }

    /// The directories of the node's processes.
    pub(crate) fn processes(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let on_host = Some(self.host_root.join("proc")).filter(|proc| proc.join("1").exists());
        let entries = fs::read_dir(on_host.unwrap_or("/proc".into()))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok())
            .map(|entry| entry.path())
    }

    /// Our path to a path of the node. Symlinks are followed here, or an absolute one would lead into our own root.
    pub(crate) fn reach(&self, path: &Path) -> PathBuf {
        let (mut reached, mut rest, mut links) = (self.host_root.clone(), path.to_owned(), 0);
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else {
                return reached;
            };
            let mut next = parts.as_path().to_owned();
            match part {
                Component::RootDir => reached.clone_from(&self.host_root),
                Component::ParentDir if reached != self.host_root => _ = reached.pop(),
                Component::Normal(name) => match reached.join(name).read_link() {
                    Ok(target) if links < MAX_LINKS => {
                        (next, links) = (target.join(next), links + 1)
                    }
                    _ => reached.push(name),
                },
                _ => {}
            }
            rest = next;
        }
    }
}
