//! The node's file system, which in a debug container is mounted below ours.
#![expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

/// How many symlinks to follow in one path, as with Linux.
const MAX_LINKS: usize = 40;

/// The directory in which we see the node's `/`.
#[derive(Debug)]
pub(crate) struct HostRoot(PathBuf);

impl HostRoot {
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        Ok(Self(dir.canonicalize()?))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Whether we run on the node itself.
    pub(crate) fn is_ours(&self) -> bool {
        self.0 == Path::new("/")
    }

    /// Turns a path as the node sees it into the path by which we reach the same file.
    ///
    /// It follows symlinks itself, since the kernel would follow an absolute one into our own root.
    /// This blocks on the disk.
    pub(crate) fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let mut resolved = self.0.clone();
        let mut remaining = path.as_ref().to_owned();
        let mut links = 0;

        loop {
            let mut components = remaining.components();
            let Some(component) = components.next() else {
                return resolved;
            };
            let mut rest = components.as_path().to_owned();

            match component {
                Component::RootDir => resolved.clone_from(&self.0),
                // The parent of a root is that root.
                Component::ParentDir if resolved != self.0 => {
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

    /// The directory in `proc` of each of the node's processes.
    pub(crate) fn processes(&self) -> Vec<PathBuf> {
        // A container that lacks the node's `proc` may still share its PID namespace.
        let mut proc = self.0.join("proc");
        if !proc.join("1").exists() {
            proc = PathBuf::from("/proc");
        }

        let Ok(entries) = fs::read_dir(proc) else {
            return Vec::new();
        };
        entries
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok())
            .map(|entry| entry.path())
            .collect()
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

    /// Its methods take absolute paths as the node sees them.
    pub(crate) struct FakeHost(TempDir);

    impl FakeHost {
        pub(crate) fn new() -> Self {
            let host = Self(TempDir::new().unwrap());
            // Without this, the processes of the machine that runs the test would count.
            host.dir("/proc/1");
            host
        }

        pub(crate) fn root(&self) -> HostRoot {
            HostRoot::open(self.0.path()).unwrap()
        }

        /// Our path to `path`, whose parent it makes.
        pub(crate) fn path(&self, path: &str) -> PathBuf {
            let path = self.root().path().join(path.trim_start_matches('/'));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        }

        pub(crate) fn dir(&self, path: &str) {
            fs::create_dir_all(self.path(path)).unwrap();
        }

        pub(crate) fn file(&self, path: &str, content: &str) {
            fs::write(self.path(path), content).unwrap();
        }

        pub(crate) fn link(&self, path: &str, target: &str) {
            symlink(target, self.path(path)).unwrap();
        }

        /// Adds a process with this command line, which is split at spaces.
        pub(crate) fn process(&self, command: &str) {
            self.file("/proc/7/cmdline", &command.replace(' ', "\0"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::fake::FakeHost;

    #[test]
    fn an_absolute_symlink_stays_inside_the_host_root() {
        let host = FakeHost::new();
        host.link("/var/kubelet", "/data");
        assert_eq!(host.root().resolve("/var/kubelet/a"), host.path("/data/a"));
    }

    #[test]
    fn a_relative_symlink_starts_at_its_own_directory() {
        let host = FakeHost::new();
        host.link("/var/lib/kubelet", "../data");
        assert_eq!(
            host.root().resolve("/var/lib/kubelet"),
            host.path("/var/data")
        );
    }

    #[test]
    fn dots_do_not_lead_out_of_the_host_root() {
        let host = FakeHost::new();
        assert_eq!(host.root().resolve("/../../a"), host.path("/a"));
    }

    #[test]
    fn a_loop_of_symlinks_ends() {
        let host = FakeHost::new();
        host.link("/a", "/a");
        assert_eq!(host.root().resolve("/a"), host.path("/a"));
    }
}
