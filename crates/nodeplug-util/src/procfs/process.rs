//! Lists processes, and reads the files in each process's directory.
#![expect(
    clippy::disallowed_methods,
    reason = "the type's documentation says that its methods block"
)]

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::listener::Listener;
use super::stat::Stat;

/// A process, identified by its directory in `/proc`. The process may exit at any time, and its
/// files then read as empty.
///
/// The methods do blocking I/O. They read the links in `/proc` without following them, so they
/// access no other file system.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Process(PathBuf);

/// A process's open sockets and inotify instances.
#[derive(Debug, Default)]
pub struct Descriptors {
    /// The inode of each socket, which differs from the inode of the socket's file.
    pub socket_inodes: HashSet<u64>,
    /// The file descriptor number of each inotify instance.
    pub inotify_fds: Vec<String>,
}

impl Process {
    /// Returns the process whose directory in a proc file system is `dir`, such as `/proc/1`.
    pub fn from_dir(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    /// Returns the calling process.
    pub fn current() -> Self {
        Self::from_dir("/proc/self")
    }

    /// Returns the process that has this ID.
    pub fn with_pid(pid: u32) -> Self {
        Self::from_dir(format!("/proc/{pid}"))
    }

    /// Lists the processes in `/proc`.
    ///
    /// # Errors
    ///
    /// Returns an error if `/proc` cannot be listed.
    pub fn all() -> io::Result<impl Iterator<Item = Self>> {
        Self::all_in(Path::new("/proc"))
    }

    /// Lists the processes in the proc file system that is mounted at `dir`.
    ///
    /// # Errors
    ///
    /// Returns an error if `dir` cannot be listed.
    pub fn all_in(dir: &Path) -> io::Result<impl Iterator<Item = Self> + use<>> {
        let entries = fs::read_dir(dir)?.flatten().map(|entry| Self(entry.path()));
        Ok(entries.filter(|process| process.pid().is_some()))
    }

    /// Returns the ID in the directory's name, or `None` for a name such as `self`.
    pub fn pid(&self) -> Option<u32> {
        self.0.file_name()?.to_str()?.parse().ok()
    }

    /// Returns the path of one of the process's files, such as `root`.
    pub fn file_path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Returns the effective user ID.
    pub fn uid(&self) -> Option<u32> {
        Some(self.0.metadata().ok()?.uid())
    }

    /// Returns the process's status, or `None` if the process no longer exists.
    pub fn stat(&self) -> Option<Stat> {
        Stat::parse(&self.read("stat"))
    }

    /// Returns the command line, starting with the program.
    pub fn args_os(&self) -> Vec<OsString> {
        let bytes = fs::read(self.file_path("cmdline")).unwrap_or_default();
        let args = bytes.split_inclusive(|&byte| byte == 0);
        args.map(|arg| OsStr::from_bytes(arg.strip_suffix(b"\0").unwrap_or(arg)).into())
            .collect()
    }

    /// Like [`args_os`](Self::args_os), but replaces bytes that are not UTF-8.
    pub fn args(&self) -> Vec<String> {
        let args = self.args_os();
        args.iter().map(|arg| arg.display().to_string()).collect()
    }

    /// Returns the environment that the process was started with.
    pub fn environment(&self) -> HashMap<String, String> {
        let text = self.read("environ");
        text.split('\0')
            .filter_map(|entry| entry.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect()
    }

    /// Resolves a relative path against the process's working directory.
    pub fn absolute_path(&self, path: &Path) -> PathBuf {
        let directory = self
            .file_path("cwd")
            .read_link()
            .unwrap_or_else(|_| "/".into());
        directory.join(path).components().collect()
    }

    /// Returns the identity of the process's namespace of this kind, such as `mnt`. Returns `None`
    /// if we may not read it.
    pub fn namespace(&self, kind: &str) -> Option<PathBuf> {
        self.file_path("ns").join(kind).read_link().ok()
    }

    /// Returns whether the process has an open file or its working directory below `dir`, which is
    /// a path in the process's own mount namespace.
    pub fn has_open_file_below(&self, dir: &Path) -> bool {
        self.open_file_links()
            .any(|link| link.read_link().is_ok_and(|file| file.starts_with(dir)))
    }

    /// Returns the short name of the process's program.
    pub fn name(&self) -> Option<String> {
        let name = fs::read_to_string(self.file_path("comm")).ok()?;
        Some(name.trim_end().to_owned())
    }

    /// Returns the links in `/proc` to the process's open files and its working directory.
    pub fn open_file_links(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let descriptors = fs::read_dir(self.file_path("fd")).into_iter().flatten();
        let links = descriptors.flatten().map(|entry| entry.path());
        links.chain([self.file_path("cwd")])
    }

    /// Returns the links in `/proc` to the process's program and the files that it has mapped.
    pub fn mapped_file_links(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let mappings = fs::read_dir(self.file_path("map_files"))
            .into_iter()
            .flatten();
        let links = mappings.flatten().map(|entry| entry.path());
        links.chain([self.file_path("exe")])
    }

    /// Returns the process's sockets and inotify instances.
    ///
    /// # Errors
    ///
    /// Returns `PermissionDenied` unless we may ptrace the process. In an unprivileged container,
    /// even root lacks that permission.
    pub fn descriptors(&self) -> io::Result<Descriptors> {
        let mut descriptors = Descriptors::default();
        for entry in fs::read_dir(self.file_path("fd"))?.flatten() {
            let target = match entry.path().read_link() {
                Ok(target) => target.to_string_lossy().into_owned(),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                // The descriptor was closed after it was listed.
                Err(_) => continue,
            };

            if target == "anon_inode:inotify" {
                let number = entry.file_name().to_string_lossy().into_owned();
                descriptors.inotify_fds.push(number);
            } else if let Some(inode) = parse_socket_inode(&target) {
                descriptors.socket_inodes.insert(inode);
            }
        }
        Ok(descriptors)
    }

    /// Returns the inode of each file that the process watches with inotify, once for each watch.
    pub fn watched_inodes(&self, descriptors: &Descriptors) -> Vec<u64> {
        let mut inodes = Vec::new();
        for number in &descriptors.inotify_fds {
            let info = self.read(&format!("fdinfo/{number}"));
            inodes.extend(info.lines().filter_map(parse_watched_inode));
        }
        inodes
    }

    /// Returns the listening sockets of all processes in this process's network namespace. Any user
    /// may read this list.
    pub fn listeners_in_namespace(&self) -> Vec<Listener> {
        self.read("net/unix")
            .lines()
            .filter_map(Listener::parse)
            .collect()
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.file_path(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Parses a symlink target such as `socket:[17078]`.
fn parse_socket_inode(target: &str) -> Option<u64> {
    let inode = target.strip_prefix("socket:[")?.strip_suffix(']')?;
    inode.parse().ok()
}

/// Parses a line such as `inotify wd:1 ino:98c1ef sdev:fe00000 mask:fc6`.
fn parse_watched_inode(line: &str) -> Option<u64> {
    let mut fields = line.strip_prefix("inotify ")?.split(' ');
    let inode = fields.find_map(|field| field.strip_prefix("ino:"))?;
    u64::from_str_radix(inode, 16).ok()
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixListener;
    use std::process::{Command, Stdio};

    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

    use super::*;

    #[test]
    fn a_listener_is_found_with_its_path_and_its_process() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a b.sock");
        let _socket = UnixListener::bind(&path).unwrap();
        let us = Process::current();

        let listeners = us.listeners_in_namespace();

        let found = listeners
            .iter()
            .find(|listener| listener.bound_path == path)
            .unwrap();
        assert!(
            us.descriptors()
                .unwrap()
                .socket_inodes
                .contains(&found.inode)
        );
    }

    #[test]
    fn a_child_is_found_with_its_arguments_and_working_directory() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().canonicalize().unwrap();
        let args = [&b"sh"[..], b"-c", b"echo; read line", b"", b"\xff"].map(OsStr::from_bytes);
        let mut child = Command::new(args[0])
            .args(&args[1..])
            .current_dir(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        // The command line is empty until the program has started.
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();

        let mut all = Process::all().unwrap();
        let process = all
            .find(|process| process.pid() == Some(child.id()))
            .unwrap();

        assert_eq!(process.args_os(), args);
        assert_eq!(process.stat().unwrap().parent, std::process::id());
        assert!(process.has_open_file_below(&path));
        assert!(!process.has_open_file_below(&path.join("other")));
        child.wait().unwrap();
    }

    #[test]
    fn a_watch_shows_the_inode_of_its_directory() {
        let dir = tempfile::tempdir().unwrap();
        let instance = inotify::init(CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&instance, dir.path(), WatchFlags::CREATE).unwrap();
        let us = Process::current();

        let watched = us.watched_inodes(&us.descriptors().unwrap());

        assert!(watched.contains(&dir.path().metadata().unwrap().ino()));
    }
}
