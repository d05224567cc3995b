//! The lock that keeps a root to one host.

use std::fs::{self, File, TryLockError};

use anyhow::{Context, bail};

use super::layout::Root;

/// The sockets in its root on which a running kubelet listens.
const KUBELET_SOCKETS: [&str; 2] = ["device-plugins/kubelet.sock", "pod-resources/kubelet.sock"];

/// The right to host plugins in a root.
///
/// It is a lock on the directory itself, so it leaves no file behind, and the kernel releases it
/// however the process ends.
#[derive(Debug)]
pub(crate) struct RootLock {
    _dir: File,
}

impl RootLock {
    /// Makes the root if it is missing, and locks it.
    ///
    /// This fails if another nodeplug or a live kubelet owns the root, and then changes nothing in
    /// it.
    pub(crate) fn acquire(root: &Root) -> anyhow::Result<Self> {
        // The lock comes first, since another nodeplug listens on `kubelet.sock` too.
        let lock = Self::lock_directory(root)?;

        for name in KUBELET_SOCKETS {
            let socket = root.path().join(name);
            if nodeplug_wire::is_listening(&socket) {
                bail!(
                    "a live kubelet owns {}: {} answers, or is closed to this user; \
                     choose another --root-dir",
                    root.path().display(),
                    socket.display()
                );
            }
        }
        Ok(lock)
    }

    /// Locks the root again, since a lock on a directory that was deleted keeps nobody out.
    ///
    /// This does not look for a kubelet, because the caller's own host listens on `kubelet.sock`.
    pub(crate) fn renew(self, root: &Root) -> anyhow::Result<Self> {
        // If the directory is still the same, the old lock would be in the way of the new one.
        drop(self);
        Self::lock_directory(root)
    }

    fn lock_directory(root: &Root) -> anyhow::Result<Self> {
        let name = root.path().display();
        fs::create_dir_all(root.path())
            .with_context(|| format!("cannot make {name}; choose another --root-dir"))?;
        let dir = File::open(root.path())
            .with_context(|| format!("cannot open {name}; choose another --root-dir"))?;

        match dir.try_lock() {
            Ok(()) => Ok(Self { _dir: dir }),
            Err(TryLockError::WouldBlock) => {
                bail!("another nodeplug owns {name}; stop it, or choose another --root-dir")
            }
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {name}")),
        }
    }
}
