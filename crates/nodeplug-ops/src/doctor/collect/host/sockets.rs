//! Lists the sockets in the kubelet's plugin directories, and in directories that plugins use by
//! mistake.

use std::collections::HashSet;
use std::fs::FileType;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use nodeplug_util::disk::{Gap, Walk, WalkEvent};
use nodeplug_util::{FileId, disk};
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use rustix::io::Errno;

use super::host_root::HostRoot;
use super::locate::{LocalNode, WELL_KNOWN_ROOTS};
use crate::doctor::facts::host::{HungPath, REGISTRY_DIR};

/// The reason that is reported when a mount is skipped.
pub(super) const SKIPPED_MOUNT_REASON: &str = "doctor does not search inside mounts";

/// The kind of directory that a socket is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DirKind {
    /// The registry that the kubelet watches.
    Registry,
    /// The directory of `kubelet.sock`.
    DevicePlugins,
    /// Any other directory of the node. The kubelet does not watch it.
    Unwatched,
    /// A directory that exists only inside one container.
    InContainer,
}

#[derive(Debug)]
pub(crate) struct Socket {
    /// The file system that `path` is in.
    pub(crate) view: Arc<HostRoot>,
    pub(crate) path: PathBuf,
    pub(crate) dir_kind: DirKind,
    /// Whether `path` is a symlink, whose target may be a socket. The kubelet treats a symlink to a
    /// socket like the socket itself. The walk does not follow symlinks, because they may lead into
    /// a hung mount.
    pub(crate) is_symlink: bool,
}

/// A directory that was not listed, or was only partly listed.
#[derive(Debug)]
pub(crate) struct UnlistedDir {
    pub(crate) dir: PathBuf,
    pub(crate) reason: String,
    /// Whether the kubelet may use sockets in it that we have not seen.
    pub(crate) may_hide_plugins: bool,
}

/// The sockets of a node. Paths in the two directories that the kubelet uses are as the kubelet
/// sees them. All other paths are as the node sees them.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub(crate) sockets: Vec<Socket>,
    pub(crate) unlisted: Vec<UnlistedDir>,
    pub(crate) hung: Vec<HungPath>,
    pub(crate) mounts_in_registry: Vec<PathBuf>,
    /// Whether the walk skipped a mount or another file system boundary in the registry, which may
    /// hide sockets.
    pub(crate) registry_is_partly_hidden: bool,
    pub(crate) walked_dirs: HashSet<FileId>,
}

impl Listing {
    /// Walks every directory in which a plugin may have put its socket.
    pub(crate) async fn collect(node: &LocalNode) -> io::Result<Self> {
        let mut listing = Self::default();
        let mut dirs = Vec::new();
        let resolving = directories_to_walk(node)
            .into_iter()
            .map(|(view, path, kind)| Directory::resolve(view, path, kind));
        for resolved in join_all(resolving).await {
            match resolved {
                Ok(dir) => dirs.push(dir),
                Err(hung) => listing.hung.push(hung),
            }
        }
        // The kubelet's root may also be in `WELL_KNOWN_ROOTS`, so a hung path can appear twice.
        listing.hung.sort_by(|a, b| a.path.cmp(&b.path));
        listing.hung.dedup_by(|a, b| a.path == b.path);

        disk::spawn(move || listing.walk_all(&dirs)).await
    }

    #[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
    fn walk_all(mut self, dirs: &[Directory]) -> Self {
        for registry in dirs.iter().filter(|dir| dir.kind == DirKind::Registry) {
            for mount in registry.mounts_below() {
                self.mounts_in_registry.push(registry.to_node_path(&mount));
                self.registry_is_partly_hidden = true;
            }
        }

        // Distributions link their roots with symlinks and bind mounts, so one directory may have
        // several paths. The first path determines its `DirKind`.
        for dir in dirs {
            let Ok(id) = FileId::at(&dir.resolved) else {
                continue;
            };
            if self.walked_dirs.insert(id) {
                self.walk(dir);
            }
        }
        self
    }

    #[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
    fn walk(&mut self, dir: &Directory) {
        // Skip the mounts that the mount table lists. Before Linux 5.8, the walk itself cannot
        // detect a bind mount of the same file system.
        let mut walk = Walk {
            skipped: dir.mounts_below(),
            ..Walk::default()
        };
        if dir.path.ends_with("plugins") {
            // The kubelet stages volumes here.
            walk.skipped.push(dir.resolved.join("kubernetes.io"));
        }

        walk.run(std::slice::from_ref(&dir.resolved), |event| match event {
            WalkEvent::Entering(_) => {}
            WalkEvent::Entry(path, file_type) => self.add_entry(dir, &path, file_type),
            WalkEvent::Gap(gap) => self.add_gap(dir, gap, &walk),
        });
    }

    fn add_entry(&mut self, dir: &Directory, entry: &Path, file_type: FileType) {
        let path = dir.to_node_path(entry);
        if dir.kind != DirKind::Registry && path.ends_with(KUBELET_SOCKET) {
            return;
        }

        if file_type.is_socket() || file_type.is_symlink() {
            self.sockets.push(Socket {
                view: Arc::clone(&dir.view),
                path,
                dir_kind: dir.kind,
                is_symlink: file_type.is_symlink(),
            });
        }
    }

    fn add_gap(&mut self, dir: &Directory, gap: Gap, walk: &Walk) {
        let is_used_by_kubelet = matches!(dir.kind, DirKind::Registry | DirKind::DevicePlugins);
        let may_hide_plugins =
            is_used_by_kubelet && !matches!(gap, Gap::MissingRoot(_) | Gap::Mount(_));

        let (path, reason) = match gap {
            // `walk_all` has just checked that the path exists, so it must be something other than
            // a directory.
            Gap::MissingRoot(path) => (path, io::Error::from(Errno::NOTDIR).to_string()),
            // The walk reached a file system boundary that the mount table does not list. It may be
            // a Btrfs subvolume, for example.
            Gap::Mount(path) => {
                self.registry_is_partly_hidden |= dir.kind == DirKind::Registry;
                (path, SKIPPED_MOUNT_REASON.to_owned())
            }
            Gap::TooDeep(path) => (path, "the directory is nested too deeply".to_owned()),
            Gap::Unreadable(path, error) => (path, error.to_string()),
            Gap::TooManyEntries(path) => {
                let reason = format!("the walk stopped at {} entries", walk.max_entries);
                (path, reason)
            }
        };
        let dir = dir.to_node_path(&path);
        self.unlisted.push(UnlistedDir {
            dir,
            reason,
            may_hide_plugins,
        });
    }
}

/// A directory to walk.
struct Directory {
    view: Arc<HostRoot>,
    /// The path within `view`.
    path: PathBuf,
    /// The path by which we open the directory.
    resolved: PathBuf,
    kind: DirKind,
}

impl Directory {
    async fn resolve(view: &Arc<HostRoot>, path: PathBuf, kind: DirKind) -> Result<Self, HungPath> {
        match view.resolve_with_deadline(&path).await {
            Ok(resolved) => Ok(Self {
                view: Arc::clone(view),
                path,
                resolved,
                kind,
            }),
            Err(error) => Err(HungPath::new(&path, error)),
        }
    }

    /// Returns the mount points at any depth below the directory, as paths that we can open.
    fn mounts_below(&self) -> Vec<PathBuf> {
        let mut points = self.view.mount_points();
        points.retain(|point| point.starts_with(&self.resolved) && *point != self.resolved);
        points.sort();
        points.dedup();
        points
    }

    /// Converts the path by which we open an entry of this directory into the entry's path within
    /// `view`.
    fn to_node_path(&self, our_path: &Path) -> PathBuf {
        let mut path = self.path.clone();
        path.extend(our_path.strip_prefix(&self.resolved).unwrap_or(our_path));
        path
    }
}

/// Returns the two directories that the kubelet uses, followed by those that a plugin may use by
/// mistake.
fn directories_to_walk(node: &LocalNode) -> Vec<(&Arc<HostRoot>, PathBuf, DirKind)> {
    let mut dirs = vec![
        (&node.kubelet_view, node.registry(), DirKind::Registry),
        (
            &node.kubelet_view,
            node.dirs.device_plugins.clone(),
            DirKind::DevicePlugins,
        ),
    ];

    let usual_roots = WELL_KNOWN_ROOTS.into_iter().map(Path::new);
    for root in usual_roots.chain([node.dirs.root_on_host.as_path()]) {
        // Kubelets before 1.17 watched `plugins`.
        for name in [REGISTRY_DIR, "plugins", "device-plugins"] {
            dirs.push((&node.host_root, root.join(name), DirKind::Unwatched));
        }
    }
    dirs
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;
    use crate::doctor::collect::host::locate::Overrides;

    /// A host whose kubelet's root is `/k`, with sockets at these paths.
    fn host_with_sockets(sockets: &[&str]) -> FakeHost {
        let host = FakeHost::new();
        host.create_dir("/k/plugins_registry");
        for socket in sockets {
            UnixListener::bind(host.path(socket)).unwrap();
        }
        host
    }

    fn list(host: &FakeHost) -> Listing {
        let overrides = Overrides {
            host_root: Some(host.root().path().into()),
            root: Some("/k".into()),
            ..Overrides::default()
        };
        let node = LocalNode::locate(overrides).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(Listing::collect(&node)).unwrap()
    }

    fn describe_sockets(host: &FakeHost) -> Vec<String> {
        let describe = |socket: &Socket| format!("{:?} {}", socket.dir_kind, socket.path.display());
        list(host).sockets.iter().map(describe).collect()
    }

    #[test]
    fn each_socket_is_classified_by_its_directory() {
        let host = host_with_sockets(&[
            "/k/plugins_registry/a",
            "/k/device-plugins/b",
            "/var/lib/kubelet/device-plugins/c",
            "/k/plugins/driver/d",
        ]);
        let expected = [
            "Registry /k/plugins_registry/a",
            "DevicePlugins /k/device-plugins/b",
            "Unwatched /var/lib/kubelet/device-plugins/c",
            "Unwatched /k/plugins/driver/d",
        ];
        assert_eq!(describe_sockets(&host), expected);
    }

    #[test]
    fn a_directory_with_two_paths_is_listed_once() {
        let host = host_with_sockets(&["/k/plugins_registry/a"]);
        host.create_symlink("/var/lib/kubelet", "/k");
        assert_eq!(describe_sockets(&host), ["Registry /k/plugins_registry/a"]);
    }

    #[test]
    fn a_symlink_to_a_socket_counts_as_a_socket() {
        let host = host_with_sockets(&["/run/a"]);
        host.create_symlink("/k/plugins_registry/a", "/run/a");
        assert_eq!(describe_sockets(&host), ["Registry /k/plugins_registry/a"]);
    }

    #[test]
    fn the_kubelets_socket_and_staged_volumes_are_left_out() {
        let host = host_with_sockets(&[
            "/k/device-plugins/kubelet.sock",
            "/k/plugins/kubernetes.io/a",
        ]);
        assert_eq!(describe_sockets(&host), [""; 0]);
    }

    #[test]
    fn a_directory_nested_too_deeply_is_reported_as_unlisted() {
        let host = host_with_sockets(&[]);
        let deep = "/k/plugins_registry/1/2/3/4/5/6/7/8/9";
        host.create_dir(deep);

        let unlisted = list(&host).unlisted;
        assert_eq!(unlisted.len(), 1);
        assert_eq!(unlisted[0].dir, Path::new(deep));
        assert!(unlisted[0].may_hide_plugins);
    }
}
