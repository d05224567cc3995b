//! Keeps the inventory and the allocation file in step. All of this blocks on the disk.
//!
//! Somebody may delete the file, damage it, or put a backup in its place. No allocation of either
//! side is lost by that, since its devices may be in use.
//!
//! | The file is | Then |
//! | --- | --- |
//! | As we left it | It is not read |
//! | Missing | It is written again |
//! | Another, that fits what we hold | The two are merged |
//! | Another, that gives a device to a second owner | Allocating is refused. A release applies to both sides, and may end the conflict |
//! | Damaged, or of a newer format | Allocating and releasing are refused |
//!
//! In the last two cases the file stays, and what we hold goes into a *held file* beside it. The
//! next start reads that first, and so finds things as they were. A host that stops writes a held
//! file too, so that the same merge happens if a backup is restored before its next start.
//!
//! On a full disk a release takes effect in memory, and the files list its owner until a later
//! write succeeds. That is safe, since nobody else is given its devices before that write.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use nodeplug_wire::text::printable;
use tokio::time::Instant;

use super::allocation::Allocation;
use super::allocation_file::{AllocationFile, Unusable};
use super::file_content::{FileContent, Stored};
use super::held_files::HeldFiles;
use super::holdings::{Conflict, Merged};
use super::inventory::SharedInventory;
use crate::runtime::{Revision, WriteError};

/// How often to start over when the file changes during a write.
const MAX_ATTEMPTS: usize = 3;
/// How many conflicts or owners a message names.
const MAX_NAMED: usize = 5;

/// A change to the allocations. It is written to the file first, and shows in the inventory then.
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

/// What became of a [`Change`].
#[derive(Debug)]
pub(super) enum Applied {
    Added,
    /// Its devices, or its owner, turned out to have an allocation in a file that was merged.
    Overtaken,
    Released(Vec<Allocation>),
    /// The two sides are in conflict, as this message says.
    Refused(String),
}

/// Why no change was made.
#[derive(Debug, Clone)]
pub(super) enum Problem {
    Unusable(String),
    Write {
        path: PathBuf,
        error: Arc<io::Error>,
    },
}

impl From<Unusable> for Problem {
    fn from(Unusable(message): Unusable) -> Self {
        Self::Unusable(message)
    }
}

/// Why one attempt has ended.
enum Interruption {
    FileChanged,
    Problem(Problem),
}

impl Interruption {
    fn is_disk_full(&self) -> bool {
        let Self::Problem(Problem::Write { error, .. }) = self else {
            return false;
        };
        matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        )
    }
}

impl<P: Into<Problem>> From<P> for Interruption {
    fn from(problem: P) -> Self {
        Self::Problem(problem.into())
    }
}

/// What the file holds, at the revision that was last seen.
#[derive(Debug)]
enum FileState {
    /// What the inventory holds, but perhaps for the names of resources.
    Ours,
    /// Less than the inventory, nothing, or owners that were released while the disk was full.
    Behind,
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
    /// `None` until the file has been looked at.
    revision: Option<Revision>,
    state: FileState,
    /// The names of the resources in the file.
    resources_on_file: BTreeSet<String>,
    /// The owners that have been released in memory, and that a file may still list. They are
    /// left out of whatever is read.
    unsaved_releases: BTreeSet<String>,
    held_files: HeldFiles,
    /// The allocations have changed since the held file was written.
    is_held_file_behind: bool,
    /// The held file is a [checkpoint](Self::checkpoint), and stays until the next change.
    has_checkpoint: bool,
}

impl Ledger {
    pub(super) fn new(path: PathBuf, inventory: Arc<SharedInventory>) -> Self {
        Self {
            inventory,
            unsaved_releases: BTreeSet::new(),
            held_files: HeldFiles::beside(&path),
            is_held_file_behind: false,
            has_checkpoint: false,
            file: AllocationFile::new(path),
            revision: None,
            state: FileState::Ours,
            resources_on_file: BTreeSet::new(),
        }
    }

    /// The revision of the file, if it holds what the inventory does.
    pub(super) fn sound_revision(&self) -> Option<Revision> {
        match self.state {
            FileState::Ours => self.revision,
            _ => None,
        }
    }

    /// Why allocating is refused although the file can be read.
    pub(super) fn conflict(&self) -> Option<&str> {
        match &self.state {
            FileState::Conflicting { message, .. } => Some(message),
            _ => None,
        }
    }

    /// A note on the releases that are not on disk yet, if there are any.
    pub(super) fn unsaved_releases(&self) -> Option<String> {
        if self.unsaved_releases.is_empty() {
            return None;
        }
        Some(format!(
            "the release of {} has taken effect, and is written once the file can be",
            list_owners(self.unsaved_releases.iter())
        ))
    }

    /// Takes in the files, and writes nothing.
    pub(super) fn read(&mut self) -> Result<(), Problem> {
        self.read_held_files()?;
        self.read_file()?;
        match &self.state {
            FileState::Unusable(unusable) => Err(unusable.clone().into()),
            _ => Ok(()),
        }
    }

    /// Takes in the file if it has changed, and makes all `changes` in one write.
    ///
    /// Releases succeed on a full disk, unless they come with an allocation. The next call writes
    /// any [`unsaved_releases`](Self::unsaved_releases).
    pub(super) fn sync(&mut self, changes: &[Change]) -> Result<Vec<Applied>, Problem> {
        for _ in 0..MAX_ATTEMPTS {
            match self.attempt(changes) {
                Ok(applied) => return Ok(applied),
                Err(Interruption::Problem(problem)) => return Err(problem),
                Err(Interruption::FileChanged) => {}
            }
        }
        Err(keeps_changing(&self.file))
    }

    /// Copies the allocations to a held file, for the next start.
    pub(super) fn checkpoint(&mut self) -> Result<(), Problem> {
        let ours = self.ours();
        if ours.allocations.is_empty() {
            return Ok(());
        }
        match self.write_held_file(&ours) {
            Ok(()) => self.has_checkpoint = true,
            Err(Interruption::Problem(problem)) => return Err(problem),
            Err(Interruption::FileChanged) => return Err(keeps_changing(&self.file)),
        }
        Ok(())
    }

    fn attempt(&mut self, changes: &[Change]) -> Result<Vec<Applied>, Interruption> {
        self.read_held_files()?;
        self.read_file()?;
        match &self.state {
            FileState::Ours | FileState::Behind => self.apply(changes),
            FileState::Conflicting { theirs, .. } => {
                let theirs = theirs.clone();
                self.apply_in_conflict(theirs, changes)
            }
            FileState::Unusable(unusable) => {
                let unusable = unusable.clone();
                self.keep_ours_aside()?;
                Err(unusable.into())
            }
        }
    }

    /// Merges the held files that are new: all at the start, and later any that a restore brings.
    fn read_held_files(&mut self) -> Result<(), Unusable> {
        let found = self.held_files.find_new();
        // If that fails, it is the directory's fault, and the user knows the file by its own name.
        for number in found.map_err(|error| self.file.unreadable(&error))? {
            let file = self.held_files.file(number);
            let is_start = self.revision.is_none();
            let held = match file.read() {
                Ok(held) => self.without_unsaved_releases(held),
                Err(unusable) if is_start && self.held_files.is_empty() => return Err(unusable),
                // It may be half copied. A running host does not depend on it, and neither does one
                // that has read a newer copy.
                Err(_) => continue,
            };
            let is_expected = is_start && self.held_files.is_empty();
            let merged = self.merge(&held);
            self.held_files.mark_known(number);
            if is_expected {
                continue;
            }
            self.is_held_file_behind = true;
            if !merged.added.is_empty() && matches!(self.state, FileState::Ours) {
                self.state = FileState::Behind;
            }
            warn_of_restored_copy(&file, &merged);
        }
        Ok(())
    }

    fn read_file(&mut self) -> Result<(), Unusable> {
        // The revision comes first: if the file changes during the read, it is read again.
        let revision = self.file.revision();
        let revision = revision.map_err(|error| self.file.unreadable(&error))?;
        // A failure to read may pass with no change to the file.
        if self.revision == Some(revision) && !matches!(self.state, FileState::Unusable(_)) {
            return Ok(());
        }

        let is_first_read = self.revision.replace(revision).is_none();
        let is_expected = is_first_read && self.held_files.is_empty();
        match self.file.read() {
            Ok(theirs) => self.take_in(theirs, is_expected),
            Err(unusable) => self.state = FileState::Unusable(self.with_advice(unusable)),
        }
        Ok(())
    }

    fn take_in(&mut self, theirs: FileContent, is_expected: bool) {
        let theirs = self.without_unsaved_releases(theirs);
        let Merged { added, conflicts } = self.merge(&theirs);
        self.is_held_file_behind |= !added.is_empty();
        if !conflicts.is_empty() {
            let message = self.explain(&conflicts);
            self.state = FileState::Conflicting { theirs, message };
            return;
        }

        let lacking = self.inventory.lock().holdings.count() - theirs.allocations.len();
        self.state = match lacking {
            0 if self.unsaved_releases.is_empty() => FileState::Ours,
            _ => FileState::Behind,
        };
        self.resources_on_file = theirs.resources;

        if is_expected || (added.is_empty() && lacking == 0) {
            return;
        }
        let path = printable(&self.file.path().to_string_lossy());
        if self.revision == Some(Revision::Missing) {
            tracing::warn!("{path} was removed, and is written again");
        } else if added.is_empty() {
            tracing::warn!("{path} was changed, and what it lacks is put back");
        } else {
            tracing::warn!(
                "{path} was changed, and is merged with what this host holds. It has brought \
                 allocations of {}; release any of these owners that has ended",
                list_owners(added.iter())
            );
        }
    }

    fn without_unsaved_releases(&self, content: FileContent) -> FileContent {
        let owners = self.unsaved_releases.iter().map(String::as_str);
        content.without_owners(&Vec::from_iter(owners))
    }

    /// A host that has allocations can go on without the file.
    fn with_advice(&self, Unusable(message): Unusable) -> Unusable {
        if self.inventory.lock().holdings.count() == 0 {
            return Unusable(message);
        }
        let held = printable(&self.held_files.pattern());
        Unusable(format!(
            "{message}. What this host holds is kept in {held}, and is not lost if the file goes"
        ))
    }

    fn merge(&self, theirs: &FileContent) -> Merged {
        self.inventory
            .edit(|inventory| inventory.merge(theirs, Instant::now()))
    }

    fn explain(&self, conflicts: &[Conflict]) -> String {
        printable(&format!(
            "{} conflicts with what this host holds: {}. Both are kept, the host's in {}. \
             Release the owner that has ended, or move the file away if the host is right; \
             until then, allocations are refused",
            self.file.path().display(),
            list(conflicts.iter().map(Conflict::to_string), "; "),
            self.held_files.pattern(),
        ))
    }

    fn apply(&mut self, changes: &[Change]) -> Result<Vec<Applied>, Interruption> {
        let mut additions = Vec::new();
        let mut leaving = Vec::new();
        let mut applied = Vec::new();
        let inventory = self.inventory.lock();
        for change in changes {
            applied.push(match change {
                Change::Add(stored) if inventory.holdings.is_reserved_for(&stored.allocation) => {
                    additions.push(stored.clone());
                    Applied::Added
                }
                Change::Add(_) => Applied::Overtaken,
                Change::Release { owner } => {
                    let owned = inventory.holdings.of_owner(owner);
                    if !owned.is_empty() {
                        leaving.push(owner.as_str());
                    }
                    Applied::Released(owned)
                }
            });
        }
        let resources = inventory.resources_to_await(Instant::now());
        drop(inventory);

        let is_due = matches!(self.state, FileState::Behind)
            || !additions.is_empty()
            || !leaving.is_empty()
            || !resources.is_subset(&self.resources_on_file);
        if is_due {
            let mut content = self.ours().without_owners(&leaving);
            content.allocations.extend(additions.iter().cloned());
            match self.write_file(&content) {
                Err(error) if error.is_disk_full() && are_releases(changes) => {
                    if !leaving.is_empty() {
                        self.state = FileState::Behind;
                        self.release_in_memory(&leaving);
                    }
                    return Ok(applied);
                }
                result => result?,
            }
            self.state = FileState::Ours;
            self.unsaved_releases.clear();
            self.resources_on_file = content.resources;
            self.inventory.edit(|inventory| {
                for owner in leaving {
                    inventory.holdings.remove_owner(owner);
                }
                for stored in additions {
                    inventory.holdings.add(stored);
                }
            });
        }

        self.has_checkpoint &= !is_due;
        if !self.has_checkpoint {
            self.held_files.remove_known();
        }
        Ok(applied)
    }

    fn release_in_memory(&mut self, owners: &[&str]) {
        self.is_held_file_behind = true;
        for &owner in owners {
            self.unsaved_releases.insert(owner.to_owned());
            self.inventory
                .edit(|inventory| inventory.holdings.remove_owner(owner));
        }
    }

    fn apply_in_conflict(
        &mut self,
        theirs: FileContent,
        changes: &[Change],
    ) -> Result<Vec<Applied>, Interruption> {
        let mut leaving = Vec::new();
        let mut applied = Vec::new();
        for change in changes {
            let Change::Release { owner } = change else {
                applied.push(Applied::Refused(self.conflict().unwrap_or_default().into()));
                continue;
            };
            let mut owned = self.inventory.lock().holdings.of_owner(owner);
            for allocation in theirs.allocations_of(owner) {
                if !owned.contains(allocation) {
                    owned.push(allocation.clone());
                }
            }
            if !owned.is_empty() {
                leaving.push(owner.as_str());
            }
            applied.push(Applied::Released(owned));
        }
        if leaving.is_empty() {
            match self.save_both_sides(&theirs) {
                Err(error) if error.is_disk_full() && are_releases(changes) => {}
                result => result?,
            }
            return Ok(applied);
        }

        // Nothing fails after this write. The next sync brings the held file up to date.
        let theirs = theirs.without_owners(&leaving);
        match self.write_file(&theirs) {
            Err(error) if error.is_disk_full() => {}
            result => result?,
        }
        self.release_in_memory(&leaving);
        self.take_in(theirs, true);
        Ok(applied)
    }

    fn save_both_sides(&mut self, theirs: &FileContent) -> Result<(), Interruption> {
        self.keep_ours_aside()?;
        if !self.unsaved_releases.is_empty() {
            self.write_file(theirs)?;
            self.unsaved_releases.clear();
        }
        Ok(())
    }

    fn ours(&self) -> FileContent {
        self.inventory.lock().file_content(Instant::now())
    }

    fn write_file(&mut self, content: &FileContent) -> Result<(), Interruption> {
        let expected = self.revision.unwrap_or(Revision::Missing);
        let result = self.file.replace(expected, content);
        self.revision = Some(result.map_err(|error| interruption(&self.file, error))?);
        Ok(())
    }

    /// Makes sure that a restart loses nothing, while the file cannot take what we hold.
    fn keep_ours_aside(&mut self) -> Result<(), Interruption> {
        let ours = self.ours();
        if ours.allocations.is_empty() {
            self.held_files.remove_known();
        } else if self.held_files.is_empty() || self.is_held_file_behind {
            self.write_held_file(&ours)?;
        }
        Ok(())
    }

    /// Writes a new held file, and then removes the earlier ones.
    fn write_held_file(&mut self, content: &FileContent) -> Result<(), Interruption> {
        self.held_files.remove_stale_temporaries();
        let number = self.held_files.next_number();
        let result = self
            .held_files
            .file(number)
            .replace(Revision::Missing, content);
        // The error names the allocation file, so that it is the same at each retry.
        result.map_err(|error| interruption(&self.file, error))?;
        self.held_files.remove_known();
        self.held_files.mark_known(number);
        self.is_held_file_behind = false;
        Ok(())
    }
}

fn are_releases(changes: &[Change]) -> bool {
    !changes.is_empty() && changes.iter().all(Change::is_release)
}

/// A conflict with an older copy refuses nothing, since this host has reassigned the device since.
fn warn_of_restored_copy(file: &AllocationFile, Merged { added, conflicts }: &Merged) {
    let path = printable(&file.path().to_string_lossy());
    if !added.is_empty() {
        tracing::warn!(
            "{path} is merged with what this host holds. It has brought allocations of {}; \
             release any of these owners that has ended",
            list_owners(added.iter())
        );
    }
    if !conflicts.is_empty() {
        let conflicts = printable(&list(conflicts.iter().map(Conflict::to_string), "; "));
        tracing::warn!("{path} is outdated, and is ignored where it conflicts: {conflicts}");
    }
}

fn list_owners<'a>(owners: impl ExactSizeIterator<Item = &'a String>) -> String {
    printable(&list(owners.map(|owner| format!("{owner:?}")), ", "))
}

/// The first few items, and how many more there are.
fn list(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let unnamed = items.len().saturating_sub(MAX_NAMED);
    let mut named: Vec<_> = items.take(MAX_NAMED).collect();
    if unnamed > 0 {
        named.push(format!("and {unnamed} more"));
    }
    named.join(separator)
}

fn keeps_changing(file: &AllocationFile) -> Problem {
    Problem::Unusable(printable(&format!(
        "{} keeps changing; stop the other program that writes it",
        file.path().display()
    )))
}

fn interruption(file: &AllocationFile, error: WriteError) -> Interruption {
    match error {
        WriteError::Changed => Interruption::FileChanged,
        WriteError::Io(error) => write_problem(file, error).into(),
    }
}

fn write_problem(file: &AllocationFile, error: io::Error) -> Problem {
    Problem::Write {
        path: file.path().to_owned(),
        error: Arc::new(error),
    }
}
