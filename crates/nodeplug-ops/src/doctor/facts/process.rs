//! Reads one process's files in `/proc`. The process may exit at any time, and its files then read
//! as empty.
#![expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// The flag in `net/unix` of a socket that accepts connections.
const LISTENING: &str = "00010000";

/// A process, identified by its directory in `/proc`. Every method does blocking I/O.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Process(PathBuf);

/// A process's open sockets and inotify instances.
#[derive(Debug, Default)]
pub(crate) struct Descriptors {
    /// The inode of each socket, which differs from the inode of the socket's file.
    pub(crate) sockets: HashSet<u64>,
    /// The file descriptor number of each inotify instance.
    pub(crate) inotify: Vec<String>,
}

/// A Unix socket that accepts connections.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Listener {
    pub(crate) inode: u64,
    /// The path that the socket was bound to, as its process sees it. The kubelet and our SDK
    /// rename the file afterwards, so only the directory is reliable.
    pub(crate) bound_at: PathBuf,
}

impl Process {
    pub(crate) fn at(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(crate) fn uid(&self) -> Option<u32> {
        Some(self.0.metadata().ok()?.uid())
    }

    pub(crate) fn args(&self) -> Vec<String> {
        let text = self.read("cmdline");
        text.split_terminator('\0').map(String::from).collect()
    }

    pub(crate) fn environment(&self) -> HashMap<String, String> {
        let text = self.read("environ");
        text.split('\0')
            .filter_map(|entry| entry.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect()
    }

    /// Resolves a relative path against the process's working directory.
    pub(crate) fn absolute(&self, path: &Path) -> PathBuf {
        let directory = self.file("cwd").read_link().unwrap_or_else(|_| "/".into());
        directory.join(path).components().collect()
    }

    /// Returns the identity of the process's namespace of this kind, such as `mnt`. Returns `None`
    /// if we may not read it.
    pub(crate) fn namespace(&self, kind: &str) -> Option<PathBuf> {
        self.file("ns").join(kind).read_link().ok()
    }

    /// Fails with `PermissionDenied` unless we may ptrace the process. In an unprivileged
    /// container, even root may not.
    pub(crate) fn descriptors(&self) -> io::Result<Descriptors> {
        let mut descriptors = Descriptors::default();
        for entry in fs::read_dir(self.file("fd"))?.flatten() {
            let target = match entry.path().read_link() {
                Ok(target) => target.to_string_lossy().into_owned(),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                // The descriptor was closed after it was listed.
                Err(_) => continue,
            };

            if target == "anon_inode:inotify" {
                let number = entry.file_name().to_string_lossy().into_owned();
                descriptors.inotify.push(number);
            } else if let Some(inode) = socket_inode(&target) {
                descriptors.sockets.insert(inode);
            }
        }
        Ok(descriptors)
    }

    /// Returns the inode of each file that the process watches with inotify, once for each watch.
    pub(crate) fn watched_inodes(&self, descriptors: &Descriptors) -> Vec<u64> {
        let mut inodes = Vec::new();
        for number in &descriptors.inotify {
            let info = self.read(&format!("fdinfo/{number}"));
            inodes.extend(info.lines().filter_map(watched_inode));
        }
        inodes
    }

    /// Returns the listening sockets of all processes in this process's network namespace. Any user
    /// may read this list.
    pub(crate) fn listeners_in_namespace(&self) -> Vec<Listener> {
        self.read("net/unix").lines().filter_map(listener).collect()
    }

    pub(crate) fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.file(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Parses a symlink target such as `socket:[17078]`.
fn socket_inode(target: &str) -> Option<u64> {
    let inode = target.strip_prefix("socket:[")?.strip_suffix(']')?;
    inode.parse().ok()
}

/// Parses a line such as `inotify wd:1 ino:98c1ef sdev:fe00000 mask:fc6`.
fn watched_inode(line: &str) -> Option<u64> {
    let mut fields = line.strip_prefix("inotify ")?.split(' ');
    let inode = fields.find_map(|field| field.strip_prefix("ino:"))?;
    u64::from_str_radix(inode, 16).ok()
}

/// Parses a line of `net/unix`: address, references, protocol, flags, type, state, inode and path.
fn listener(line: &str) -> Option<Listener> {
    let fields: Vec<&str> = line.splitn(7, ' ').collect();
    let [_, _, _, flags, _, _, rest] = fields[..] else {
        return None;
    };
    // The inode is padded with spaces, and the path may contain spaces.
    let (inode, path) = rest.trim_start().split_once(' ')?;

    let is_abstract = path.starts_with('@');
    if flags != LISTENING || is_abstract {
        return None;
    }
    Some(Listener {
        inode: inode.parse().ok()?,
        bound_at: path.into(),
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

    use super::*;

    #[test]
    fn a_listener_is_found_with_its_path_and_its_process() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a b.sock");
        let _socket = UnixListener::bind(&path).unwrap();
        let us = Process::at("/proc/self");

        let listeners = us.listeners_in_namespace();

        let found = listeners.iter().find(|one| one.bound_at == path).unwrap();
        assert!(us.descriptors().unwrap().sockets.contains(&found.inode));
    }

    #[test]
    fn connections_and_abstract_sockets_are_not_listeners() {
        assert!(listener("0: 00000002 00000000 00010000 0001 01   152 /a").is_some());
        assert!(listener("0: 00000003 00000000 00000000 0001 03   152 /a").is_none());
        assert!(listener("0: 00000002 00000000 00010000 0001 01   152 @a").is_none());
    }

    #[test]
    fn a_watch_shows_the_inode_of_its_directory() {
        let dir = tempfile::tempdir().unwrap();
        let instance = inotify::init(CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&instance, dir.path(), WatchFlags::CREATE).unwrap();
        let us = Process::at("/proc/self");

        let watched = us.watched_inodes(&us.descriptors().unwrap());

        assert!(watched.contains(&dir.path().metadata().unwrap().ino()));
    }
}
