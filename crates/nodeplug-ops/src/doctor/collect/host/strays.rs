//! Finds strays, which are plugin sockets outside all known directories, by searching the node's
//! processes.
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
use super::sockets::{DirKind, Socket};
use nodeplug_util::procfs::{Listener, Process};

const PLUGIN_PATH_KEYWORDS: [&str; 4] = [
    "plugins_registry",
    "registration",
    "device-plugin",
    "reg.sock",
];
const PLUGIN_COMMAND_KEYWORDS: [&str; 3] = ["kubelet", "registrar", "device-plugin"];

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
    /// The directories that were already walked. Their sockets, at any depth, are not strays.
    walked: &'a HashSet<FileId>,
    seen: HashSet<FileId>,
    found: Strays,
}

impl Strays {
    /// Searches all processes. This blocks, and can take a long time on a busy node.
    pub(crate) fn find(node: &LocalNode, walked: &HashSet<FileId>) -> Self {
        let mut search = Search {
            node,
            node_mounts: MountTable::read(&node.host_root.process_in_node_namespaces()),
            walked,
            seen: HashSet::new(),
            found: Self::default(),
        };

        let mut listeners_by_namespace = HashMap::new();
        for process in node.host_root.processes() {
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
    /// Adds the strays that `process` listens on. `listeners` contains the listening sockets of the
    /// process's whole network namespace.
    fn add_process(&mut self, process: &Process, listeners: &[Listener]) {
        let process_sockets = match process.descriptors() {
            Ok(descriptors) => descriptors.socket_inodes,
            Err(error) => {
                if error.kind() == io::ErrorKind::PermissionDenied {
                    self.found.inaccessible_processes += 1;
                }
                return;
            }
        };
        for listener in listeners {
            if process_sockets.contains(&listener.inode) {
                self.add_listener(process, &process.absolute_path(&listener.bound_path));
            }
        }
    }

    fn add_listener(&mut self, process: &Process, bound_at: &Path) {
        let (Some(bound_dir), Some(bound_name)) = (bound_at.parent(), bound_at.file_name()) else {
            return;
        };
        let command = process.args().join(" ");
        let is_plugin_command = PLUGIN_COMMAND_KEYWORDS
            .iter()
            .any(|word| command.contains(word));
        let (view, dir, dir_kind) = self.translate_dir(process, bound_dir);
        let is_plugin_path = |name: &Path| {
            has_plugin_keyword(&bound_dir.join(name)) || has_plugin_keyword(&dir.join(name))
        };

        // Our SDK binds to a name that starts with a dot, and then renames the file. The kernel
        // still lists the socket under the old name, so its current name has to be found by listing
        // the directory.
        let was_renamed = bound_name.as_encoded_bytes().starts_with(b".");
        if !is_plugin_command && !is_plugin_path(bound_name.as_ref()) && !was_renamed {
            return;
        }
        let resolved = view.resolve(&dir);
        if self.is_in_walked_dir(&resolved) {
            return;
        }

        for (name, id) in sockets_in(&resolved) {
            let is_wanted = is_plugin_path(&name) || (is_plugin_command && name == bound_name);
            if is_wanted && name != Path::new(KUBELET_SOCKET) && self.seen.insert(id) {
                self.found.sockets.push(Socket {
                    view: Arc::clone(&view),
                    path: dir.join(name),
                    dir_kind,
                    is_symlink: false,
                });
            }
        }
    }

    /// Translates a process's directory to its path on the node. If the node cannot reach the
    /// directory, returns the path inside the container.
    fn translate_dir(&self, process: &Process, dir: &Path) -> (Arc<HostRoot>, PathBuf, DirKind) {
        let host = &self.node.host_root;
        let view = host.as_seen_by(process);
        if Arc::ptr_eq(&view, host) {
            return (view, dir.to_owned(), DirKind::Unwatched);
        }

        let dir = view.real_path(dir);
        let mounts = MountTable::read(process);
        match mounts.translate(&dir, &self.node_mounts) {
            Some(on_node) if on_node == dir || !mounts.is_in_root_mount(&dir) => {
                (Arc::clone(host), on_node, DirKind::Unwatched)
            }
            _ => (view, dir, DirKind::InContainer),
        }
    }

    fn is_in_walked_dir(&self, dir: &Path) -> bool {
        let mut ids = dir.ancestors().flat_map(FileId::at);
        ids.any(|id| self.walked.contains(&id))
    }
}

fn has_plugin_keyword(path: &Path) -> bool {
    let path = path.to_string_lossy();
    PLUGIN_PATH_KEYWORDS.iter().any(|word| path.contains(word))
}

/// Returns the name and the identity of each socket in `dir`.
fn sockets_in(dir: &Path) -> Vec<(PathBuf, FileId)> {
    let mut sockets = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_socket())
            && let Ok(metadata) = entry.metadata()
        {
            sockets.push((entry.file_name().into(), FileId::from_metadata(&metadata)));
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

    /// Returns the strays that are found when a process that runs `command` has bound a socket at
    /// `bound_at`, and socket files exist at the paths in `files`.
    fn find_strays(command: &str, bound_at: &str, files: &[&str]) -> Vec<String> {
        let host = FakeHost::new();
        host.create_dir("/k/plugins_registry");
        for file in files {
            UnixListener::bind(host.path(file)).unwrap();
        }
        host.add_process(command);
        host.create_symlink("/proc/7/fd/3", "socket:[55]");
        let line = format!("0: 00000002 00000000 00010000 0001 01 55 {bound_at}\n");
        host.write_file("/proc/1/net/unix", &line);
        host.write_file("/proc/7/net/unix", &line);

        let overrides = Overrides {
            host_root: Some(host.root().path().into()),
            root: Some("/k".into()),
            ..Overrides::default()
        };
        let walked = HashSet::from([FileId::at(&host.path("/k/plugins_registry")).unwrap()]);
        let strays = Strays::find(&LocalNode::locate(overrides).unwrap(), &walked);
        let paths = strays
            .sockets
            .iter()
            .map(|socket| socket.path.display().to_string());
        paths.collect()
    }

    #[test]
    fn another_programs_socket_is_not_called() {
        assert_eq!(find_strays("postgres", "/run/db", &["/run/db"]), [""; 0]);
    }

    #[test]
    fn only_the_socket_that_a_plugin_process_bound_is_found() {
        let files = ["/run/a", "/run/db"];
        assert_eq!(
            find_strays("gpu-device-plugin", "/run/a", &files),
            ["/run/a"]
        );
    }

    #[test]
    fn a_socket_that_was_renamed_is_found_by_its_new_name() {
        let files = ["/run/a-reg.sock", "/run/db"];
        assert_eq!(
            find_strays("driver", "/run/.1f", &files),
            ["/run/a-reg.sock"]
        );
    }

    #[test]
    fn a_socket_below_the_registry_is_not_a_stray() {
        let socket = "/k/plugins_registry/a/b";
        assert_eq!(find_strays("registrar", socket, &[socket]), [""; 0]);
    }
}
