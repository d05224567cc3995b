//! Reads the allocation file and the held files, and merges them into the inventory.

use nodeplug_util::records::Unusable;
use nodeplug_util::text::printable;
use tokio::time::Instant;

use super::allocation_file::AllocationFile;
use super::held_files::Number;
use super::messages::{list_conflicts, list_owners};
use super::{FileState, Ledger};
use crate::device::allocation_table::{Conflict, Merged};
use crate::device::file_content::FileContent;
use crate::runtime::Revision;

impl Ledger {
    /// Merges the held files that have not been merged yet: all of them at startup, and later any
    /// that are repaired or restored from a backup.
    pub(super) fn read_held_files(&mut self) -> Result<(), Unusable> {
        let found = self.held_files.find_new();
        // If the directory cannot be listed, name the allocation file, which the user knows.
        let found = found.map_err(|error| self.file.unreadable(&error))?;
        let was_blocking = std::mem::take(&mut self.blocking_held_files);
        for number in found {
            // The files are ordered newest first.
            let is_newest_at_start = self.revision.is_none() && self.held_files.is_empty();
            let result = if is_newest_at_start {
                self.merge_newest_held_file(number)
            } else if was_blocking.contains_key(&number) {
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
    fn merge_newest_held_file(&mut self, number: Number) -> Result<(), Unusable> {
        let held = self.held_files.file(number).read()?;
        self.merge(&held);
        self.held_files.mark_known(number);
        Ok(())
    }

    /// Tries again to merge a held file that blocks allocations. The file may be newer than the
    /// allocations in memory, so a conflict with it cannot be ignored.
    fn merge_blocking_held_file(&mut self, number: Number) -> Result<(), Unusable> {
        let file = self.held_files.file(number);
        let released = Vec::from_iter(self.released_while_blocked.iter().map(String::as_str));
        let held = file.read()?.without_owners(&released);
        let conflicts = self.merge_late_held_file(&file, held);
        if !conflicts.is_empty() {
            return Err(file.unusable(format!(
                "conflicts with this host's allocations: {}. Release the owner that no longer runs",
                list_conflicts(&conflicts)
            )));
        }
        self.held_files.mark_known(number);
        Ok(())
    }

    /// Merges a held file that is older than the allocations in memory. A conflict with it does not
    /// block allocations, because the device has been reassigned since the file was written.
    fn merge_restored_held_file(&mut self, number: Number) {
        let file = self.held_files.file(number);
        // The file may be only partly copied, and the host does not depend on it.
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
        let Merged { added, conflicts } = self.merge(&self.without_unsaved_releases(held));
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

    pub(super) fn read_file(&mut self) -> Result<(), Unusable> {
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

    pub(super) fn merge_file(&mut self, theirs: FileContent, is_expected: bool) {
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

    /// If the host has allocations, extends the message to say that moving the file away does not
    /// lose them.
    fn with_advice(&self, Unusable(message): Unusable) -> Unusable {
        if self.inventory.lock().allocations.count() == 0 || self.is_blocked() {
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
        // No held file is written while another one blocks allocations.
        let kept = if self.is_blocked() {
            String::new()
        } else {
            let held = self.held_files.pattern();
            format!(" Both versions are kept, the host's in {held}.")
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
