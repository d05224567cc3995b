//! A file system that never responds.

use std::ffi::CString;
use std::fs::{self, File, OpenOptions};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

/// A FUSE mount whose server never reads a request, so that every call on it blocks.
///
/// It requires [`in_namespaces`](crate::isolation::in_namespaces). Dropping it makes the blocked
/// calls fail, and uncovers the underlying directory.
pub struct HungMount {
    path: PathBuf,
    _server: File,
}

impl HungMount {
    /// Mounts over `path`, which is created if it is missing.
    pub fn mount_at(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        fs::create_dir_all(&path).unwrap();
        let server = OpenOptions::new().read(true).write(true).open("/dev/fuse");
        let server = server.expect("this test needs /dev/fuse");

        let descriptor = server.as_raw_fd();
        let options = format!("fd={descriptor},rootmode=40000,user_id=0,group_id=0");
        let options = CString::new(options).unwrap();
        mount("hung", &path, "fuse", MountFlags::empty(), &*options).unwrap();
        Self {
            path,
            _server: server,
        }
    }

    /// Closes the FUSE server but leaves the mount, so that every call on it fails with ENOTCONN.
    pub fn kill_server(mut self) {
        self._server = File::open("/dev/null").unwrap();
        std::mem::forget(self);
    }

    /// Returns a path inside the mount.
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }
}

impl Drop for HungMount {
    fn drop(&mut self) {
        unmount(&self.path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).unwrap();
    }
}
