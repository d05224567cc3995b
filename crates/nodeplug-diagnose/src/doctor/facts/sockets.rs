//! Lists a node's sockets, in the right places and in the wrong ones.

use std::collections::HashSet;
use std::fs::FileType;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use nodeplug::{Gap, Walk, WalkEvent};
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::{FileId, disk};
use rustix::io::Errno;

use super::mounts::MountTable;
use super::node::{Node, REGISTRY, USUAL_ROOTS};

/// The reason for which a mount is not listed.
pub(crate) const MOUNT_NOT_ENTERED: &str = "a mount is never entered";

/// What a socket's directory is to the kubelet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// The registry that it watches.
    Registry,
    /// The directory of its `kubelet.sock`.
    DevicePlugins,
    /// The registry of another root, or `plugins/`, which kubelets before 1.17 watched.
    Unwatched,
    /// A `device-plugins` in which it does not listen.
    UnwatchedDevicePlugins,
}

#[derive(Debug)]
pub(crate) struct Socket {
    pub(crate) path: PathBuf,
    pub(crate) place: Place,
    /// The kubelet takes a symlink to a socket as it takes the socket. The walk does not follow one,
    /// since it may lead into a mount that hangs.
    pub(crate) is_symlink: bool,
}

/// A path that leads into a mount that hangs.
#[derive(Debug)]
pub(crate) struct Hung {
    pub(crate) path: PathBuf,
    pub(crate) error: io::Error,
}

/// A directory that was not listed, or not to its end.
#[derive(Debug)]
pub(crate) struct Unlisted {
    pub(crate) dir: PathBuf,
    pub(crate) reason: String,
}

/// The sockets of a node. All paths are as the node sees them.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub(crate) sockets: Vec<Socket>,
    pub(crate) unlisted: Vec<Unlisted>,
    pub(crate) hung: Vec<Hung>,
    pub(crate) mounts_in_registry: Vec<PathBuf>,
    /// Whether a mount, or what looks like one, may hide sockets of the registry.
    pub(crate) registry_is_partly_hidden: bool,
}

impl Listing {
    /// Walks every directory in which a plugin may have put its socket.
    pub(crate) async fn of(node: &Node) -> io::Result<Self> {
        let mut listing = Self::default();
        let mut dirs = Vec::new();
        let reaching = directories(node)
            .into_iter()
            .map(|(path, place)| Directory::reach(node, path, place));
        for reached in join_all(reaching).await {
            match reached {
                Ok(dir) => dirs.push(dir),
                Err(hung) => listing.hung.push(hung),
            }
        }
        // The root may be one of the usual ones.
        listing.hung.sort_by(|a, b| a.path.cmp(&b.path));
        listing.hung.dedup_by(|a, b| a.path == b.path);

        disk::spawn(move || listing.walk_all(&dirs)).await
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    fn walk_all(mut self, dirs: &[Directory]) -> Self {
        let mounts = MountTable::read();
        for registry in dirs.iter().filter(|dir| dir.place == Place::Registry) {
            for mount in mounts.below(&registry.resolved) {
                self.mounts_in_registry.push(registry.on_node(&mount));
                self.registry_is_partly_hidden = true;
            }
        }

        // Distributions join their roots by symlinks and bind mounts, so one directory may have
        // several paths. The first decides its place.
        let mut walked = HashSet::new();
        for dir in dirs {
            let Ok(id) = FileId::at(&dir.resolved) else {
                continue;
            };
            if walked.insert(id) {
                self.walk(dir, &mounts);
            }
        }
        self
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    fn walk(&mut self, dir: &Directory, mounts: &MountTable) {
        // Before Linux 5.8 only the mount table shows a bind mount of the same file system.
        let mut walk = Walk {
            skipped: mounts.below(&dir.resolved),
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
        let path = dir.on_node(entry);
        if dir.place == Place::DevicePlugins && path.ends_with(KUBELET_SOCKET) {
            return;
        }

        if file_type.is_socket() || file_type.is_symlink() {
            self.sockets.push(Socket {
                path,
                place: dir.place,
                is_symlink: file_type.is_symlink(),
            });
        }
    }

    fn add_gap(&mut self, dir: &Directory, gap: Gap, walk: &Walk) {
        let (path, reason) = match gap {
            // It was there just before the walk, so it is some other type of file.
            Gap::MissingRoot(path) => (path, io::Error::from(Errno::NOTDIR).to_string()),
            // The mount table does not list it, as with a Btrfs subvolume.
            Gap::Mount(path) => {
                self.registry_is_partly_hidden |= dir.place == Place::Registry;
                (path, MOUNT_NOT_ENTERED.to_owned())
            }
            Gap::TooDeep(path) => (path, "it lies too deep".to_owned()),
            Gap::Unreadable(path, error) => (path, error.to_string()),
            Gap::TooManyEntries(path) => {
                let reason = format!("the walk stopped at {} entries", walk.max_entries);
                (path, reason)
            }
        };
        let dir = dir.on_node(&path);
        self.unlisted.push(Unlisted { dir, reason });
    }
}

/// A directory to walk.
struct Directory {
    /// As the node sees it.
    path: PathBuf,
    /// As we see it.
    resolved: PathBuf,
    place: Place,
}

impl Directory {
    async fn reach(node: &Node, path: PathBuf, place: Place) -> Result<Self, Hung> {
        match node.reach(&path).await {
            Ok(resolved) => Ok(Self {
                path,
                resolved,
                place,
            }),
            Err(error) => Err(Hung { path, error }),
        }
    }

    /// Turns our path to something in this directory into the node's.
    fn on_node(&self, ours: &Path) -> PathBuf {
        let mut path = self.path.clone();
        path.extend(ours.strip_prefix(&self.resolved).unwrap_or(ours));
        path
    }
}

/// The two directories that the kubelet uses, and then those that a plugin may mistake for them.
fn directories(node: &Node) -> Vec<(PathBuf, Place)> {
    let mut dirs = vec![
        (node.registry(), Place::Registry),
        (node.device_plugins.clone(), Place::DevicePlugins),
    ];

    let usual_roots = USUAL_ROOTS.into_iter().map(Path::new);
    for root in usual_roots.chain([node.root.as_path()]) {
        dirs.extend([
            (root.join(REGISTRY), Place::Unwatched),
            (root.join("plugins"), Place::Unwatched),
            (root.join("device-plugins"), Place::UnwatchedDevicePlugins),
        ]);
    }
    dirs
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::super::host_root::fake::FakeHost;
    use super::super::node::Overrides;
    use super::*;

    /// A host whose kubelet's root is `/k`, with sockets at these paths.
    fn host_with(sockets: &[&str]) -> FakeHost {
        let host = FakeHost::new();
        host.dir("/k/plugins_registry");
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
        let node = Node::locate(overrides).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(Listing::of(&node)).unwrap()
    }

    fn sockets(host: &FakeHost) -> Vec<String> {
        let describe = |socket: &Socket| format!("{:?} {}", socket.place, socket.path.display());
        list(host).sockets.iter().map(describe).collect()
    }

    #[test]
    fn each_socket_has_the_place_of_its_directory() {
        let host = host_with(&[
            "/k/plugins_registry/a",
            "/k/device-plugins/b",
            "/var/lib/kubelet/device-plugins/c",
            "/k/plugins/driver/d",
        ]);
        let expected = [
            "Registry /k/plugins_registry/a",
            "DevicePlugins /k/device-plugins/b",
            "UnwatchedDevicePlugins /var/lib/kubelet/device-plugins/c",
            "Unwatched /k/plugins/driver/d",
        ];
        assert_eq!(sockets(&host), expected);
    }

    #[test]
    fn a_directory_with_two_paths_is_listed_once() {
        let host = host_with(&["/k/plugins_registry/a"]);
        host.link("/var/lib/kubelet", "/k");
        assert_eq!(sockets(&host), ["Registry /k/plugins_registry/a"]);
    }

    #[test]
    fn a_symlink_to_a_socket_counts_as_one() {
        let host = host_with(&["/run/a"]);
        host.link("/k/plugins_registry/a", "/run/a");
        assert_eq!(sockets(&host), ["Registry /k/plugins_registry/a"]);
    }

    #[test]
    fn the_kubelets_socket_and_staged_volumes_are_left_out() {
        let host = host_with(&[
            "/k/device-plugins/kubelet.sock",
            "/k/plugins/kubernetes.io/a",
        ]);
        assert_eq!(sockets(&host), [""; 0]);
    }

    #[test]
    fn a_directory_that_lies_too_deep_is_named() {
        let host = host_with(&[]);
        let deep = "/k/plugins_registry/1/2/3/4/5/6/7/8/9";
        host.dir(deep);

        let unlisted = list(&host).unlisted;
        assert_eq!(unlisted.len(), 1);
        assert_eq!(unlisted[0].dir, Path::new(deep));
    }
}
