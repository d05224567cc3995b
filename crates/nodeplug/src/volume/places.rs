//! Looks at targets and staging directories, makes them and tidies them.
//!
//! It serves nodeplug-kube too, and is not a stable API.
//!
//! Nothing here removes more than an empty directory, a symlink, or a file that it wrote. The calls
//! that need a thread take turns by a path's parent, since finding out what a new mount is would take
//! a pass over the table of all mounts.
#![expect(
    clippy::disallowed_methods,
    reason = "these run on a thread for the disk"
)]

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_wire::disk::{self, Symlink};
use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxAttributes, StatxFlags};

use super::error::Error;
use super::health::Checker;

/// The kubelet's.
const DIRECTORY_MODE: u32 = 0o750;
/// The kubelet's file beside a pod's mount. Some drivers read it, and a kubelet unmounts by it.
const DESCRIPTION: &str = "vol_data.json";
/// A journal that is busy with other volumes' records can hold up a `mkdir` for seconds.
const DEADLINE: Duration = Duration::from_secs(20);

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Missing,
    /// A directory or a file that has nothing in it.
    Empty,
    Files,
    MountPoint,
    /// Some drivers link to a volume where they cannot mount it.
    Symlink,
}

impl Content {
    /// Whether it leads to a volume.
    pub fn is_mounted(self) -> bool {
        matches!(self, Self::MountPoint | Self::Symlink)
    }
}

pub async fn look(path: &Path) -> Result<Content, Error> {
    // Most of a mount's looks find one of these two, and a thread costs more than they do.
    match disk::stat_cached(path, Symlink::Keep) {
        Some(Ok(file)) if file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {
            Ok(Content::MountPoint)
        }
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => Ok(Content::Missing),
        _ => on_disk("look at", path, content_of).await,
    }
}

/// Whether a mount is at `target` and is not dead. One whose server hangs or fails may yet recover.
pub async fn is_still_mounted(target: &Path) -> Result<bool, Error> {
    let health = Checker::default().check_path(target).await?;
    Ok(health.is_in_place())
}

/// What the kernel remembers of the file at `path`. The server of a mount is not asked.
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

pub async fn make_dir(dir: &Path) -> Result<(), Error> {
    on_disk("make", dir, |dir| {
        // A mount whose server has gone cannot be told to be a directory.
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

/// Removes a directory of ours and its parent, where they are empty.
pub(super) async fn tidy(dir: &Path) {
    let removing = on_disk("remove", dir, |dir| {
        // The driver may have removed the first.
        let _ = fs::remove_dir(dir);
        fs::remove_dir(parent_of(dir))
    });
    // Another owner's target keeps the parent, and so does a file that the driver has left.
    let _ = removing.await;
}

/// Removes a directory if it is empty.
pub async fn remove_if_empty(dir: &Path) {
    let _ = on_disk("remove", dir, |dir| fs::remove_dir(dir)).await;
}

/// Removes a symlink, and never what it leads to.
pub async fn remove_if_symlink(path: &Path) -> Result<(), Error> {
    if look(path).await? != Content::Symlink {
        return Ok(());
    }
    on_disk("remove", path, |path| fs::remove_file(path)).await
}

/// Writes the description of a pod's mount at `dir`, whose parent has to exist.
pub(super) async fn describe(dir: &Path, keys: &BTreeMap<String, String>) -> Result<(), Error> {
    let json = serde_json::json!(keys).to_string();
    let file = dir.with_file_name(DESCRIPTION);
    on_disk("write", &file, |file| {
        let content = json + "\n";
        // Writing it again on a full disk would leave it empty.
        if fs::read(file).is_ok_and(|found| found == content.as_bytes()) {
            return Ok(());
        }
        disk::create_file(file)?.write_all(content.as_bytes())
    })
    .await
}

/// Like [`tidy`], for a directory that has a description.
pub(super) async fn tidy_described(dir: &Path) {
    let removing = on_disk("remove", dir, |dir| {
        match fs::remove_dir(dir) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => drop(fs::remove_file(dir.with_file_name(DESCRIPTION))),
        }
        fs::remove_dir(parent_of(dir))
    });
    // A file that the driver has left keeps all three.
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
        // A mount whose disk or server has died fails with one of many errors.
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

/// This does not ask the server of a mount, which may hang.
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
    // Before Linux 5.8 there is only this, which misses a bind mount within one file system.
    let device = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor);
    Ok(device(file) != device(&stat(&parent_of(path).join("."))?))
}
