//! Counts a user's inotify instances and watches, and reads the limits on them.
#![expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]

use std::{fs, io};

use super::host_root::HostRoot;
use nodeplug_util::procfs::Process;

/// The inotify usage of all processes of one user.
#[derive(Debug, Default)]
pub(crate) struct Usage {
    pub(crate) instances: usize,
    pub(crate) watches: usize,
    /// The number of processes whose file descriptors we may not read.
    pub(crate) inaccessible_processes: usize,
}

impl Usage {
    /// Counts by reading every file descriptor of the user's processes, because the kernel exposes
    /// no total. This blocks, and can take a long time on a busy node.
    pub(crate) fn count_for_user(host: &HostRoot, uid: u32) -> Self {
        let mut usage = Self::default();
        for process in host.processes() {
            if process.uid() == Some(uid) {
                usage.add_process(&process);
            }
        }
        usage
    }

    fn add_process(&mut self, process: &Process) {
        match process.descriptors() {
            Ok(descriptors) => {
                self.instances += descriptors.inotify_fds.len();
                self.watches += process.watched_inodes(&descriptors).len();
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.inaccessible_processes += 1;
            }
            // The process has exited.
            Err(_) => {}
        }
    }
}

/// Returns the per-user limit on `resource`, which is `watches` or `instances`.
pub(crate) fn read_limit(resource: &str) -> Option<usize> {
    let system_limit = read_number(&format!("/proc/sys/fs/inotify/max_user_{resource}"));
    let user_namespace_limit = read_number(&format!("/proc/sys/user/max_inotify_{resource}"));
    [system_limit, user_namespace_limit]
        .into_iter()
        .flatten()
        .min()
}

fn read_number(file: &str) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::super::host_root::fake::FakeHost;
    use super::*;

    #[test]
    fn only_inotify_descriptors_and_their_watches_are_counted() {
        let host = FakeHost::new();
        host.create_symlink("/proc/7/fd/3", "anon_inode:inotify");
        host.write_file("/proc/7/fdinfo/3", "pos: 0\ninotify ino:a\ninotify ino:b\n");
        host.create_symlink("/proc/7/fd/4", "anon_inode:[eventpoll]");
        host.write_file("/proc/7/fdinfo/4", "pos: 0\n");

        let usage = Usage::count_for_user(&host.root(), rustix::process::geteuid().as_raw());
        assert_eq!(usage.instances, 1);
        assert_eq!(usage.watches, 2);
    }
}
