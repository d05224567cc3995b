//! Applies changes by writing the allocation file, and saves the allocations in held files, which
//! are the host's own copies.

use tokio::time::Instant;

use super::change::{Change, Outcome};
use super::error::{AttemptError, to_attempt_error};
use super::{FileState, Ledger};
use crate::device::file_content::FileContent;
use crate::runtime::Revision;

impl Ledger {
    pub(super) fn apply(&mut self, changes: &[Change]) -> Result<Vec<Outcome>, AttemptError> {
        let mut additions = Vec::new();
        let mut released_owners = Vec::new();
        let mut outcomes = Vec::new();
        let inventory = self.inventory.lock();
        for change in changes {
            outcomes.push(match change {
                Change::Add(_) if self.is_blocked() => self.refused_outcome(),
                Change::Add(stored)
                    if inventory
                        .allocations
                        .is_reservation_valid(&stored.allocation) =>
                {
                    additions.push(stored.clone());
                    Outcome::Added
                }
                Change::Add(_) => Outcome::Superseded,
                Change::Release { owner } => {
                    let owned = inventory.allocations.owned_by(owner);
                    if !owned.is_empty() {
                        released_owners.push(owner.as_str());
                    }
                    Outcome::Released(owned)
                }
            });
        }
        let resources = inventory.resources_to_await(Instant::now());
        drop(inventory);

        let needs_write = matches!(self.state, FileState::Stale)
            || !additions.is_empty()
            || !released_owners.is_empty()
            || !resources.is_subset(&self.resources_in_file);
        if needs_write {
            let mut content = self.our_content().without_owners(&released_owners);
            content.allocations.extend(additions.iter().cloned());
            match self.write_allocation_file(&content) {
                Err(error) if error.is_disk_full() && has_only_releases(changes) => {
                    if !released_owners.is_empty() {
                        self.state = FileState::Stale;
                        self.release_in_memory(&released_owners);
                    }
                    return Ok(outcomes);
                }
                result => result?,
            }
            self.state = FileState::InSync;
            self.unsaved_releases.clear();
            self.resources_in_file = content.resources;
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
        Ok(outcomes)
    }

    fn refused_outcome(&self) -> Outcome {
        Outcome::Refused(self.refusal_reason().unwrap_or_default().into())
    }

    fn release_in_memory(&mut self, owners: &[&str]) {
        self.is_held_file_stale = true;
        for &owner in owners {
            self.unsaved_releases.insert(owner.to_owned());
            self.inventory
                .edit(|inventory| inventory.allocations.remove_owner(owner));
        }
    }

    /// Applies changes while the allocation file (`theirs`) conflicts with the inventory.
    /// Allocations are refused. A release removes the owner from both the file and the inventory.
    pub(super) fn apply_during_conflict(
        &mut self,
        theirs: FileContent,
        changes: &[Change],
    ) -> Result<Vec<Outcome>, AttemptError> {
        let mut released_owners = Vec::new();
        let mut outcomes = Vec::new();
        for change in changes {
            let Change::Release { owner } = change else {
                outcomes.push(self.refused_outcome());
                continue;
            };
            let mut owned = self.inventory.lock().allocations.owned_by(owner);
            for allocation in theirs.allocations_owned_by(owner) {
                if !owned.contains(allocation) {
                    owned.push(allocation.clone());
                }
            }
            if !owned.is_empty() {
                released_owners.push(owner.as_str());
            }
            outcomes.push(Outcome::Released(owned));
        }
        if released_owners.is_empty() {
            match self.save_both_versions(&theirs) {
                Err(error) if error.is_disk_full() && has_only_releases(changes) => {}
                result => result?,
            }
            return Ok(outcomes);
        }

        // Once this write has removed the owners from the allocation file, the release must not
        // fail. Writing the held file could fail, so that is left to the next sync.
        let theirs = theirs.without_owners(&released_owners);
        match self.write_allocation_file(&theirs) {
            Err(error) if error.is_disk_full() => {}
            result => result?,
        }
        self.release_in_memory(&released_owners);
        self.merge_allocation_file(theirs, true);
        Ok(outcomes)
    }

    fn save_both_versions(&mut self, theirs: &FileContent) -> Result<(), AttemptError> {
        self.ensure_held_file()?;
        if !self.unsaved_releases.is_empty() {
            self.write_allocation_file(theirs)?;
            self.unsaved_releases.clear();
        }
        Ok(())
    }

    pub(super) fn our_content(&self) -> FileContent {
        self.inventory.lock().file_content(Instant::now())
    }

    fn write_allocation_file(&mut self, content: &FileContent) -> Result<(), AttemptError> {
        let expected = self.revision.unwrap_or(Revision::Missing);
        let result = self.file.replace(expected, content);
        self.revision = Some(result.map_err(|error| to_attempt_error(&self.file, error))?);
        Ok(())
    }

    /// Saves our allocations in a held file while the allocation file cannot be written, so that a
    /// restart loses none of them.
    pub(super) fn ensure_held_file(&mut self) -> Result<(), AttemptError> {
        let ours = self.our_content();
        if ours.allocations.is_empty() {
            self.held_files.remove_known();
        } else if self.held_files.has_no_known_files() || self.is_held_file_stale {
            self.write_held_file(&ours)?;
        }
        Ok(())
    }

    /// Writes a new held file, and then removes the earlier ones.
    pub(super) fn write_held_file(&mut self, content: &FileContent) -> Result<(), AttemptError> {
        // Write nothing while a held file blocks allocations. At startup, an unusable held file is
        // ignored if a newer one is usable. If this wrote a newer one, the next start could
        // allocate the devices that the blocking file lists.
        if self.is_blocked() {
            return Ok(());
        }
        self.held_files.remove_stale_temporaries();
        let number = self.held_files.next_number();
        let result = self
            .held_files
            .file(number)
            .replace(Revision::Missing, content);
        // Each attempt writes a held file with a new name. The error names the allocation file
        // instead, so that the message is the same for every retry.
        result.map_err(|error| to_attempt_error(&self.file, error))?;
        self.held_files.remove_known();
        self.held_files.mark_known(number);
        self.is_held_file_stale = false;
        Ok(())
    }
}

fn has_only_releases(changes: &[Change]) -> bool {
    !changes.is_empty() && changes.iter().all(Change::is_release)
}
