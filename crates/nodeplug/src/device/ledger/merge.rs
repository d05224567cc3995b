//! Reads the allocation file and the held files, and merges them into the inventory.

use nodeplug_util::records::Unusable;
use nodeplug_util::text::printable;
use tokio::time::Instant;

use super::messages::{list_conflicts, list_owners, warn_of_restored_copy};
use super::{FileState, Ledger};
use crate::device::allocation_table::{Conflict, Merged};
use crate::device::file_content::FileContent;
use crate::runtime::Revision;

impl Ledger {
    /// Merges the held files that have not been seen yet: all of them at start-up, and later any
    /// that are restored from a backup.
    pub(super) fn read_held_files(&mut self) -> Result<(), Unusable> {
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
            list_conflicts(conflicts),
            self.held_files.pattern(),
        ))
    }
}
