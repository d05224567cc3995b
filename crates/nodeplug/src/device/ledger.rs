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
//! In the last two cases the file stays, and what we hold goes into the *held file* beside it. The
//! next start reads that first, and so finds things as they were. A host that stops writes the held
//! file too, so that the same merge happens if a backup is restored before its next start.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use nodeplug_wire::text::printable;
use tokio::time::Instant;

use super::allocation::Allocation;
use super::allocation_file::{AllocationFile, Unusable};
use super::file_content::{FileContent, Stored};
use super::holdings::{Conflict, Merged};
use super::inventory::SharedInventory;
use super::spare_file::SpareFile;
use crate::runtime::may_log;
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
    /// The two sides are in conflict, or the disk is full, as this message says.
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
    spare: SpareFile,
    /// `None` until the file has been looked at.
    revision: Option<Revision>,
    state: FileState,
    /// The names of the resources in the file.
    resources_on_file: BTreeSet<String>,
    held_file: AllocationFile,
    /// `None` until the held file has been read.
    held_revision: Option<Revision>,
    /// The inventory has taken in allocations since the held file was written.
    is_held_file_behind: bool,
    /// The held file is a [checkpoint](Self::checkpoint), and stays until the next change.
    has_checkpoint: bool,
}

impl Ledger {
    pub(super) fn new(path: PathBuf, inventory: Arc<SharedInventory>) -> Self {
        Self {
            inventory,
            held_file: AllocationFile::new(path.with_added_extension("held")),
            held_revision: None,
            is_held_file_behind: false,
            has_checkpoint: false,
            spare: SpareFile::beside(&path),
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

    /// Takes in the files, and writes nothing.
    pub(super) fn read(&mut self) -> Result<(), Problem> {
        self.read_held_file()?;
        self.read_file()?;
        match &self.state {
            FileState::Unusable(unusable) => Err(unusable.clone().into()),
            _ => Ok(()),
        }
    }

    /// Takes in the file if it has changed, and makes all `changes` in one write.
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

    /// Copies the allocations to the held file, for the next start.
    pub(super) fn checkpoint(&mut self) -> Result<(), Problem> {
        let ours = self.ours();
        if ours.allocations.is_empty() {
            return Ok(());
        }
        match self.write_held_file(&ours) {
            Ok(()) => self.has_checkpoint = true,
            Err(Interruption::Problem(problem)) => return Err(problem),
            Err(Interruption::FileChanged) => return Err(keeps_changing(&self.held_file)),
        }
        Ok(())
    }

    fn attempt(&mut self, changes: &[Change]) -> Result<Vec<Applied>, Interruption> {
        self.read_held_file()?;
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

    /// The held file is ours alone, so it is read once.
    fn read_held_file(&mut self) -> Result<(), Unusable> {
        if self.held_revision.is_some() {
            return Ok(());
        }
        let revision = self.held_file.revision();
        // If that fails, it is the directory's fault, and the user knows the file by its own name.
        let revision = revision.map_err(|error| self.file.unreadable(&error))?;
        let held = self.held_file.read()?;
        // The inventory has no allocation yet, so nothing can conflict.
        self.merge(&held);
        self.held_revision = Some(revision);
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
        match self.file.read() {
            Ok(theirs) => self.take_in(theirs, is_first_read),
            Err(unusable) => self.state = FileState::Unusable(self.with_advice(unusable)),
        }
        Ok(())
    }

    fn take_in(&mut self, theirs: FileContent, is_expected: bool) {
        let Merged { added, conflicts } = self.merge(&theirs);
        self.is_held_file_behind |= !added.is_empty();
        if !conflicts.is_empty() {
            let message = self.explain(&conflicts);
            self.state = FileState::Conflicting { theirs, message };
            return;
        }

        let lacking = self.inventory.lock().holdings.count() - theirs.allocations.len();
        self.state = match lacking {
            0 => FileState::Ours,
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
            let owners = list(added.iter().map(|owner| format!("{owner:?}")), ", ");
            tracing::warn!(
                "{path} was changed, and is merged with what this host holds. It has brought \
                 allocations of {}; release any of these owners that has ended",
                printable(&owners)
            );
        }
    }

    /// A host that has allocations can go on without the file.
    fn with_advice(&self, Unusable(message): Unusable) -> Unusable {
        if self.inventory.lock().holdings.count() == 0 {
            return Unusable(message);
        }
        let held = printable(&self.held_file.path().to_string_lossy());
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
            self.held_file.path().display(),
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
            match self.write_file(&content, !leaving.is_empty() && additions.is_empty()) {
                Err(Interruption::Problem(Problem::Write { error, .. }))
                    if is_disk_full(&error) && changes.iter().any(Change::is_release) =>
                {
                    return Ok(self.release_in_memory(&leaving, applied, &error));
                }
                result => result?,
            }
            self.state = FileState::Ours;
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
            self.remove_held_file();
        }
        self.reserve_space();
        Ok(applied)
    }

    /// Applies the releases of a write that found the disk full, and refuses its allocations. Btrfs
    /// and ZFS need free space even to overwrite the spare file.
    ///
    /// The file still lists the released owners until a later write succeeds. That is safe, since
    /// nobody else is given their devices before that write.
    fn release_in_memory(
        &mut self,
        owners: &[&str],
        mut applied: Vec<Applied>,
        error: &io::Error,
    ) -> Vec<Applied> {
        self.state = FileState::Behind;
        for owner in owners {
            self.inventory
                .edit(|inventory| inventory.holdings.remove_owner(owner));
        }
        for result in &mut applied {
            if matches!(result, Applied::Added) {
                let path = self.file.path().display();
                *result = Applied::Refused(printable(&format!("cannot write {path}: {error}")));
            }
        }
        applied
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
            leaving.push(owner.as_str());
            let mut owned = self.inventory.lock().holdings.of_owner(owner);
            for allocation in theirs.allocations_of(owner) {
                if !owned.contains(allocation) {
                    owned.push(allocation.clone());
                }
            }
            applied.push(Applied::Released(owned));
        }
        if leaving.is_empty() {
            self.keep_ours_aside()?;
            return Ok(applied);
        }

        let theirs = theirs.without_owners(&leaving);
        self.write_file(&theirs, true)?;
        self.state = FileState::Conflicting {
            theirs: theirs.clone(),
            message: self.conflict().unwrap_or_default().into(),
        };
        self.write_held_file(&self.ours().without_owners(&leaving))?;
        for owner in leaving {
            self.inventory
                .edit(|inventory| inventory.holdings.remove_owner(owner));
        }

        self.take_in(theirs, true);
        if self.conflict().is_none() {
            self.apply(&[])?;
        }
        Ok(applied)
    }

    fn ours(&self) -> FileContent {
        self.inventory.lock().file_content(Instant::now())
    }

    /// Only a release may use the spare file. An allocation could use up the room for releases.
    fn write_file(&mut self, content: &FileContent, is_release: bool) -> Result<(), Interruption> {
        let expected = self.revision.unwrap_or(Revision::Missing);
        let result = match self.file.replace(expected, content) {
            Err(WriteError::Io(error)) if is_release && is_disk_full(&error) => {
                self.file.replace_using(&self.spare, expected, content)
            }
            result => result,
        };
        self.revision = Some(result.map_err(|error| interruption(&self.file, error))?);
        Ok(())
    }

    /// Sets aside the room that a release will need. After a failure, the next sync tries again.
    fn reserve_space(&self) {
        let has_allocations = self.inventory.lock().holdings.count() > 0;
        if has_allocations
            && let Some(Revision::Present { size, .. }) = self.revision
            && let Err(error) = self.spare.reserve(size)
            && may_log("the allocation file")
        {
            let path = printable(&self.file.path().to_string_lossy());
            tracing::warn!("cannot reserve space beside {path} for releases: {error}");
        }
    }

    /// Makes sure that a restart loses nothing, while the file cannot take what we hold.
    fn keep_ours_aside(&mut self) -> Result<(), Interruption> {
        let ours = self.ours();
        let is_missing = self.held_file.revision().ok() == Some(Revision::Missing);
        if (is_missing || self.is_held_file_behind) && !ours.allocations.is_empty() {
            self.write_held_file(&ours)?;
        }
        Ok(())
    }

    fn write_held_file(&mut self, content: &FileContent) -> Result<(), Interruption> {
        let present = self.held_file.revision();
        let present = present.map_err(|error| write_problem(&self.held_file, error))?;
        let result = self.held_file.replace(present, content);
        self.held_revision = Some(result.map_err(|error| interruption(&self.held_file, error))?);
        self.is_held_file_behind = false;
        Ok(())
    }

    /// If it stayed, the next start would bring back owners that have been released since.
    fn remove_held_file(&mut self) {
        if self.held_revision == Some(Revision::Missing) {
            return;
        }
        match self.held_file.remove() {
            Ok(()) => self.held_revision = Some(Revision::Missing),
            // The changes are on disk, so their callers are not to hear of a failure.
            Err(error) if may_log("the allocation file") => {
                let path = printable(&self.held_file.path().to_string_lossy());
                tracing::warn!("cannot remove {path}: {error}; remove it before the next start");
            }
            Err(_) => {}
        }
    }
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

fn is_disk_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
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
