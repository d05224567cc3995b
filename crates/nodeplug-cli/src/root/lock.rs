//! The lock that keeps a root to one host.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nodeplug_wire::{disk, is_listening};
use rustix::fs::OFlags;

use super::layout::Root;

/// The sockets in its root on which a running kubelet listens.
const KUBELET_SOCKETS: [&str; 2] = ["device-plugins/kubelet.sock", "pod-resources/kubelet.sock"];
/// How long a host that has just been killed may take to let go of the root.
const EXIT_TIME: Duration = Duration::from_millis(500);
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// The right to host plugins in a root. The kernel releases it however the process ends.
///
/// It is a lock on a file that only the owner can open. Whoever can read a directory can lock that.
#[derive(Debug)]
pub(crate) struct RootLock {
    _file: File,
}

#[expect(
    clippy::disallowed_methods,
    reason = "the callers run on a thread for the disk"
)]
impl RootLock {
    /// Makes the root if it is missing, and locks it. This blocks on the disk.
    ///
    /// This fails if another nodeplug or a live kubelet owns the root, and then changes nothing in
    /// it.
    pub(crate) fn acquire(root: &Root) -> anyhow::Result<Self> {
        let started = Instant::now();
        loop {
            match Self::try_acquire(root) {
                Err(error) if error.is::<OwnedByAnother>() && started.elapsed() < EXIT_TIME => {
                    std::thread::sleep(POLL_PERIOD);
                }
                result => return result,
            }
        }
    }

    fn try_acquire(root: &Root) -> anyhow::Result<Self> {
        // Another nodeplug listens on `kubelet.sock` too, so it is looked for first. Its socket
        // shows one whose lock file has been deleted, and a version that has no lock file.
        let control_socket = root.control_socket();
        if let Err(error) = control_socket.try_exists()
            && error.kind() == ErrorKind::PermissionDenied
        {
            let name = root.path().display();
            bail!("cannot open {name}; choose another --root-dir: {error}");
        }
        if is_listening(&control_socket) {
            return Err(owned_by_another(root));
        }
        let earlier_hosts_lock = if root.lock_file().exists() {
            Some(Self::lock(root)?)
        } else {
            None
        };

        for name in KUBELET_SOCKETS {
            let socket = root.path().join(name);
            if is_listening(&socket) {
                bail!(
                    "a live kubelet owns {}: {} answers, or is closed to this user; \
                     choose another --root-dir",
                    root.path().display(),
                    socket.display()
                );
            }
        }
        match earlier_hosts_lock {
            Some(lock) => Ok(lock),
            None => Self::lock(root),
        }
    }

    /// Locks the root again, since a lock on a file that was deleted keeps nobody out. This blocks
    /// on the disk.
    ///
    /// It does not look for a kubelet, because the caller's own host listens on `kubelet.sock`.
    pub(crate) fn renew(self, root: &Root) -> anyhow::Result<Self> {
        // If the file is still the same, the old lock would be in the way of the new one.
        drop(self);
        Self::lock(root)
    }

    fn lock(root: &Root) -> anyhow::Result<Self> {
        let name = root.path().display();
        disk::create_dir_all(root.path())
            .with_context(|| format!("cannot make {name}; choose another --root-dir"))?;

        // Where others can write to the root, they may have put a symlink or a FIFO there.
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
            Err(TryLockError::WouldBlock) => Err(owned_by_another(root)),
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {name}")),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("another nodeplug owns {}; stop it, or choose another --root-dir", .0.display())]
struct OwnedByAnother(PathBuf);

fn owned_by_another(root: &Root) -> anyhow::Error {
    OwnedByAnother(root.path().to_owned()).into()
}
