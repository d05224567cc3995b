//! The file system calls on targets and staging directories.
//!
//! This module removes only empty directories, and files that it wrote.
#![expect(clippy::disallowed_methods, reason = "these run on a blocking thread")]

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub(super) use nodeplug_util::disk::mount_point::{Content, parent_or_self, remove_if_empty};
use nodeplug_util::disk::{self, Symlink, mount_point};
use rustix::fs::Statx;

use super::error::Error;

pub(super) async fn inspect(path: &Path) -> Result<Content, Error> {
    mount_point::inspect(path).await.map_err(Error::disk)
}

/// Returns the kernel's cached attributes of `path`, without contacting an NFS or FUSE server.
pub(super) async fn stat_without_server(path: &Path) -> Result<Statx, Error> {
    match disk::stat_cached(path, Symlink::NoFollow) {
        Some(Ok(file)) => Ok(file),
        _ => run_blocking("stat", path, mount_point::stat).await,
    }
}

pub(super) async fn resolve_parents(path: &Path) -> Result<PathBuf, Error> {
    run_blocking("resolve", path, disk::resolve_parents).await
}

/// Renames a directory, so that no driver deletes its files. Returns the new path.
pub(super) async fn set_aside(dir: &Path) -> Result<PathBuf, Error> {
    run_blocking("rename", dir, |dir| {
        let aside = dir.with_added_extension(format!("found-{:08x}", fastrand::u32(..)));
        fs::rename(dir, &aside).map(|()| aside)
    })
    .await
}

pub(super) async fn create_dir(dir: &Path) -> Result<(), Error> {
    mount_point::create_dir(dir).await.map_err(Error::disk)
}

/// Removes a directory that the host created, and its parent, if they are empty.
pub(super) async fn remove_with_parent(dir: &Path) {
    let removal = run_blocking("remove", dir, |dir| {
        // The driver may already have removed the directory itself.
        let _ = fs::remove_dir(dir);
        fs::remove_dir(parent_or_self(dir))
    });
    // The parent stays if it contains another owner's target, or a file that the driver left.
    let _ = removal.await;
}

/// Writes `vol_data.json` next to the pod's mount at `dir`. The parent directory must exist.
pub(super) async fn write_vol_data(
    dir: &Path,
    keys: &BTreeMap<String, String>,
) -> Result<(), Error> {
    let json = serde_json::json!(keys).to_string();
    let file = dir.with_file_name(mount_point::VOL_DATA_FILE);
    run_blocking("write", &file, |file| {
        let content = json + "\n";
        // Do not rewrite an unchanged file. Rewriting truncates the file first, so on a full disk
        // the file would be left empty.
        if fs::read(file).is_ok_and(|found| found == content.as_bytes()) {
            return Ok(());
        }
        disk::create_file(file)?.write_all(content.as_bytes())
    })
    .await
}

/// Like [`remove_with_parent`], but also removes the `vol_data.json` next to the directory.
pub(super) async fn remove_with_vol_data(dir: &Path) {
    let removal = run_blocking("remove", dir, |dir| {
        mount_point::remove_with_vol_data(dir)?;
        fs::remove_dir(parent_or_self(dir))
    });
    // If the driver left a file in the directory, `vol_data.json` and both directories stay.
    let _ = removal.await;
}

pub(super) async fn run_blocking<T: Send + 'static>(
    verb: &str,
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let result = mount_point::run(verb, path, call).await;
    result.map_err(Error::disk)
}
