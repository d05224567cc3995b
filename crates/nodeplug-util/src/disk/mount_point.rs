//! Inspects, creates and removes the directories that volumes are mounted on.
//!
//! This module removes only empty directories, symlinks and `vol_data.json`. The error of each
//! async function names the operation and the path.
//!
//! [`disk::run_within`] uses its path argument to choose a lock, so that a hung mount blocks only
//! one thread. This module passes the parent of the mount point as that argument. Choosing the lock
//! requires the file system type of the path's mount. The mount point itself may have a new mount
//! on it, whose type is not cached yet, and finding that type would require reading the whole mount
//! table.
#![expect(clippy::disallowed_methods, reason = "these run on a blocking thread")]

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags};
use rustix::mount::{MountFlags, mount_remount};

use crate::disk::{self, MountEntry, MountTable, Symlink};

/// The file that the kubelet writes next to a pod's mount. Some drivers read it, and a kubelet
/// needs it to unmount the volume.
pub const VOL_DATA_FILE: &str = "vol_data.json";
/// The mode that the kubelet uses.
const DIRECTORY_MODE: u32 = 0o750;
/// The deadline of each call. It is long because a `mkdir` can take seconds while the file system's
/// journal is busy syncing the record files of other volumes.
const DEADLINE: Duration = Duration::from_secs(20);

/// What exists at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// Nothing exists at the path.
    Missing,
    /// An empty directory or an empty file.
    Empty,
    /// A directory or a file that is not empty.
    NonEmpty,
    /// The root of a mount.
    MountPoint,
    /// A symlink. Some drivers create one that points to the volume when they cannot mount it.
    Symlink,
}

impl Content {
    /// Returns whether the path leads to a volume, through a mount or a symlink.
    pub fn is_mounted(self) -> bool {
        matches!(self, Self::MountPoint | Self::Symlink)
    }
}

/// Returns what exists at `path`, without contacting a mount's NFS or FUSE server.
pub async fn inspect(path: &Path) -> io::Result<Content> {
    // Most checks during a mount find a mount point or nothing. The kernel's cache answers both,
    // which is cheaper than using a thread.
    match disk::stat_cached(path, Symlink::NoFollow) {
        Some(Ok(file)) if file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {
            Ok(Content::MountPoint)
        }
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => Ok(Content::Missing),
        _ => run("inspect", path, inspect_blocking).await,
    }
}

/// Creates a directory and its parents, unless something exists at `dir`.
pub async fn create_dir(dir: &Path) -> io::Result<()> {
    run("create", dir, |dir| {
        // A mount whose server is down cannot be recognized as a directory, so `DirBuilder` would
        // fail on it. Accept anything that exists.
        if inspect_blocking(dir)? != Content::Missing {
            return Ok(());
        }
        DirBuilder::new()
            .recursive(true)
            .mode(DIRECTORY_MODE)
            .create(dir)
    })
    .await
}

/// Removes a directory if it is empty.
pub async fn remove_if_empty(dir: &Path) {
    let _ = run("remove", dir, |dir| fs::remove_dir(dir)).await;
}

/// Removes an empty directory, and then the [`VOL_DATA_FILE`] next to it. A missing directory is
/// not an error. This blocks.
pub fn remove_with_vol_data(dir: &Path) -> io::Result<()> {
    match fs::remove_dir(dir) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => drop(fs::remove_file(dir.with_file_name(VOL_DATA_FILE))),
    }
    Ok(())
}

/// Removes `path` if it is a symlink. The symlink's target is never removed.
pub async fn remove_if_symlink(path: &Path) -> io::Result<()> {
    if inspect(path).await? != Content::Symlink {
        return Ok(());
    }
    run("remove", path, |path| fs::remove_file(path)).await
}

/// Remounts the mount at `path` read-only, unless it already is. This blocks.
pub fn remount_read_only(path: &Path) -> io::Result<()> {
    // The flags come from the mount table, because `statvfs` would wait for the mount's server.
    let (file, table) = (stat(path)?, MountTable::read_own()?);
    let Some(mount) = find_mount(&table, path, &file)? else {
        return Err(io::Error::other("it is not in the mount table"));
    };
    if mount.has_option("ro") {
        return Ok(());
    }

    // A remount clears flags such as `nodev` unless they are passed again.
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(MountFlags::NODEV, mount.has_option("nodev"));
    flags.set(MountFlags::NOEXEC, mount.has_option("noexec"));
    flags.set(MountFlags::NOSUID, mount.has_option("nosuid"));
    Ok(mount_remount(path, flags, "")?)
}

/// Returns the mount that contains `path`, whose attributes are in `file`.
fn find_mount<'a>(
    table: &'a MountTable,
    path: &Path,
    file: &Statx,
) -> io::Result<Option<&'a MountEntry>> {
    Ok(match mount_id(file) {
        Some(id) => table.get(id),
        None => table.mount_containing(&disk::resolve_parents(path)?),
    })
}

/// Returns the ID of the mount that contains `file`. Before Linux 5.8, `statx` returns no such ID.
pub fn mount_id(file: &Statx) -> Option<u64> {
    (file.stx_mask & StatxFlags::MNT_ID.bits() != 0).then_some(file.stx_mnt_id)
}

/// Runs `call` on a blocking thread, with a deadline. An error reads "cannot `verb` `path`".
pub async fn run<T: Send + 'static>(
    verb: &str,
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let owned = path.to_owned();
    let result = disk::run_within(DEADLINE, parent_or_self(path), move || call(&owned)).await;
    result.flatten().map_err(|error| {
        let message = format!("cannot {verb} {}: {error}", path.display());
        io::Error::new(error.kind(), message)
    })
}

/// Returns the parent of `path`, or `path` itself if it has none.
pub fn parent_or_self(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn inspect_blocking(path: &Path) -> io::Result<Content> {
    let file = match stat(path) {
        Ok(file) => file,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Content::Missing),
        // On a mount whose disk or server has died, `statx` can fail with many different errors. So
        // on any error, ask the mount table whether the path is a mount point.
        Err(_) if disk::is_in_mount_table(path)? => return Ok(Content::MountPoint),
        Err(error) => return Err(error),
    };
    if is_mount_point(path, &file)? {
        return Ok(Content::MountPoint);
    }

    let is_empty = match FileType::from_raw_mode(file.stx_mode.into()) {
        FileType::Symlink => return Ok(Content::Symlink),
        FileType::Directory => fs::read_dir(path)?.next().is_none(),
        FileType::RegularFile => file.stx_size == 0,
        _ => false,
    };
    Ok(if is_empty {
        Content::Empty
    } else {
        Content::NonEmpty
    })
}

/// Calls `statx` without contacting the NFS or FUSE server of a mount at `path`, because that
/// server may hang. The call can still block while the kernel resolves the parent directories.
pub fn stat(path: &Path) -> io::Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    Ok(rustix::fs::statx(CWD, path, flags, wanted)?)
}

fn is_mount_point(path: &Path, file: &Statx) -> io::Result<bool> {
    if file
        .stx_attributes_mask
        .contains(StatxAttributes::MOUNT_ROOT)
    {
        return Ok(file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    }
    // Before Linux 5.8, only the mount table shows a bind mount within one file system.
    disk::is_in_mount_table(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_is_found_by_its_path_if_the_kernel_does_not_mark_it() {
        for (path, expected) in [("/proc", true), ("/proc/version", false)] {
            let mut file = stat(path.as_ref()).unwrap();
            file.stx_attributes_mask = StatxAttributes::empty();

            assert_eq!(is_mount_point(path.as_ref(), &file).unwrap(), expected);
        }
    }

    #[test]
    fn a_mount_is_found_by_its_path_if_the_kernel_returns_no_mount_id() {
        let (path, table) = (Path::new("/proc"), MountTable::read_own().unwrap());
        let mut file = stat(path).unwrap();
        file.stx_mask &= !StatxFlags::MNT_ID.bits();
        file.stx_mnt_id = 0;

        let mount = find_mount(&table, path, &file).unwrap();

        assert_eq!(mount.unwrap().point, path);
    }
}
