//! The lock that ensures that only one host runs in a root.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nodeplug_util::disk;
use nodeplug_wire::is_listening;
use rustix::fs::OFlags;

use super::layout::Root;

/// The sockets on which a running kubelet listens, relative to its root.
const KUBELET_SOCKETS: [&str; 2] = ["device-plugins/kubelet.sock", "pod-resources/kubelet.sock"];
/// How long a host that has just been killed may take to release the root.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// An exclusive lock that allows this process to host plugins in a root. The kernel releases the
/// lock when the process exits, even if it is killed.
///
/// The lock is on a file that only the owner can open. It is not on the directory, because any user
/// who can read a directory can lock it, and could then keep the host from starting.
#[derive(Debug)]
pub(crate) struct RootLock {
    _file: File,
}

#[expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]
impl RootLock {
    /// Creates the root if it is missing, and locks it. This does blocking I/O.
    ///
    /// If another nodeplug or a running kubelet owns the root, this fails and changes nothing
    /// there.
    pub(crate) fn acquire(root: &Root) -> anyhow::Result<Self> {
        let started = Instant::now();
        loop {
            match Self::try_acquire(root) {
                Err(error)
                    if error.is::<RootInUseError>() && started.elapsed() < RELEASE_TIMEOUT =>
                {
                    std::thread::sleep(POLL_PERIOD);
                }
                result => return result,
            }
        }
    }

    fn try_acquire(root: &Root) -> anyhow::Result<Self> {
        // Check for another nodeplug first. A nodeplug host also listens on `kubelet.sock`, so it
        // would otherwise be mistaken for a kubelet. Its control socket shows that it is running
        // even if its lock file was deleted.
        let control_socket = root.control_socket();
        if let Err(error) = control_socket.try_exists()
            && error.kind() == ErrorKind::PermissionDenied
        {
            let root_path = root.path().display();
            bail!("cannot open {root_path}; choose another --root-dir: {error}");
        }
        if is_listening(&control_socket) {
            return Err(root_in_use_error(root));
        }
        let lock_on_existing_file = if root.lock_file().exists() {
            Some(Self::lock(root)?)
        } else {
            None
        };

        for name in KUBELET_SOCKETS {
            let socket = root.path().join(name);
            if is_listening(&socket) {
                bail!(
                    "a live kubelet owns {}: {} accepts connections, \
                     or this user cannot access it; choose another --root-dir",
                    root.path().display(),
                    socket.display()
                );
            }
        }
        match lock_on_existing_file {
            Some(lock) => Ok(lock),
            None => Self::lock(root),
        }
    }

    /// Locks the root again, in case the lock file was deleted: a lock on a deleted file does not
    /// keep other hosts out. This does blocking I/O.
    ///
    /// This does not check for a kubelet, because the caller's own host listens on `kubelet.sock`.
    pub(crate) fn reacquire(self, root: &Root) -> anyhow::Result<Self> {
        // If the lock file has not been replaced, the old lock would block the new one.
        drop(self);
        Self::lock(root)
    }

    fn lock(root: &Root) -> anyhow::Result<Self> {
        let root_path = root.path().display();
        disk::create_dir_all(root.path())
            .with_context(|| format!("cannot create {root_path}; choose another --root-dir"))?;

        // If other users can write to the root, they may have put a symlink or a FIFO at this path.
        // `NOFOLLOW` rejects a symlink, and `NONBLOCK` keeps the open of a FIFO from blocking.
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let path = root.lock_file();
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .custom_flags(flags.bits().cast_signed())
            .open(&path)
            .with_context(|| {
                format!("cannot open {}; choose another --root-dir", path.display())
            })?;

        match file.try_lock() {
            Ok(()) => Ok(Self { _file: file }),
            Err(TryLockError::WouldBlock) => Err(root_in_use_error(root)),
            Err(TryLockError::Error(error)) => {
                Err(error).context(format!("cannot lock {root_path}"))
            }
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("another nodeplug owns {}; stop it, or choose another --root-dir", .0.display())]
struct RootInUseError(PathBuf);

fn root_in_use_error(root: &Root) -> anyhow::Error {
    RootInUseError(root.path().to_owned()).into()
}
