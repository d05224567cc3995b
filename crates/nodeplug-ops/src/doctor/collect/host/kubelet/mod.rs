//! Finds the node's kubelets, by their listening sockets and by their program names.
//!
//! Every kubelet listens on a socket in `pod-resources/` under its root, and the kernel lists that
//! socket with its path. So the root can be found even when the process has erased its command-line
//! arguments, as k3s does, or when we may not inspect the process. A kubelet that has not created
//! its socket yet is found by its program name.

mod settings;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_util::procfs::{Listener, Process};

use super::host_root::HostRoot;

pub(crate) use settings::Settings;

/// The subdirectory of the kubelet's root that contains the socket of the PodResources API.
pub(crate) const POD_RESOURCES: &str = "pod-resources";

/// A running kubelet, or a program that has one built in.
#[derive(Debug)]
pub(crate) struct Kubelet {
    /// `None` if we can see the kubelet's socket, but not which process owns it.
    pub(crate) process: Option<Process>,
    /// The root directory, as the kubelet sees it.
    pub(crate) root: PathBuf,
    /// The file system as the kubelet sees it. This is the node's file system, unless the kubelet
    /// runs in a container.
    pub(crate) view: Arc<HostRoot>,
    /// `None` if the process has erased its command-line arguments, or if we cannot see them.
    pub(crate) settings: Option<Settings>,
}

impl Kubelet {
    /// Returns all kubelets, starting with those that listen in the node's own network namespace.
    /// This does blocking I/O.
    pub(crate) fn find_all(host: &Arc<HostRoot>) -> Vec<Self> {
        let processes = host.processes();
        let mut sockets = host.process_in_node_namespaces().listeners_in_namespace();
        sockets.retain(|socket| root_from_socket(socket).is_some());

        // Try the processes named like a kubelet first. That usually avoids reading the file
        // descriptors of every other process.
        let (named_kubelet, others): (Vec<_>, Vec<_>) = processes
            .into_iter()
            .partition(|process| settings::is_named_kubelet(&process.args()));

        let mut kubelets = Vec::new();
        let mut found_by_name = Vec::new();
        for process in named_kubelet {
            match take_socket_root(&process, &mut sockets) {
                Some(root) => kubelets.extend(Self::from_process(process, Some(root), host)),
                None => found_by_name.extend(Self::from_process(process, None, host)),
            }
        }
        for process in others {
            if let Some(root) = take_socket_root(&process, &mut sockets) {
                kubelets.extend(Self::from_process(process, Some(root), host));
            }
        }

        for root in sockets.iter().filter_map(root_from_socket) {
            let same_root = found_by_name
                .iter()
                .position(|kubelet| kubelet.root == root);
            kubelets.push(match same_root {
                Some(index) => found_by_name.remove(index),
                None => Self::with_hidden_process(root, host),
            });
        }
        kubelets.extend(found_by_name);
        kubelets
    }

    /// Returns `None` if the root is known neither from the socket nor from the flags.
    fn from_process(process: Process, root: Option<PathBuf>, host: &Arc<HostRoot>) -> Option<Self> {
        let view = host.as_seen_by(&process);
        let settings = Settings::read(&process, &view);
        let root = match root {
            Some(root) => root,
            None => settings.as_ref()?.root()?.to_owned(),
        };
        Some(Self {
            root: process.absolute_path(&root),
            process: Some(process),
            view,
            settings,
        })
    }

    fn with_hidden_process(root: &Path, host: &Arc<HostRoot>) -> Self {
        Self {
            process: None,
            root: root.to_owned(),
            view: Arc::clone(host),
            settings: None,
        }
    }

    /// Returns the name of the kubelet's Node. If the settings are unknown, this is the default
    /// name, which is the hostname.
    pub(crate) fn node_name(&self) -> String {
        let system = rustix::system::uname();
        let hostname = system.nodename().to_string_lossy();
        let name_override = self.settings.as_ref().and_then(Settings::hostname_override);
        // The kubelet trims and lowercases both the override and the hostname.
        name_override.unwrap_or(&hostname).trim().to_lowercase()
    }
}

/// Returns the root of the kubelet that listens on `socket`, or `None` if it is not a kubelet's
/// socket.
fn root_from_socket(socket: &Listener) -> Option<&Path> {
    let dir = socket.bound_path.parent()?;
    if !dir.ends_with(POD_RESOURCES) {
        return None;
    }
    dir.parent()
}

/// If `process` owns one of the kubelet `sockets`, removes that socket from the list and returns
/// its root directory.
fn take_socket_root(process: &Process, sockets: &mut Vec<Listener>) -> Option<PathBuf> {
    if sockets.is_empty() {
        return None;
    }
    let process_sockets = process.descriptors().ok()?.socket_inodes;
    let index = sockets
        .iter()
        .position(|socket| process_sockets.contains(&socket.inode))?;
    root_from_socket(&sockets.remove(index)).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;

    fn host_with_kubelet_socket() -> FakeHost {
        let host = FakeHost::new();
        let line = "0: 00000002 00000000 00010000 0001 01 55 /data/pod-resources/123\n";
        host.write_file("/proc/1/net/unix", line);
        host
    }

    fn find_kubelets(host: &FakeHost) -> Vec<Kubelet> {
        Kubelet::find_all(&Arc::new(host.root()))
    }

    #[test]
    fn a_program_that_has_erased_its_arguments_is_found_by_its_socket() {
        let host = host_with_kubelet_socket();
        host.add_process("k3s server");
        host.create_symlink("/proc/7/fd/3", "socket:[55]");

        let [kubelet] = &find_kubelets(&host)[..] else {
            panic!()
        };

        assert_eq!(kubelet.root, Path::new("/data"));
        assert_eq!(
            kubelet.process,
            Some(Process::from_dir(host.path("/proc/7")))
        );
        assert!(kubelet.settings.is_none());
    }

    #[test]
    fn the_root_is_found_from_the_socket_even_if_the_process_is_hidden() {
        let [kubelet] = &find_kubelets(&host_with_kubelet_socket())[..] else {
            panic!()
        };

        assert_eq!(kubelet.root, Path::new("/data"));
        assert!(kubelet.process.is_none());
    }

    #[test]
    fn a_kubelet_whose_descriptors_are_hidden_is_found_once() {
        let host = host_with_kubelet_socket();
        host.add_process("kubelet --root-dir=/data --hostname-override=Node-A");

        let [kubelet] = &find_kubelets(&host)[..] else {
            panic!()
        };

        assert_eq!(kubelet.node_name(), "node-a");
    }

    #[test]
    fn another_program_is_not_mistaken_for_a_kubelet() {
        let host = FakeHost::new();
        host.add_process("/bin/less kubelet --kubeconfig=a");
        assert!(find_kubelets(&host).is_empty());
    }
}
