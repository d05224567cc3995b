//! Removes the CDI files that an earlier run of the host left in a different directory.
//!
//! Releasing an allocation updates only the current directory, so a file in a previous directory
//! would keep exposing a device that has a new owner. A file in the root therefore lists the
//! directories that may contain this host's CDI files.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{self, StateFile, WriteError};

use super::spec::Names;
use super::{DISK_DEADLINE, files};
use crate::root::Root;

const MAX_LIST_BYTES: u64 = 1 << 20;

/// Removes this host's files from every listed directory except `current`, and adds `current` to
/// the list.
///
/// A failure must not prevent the host from starting. It is logged, and the next start tries again.
pub(crate) async fn clean_previous_directories(root: &Root, current: Option<&Path>) {
    let list = root.cdi_directories_file();
    if let Err(error) = clean(StateFile::new(list.clone()), root.path(), current).await {
        let list = list.display();
        tracing::warn!("cannot update {list}, so old CDI files may remain: {error}");
    }
}

async fn clean(list: StateFile, root: &Path, current: Option<&Path>) -> io::Result<()> {
    let reader = list.clone();
    let recorded_dirs = disk::run(root, move || read_list(&reader)).await??;
    let current = current.map(std::path::absolute).transpose()?;

    let mut remaining_dirs = BTreeSet::from_iter(current.clone());
    for dir in recorded_dirs
        .iter()
        .filter(|&dir| Some(dir) != current.as_ref())
    {
        let (owned_dir, names) = (dir.clone(), Names::from_root(root));
        let removal = disk::run_within(DISK_DEADLINE, dir, move || {
            files::remove_own_files(&owned_dir, &names)
        });
        if let Err(error) = removal.await.flatten() {
            tracing::warn!(
                "cannot remove this host's CDI files from {}, \
                 so their devices remain usable: {error}",
                dir.display()
            );
            remaining_dirs.insert(dir.clone());
        }
    }

    if remaining_dirs == recorded_dirs {
        return Ok(());
    }
    disk::run_within(DISK_DEADLINE, root, move || {
        write_list(&list, &remaining_dirs)
    })
    .await?
}

/// Reads the list. A damaged list is treated as empty, so that a new one can be written.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn read_list(list: &StateFile) -> io::Result<BTreeSet<PathBuf>> {
    match list.read(MAX_LIST_BYTES) {
        Ok(bytes) => Ok(serde_json::from_slice(&bytes).unwrap_or_else(|error| {
            let path = list.path().display();
            tracing::warn!("{path} is damaged, so old CDI files may remain: {error}");
            BTreeSet::new()
        })),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(BTreeSet::new()),
        Err(error) => Err(error),
    }
}

#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn write_list(list: &StateFile, dirs: &BTreeSet<PathBuf>) -> io::Result<()> {
    if dirs.is_empty() {
        return list.remove();
    }
    match list.replace(list.revision()?, |file| {
        Ok(serde_json::to_writer(file, dirs)?)
    }) {
        Ok(_) => list.sync_dir(),
        Err(WriteError::Io(error)) => Err(error),
        Err(WriteError::Changed) => Err(io::Error::other("another program is writing it")),
    }
}
