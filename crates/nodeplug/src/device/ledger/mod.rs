//! Keeps the inventory and the allocation file in sync. These functions do blocking I/O.
//!
//! An operator or another program may delete the file, damage it, or restore a backup over it. That
//! must not lose any allocation, either in memory (*ours*) or in the file (*theirs*), because its
//! devices may be in use.
//!
//! | State of the file | Action |
//! | --- | --- |
//! | Unchanged since our last write | The file is not read |
//! | Missing | The file is written again |
//! | Changed, and compatible with our allocations | The file's allocations and ours are merged |
//! | Changed, and assigns a device to a second owner | Allocating is refused. A release applies to both the file and our allocations, and may resolve the conflict |
//! | Damaged, or in a newer format | Allocating and releasing are refused |
//!
//! In the last two cases the file is left alone, and our allocations are written to a *held file*
//! next to it. The next start reads the held file first, and so restores the same state. A host
//! also writes a held file when it stops. If a backup is restored while the host is stopped, the
//! next start then merges the backup with our allocations.
//!
//! If the newest held file is unusable at startup, it may list devices that the allocation file
//! does not. That held file *blocks* allocations until it is repaired or moved away. The allocation
//! file is still loaded, and the owners that it lists can be released.
//!
//! On a full disk a release takes effect in memory, and the files still list its owner until a
//! later write succeeds. That is safe, because a new allocation succeeds only once it has been
//! written, and that write also saves the release.

mod allocation_file;
mod change;
mod error;
mod held_files;
mod merge;
mod messages;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use nodeplug_util::records::UnusableError;

use self::allocation_file::AllocationFile;
pub(super) use self::change::{Change, Outcome};
pub(super) use self::error::SyncError;
use self::error::{AttemptError, keeps_changing_error};
use self::held_files::{HeldFileNumber, HeldFiles};
use self::messages::list_owners;
use super::file_content::FileContent;
use super::inventory::SharedInventory;
use crate::runtime::Revision;

/// How many times to attempt a write if the file keeps changing during it.
const MAX_ATTEMPTS: usize = 3;

/// How the file compares with the inventory, at the revision that was last seen.
#[derive(Debug)]
enum FileState {
    /// The file matches the inventory, except possibly for the list of resources.
    InSync,
    /// The file is missing, lacks some allocations, or lists owners that were released while the
    /// disk was full.
    Stale,
    Conflicting {
        theirs: FileContent,
        message: String,
    },
    Unusable(UnusableError),
}

#[derive(Debug)]
pub(super) struct Ledger {
    inventory: Arc<SharedInventory>,
    file: AllocationFile,
    /// `None` until the file has first been read.
    revision: Option<Revision>,
    state: FileState,
    /// The names of the resources in the file.
    resources_in_file: BTreeSet<String>,
    /// The owners that have been released in memory, but that a file may still list. They are
    /// filtered out of every file that is read.
    unsaved_releases: BTreeSet<String>,
    held_files: HeldFiles,
    /// The held files that block allocations, each with the reason.
    blocking_held_files: BTreeMap<HeldFileNumber, UnusableError>,
    /// The owners that have been released while a held file blocks allocations. They are filtered
    /// out of that file once it is repaired.
    released_while_blocked: BTreeSet<String>,
    /// Whether the allocations have changed since the held file was written.
    is_held_file_stale: bool,
    /// Whether the held file is a [checkpoint](Self::checkpoint), which is kept until the next
    /// change.
    has_checkpoint: bool,
}

impl Ledger {
    pub(super) fn new(path: PathBuf, inventory: Arc<SharedInventory>) -> Self {
        Self {
            inventory,
            unsaved_releases: BTreeSet::new(),
            held_files: HeldFiles::new(&path),
            blocking_held_files: BTreeMap::new(),
            released_while_blocked: BTreeSet::new(),
            is_held_file_stale: false,
            has_checkpoint: false,
            file: AllocationFile::new(path),
            revision: None,
            state: FileState::InSync,
            resources_in_file: BTreeSet::new(),
        }
    }

    /// Returns the file's revision if the file matches the inventory.
    pub(super) fn synced_revision(&self) -> Option<Revision> {
        match self.state {
            FileState::InSync => self.revision,
            _ => None,
        }
    }

    /// Returns the reason why allocations are refused although releases are allowed: either the
    /// file conflicts with the inventory, or a held file blocks allocations.
    pub(super) fn refusal_reason(&self) -> Option<&str> {
        if let FileState::Conflicting { message, .. } = &self.state {
            return Some(message);
        }
        let (_, UnusableError(message)) = self.blocking_held_files.last_key_value()?;
        Some(message)
    }

    /// Returns a message about the releases that are not on disk yet, if there are any.
    pub(super) fn describe_unsaved_releases(&self) -> Option<String> {
        if self.unsaved_releases.is_empty() {
            return None;
        }
        Some(format!(
            "the release of {} has taken effect, and will be saved once the file is writable",
            list_owners(self.unsaved_releases.iter())
        ))
    }

    /// Loads the held files and the allocation file into the inventory, without writing anything.
    pub(super) fn load(&mut self) -> Result<(), SyncError> {
        self.read_held_files()?;
        self.read_allocation_file()?;
        match &self.state {
            FileState::Unusable(unusable) => Err(unusable.clone().into()),
            _ => Ok(()),
        }
    }

    /// Merges the file if it has changed, and then applies all `changes` in one write.
    ///
    /// Releases succeed on a full disk, unless `changes` also contains an allocation. Their owners
    /// are added to `unsaved_releases`, and the next call retries the write.
    pub(super) fn sync(&mut self, changes: &[Change]) -> Result<Vec<Outcome>, SyncError> {
        for _ in 0..MAX_ATTEMPTS {
            match self.attempt_sync(changes) {
                Ok(outcomes) => {
                    self.remember_releases_while_blocked(changes);
                    return Ok(outcomes);
                }
                Err(AttemptError::Failed(error)) => return Err(error),
                Err(AttemptError::FileChanged) => {}
            }
        }
        Err(keeps_changing_error(&self.file))
    }

    /// Copies the allocations to a held file, for the next start.
    pub(super) fn checkpoint(&mut self) -> Result<(), SyncError> {
        let ours = self.our_content();
        if ours.allocations.is_empty() {
            return Ok(());
        }
        match self.write_held_file(&ours) {
            Ok(()) => self.has_checkpoint = true,
            Err(AttemptError::Failed(error)) => return Err(error),
            Err(AttemptError::FileChanged) => return Err(keeps_changing_error(&self.file)),
        }
        Ok(())
    }

    /// Whether a held file blocks allocations.
    fn is_blocked(&self) -> bool {
        !self.blocking_held_files.is_empty()
    }

    fn remember_releases_while_blocked(&mut self, changes: &[Change]) {
        for change in changes {
            if let Change::Release { owner } = change
                && self.is_blocked()
            {
                self.released_while_blocked.insert(owner.clone());
            }
        }
    }

    fn attempt_sync(&mut self, changes: &[Change]) -> Result<Vec<Outcome>, AttemptError> {
        self.read_held_files()?;
        self.read_allocation_file()?;
        match &self.state {
            FileState::InSync | FileState::Stale => self.apply(changes),
            FileState::Conflicting { theirs, .. } => {
                let theirs = theirs.clone();
                self.apply_during_conflict(theirs, changes)
            }
            FileState::Unusable(unusable) => {
                let unusable = unusable.clone();
                self.ensure_held_file()?;
                Err(unusable.into())
            }
        }
    }
}
