//! Reads the allocation file and the held files, and merges them into the inventory. A held file is
//! the host's own copy of its allocations.

use nodeplug_util::records::UnusableError;
use nodeplug_util::text::printable;
use tokio::time::Instant;

use super::allocation_file::AllocationFile;
use super::held_files::HeldFileNumber;
use super::messages::{list_conflicts, list_owners};
use super::{FileState, Ledger};
use crate::device::allocation_table::{Conflict, MergeOutcome};
use crate::device::file_content::FileContent;
use crate::runtime::Revision;

impl Ledger {
    /// Merges the held files that have not been merged yet: all of them at startup, and later any
    /// that are repaired or restored from a backup.
    pub(super) fn read_held_files(&mut self) -> Result<(), UnusableError> {
        let found = self.held_files.find_unknown();
        // If the directory cannot be listed, the error names the allocation file, because that is
        // the path that the user knows.
        let found = found.map_err(|error| self.file.unreadable_error(&error))?;
        let previously_blocking = std::mem::take(&mut self.blocking_held_files);
        for number in found {
            // The files are ordered newest first.
            let is_newest_at_start =
                self.revision.is_none() && self.held_files.has_no_known_files();
            let result = if is_newest_at_start {
                self.merge_newest_held_file(number)
            } else if previously_blocking.contains_key(&number) {
                self.merge_blocking_held_file(number)
            } else {
                self.merge_restored_held_file(number);
                Ok(())
            };
            if let Err(unusable) = result {
                self.blocking_held_files.insert(number, unusable);
            }
        }
        if self.blocking_held_files.is_empty() {
            self.released_while_blocked.clear();
        }
        Ok(())
    }

    /// Loads the last state that the host saved before it restarted.
    fn merge_newest_held_file(&mut self, number: HeldFileNumber) -> Result<(), UnusableError> {
        let held = self.held_files.file(number).read()?;
        self.merge_into_inventory(&held);
        self.held_files.mark_known(number);
        Ok(())
    }

    /// Tries again to merge a held file that blocks allocations. The file may be newer than the
    /// allocations in memory, so a conflict with it cannot be ignored.
    fn merge_blocking_held_file(&mut self, number: HeldFileNumber) -> Result<(), UnusableError> {
        let file = self.held_files.file(number);
        let released = Vec::from_iter(self.released_while_blocked.iter().map(String::as_str));
        let held = file.read()?.without_owners(&released);
        let conflicts = self.merge_late_held_file(&file, held);
        if !conflicts.is_empty() {
            return Err(file.unusable_error(format!(
                "conflicts with this host's allocations: {}. Release the owner that no longer runs",
                list_conflicts(&conflicts)
            )));
        }
        self.held_files.mark_known(number);
        Ok(())
    }

    /// Merges a held file that is older than the allocations in memory. A conflict with it does not
    /// block allocations, because the device has been reassigned since the file was written.
    fn merge_restored_held_file(&mut self, number: HeldFileNumber) {
        let file = self.held_files.file(number);
        // Ignore a read error. A restore may still be copying the file, and the newer allocations
        // are already in memory. The file is not marked as known, so the next sync reads it again.
        let Ok(held) = file.read() else {
            return;
        };
        let conflicts = self.merge_late_held_file(&file, held);
        if !conflicts.is_empty() {
            let path = printable(&file.path().to_string_lossy());
            let conflicts = list_conflicts(&conflicts);
            tracing::warn!(
                "{path} is outdated, so its conflicting entries are ignored: {conflicts}"
            );
        }
        self.held_files.mark_known(number);
    }

    /// Merges a held file after other allocations have already been loaded, and returns the
    /// conflicts.
    fn merge_late_held_file(&mut self, file: &AllocationFile, held: FileContent) -> Vec<Conflict> {
        let MergeOutcome {
            added_owners: added,
            conflicts,
        } = self.merge_into_inventory(&self.without_unsaved_releases(held));
        self.is_held_file_stale = true;
        if !added.is_empty() {
            if matches!(self.state, FileState::InSync) {
                self.state = FileState::Stale;
            }
            tracing::warn!(
                "{} has been merged with this host's allocations. The merge added allocations \
                 for {}; release any of these owners that no longer runs",
                printable(&file.path().to_string_lossy()),
                list_owners(added.iter())
            );
        }
        conflicts
    }

    pub(super) fn read_allocation_file(&mut self) -> Result<(), UnusableError> {
        // Get the revision first, so that a file that changes during the read is read again later.
        let revision = self.file.revision();
        let revision = revision.map_err(|error| self.file.unreadable_error(&error))?;
        // A read error can be transient, so an unusable file is read again even if unchanged.
        if self.revision == Some(revision) && !matches!(self.state, FileState::Unusable(_)) {
            return Ok(());
        }

        let is_first_read = self.revision.replace(revision).is_none();
        let expects_differences = is_first_read && self.held_files.has_no_known_files();
        match self.file.read() {
            Ok(theirs) => self.merge_allocation_file(theirs, expects_differences),
            Err(unusable) => self.state = FileState::Unusable(self.with_advice(unusable)),
        }
        Ok(())
    }

    /// Merges the content of the allocation file into the inventory, and updates `state`. Unless
    /// `expects_differences` is set, a difference that is not a conflict is logged as an external
    /// change.
    pub(super) fn merge_allocation_file(&mut self, theirs: FileContent, expects_differences: bool) {
        let theirs = self.without_unsaved_releases(theirs);
        let MergeOutcome {
            added_owners: added,
            conflicts,
        } = self.merge_into_inventory(&theirs);
        self.is_held_file_stale |= !added.is_empty();
        if !conflicts.is_empty() {
            let message = self.describe_conflicts(&conflicts);
            self.state = FileState::Conflicting { theirs, message };
            return;
        }

        let missing_count =
            self.inventory.lock().allocations.allocation_count() - theirs.allocations.len();
        self.state = match missing_count {
            0 if self.unsaved_releases.is_empty() => FileState::InSync,
            _ => FileState::Stale,
        };
        self.resources_in_file = theirs.resources;

        if expects_differences || (added.is_empty() && missing_count == 0) {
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

    /// If the host has allocations and no held file is blocking, extends the message to say that
    /// moving the allocation file away does not lose those allocations.
    fn with_advice(&self, UnusableError(message): UnusableError) -> UnusableError {
        if self.inventory.lock().allocations.allocation_count() == 0 || self.is_blocked() {
            return UnusableError(message);
        }
        let held = printable(&self.held_files.glob_pattern());
        UnusableError(format!(
            "{message}. This host's allocations are saved in {held}, so they are kept if you \
             move the file away"
        ))
    }

    fn merge_into_inventory(&self, theirs: &FileContent) -> MergeOutcome {
        self.inventory
            .edit(|inventory| inventory.merge(theirs, Instant::now()))
    }

    fn describe_conflicts(&self, conflicts: &[Conflict]) -> String {
        // While a held file blocks allocations, no new held file is written, so the message must
        // not promise one.
        let kept = if self.is_blocked() {
            String::new()
        } else {
            let held = self.held_files.glob_pattern();
            format!(" Both versions are kept, and the host's version is in {held}.")
        };
        printable(&format!(
            "{} conflicts with this host's allocations: {}.{kept} Release the owner that no longer \
             runs, or move the file away to keep the host's version; until then, allocations are \
             refused",
            self.file.path().display(),
            list_conflicts(conflicts),
        ))
    }
}
