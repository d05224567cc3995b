//! Finds out whether a mount is still there, still the driver's, and still working.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use nodeplug_wire::disk::{self, MountTable, Symlink};
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags};
use rustix::io::Errno;
use tokio::sync::OnceCell;

use super::error::Error;
use super::machine::Mount;
use super::places;
use crate::runtime::lock;

/// How long a listing waits for a mount's server.
const DEADLINE: Duration = Duration::from_secs(2);
/// How a mount fails once its disk, its FUSE server or its export is gone.
const DEAD_MOUNT_ERRORS: [Errno; 10] = [
    Errno::CONNABORTED,
    Errno::CONNRESET,
    Errno::HOSTDOWN,
    Errno::IO,
    Errno::NODEV,
    Errno::NOTCONN,
    Errno::NXIO,
    Errno::SHUTDOWN,
    Errno::STALE,
    Errno::UCLEAN,
];
const INODE_IDENTITY: &str = "inode";

/// What a check of a mount has found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Working,
    /// Nothing is mounted there.
    Gone,
    /// Every call on it fails with this error.
    Dead(Errno),
    /// What is mounted there is not what the driver has mounted.
    Foreign,
    /// It has not answered in time.
    Unresponsive,
}

impl Health {
    /// What is wrong with the mount at `target`, and what to do, unless its state says it all.
    pub(super) fn describe(self, target: &Path) -> Option<String> {
        match self {
            Self::Working | Self::Gone => None,
            Self::Dead(error) => Some(format!(
                "the mount at {target:?} is dead: {error}. Mount the volume again to repair it, \
                 and then restart whatever uses it"
            )),
            Self::Foreign => Some(format!(
                "something other than this volume is mounted at {target:?}; unmount that first"
            )),
            Self::Unresponsive => Some(format!(
                "the mount at {target:?} does not answer; check its server or its disk"
            )),
        }
    }
}

/// Checks any number of mounts at one moment. It reads the mount table at most once, and probes
/// each local disk once.
pub(super) struct Checker {
    deadline: Duration,
    /// The identity of each mount that has a server, by the mount's ID.
    served_mounts: OnceCell<HashMap<u64, String>>,
    working_devices: Mutex<HashSet<u64>>,
}

impl Default for Checker {
    fn default() -> Self {
        Self::with_deadline(DEADLINE)
    }
}

impl Checker {
    pub(super) fn with_deadline(deadline: Duration) -> Self {
        Self {
            deadline,
            served_mounts: OnceCell::new(),
            working_devices: Mutex::default(),
        }
    }

    /// The health of an owner's mount. A dead mount cannot be identified, and counts as ours.
    pub(super) async fn check(&self, mount: &Mount) -> Result<Health, Error> {
        match self.check_path(&mount.target).await? {
            Health::Working | Health::Unresponsive if self.differs(mount).await => {
                Ok(Health::Foreign)
            }
            health => Ok(health),
        }
    }

    /// Like [`check`](Self::check), but it waits for no server if the mount is the driver's.
    pub(super) async fn is_foreign(&self, mount: &Mount) -> bool {
        self.differs(mount).await && matches!(self.check(mount).await, Ok(Health::Foreign))
    }

    /// The health of whatever is mounted at `path`.
    pub(super) async fn check_path(&self, path: &Path) -> Result<Health, Error> {
        if !places::look(path).await?.is_mounted() {
            return Ok(Health::Gone);
        }
        let local_file = disk::open_cached(path, Symlink::Follow).and_then(Result::ok);
        #[expect(clippy::disallowed_methods, reason = "the file is cached and local")]
        let device = local_file.and_then(|file| Some(file.metadata().ok()?.dev()));
        if device.is_some_and(|device| lock(&self.working_devices).contains(&device)) {
            return Ok(Health::Working);
        }

        let owned = path.to_owned();
        let probing =
            disk::run_within(self.deadline, path, move || probe(&owned, device.is_some()));
        Ok(match probing.await {
            Err(_) => Health::Unresponsive,
            Ok(Err(error)) if DEAD_MOUNT_ERRORS.contains(&error) => Health::Dead(error),
            // A symlink leads nowhere, or the server has deleted the directory that was mounted.
            Ok(Err(Errno::NOENT)) => Health::Dead(Errno::NOENT),
            // Any other error is an answer, such as a server's refusal to let the host in.
            Ok(_) => {
                lock(&self.working_devices).extend(device);
                Health::Working
            }
        })
    }

    /// Returns a text that tells the mount at `path` from any other that may be there later. It
    /// is the same in every mount namespace, so it outlasts a restart of the host.
    ///
    /// A local mount is known by the inode at its root. A mount with a server is known by its
    /// source, since its device number is reused, and changes when a driver mounts it anew.
    pub(super) async fn identify(&self, path: &Path) -> Option<String> {
        let file = places::stat_without_server(path).await.ok()?;
        if may_have_server(path, &file).await
            && let Some(source) = self.source_of(&file).await
        {
            return Some(source);
        }
        Some(inode_identity(&file))
    }

    async fn differs(&self, mount: &Mount) -> bool {
        let Some(identity) = &mount.identity else {
            return false;
        };
        let Ok(file) = places::stat_without_server(&mount.target).await else {
            return false;
        };
        if identity.starts_with(INODE_IDENTITY) {
            *identity != inode_identity(&file)
        } else {
            self.source_of(&file).await.as_ref() != Some(identity)
        }
    }

    async fn source_of(&self, file: &Statx) -> Option<String> {
        let read = async || disk::spawn(list_served_mounts).await.flatten();
        let served_mounts = self.served_mounts.get_or_try_init(read).await.ok()?;
        served_mounts.get(&file.stx_mnt_id).cloned()
    }
}

/// Rules out the usual local mounts without reading the mount table, which is slow when it is long.
pub(super) async fn may_have_server(path: &Path, file: &Statx) -> bool {
    let device = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor);
    let has_block_device = file.stx_dev_major != 0;
    if has_block_device {
        return false;
    }
    let parent = places::stat_without_server(places::parent_of(path)).await;
    !parent.is_ok_and(|parent| device(&parent) == device(file))
}

fn inode_identity(file: &Statx) -> String {
    let (major, minor, born) = (file.stx_dev_major, file.stx_dev_minor, file.stx_btime);
    format!(
        "{INODE_IDENTITY} {major}:{minor} {} {}.{:09}",
        file.stx_ino, born.tv_sec, born.tv_nsec
    )
}

fn list_served_mounts() -> io::Result<HashMap<u64, String>> {
    let table = MountTable::own()?;
    let served = table.entries().iter();
    let served = served.filter(|mount| !disk::is_local_type(&mount.fs_type));
    let identities = served.map(|mount| {
        // The source may contain a password.
        let source = super::layout::sha256(&format!("{} {:?}", mount.source, mount.root));
        (mount.id, format!("source {} {source}", mount.fs_type))
    });
    Ok(identities.collect())
}

/// Makes the cheapest calls that a dead mount fails. This blocks on the mount.
#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
fn probe(path: &Path, is_local: bool) -> Result<(), Errno> {
    // Without the flag, FUSE and NFS answer from their caches.
    rustix::fs::statx(
        CWD,
        path,
        AtFlags::STATX_FORCE_SYNC,
        StatxFlags::BASIC_STATS,
    )?;
    if is_local {
        // An ext4 that has been shut down still answers `stat`.
        rustix::fs::getxattr(path, "user.nodeplug", &mut [0_u8; 0])?;
    }
    Ok(())
}
