//! Removes the CDI files that an earlier run of the host left in a different directory.
//!
//! Releasing an allocation would not remove such a file, so it would keep exposing a device that
//! has a new owner. A file in the root lists the directories that may contain this host's CDI
//! files.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{self, StateFile, WriteError};

use super::spec::Names;
use super::{DEADLINE, files};
use crate::root::Root;

const MAX_LIST_BYTES: u64 = 1 << 20;

/// Removes this host's files from every listed directory except `current`, and adds `current` to
/// the list.
///
/// A failure must not prevent the host from starting. It is logged, and the next start tries again.
pub(crate) async fn clean_previous_directories(root: &Root, current: Option<&Path>) {
    let list = root.cdi_directory_list();
    if let Err(error) = clean(StateFile::new(list.clone()), root.path(), current).await {
        let list = list.display();
        tracing::warn!("cannot update {list}, so old CDI files may remain: {error}");
    }
}

async fn clean(list: StateFile, root: &Path, current: Option<&Path>) -> io::Result<()> {
    let reader = list.clone();
    let recorded = disk::run(root, move || read(&reader)).await??;
    let current = current.map(std::path::absolute).transpose()?;

    let mut remaining = BTreeSet::from_iter(current.clone());
    for dir in recorded.iter().filter(|&dir| Some(dir) != current.as_ref()) {
        let (owned, names) = (dir.clone(), Names::of_host(root));
        let removing = disk::run_within(DEADLINE, dir, move || files::remove_all(&owned, &names));
        if let Err(error) = removing.await.flatten() {
            tracing::warn!(
                "cannot remove this host's CDI files from {}, \
                 so their devices remain usable: {error}",
                dir.display()
            );
            remaining.insert(dir.clone());
        }
    }

    if remaining == recorded {
        return Ok(());
    }
    disk::run_within(DEADLINE, root, move || write(&list, &remaining)).await?
}

/// Reads the list. A damaged list is treated as empty, so that a new one can be written.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn read(list: &StateFile) -> io::Result<BTreeSet<PathBuf>> {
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
fn write(list: &StateFile, dirs: &BTreeSet<PathBuf>) -> io::Result<()> {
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
