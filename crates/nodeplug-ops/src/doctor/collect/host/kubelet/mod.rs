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
    /// `None` if its arguments are erased or hidden.
    pub(crate) settings: Option<Settings>,
}

impl Kubelet {
    /// Returns all kubelets, starting with those that listen in the node's own network namespace.
    /// This does blocking I/O.
    pub(crate) fn find_all(host: &Arc<HostRoot>) -> Vec<Self> {
        let processes = host.processes();
        let mut sockets = host.own_process().listeners_in_namespace();
        sockets.retain(|socket| root_of(socket).is_some());

        // Try the processes named like a kubelet first. That usually avoids reading the file
        // descriptors of every other process.
        let (named, others): (Vec<_>, Vec<_>) = processes
            .into_iter()
            .partition(|process| settings::is_named_kubelet(&process.args()));

        let mut serving = Vec::new();
        let mut known_by_name = Vec::new();
        for process in named {
            match take_root(&process, &mut sockets) {
                Some(root) => serving.extend(Self::of(process, Some(root), host)),
                None => known_by_name.extend(Self::of(process, None, host)),
            }
        }
        for process in others {
            if let Some(root) = take_root(&process, &mut sockets) {
                serving.extend(Self::of(process, Some(root), host));
            }
        }

        for root in sockets.iter().filter_map(root_of) {
            let same_root = known_by_name.iter().position(|named| named.root == root);
            serving.push(match same_root {
                Some(index) => known_by_name.remove(index),
                None => Self::with_hidden_process(root, host),
            });
        }
        serving.extend(known_by_name);
        serving
    }

    /// Returns `None` if the root is known neither from the socket nor from the flags.
    fn of(process: Process, root: Option<PathBuf>, host: &Arc<HostRoot>) -> Option<Self> {
        let view = host.as_seen_by(&process);
        let settings = Settings::of(&process, &view);
        let root = match root {
            Some(root) => root,
            None => settings.as_ref()?.root()?.to_owned(),
        };
        Some(Self {
            root: process.absolute(&root),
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
        let chosen = self.settings.as_ref().and_then(Settings::hostname_override);
        // The kubelet normalizes both names in the same way.
        chosen.unwrap_or(&hostname).trim().to_lowercase()
    }
}

/// Returns the root of the kubelet that listens on `socket`, or `None` if it is not a kubelet's
/// socket.
fn root_of(socket: &Listener) -> Option<&Path> {
    let dir = socket.bound_at.parent()?;
    if !dir.ends_with(POD_RESOURCES) {
        return None;
    }
    dir.parent()
}

/// If `process` owns one of the kubelet `sockets`, removes that socket from the list and returns
/// its root directory.
fn take_root(process: &Process, sockets: &mut Vec<Listener>) -> Option<PathBuf> {
    if sockets.is_empty() {
        return None;
    }
    let own = process.descriptors().ok()?.sockets;
    let index = sockets
        .iter()
        .position(|socket| own.contains(&socket.inode))?;
    root_of(&sockets.remove(index)).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;

    fn host_with_socket() -> FakeHost {
        let host = FakeHost::new();
        let line = "0: 00000002 00000000 00010000 0001 01 55 /data/pod-resources/123\n";
        host.file("/proc/1/net/unix", line);
        host
    }

    fn find(host: &FakeHost) -> Vec<Kubelet> {
        Kubelet::find_all(&Arc::new(host.root()))
    }

    #[test]
    fn a_program_that_has_erased_its_arguments_is_found_by_its_socket() {
        let host = host_with_socket();
        host.process("k3s server");
        host.link("/proc/7/fd/3", "socket:[55]");

        let [kubelet] = &find(&host)[..] else {
            panic!()
        };

        assert_eq!(kubelet.root, Path::new("/data"));
        assert_eq!(kubelet.process, Some(Process::at(host.path("/proc/7"))));
        assert!(kubelet.settings.is_none());
    }

    #[test]
    fn the_root_is_found_from_the_socket_even_if_the_process_is_hidden() {
        let [kubelet] = &find(&host_with_socket())[..] else {
            panic!()
        };

        assert_eq!(kubelet.root, Path::new("/data"));
        assert!(kubelet.process.is_none());
    }

    #[test]
    fn a_kubelet_whose_descriptors_are_hidden_is_found_once() {
        let host = host_with_socket();
        host.process("kubelet --root-dir=/data --hostname-override=Node-A");

        let [kubelet] = &find(&host)[..] else {
            panic!()
        };

        assert_eq!(kubelet.node_name(), "node-a");
    }

    #[test]
    fn another_program_is_not_mistaken_for_a_kubelet() {
        let host = FakeHost::new();
        host.process("/bin/less kubelet --kubeconfig=a");
        assert!(find(&host).is_empty());
    }
}
