//! Resolves paths as the node, or one of its processes, sees them. In a debug container, the node's
//! file system is mounted in a subdirectory of ours.
#![expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use nodeplug_util::disk;

use super::mounts::MountTable;
use nodeplug_util::procfs::Process;

/// The maximum number of symlinks to follow in one path. Linux has the same limit.
const MAX_LINKS: usize = 40;
const OUR_PROCESS: &str = "/proc/self";

/// The directory through which we access the `/` of the node, or of a process that has its own
/// mount namespace.
#[derive(Debug)]
pub(crate) struct HostRoot {
    dir: PathBuf,
    /// The process that has this root. `None` for the node's root.
    process: Option<Process>,
}

impl HostRoot {
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        Ok(Self {
            dir: dir.canonicalize()?,
            process: None,
        })
    }

    /// Returns the file system as one of the node's processes sees it. This is `self`, unless the
    /// process is known to have another mount namespace.
    pub(crate) fn as_seen_by(self: &Arc<Self>, process: &Process) -> Arc<Self> {
        match (
            process.namespace("mnt"),
            self.process_in_node_namespaces().namespace("mnt"),
        ) {
            (Some(process_ns), Some(node_ns)) if process_ns != node_ns => Arc::new(Self {
                dir: process.file_path("root"),
                process: Some(process.clone()),
            }),
            _ => Arc::clone(self),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.dir
    }

    /// Whether this is our own `/`, which means that we run on the node itself.
    pub(crate) fn is_our_root(&self) -> bool {
        self.dir == Path::new("/")
    }

    /// Like [`resolve`](Self::resolve), but fails if the path leads into a hung mount.
    pub(crate) async fn resolve_with_deadline(
        self: &Arc<Self>,
        path: &Path,
    ) -> io::Result<PathBuf> {
        let (root, owned) = (Arc::clone(self), path.to_owned());
        disk::run(&self.join_to_root(path), move || {
            let resolved = root.resolve(owned);
            // `resolve` does not access a mount at the very end of the path, so `stat` it here.
            let _ = resolved.metadata();
            resolved
        })
        .await
    }

    fn join_to_root(&self, path: &Path) -> PathBuf {
        self.dir.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Resolves all symlinks in `path`. Both `path` and the result are as seen from inside this
    /// root, so unlike with `resolve`, the result is not a path that we can open. This does
    /// blocking I/O.
    pub(crate) fn real_path(&self, path: &Path) -> PathBuf {
        let resolved = self.resolve(path);
        Path::new("/").join(resolved.strip_prefix(&self.dir).unwrap_or(path))
    }

    /// Returns the mount points of this file system, as paths that we can open.
    pub(crate) fn mount_points(&self) -> Vec<PathBuf> {
        match &self.process {
            Some(process) => {
                let table = MountTable::read(process);
                table
                    .mount_points()
                    .map(|point| self.join_to_root(point))
                    .collect()
            }
            None => {
                let table = MountTable::read(&Process::from_dir(OUR_PROCESS));
                table.mount_points().map(PathBuf::from).collect()
            }
        }
    }

    /// Converts a path as the node sees it into the path by which we can open the same file.
    ///
    /// This function follows symlinks itself, because the kernel would resolve an absolute target
    /// against our own root. This does blocking I/O.
    pub(crate) fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let mut resolved = self.dir.clone();
        let mut remaining = path.as_ref().to_owned();
        let mut links = 0;

        loop {
            let mut components = remaining.components();
            let Some(component) = components.next() else {
                return resolved;
            };
            let mut rest = components.as_path().to_owned();

            match component {
                Component::RootDir => resolved.clone_from(&self.dir),
                // The parent of a root is that root.
                Component::ParentDir if resolved != self.dir => {
                    resolved.pop();
                }
                Component::Normal(name) => match resolved.join(name).read_link() {
                    Ok(target) if links < MAX_LINKS => {
                        rest = target.join(rest);
                        links += 1;
                    }
                    _ => resolved.push(name),
                },
                _ => {}
            }
            remaining = rest;
        }
    }

    /// Returns the node's processes, as far as they are visible to us.
    pub(crate) fn processes(&self) -> Vec<Process> {
        let processes = Process::all_in(&self.proc_dir());
        processes.into_iter().flatten().collect()
    }

    /// Returns a process that is in the node's own mount and network namespaces.
    pub(crate) fn process_in_node_namespaces(&self) -> Process {
        if self.is_our_root() {
            Process::from_dir(OUR_PROCESS)
        } else {
            Process::from_dir(self.proc_dir().join("1"))
        }
    }

    /// Whether the node's `/proc` is mounted under this root.
    pub(crate) fn has_proc(&self) -> bool {
        self.dir.join("proc/1").exists()
    }

    fn proc_dir(&self) -> PathBuf {
        if self.has_proc() {
            self.dir.join("proc")
        } else {
            // A container that lacks the node's `proc` may still share its PID namespace.
            PathBuf::from("/proc")
        }
    }
}

/// A host root in a temporary directory, for tests.
#[cfg(test)]
pub(crate) mod fake {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::path::PathBuf;

    use tempfile::TempDir;

    use super::HostRoot;

    /// A node's file system in a temporary directory. All methods take absolute paths as the node
    /// sees them.
    pub(crate) struct FakeHost(TempDir);

    impl FakeHost {
        pub(crate) fn new() -> Self {
            let host = Self(TempDir::new().unwrap());
            // Without this directory, `processes` would list the processes of the machine that runs
            // the test.
            host.create_dir("/proc/1");
            host
        }

        pub(crate) fn root(&self) -> HostRoot {
            HostRoot::open(self.0.path()).unwrap()
        }

        /// Returns the real location of `path`, after creating its parent directory.
        pub(crate) fn path(&self, path: &str) -> PathBuf {
            let path = self.root().path().join(path.trim_start_matches('/'));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        }

        pub(crate) fn create_dir(&self, path: &str) {
            fs::create_dir_all(self.path(path)).unwrap();
        }

        pub(crate) fn write_file(&self, path: &str, content: &str) {
            fs::write(self.path(path), content).unwrap();
        }

        pub(crate) fn create_symlink(&self, path: &str, target: &str) {
            symlink(target, self.path(path)).unwrap();
        }

        /// Adds a process with PID 7 and this command line, which is split at spaces.
        pub(crate) fn add_process(&self, command: &str) {
            self.write_file("/proc/7/cmdline", &command.replace(' ', "\0"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::fake::FakeHost;

    #[test]
    fn an_absolute_symlink_stays_inside_the_host_root() {
        let host = FakeHost::new();
        host.create_symlink("/var/kubelet", "/data");
        assert_eq!(host.root().resolve("/var/kubelet/a"), host.path("/data/a"));
    }

    #[test]
    fn a_relative_symlink_starts_at_its_own_directory() {
        let host = FakeHost::new();
        host.create_symlink("/var/lib/kubelet", "../data");
        assert_eq!(
            host.root().resolve("/var/lib/kubelet"),
            host.path("/var/data")
        );
    }

    #[test]
    fn parent_components_do_not_escape_the_host_root() {
        let host = FakeHost::new();
        assert_eq!(host.root().resolve("/../../a"), host.path("/a"));
    }

    #[test]
    fn resolving_a_symlink_loop_terminates() {
        let host = FakeHost::new();
        host.create_symlink("/a", "/a");
        assert_eq!(host.root().resolve("/a"), host.path("/a"));
    }
}
