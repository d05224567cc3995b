//! Keeps the inventory and the allocation file in sync. These functions do blocking I/O.
//!
//! An operator or another program may delete the file, damage it, or restore a backup over it. That
//! must not lose any allocation, either in memory (*ours*) or in the file (*theirs*), because its
//! devices may be in use.
//!
//! | State of the file | Action |
//! | --- | --- |
//! | Unchanged since our last write | It is not read |
//! | Missing | It is written again |
//! | Changed, and compatible with our allocations | The two are merged |
//! | Changed, and assigns a device to a second owner | Allocating is refused. A release applies to both sides, and may resolve the conflict |
//! | Damaged, or in a newer format | Allocating and releasing are refused |
//!
//! In the last two cases the file is left alone, and our allocations are written to a *held file*
//! next to it. The next start reads the held file first, and so restores the same state. A host
//! that stops also writes a held file, so that the same merge happens if a backup is restored
//! before its next start.
//!
//! On a full disk a release takes effect in memory, and the files still list its owner until a
//! later write succeeds. That is safe, because the devices cannot be allocated again before that
//! write.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use nodeplug_util::records::Unusable;
use nodeplug_util::text::printable;
use tokio::time::Instant;

use super::allocation::Allocation;
use super::allocation_file::AllocationFile;
use super::allocation_table::{Conflict, Merged};
use super::file_content::{FileContent, Stored};
use super::held_files::HeldFiles;
use super::inventory::SharedInventory;
use crate::runtime::{Revision, WriteError};

/// How many times to attempt a write if the file keeps changing during it.
const MAX_ATTEMPTS: usize = 3;
/// The maximum number of conflicts or owners that a message lists.
const MAX_NAMED: usize = 5;

/// A change to the allocations. It is written to the file first, and then applied to the inventory.
#[derive(Debug, Clone)]
pub(super) enum Change {
    /// An allocation whose devices have been reserved.
    Add(Arc<Stored>),
    Release {
        owner: String,
    },
}

impl Change {
    fn is_release(&self) -> bool {
        matches!(self, Self::Release { .. })
    }
}

/// The outcome of a [`Change`].
#[derive(Debug)]
pub(super) enum Applied {
    Added,
    /// A merged file had already allocated the devices, or had an allocation for the same owner.
    Superseded,
    Released(Vec<Allocation>),
    /// The file conflicts with the inventory. The message describes the conflict.
    Refused(String),
}

/// Why none of the changes was applied.
#[derive(Debug, Clone)]
pub(super) enum SyncError {
    Unusable(String),
    Write {
        path: PathBuf,
        error: Arc<io::Error>,
    },
}

impl From<Unusable> for SyncError {
    fn from(Unusable(message): Unusable) -> Self {
        Self::Unusable(message)
    }
}

/// Why one attempt to sync has failed.
enum AttemptError {
    FileChanged,
    Failed(SyncError),
}

impl AttemptError {
    fn is_disk_full(&self) -> bool {
        let Self::Failed(SyncError::Write { error, .. }) = self else {
            return false;
        };
        matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        )
    }
}

impl<P: Into<SyncError>> From<P> for AttemptError {
    fn from(problem: P) -> Self {
        Self::Failed(problem.into())
    }
}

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
    Unusable(Unusable),
}

#[derive(Debug)]
pub(super) struct Ledger {
    inventory: Arc<SharedInventory>,
    file: AllocationFile,
    /// `None` until the file has first been read.
    revision: Option<Revision>,
    state: FileState,
    /// The names of the resources in the file.
    resources_on_file: BTreeSet<String>,
    /// The owners that have been released in memory, but that a file may still list. They are
    /// filtered out of every file that is read.
    unsaved_releases: BTreeSet<String>,
    held_files: HeldFiles,
    /// The allocations have changed since the held file was written.
    is_held_file_stale: bool,
    /// The held file is a [checkpoint](Self::checkpoint), and is kept until the next change.
    has_checkpoint: bool,
}

impl Ledger {
    pub(super) fn new(path: PathBuf, inventory: Arc<SharedInventory>) -> Self {
        Self {
            inventory,
            unsaved_releases: BTreeSet::new(),
            held_files: HeldFiles::beside(&path),
            is_held_file_stale: false,
            has_checkpoint: false,
            file: AllocationFile::new(path),
            revision: None,
            state: FileState::InSync,
            resources_on_file: BTreeSet::new(),
        }
    }

    /// Returns the file's revision if the file matches the inventory.
    pub(super) fn synced_revision(&self) -> Option<Revision> {
        match self.state {
            FileState::InSync => self.revision,
            _ => None,
        }
    }

    /// Returns the description of the conflict, if the file conflicts with the inventory.
    pub(super) fn conflict(&self) -> Option<&str> {
        match &self.state {
            FileState::Conflicting { message, .. } => Some(message),
            _ => None,
        }
    }

    /// Returns a message about the releases that are not on disk yet, if there are any.
    pub(super) fn unsaved_releases(&self) -> Option<String> {
        if self.unsaved_releases.is_empty() {
            return None;
        }
        Some(format!(
            "the release of {} has taken effect, and will be saved once the file is writable",
            list_owners(self.unsaved_releases.iter())
        ))
    }

    /// Loads the held files and the allocation file into the inventory, without writing anything.
    pub(super) fn read(&mut self) -> Result<(), SyncError> {
        self.read_held_files()?;
        self.read_file()?;
        match &self.state {
            FileState::Unusable(unusable) => Err(unusable.clone().into()),
            _ => Ok(()),
        }
    }

    /// Merges the file if it has changed, and then applies all `changes` in one write.
    ///
    /// Releases succeed on a full disk, unless `changes` also contains an allocation. The next call
    /// writes any [`unsaved_releases`](Self::unsaved_releases).
    pub(super) fn sync(&mut self, changes: &[Change]) -> Result<Vec<Applied>, SyncError> {
        for _ in 0..MAX_ATTEMPTS {
            match self.attempt(changes) {
                Ok(applied) => return Ok(applied),
                Err(AttemptError::Failed(problem)) => return Err(problem),
                Err(AttemptError::FileChanged) => {}
            }
        }
        Err(keeps_changing(&self.file))
    }

    /// Copies the allocations to a held file, for the next start.
    pub(super) fn checkpoint(&mut self) -> Result<(), SyncError> {
        let ours = self.ours();
        if ours.allocations.is_empty() {
            return Ok(());
        }
        match self.write_held_file(&ours) {
            Ok(()) => self.has_checkpoint = true,
            Err(AttemptError::Failed(problem)) => return Err(problem),
            Err(AttemptError::FileChanged) => return Err(keeps_changing(&self.file)),
        }
        Ok(())
    }

    fn attempt(&mut self, changes: &[Change]) -> Result<Vec<Applied>, AttemptError> {
        self.read_held_files()?;
        self.read_file()?;
        match &self.state {
            FileState::InSync | FileState::Stale => self.apply(changes),
            FileState::Conflicting { theirs, .. } => {
                let theirs = theirs.clone();
                self.apply_in_conflict(theirs, changes)
            }
            FileState::Unusable(unusable) => {
                let unusable = unusable.clone();
                self.ensure_held_file()?;
                Err(unusable.into())
            }
        }
    }

    /// Merges the held files that have not been seen yet: all of them at start-up, and later any
    /// that are restored from a backup.
    fn read_held_files(&mut self) -> Result<(), Unusable> {
        let found = self.held_files.find_new();
        // If the directory cannot be listed, name the allocation file, which the user knows.
        for number in found.map_err(|error| self.file.unreadable(&error))? {
            let file = self.held_files.file(number);
            let is_start = self.revision.is_none();
            let held = match file.read() {
                Ok(held) => self.without_unsaved_releases(held),
                Err(unusable) if is_start && self.held_files.is_empty() => return Err(unusable),
                // The file may be only partly copied. A running host does not depend on it, and
                // neither does a host that has read a newer copy.
                Err(_) => continue,
            };
            let is_expected = is_start && self.held_files.is_empty();
            let merged = self.merge(&held);
            self.held_files.mark_known(number);
            if is_expected {
                continue;
            }
            self.is_held_file_stale = true;
            if !merged.added.is_empty() && matches!(self.state, FileState::InSync) {
                self.state = FileState::Stale;
            }
            warn_of_restored_copy(&file, &merged);
        }
        Ok(())
    }

    fn read_file(&mut self) -> Result<(), Unusable> {
        // Get the revision first, so that a file that changes during the read is read again later.
        let revision = self.file.revision();
        let revision = revision.map_err(|error| self.file.unreadable(&error))?;
        // A read error can be transient, so an unusable file is read again even if unchanged.
        if self.revision == Some(revision) && !matches!(self.state, FileState::Unusable(_)) {
            return Ok(());
        }

        let is_first_read = self.revision.replace(revision).is_none();
        let is_expected = is_first_read && self.held_files.is_empty();
        match self.file.read() {
            Ok(theirs) => self.merge_file(theirs, is_expected),
            Err(unusable) => self.state = FileState::Unusable(self.with_advice(unusable)),
        }
        Ok(())
    }

    fn merge_file(&mut self, theirs: FileContent, is_expected: bool) {
        let theirs = self.without_unsaved_releases(theirs);
        let Merged { added, conflicts } = self.merge(&theirs);
        self.is_held_file_stale |= !added.is_empty();
        if !conflicts.is_empty() {
            let message = self.describe_conflicts(&conflicts);
            self.state = FileState::Conflicting { theirs, message };
            return;
        }

        let missing = self.inventory.lock().allocations.count() - theirs.allocations.len();
        self.state = match missing {
            0 if self.unsaved_releases.is_empty() => FileState::InSync,
            _ => FileState::Stale,
        };
        self.resources_on_file = theirs.resources;

        if is_expected || (added.is_empty() && missing == 0) {
            return;
        }
        let path = printable(&self.file.path().to_string_lossy());
        if self.revision == Some(Revision::Missing) {
            tracing::warn!("{path} was removed, so the host is writing it again");
        } else if added.is_empty() {
            tracing::warn!("{path} was changed, so the host is restoring its missing allocations");
        } else {
            tracing::warn!(
                "{path} was changed, and has been merged with this host's allocations. The merge \
                 added allocations for {}; release any of these owners that no longer runs",
                list_owners(added.iter())
            );
        }
    }

    fn without_unsaved_releases(&self, content: FileContent) -> FileContent {
        let owners = self.unsaved_releases.iter().map(String::as_str);
        content.without_owners(&Vec::from_iter(owners))
    }

    /// If the host has allocations, adds to the message that they are safe without the file.
    fn with_advice(&self, Unusable(message): Unusable) -> Unusable {
        if self.inventory.lock().allocations.count() == 0 {
            return Unusable(message);
        }
        let held = printable(&self.held_files.pattern());
        Unusable(format!(
            "{message}. This host's allocations are saved in {held}, so moving the file keeps them"
        ))
    }

    fn merge(&self, theirs: &FileContent) -> Merged {
        self.inventory
            .edit(|inventory| inventory.merge(theirs, Instant::now()))
    }

    fn describe_conflicts(&self, conflicts: &[Conflict]) -> String {
        printable(&format!(
            "{} conflicts with this host's allocations: {}. Both versions are kept, the host's \
             in {}. Release the owner that no longer runs, or move the file away to keep the \
             host's version; until then, allocations are refused",
            self.file.path().display(),
            list(conflicts.iter().map(Conflict::to_string), "; "),
            self.held_files.pattern(),
        ))
    }

    fn apply(&mut self, changes: &[Change]) -> Result<Vec<Applied>, AttemptError> {
        let mut additions = Vec::new();
        let mut released_owners = Vec::new();
        let mut applied = Vec::new();
        let inventory = self.inventory.lock();
        for change in changes {
            applied.push(match change {
                Change::Add(stored)
                    if inventory.allocations.is_reserved_for(&stored.allocation) =>
                {
                    additions.push(stored.clone());
                    Applied::Added
                }
                Change::Add(_) => Applied::Superseded,
                Change::Release { owner } => {
                    let owned = inventory.allocations.of_owner(owner);
                    if !owned.is_empty() {
                        released_owners.push(owner.as_str());
                    }
                    Applied::Released(owned)
                }
            });
        }
        let resources = inventory.resources_to_await(Instant::now());
        drop(inventory);

        let needs_write = matches!(self.state, FileState::Stale)
            || !additions.is_empty()
            || !released_owners.is_empty()
            || !resources.is_subset(&self.resources_on_file);
        if needs_write {
            let mut content = self.ours().without_owners(&released_owners);
            content.allocations.extend(additions.iter().cloned());
            match self.write_file(&content) {
                Err(error) if error.is_disk_full() && are_releases(changes) => {
                    if !released_owners.is_empty() {
                        self.state = FileState::Stale;
                        self.release_in_memory(&released_owners);
                    }
                    return Ok(applied);
                }
                result => result?,
            }
            self.state = FileState::InSync;
            self.unsaved_releases.clear();
            self.resources_on_file = content.resources;
            self.inventory.edit(|inventory| {
                for owner in released_owners {
                    inventory.allocations.remove_owner(owner);
                }
                for stored in additions {
                    inventory.allocations.add(stored);
                }
            });
        }

        self.has_checkpoint &= !needs_write;
        if !self.has_checkpoint {
            self.held_files.remove_known();
        }
        Ok(applied)
    }

    fn release_in_memory(&mut self, owners: &[&str]) {
        self.is_held_file_stale = true;
        for &owner in owners {
            self.unsaved_releases.insert(owner.to_owned());
            self.inventory
                .edit(|inventory| inventory.allocations.remove_owner(owner));
        }
    }

    fn apply_in_conflict(
        &mut self,
        theirs: FileContent,
        changes: &[Change],
    ) -> Result<Vec<Applied>, AttemptError> {
        let mut released_owners = Vec::new();
        let mut applied = Vec::new();
        for change in changes {
            let Change::Release { owner } = change else {
                applied.push(Applied::Refused(self.conflict().unwrap_or_default().into()));
                continue;
            };
            let mut owned = self.inventory.lock().allocations.of_owner(owner);
            for allocation in theirs.allocations_of(owner) {
                if !owned.contains(allocation) {
                    owned.push(allocation.clone());
                }
            }
            if !owned.is_empty() {
                released_owners.push(owner.as_str());
            }
            applied.push(Applied::Released(owned));
        }
        if released_owners.is_empty() {
            match self.save_both_sides(&theirs) {
                Err(error) if error.is_disk_full() && are_releases(changes) => {}
                result => result?,
            }
            return Ok(applied);
        }

        // Nothing can fail after this write. The next sync updates the held file.
        let theirs = theirs.without_owners(&released_owners);
        match self.write_file(&theirs) {
            Err(error) if error.is_disk_full() => {}
            result => result?,
        }
        self.release_in_memory(&released_owners);
        self.merge_file(theirs, true);
        Ok(applied)
    }

    fn save_both_sides(&mut self, theirs: &FileContent) -> Result<(), AttemptError> {
        self.ensure_held_file()?;
        if !self.unsaved_releases.is_empty() {
            self.write_file(theirs)?;
            self.unsaved_releases.clear();
        }
        Ok(())
    }

    fn ours(&self) -> FileContent {
        self.inventory.lock().file_content(Instant::now())
    }

    fn write_file(&mut self, content: &FileContent) -> Result<(), AttemptError> {
        let expected = self.revision.unwrap_or(Revision::Missing);
        let result = self.file.replace(expected, content);
        self.revision = Some(result.map_err(|error| attempt_error(&self.file, error))?);
        Ok(())
    }

    /// Saves our allocations in a held file while the allocation file cannot be written, so that a
    /// restart loses none of them.
    fn ensure_held_file(&mut self) -> Result<(), AttemptError> {
        let ours = self.ours();
        if ours.allocations.is_empty() {
            self.held_files.remove_known();
        } else if self.held_files.is_empty() || self.is_held_file_stale {
            self.write_held_file(&ours)?;
        }
        Ok(())
    }

    /// Writes a new held file, and then removes the earlier ones.
    fn write_held_file(&mut self, content: &FileContent) -> Result<(), AttemptError> {
        self.held_files.remove_stale_temporaries();
        let number = self.held_files.next_number();
        let result = self
            .held_files
            .file(number)
            .replace(Revision::Missing, content);
        // The error names the allocation file and not the copy, so that each retry has the same
        // message.
        result.map_err(|error| attempt_error(&self.file, error))?;
        self.held_files.remove_known();
        self.held_files.mark_known(number);
        self.is_held_file_stale = false;
        Ok(())
    }
}

fn are_releases(changes: &[Change]) -> bool {
    !changes.is_empty() && changes.iter().all(Change::is_release)
}

/// Logs the result of merging a restored held file. A conflict with such an older copy does not
/// block allocations, because this host has reassigned the device since the copy was written.
fn warn_of_restored_copy(file: &AllocationFile, Merged { added, conflicts }: &Merged) {
    let path = printable(&file.path().to_string_lossy());
    if !added.is_empty() {
        tracing::warn!(
            "{path} has been merged with this host's allocations. The merge added allocations \
             for {}; release any of these owners that no longer runs",
            list_owners(added.iter())
        );
    }
    if !conflicts.is_empty() {
        let conflicts = printable(&list(conflicts.iter().map(Conflict::to_string), "; "));
        tracing::warn!("{path} is outdated, so its conflicting entries are ignored: {conflicts}");
    }
}

fn list_owners<'a>(owners: impl ExactSizeIterator<Item = &'a String>) -> String {
    printable(&list(owners.map(|owner| format!("{owner:?}")), ", "))
}

/// Joins the first few items, followed by the number of those that are left out.
fn list(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let unnamed = items.len().saturating_sub(MAX_NAMED);
    let mut named: Vec<_> = items.take(MAX_NAMED).collect();
    if unnamed > 0 {
        named.push(format!("and {unnamed} more"));
    }
    named.join(separator)
}

fn keeps_changing(file: &AllocationFile) -> SyncError {
    SyncError::Unusable(printable(&format!(
        "{} keeps changing; stop the other program that writes it",
        file.path().display()
    )))
}

fn attempt_error(file: &AllocationFile, error: WriteError) -> AttemptError {
    match error {
        WriteError::Changed => AttemptError::FileChanged,
        WriteError::Io(error) => write_error(file, error).into(),
    }
}

fn write_error(file: &AllocationFile, error: io::Error) -> SyncError {
    SyncError::Write {
        path: file.path().to_owned(),
        error: Arc::new(error),
    }
}
