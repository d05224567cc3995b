//! Checks whether a mount still exists, is still the one that the driver created, and still works.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use nodeplug_util::disk::{self, MountEntry, MountTable, Symlink, mount_point};
use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use tokio::sync::OnceCell;

use super::error::Error;
pub(super) use super::machine::Health;
use super::machine::Mount;
use super::{fs_ops, identity};
use crate::runtime::lock;

/// How long a check waits for a mount's NFS or FUSE server by default, as in a volume listing.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(2);
/// The errors of a mount whose disk, FUSE server or export is permanently unavailable. ENOENT means
/// that a symlink is dangling, or that the mounted directory has been deleted.
const DEAD_MOUNT_ERRORS: [Errno; 8] = [
    Errno::CONNABORTED,
    Errno::NODEV,
    Errno::NOENT,
    Errno::NOTCONN,
    Errno::NXIO,
    Errno::SHUTDOWN,
    Errno::STALE,
    Errno::UCLEAN,
];
/// The errors that are permanent on a local disk, but may be transient on a mount that has a
/// server, such as an SMB mount or a soft NFS mount.
const SERVER_ERRORS: [Errno; 4] = [
    Errno::CONNRESET,
    Errno::HOSTDOWN,
    Errno::IO,
    Errno::TIMEDOUT,
];

/// Returns whether `path` has a mount that is not dead. A mount whose server hangs or fails counts
/// as alive, because the server may recover. Dropping the future has no effect.
///
/// Use this for a mount that no [`Manager`](super::Manager) tracks, such as a Flexvolume.
///
/// # Errors
///
/// Returns [`Disk`](super::ErrorKind::Disk) if the path cannot be inspected.
pub async fn is_mount_alive(path: &Path) -> Result<bool, Error> {
    Ok(MountChecker::default().check_path(path).await?.is_alive())
}

/// Checks any number of mounts at one point in time. It reads the mount table at most once, and
/// probes each local disk once.
pub(super) struct MountChecker {
    deadline: Duration,
    table: OnceCell<MountTable>,
    working_devices: Mutex<HashSet<(u32, u32)>>,
}

impl Default for MountChecker {
    fn default() -> Self {
        Self::with_deadline(DEFAULT_DEADLINE)
    }
}

impl MountChecker {
    pub(super) fn with_deadline(deadline: Duration) -> Self {
        Self {
            deadline,
            table: OnceCell::new(),
            working_devices: Mutex::default(),
        }
    }

    /// Returns the health of an owner's mount. A dead mount cannot be identified, so it is assumed
    /// to be the driver's.
    pub(super) async fn check(&self, mount: &Mount) -> Result<Health, Error> {
        match self.check_path(&mount.target).await? {
            health if health.is_alive() && self.has_different_identity(mount).await => {
                Ok(Health::Foreign)
            }
            Health::Working if self.has_become_read_only(mount).await => {
                Ok(Health::Failing(Errno::ROFS))
            }
            health => Ok(health),
        }
    }

    /// Returns whether the mount at the target is not the driver's. Unlike [`check`](Self::check),
    /// this does not wait for a server if the mount is the driver's.
    pub(super) async fn is_foreign(&self, mount: &Mount) -> bool {
        self.has_different_identity(mount).await
            && matches!(self.check(mount).await, Ok(Health::Foreign))
    }

    /// Returns the health of whatever is mounted at `path`.
    pub(super) async fn check_path(&self, path: &Path) -> Result<Health, Error> {
        if !fs_ops::inspect(path).await?.is_mounted() {
            return Ok(Health::NotMounted);
        }
        let owned_path = path.to_owned();
        let file = match disk::stat_cached(path, Symlink::Follow) {
            Some(result) => result.ok(),
            // The path is not in the dentry cache, or the kernel is older than 5.12.
            None => (fs_ops::stat_without_server(path).await.ok())
                .filter(|file| FileType::from_raw_mode(file.stx_mode.into()) != FileType::Symlink),
        };
        let Some(file) = file else {
            // On a local file system that has been shut down, even a cached `stat` fails.
            let probe = disk::run_within(self.deadline, path, move || probe_local(&owned_path));
            return Ok(classify_probe(probe.await.ok(), Health::Dead));
        };
        if may_have_server(path, &file).await {
            let probe = disk::run_on_file(self.deadline, &file, move || probe_server(&owned_path));
            return Ok(classify_probe(probe.await.ok(), Health::Failing));
        }

        if file.stx_nlink == 0 {
            return Ok(Health::Dead(Errno::NOENT));
        }
        if lock(&self.working_devices).contains(&device_number(&file)) {
            return Ok(Health::Working);
        }
        let probe = disk::run_on_file(self.deadline, &file, move || probe_local(&owned_path));
        let health = classify_probe(probe.await.ok(), Health::Dead);
        if health == Health::Working {
            lock(&self.working_devices).insert(device_number(&file));
        }
        Ok(health)
    }

    /// Returns the [`identity`] of the mount at `path`.
    pub(super) async fn identify(&self, path: &Path) -> Option<String> {
        let file = fs_ops::stat_without_server(path).await.ok()?;
        if may_have_server(path, &file).await
            && let Some(source) = self.source_identity(path, &file).await.ok()?
        {
            return Some(source);
        }
        identity::by_inode(path, &file).await
    }

    async fn has_different_identity(&self, mount: &Mount) -> bool {
        let Some(identity) = &mount.identity else {
            return false;
        };
        let Ok(file) = fs_ops::stat_without_server(&mount.target).await else {
            return false;
        };
        if identity::is_inode(identity) {
            let found = identity::by_inode(&mount.target, &file).await;
            found.is_some_and(|found| found != *identity)
        } else {
            let source = self.source_identity(&mount.target, &file).await;
            source.is_ok_and(|source| source.as_ref() != Some(identity))
        }
    }

    /// Returns whether a writable mount's file system has become read-only. After an error, ext4
    /// and Btrfs make the file system read-only but leave the `rw` flag on its mounts.
    pub(super) async fn has_become_read_only(&self, mount: &Mount) -> bool {
        if mount.is_read_only {
            return false;
        }
        let Some(entry) = self.find_disk_mount_entry(&mount.target).await else {
            return false;
        };
        // A node-only mount, which has no identity, may be read-only because of settings that are
        // not in its record. For a node-only mount, `ro` therefore does not indicate an error.
        let has_identity = mount.identity.is_some();
        let mut options = entry.fs_options.split(',');
        !entry.has_option("ro")
            && options.any(|option| option == "emergency_ro" || (option == "ro" && has_identity))
    }

    /// Returns whether `path` is on an ext4 or Btrfs file system that is read-only in every mount.
    pub(super) async fn is_on_read_only_disk(&self, path: &Path) -> bool {
        self.find_disk_mount_entry(path).await.is_some_and(|entry| {
            let mut options = entry.fs_options.split(',');
            options.any(|option| option == "emergency_ro" || option == "ro")
        })
    }

    /// Returns the mount table entry of the mount at `path`. Returns `None` if the mount is on the
    /// same device as its parent directory, or if its file system is not of a type that becomes
    /// read-only after an error.
    async fn find_disk_mount_entry(&self, path: &Path) -> Option<&MountEntry> {
        let file = fs_ops::stat_without_server(path).await.ok()?;
        if is_on_parents_device(path, &file).await {
            return None;
        }
        let entry = self.find_mount_entry(path, &file).await.ok()?;
        entry.filter(|entry| ["btrfs", "ext2", "ext3", "ext4"].contains(&entry.fs_type.as_str()))
    }

    /// Returns the mount table entry of the mount that contains `path`, whose attributes are in
    /// `file`.
    async fn find_mount_entry(
        &self,
        path: &Path,
        file: &Statx,
    ) -> Result<Option<&MountEntry>, Error> {
        let table = self.mount_table().await?;
        Ok(match mount_point::mount_id(file) {
            Some(id) => table.get(id),
            None => table.mount_containing(&fs_ops::resolve_parents(path).await?),
        })
    }

    /// Returns the host's mount table, which is read at most once for each checker.
    async fn mount_table(&self) -> Result<&MountTable, Error> {
        // Blocking calls on the same path run one at a time, so a burst of mount requests uses only
        // one thread to read the table.
        let read = || {
            fs_ops::run_blocking("read", Path::new("/proc/self/mountinfo"), |_| {
                MountTable::read_own()
            })
        };
        self.table.get_or_try_init(read).await
    }

    /// Returns the identity of a mount that has a server, or `None` for a local mount.
    async fn source_identity(&self, path: &Path, file: &Statx) -> Result<Option<String>, Error> {
        let mount = self.find_mount_entry(path, file).await?;
        Ok(mount.and_then(|mount| identity::by_source(mount, &mount.root)))
    }
}

/// Classifies the result of a probe. `result` is `None` if the probe timed out.
fn classify_probe(
    result: Option<Result<(), Errno>>,
    classify_server_error: fn(Errno) -> Health,
) -> Health {
    match result {
        None => Health::Unresponsive,
        Some(Err(error)) if DEAD_MOUNT_ERRORS.contains(&error) => Health::Dead(error),
        Some(Err(error)) if SERVER_ERRORS.contains(&error) => classify_server_error(error),
        // Any other error, such as a server denying access to the host, shows that the mount
        // responds.
        Some(_) => Health::Working,
    }
}

fn device_number(file: &Statx) -> (u32, u32) {
    (file.stx_dev_major, file.stx_dev_minor)
}

/// Returns whether the mount may have a server, as an NFS or FUSE mount does. The common kinds of
/// local mount are ruled out by their device number. This avoids reading the mount table, which is
/// slow when there are many mounts.
pub(super) async fn may_have_server(path: &Path, file: &Statx) -> bool {
    let has_block_device = file.stx_dev_major != 0;
    !has_block_device && !is_on_parents_device(path, file).await
}

async fn is_on_parents_device(path: &Path, file: &Statx) -> bool {
    let parent = fs_ops::stat_without_server(fs_ops::parent_or_self(path)).await;
    parent.is_ok_and(|parent| device_number(&parent) == device_number(file))
}

/// Makes the cheapest system calls that fail on a dead disk. This blocks on the mount.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn probe_local(path: &Path) -> Result<(), Errno> {
    rustix::fs::statx(
        CWD,
        path,
        AtFlags::STATX_FORCE_SYNC,
        StatxFlags::BASIC_STATS,
    )?;
    // `stat` still succeeds on an ext4 file system that has been shut down.
    rustix::fs::getxattr(path, "user.nodeplug", &mut [0_u8; 0]).map(drop)
}

/// Calls `statx` on the mount's root, bypassing the kernel's cache. This blocks on the server.
///
/// A call that hangs keeps its mount busy, so that nobody can unmount it. The call therefore goes
/// through a private clone of the mount. A host without the privilege to mount cannot create the
/// clone, and probes the mount itself.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn probe_server(path: &Path) -> Result<(), Errno> {
    let (flags, mask) = (AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
    let clone_flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    match open_tree(CWD, path, clone_flags) {
        Ok(copy) => rustix::fs::statx(copy, "", flags | AtFlags::EMPTY_PATH, mask),
        Err(_) => rustix::fs::statx(CWD, path, flags, mask),
    }
    .map(drop)
}
