//! Finds plugin sockets outside all known directories, by searching the node's processes.
//!
//! Connecting to a socket can start a service or take over a console, so it is not safe to call
//! every socket on a node. This returns only the sockets whose path, or whose process's command
//! line, suggests a kubelet plugin.
#![expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use nodeplug_util::FileId;
use nodeplug_wire::proto::device::KUBELET_SOCKET;

use super::host_root::HostRoot;
use super::locate::LocalNode;
use super::mounts::MountTable;
use super::sockets::{Place, Socket};
use nodeplug_util::procfs::{Listener, Process};

const WORDS_IN_PATH: [&str; 4] = [
    "plugins_registry",
    "registration",
    "device-plugin",
    "reg.sock",
];
const WORDS_IN_COMMAND: [&str; 3] = ["kubelet", "registrar", "device-plugin"];

#[derive(Debug, Default)]
pub(crate) struct Strays {
    pub(crate) sockets: Vec<Socket>,
    /// The number of processes whose file descriptors we may not read.
    pub(crate) inaccessible_processes: usize,
}

/// One search through the node's processes.
struct Search<'a> {
    node: &'a LocalNode,
    node_mounts: MountTable,
    /// The directories whose sockets are listed already, at any depth.
    walked: &'a HashSet<FileId>,
    seen: HashSet<FileId>,
    found: Strays,
}

impl Strays {
    /// Searches all processes. This blocks, and can take a long time on a busy node.
    pub(crate) fn of(node: &LocalNode, walked: &HashSet<FileId>) -> Self {
        let mut search = Search {
            node,
            node_mounts: MountTable::of(&node.host.own_process()),
            walked,
            seen: HashSet::new(),
            found: Self::default(),
        };

        let mut listeners_by_namespace = HashMap::new();
        for process in node.host.processes() {
            if node.kubelet_process() == Some(&process) {
                continue;
            }
            let listeners = listeners_by_namespace
                .entry(process.namespace("net"))
                .or_insert_with(|| process.listeners_in_namespace());
            search.add_process(&process, listeners);
        }
        search.found
    }
}

impl Search<'_> {
    /// `listeners` contains the listening sockets of the process's whole network namespace.
    fn add_process(&mut self, process: &Process, listeners: &[Listener]) {
        let own = match process.descriptors() {
            Ok(descriptors) => descriptors.sockets,
            Err(error) => {
                if error.kind() == io::ErrorKind::PermissionDenied {
                    self.found.inaccessible_processes += 1;
                }
                return;
            }
        };
        for listener in listeners {
            if own.contains(&listener.inode) {
                self.add_listener(process, &process.absolute(&listener.bound_at));
            }
        }
    }

    fn add_listener(&mut self, process: &Process, bound_at: &Path) {
        let (Some(own_dir), Some(bound_name)) = (bound_at.parent(), bound_at.file_name()) else {
            return;
        };
        let command = process.args().join(" ");
        let is_plugins_program = WORDS_IN_COMMAND.iter().any(|word| command.contains(word));
        let (view, dir, place) = self.locate(process, own_dir);
        let is_plugins_path =
            |name: &Path| has_word(&own_dir.join(name)) || has_word(&dir.join(name));

        // Our SDK binds to a name that starts with a dot, and then renames the file.
        let was_renamed = bound_name.as_encoded_bytes().starts_with(b".");
        if !is_plugins_program && !is_plugins_path(bound_name.as_ref()) && !was_renamed {
            return;
        }
        let resolved = view.resolve(&dir);
        if self.is_walked(&resolved) {
            return;
        }

        for (name, id) in sockets_in(&resolved) {
            let is_wanted = is_plugins_path(&name) || (is_plugins_program && name == bound_name);
            if is_wanted && name != Path::new(KUBELET_SOCKET) && self.seen.insert(id) {
                self.found.sockets.push(Socket {
                    view: Arc::clone(&view),
                    path: dir.join(name),
                    place,
                    is_symlink: false,
                });
            }
        }
    }

    /// Translates a process's directory to its path on the node. If the node cannot reach the
    /// directory, returns the path inside the container.
    fn locate(&self, process: &Process, dir: &Path) -> (Arc<HostRoot>, PathBuf, Place) {
        let host = &self.node.host;
        let view = host.as_seen_by(process);
        if Arc::ptr_eq(&view, host) {
            return (view, dir.to_owned(), Place::Unwatched);
        }

        let dir = view.real_path(dir);
        let mounts = MountTable::of(process);
        match mounts.translate(&dir, &self.node_mounts) {
            Some(on_node) if on_node == dir || !mounts.is_in_root_mount(&dir) => {
                (Arc::clone(host), on_node, Place::Unwatched)
            }
            _ => (view, dir, Place::InContainer),
        }
    }

    fn is_walked(&self, dir: &Path) -> bool {
        let mut ids = dir.ancestors().flat_map(FileId::at);
        ids.any(|id| self.walked.contains(&id))
    }
}

fn has_word(path: &Path) -> bool {
    let path = path.to_string_lossy();
    WORDS_IN_PATH.iter().any(|word| path.contains(word))
}

/// Returns the name and the identity of each socket in `dir`.
fn sockets_in(dir: &Path) -> Vec<(PathBuf, FileId)> {
    let mut sockets = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_socket())
            && let Ok(metadata) = entry.metadata()
        {
            sockets.push((entry.file_name().into(), FileId::of(&metadata)));
        }
    }
    sockets
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;
    use crate::doctor::collect::host::locate::Overrides;

    /// Returns the sockets that are found when `command` has bound `bound_at` and the socket
    /// `files` exist.
    fn found(command: &str, bound_at: &str, files: &[&str]) -> Vec<String> {
        let host = FakeHost::new();
        host.dir("/k/plugins_registry");
        for file in files {
            UnixListener::bind(host.path(file)).unwrap();
        }
        host.process(command);
        host.link("/proc/7/fd/3", "socket:[55]");
        let line = format!("0: 00000002 00000000 00010000 0001 01 55 {bound_at}\n");
        host.file("/proc/1/net/unix", &line);
        host.file("/proc/7/net/unix", &line);

        let overrides = Overrides {
            host_root: Some(host.root().path().into()),
            root: Some("/k".into()),
            ..Overrides::default()
        };
        let walked = HashSet::from([FileId::at(&host.path("/k/plugins_registry")).unwrap()]);
        let strays = Strays::of(&LocalNode::locate(overrides).unwrap(), &walked);
        let paths = strays
            .sockets
            .iter()
            .map(|socket| socket.path.display().to_string());
        paths.collect()
    }

    #[test]
    fn another_programs_socket_is_not_called() {
        assert_eq!(found("postgres", "/run/db", &["/run/db"]), [""; 0]);
    }

    #[test]
    fn only_the_socket_that_a_plugin_process_bound_is_found() {
        let files = ["/run/a", "/run/db"];
        assert_eq!(found("gpu-device-plugin", "/run/a", &files), ["/run/a"]);
    }

    #[test]
    fn a_socket_that_was_renamed_is_found_by_its_new_name() {
        let files = ["/run/a-reg.sock", "/run/db"];
        assert_eq!(found("driver", "/run/.1f", &files), ["/run/a-reg.sock"]);
    }

    #[test]
    fn a_socket_below_the_registry_is_not_a_stray() {
        let socket = "/k/plugins_registry/a/b";
        assert_eq!(found("registrar", socket, &[socket]), [""; 0]);
    }
}
