//! Inspects, creates and removes targets and staging directories.
//!
//! nodeplug-kube uses this module too. It is not a stable API.
//!
//! This module removes only empty directories, symlinks, and files that it wrote. Calls that need a
//! blocking thread are serialized by the path's parent directory, because identifying a new mount
//! would require a pass over the whole mount table.
#![expect(clippy::disallowed_methods, reason = "these run on a blocking thread")]

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_util::disk::{self, Symlink};
use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags};

use super::error::Error;
use super::health::Checker;

/// The mode that the kubelet uses.
const DIRECTORY_MODE: u32 = 0o750;
/// The file that the kubelet writes next to a pod's mount. Some drivers read it, and a kubelet
/// needs it to unmount the volume.
const VOL_DATA_FILE: &str = "vol_data.json";
/// A file system journal that is busy with other volumes' records can delay a `mkdir` for seconds.
const DEADLINE: Duration = Duration::from_secs(20);

/// What exists at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Missing,
    /// An empty directory or an empty file.
    Empty,
    Files,
    MountPoint,
    /// Some drivers create a symlink to the volume when they cannot mount it.
    Symlink,
}

impl Content {
    /// Returns whether the path leads to a volume, through a mount or a symlink.
    pub fn is_mounted(self) -> bool {
        matches!(self, Self::MountPoint | Self::Symlink)
    }
}

/// Returns what exists at `path`, without contacting the server of a mount.
pub async fn inspect(path: &Path) -> Result<Content, Error> {
    // Most checks during a mount find a mount point or nothing. The kernel's cache answers both,
    // which is cheaper than using a thread.
    match disk::stat_cached(path, Symlink::Keep) {
        Some(Ok(file)) if file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {
            Ok(Content::MountPoint)
        }
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => Ok(Content::Missing),
        _ => on_disk("inspect", path, content_of).await,
    }
}

/// Returns whether `target` has a mount that is not dead. A mount whose server hangs or fails
/// counts as mounted, because the server may recover.
pub async fn is_still_mounted(target: &Path) -> Result<bool, Error> {
    let health = Checker::default().check_path(target).await?;
    Ok(health.is_present())
}

/// Returns the kernel's cached attributes of `path`, without contacting the server of a mount.
pub(super) async fn stat_without_server(path: &Path) -> Result<Statx, Error> {
    match disk::stat_cached(path, Symlink::Keep) {
        Some(Ok(file)) => Ok(file),
        _ => on_disk("stat", path, stat).await,
    }
}

pub(super) async fn resolve_parents(path: &Path) -> Result<PathBuf, Error> {
    on_disk("resolve", path, disk::resolve_parents).await
}

/// Renames a directory, so that no driver deletes its files. Returns the new path.
pub(super) async fn set_aside(dir: &Path) -> Result<PathBuf, Error> {
    on_disk("rename", dir, |dir| {
        let aside = dir.with_added_extension(format!("found-{:08x}", fastrand::u32(..)));
        fs::rename(dir, &aside).map(|()| aside)
    })
    .await
}

pub async fn create_dir(dir: &Path) -> Result<(), Error> {
    on_disk("create", dir, |dir| {
        // A mount whose server is down cannot be recognized as a directory, so accept anything that
        // exists.
        if content_of(dir)? != Content::Missing {
            return Ok(());
        }
        DirBuilder::new()
            .recursive(true)
            .mode(DIRECTORY_MODE)
            .create(dir)
    })
    .await
}

/// Removes a directory that the host created, and its parent, if they are empty.
pub(super) async fn remove_with_parent(dir: &Path) {
    let removing = on_disk("remove", dir, |dir| {
        // The driver may already have removed the directory itself.
        let _ = fs::remove_dir(dir);
        fs::remove_dir(parent_of(dir))
    });
    // The parent stays if it contains another owner's target, or a file that the driver left.
    let _ = removing.await;
}

/// Removes a directory if it is empty.
pub async fn remove_if_empty(dir: &Path) {
    let _ = on_disk("remove", dir, |dir| fs::remove_dir(dir)).await;
}

/// Removes `path` if it is a symlink. The symlink's target is never removed.
pub async fn remove_if_symlink(path: &Path) -> Result<(), Error> {
    if inspect(path).await? != Content::Symlink {
        return Ok(());
    }
    on_disk("remove", path, |path| fs::remove_file(path)).await
}

/// Writes `vol_data.json` next to the pod's mount at `dir`. The parent directory must exist.
pub(super) async fn write_vol_data(
    dir: &Path,
    keys: &BTreeMap<String, String>,
) -> Result<(), Error> {
    let json = serde_json::json!(keys).to_string();
    let file = dir.with_file_name(VOL_DATA_FILE);
    on_disk("write", &file, |file| {
        let content = json + "\n";
        // Do not rewrite an unchanged file, because a full disk would leave it empty.
        if fs::read(file).is_ok_and(|found| found == content.as_bytes()) {
            return Ok(());
        }
        disk::create_file(file)?.write_all(content.as_bytes())
    })
    .await
}

/// Like [`remove_with_parent`], but also removes the `vol_data.json` next to the directory.
pub(super) async fn remove_with_vol_data(dir: &Path) {
    let removing = on_disk("remove", dir, |dir| {
        match fs::remove_dir(dir) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => drop(fs::remove_file(dir.with_file_name(VOL_DATA_FILE))),
        }
        fs::remove_dir(parent_of(dir))
    });
    // If the driver left a file in the directory, `vol_data.json` and both directories stay.
    let _ = removing.await;
}

pub(super) fn parent_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub(super) async fn on_disk<T: Send + 'static>(
    verb: &str,
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let owned = PathBuf::from(path);
    let result = disk::run_within(DEADLINE, parent_of(path), move || call(&owned)).await;
    result
        .flatten()
        .map_err(|error| Error::disk(format!("cannot {verb} {}: {error}", path.display())))
}

fn content_of(path: &Path) -> io::Result<Content> {
    let file = match stat(path) {
        Ok(file) => file,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Content::Missing),
        // On a mount whose disk or server has died, `statx` can fail with many different errors.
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
        Content::Files
    })
}

/// Calls `statx` without contacting the server of a mount, which may hang.
fn stat(path: &Path) -> io::Result<Statx> {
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
    // Before Linux 5.8, only the device numbers can be compared. That misses a bind mount within
    // one file system.
    let device = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor);
    Ok(device(file) != device(&stat(&parent_of(path).join("."))?))
}
