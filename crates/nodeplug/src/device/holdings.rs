//! Who has which device. It has no I/O and no clock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::allocation::{Allocation, AllocationKey};
use super::file_content::Stored;

/// The owner of each device of one resource. A [`Resource`](super::Resource) shares it, so it is
/// copied on write.
pub(super) type Owners = Arc<HashMap<String, Arc<str>>>;

/// The allocations, and the devices that are reserved for allocations to come.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    allocations: BTreeMap<AllocationKey, Arc<Stored>>,
    /// By resource, with the devices that are only reserved. No map is empty.
    owners: HashMap<String, Owners>,
}

/// What became of a file's allocations.
#[derive(Debug, Default)]
pub(super) struct Merged {
    /// The owners of those that were new, and have been taken in.
    pub(super) added: Vec<String>,
    pub(super) conflicts: Vec<Conflict>,
}

/// Why one of a file's allocations cannot be taken in beside ours.
#[derive(Debug, thiserror::Error)]
pub(super) enum Conflict {
    #[error("it gives device {id:?} of {resource} to {theirs:?}, but {ours:?} has that")]
    Device {
        resource: String,
        id: String,
        ours: String,
        theirs: String,
    },
    #[error("it gives {owner:?} the devices {theirs:?} of {resource}, but that owner has {ours:?}")]
    Owner {
        resource: String,
        owner: String,
        ours: Vec<String>,
        theirs: Vec<String>,
    },
}

impl Holdings {
    /// Every allocation, ordered by owner.
    pub(super) fn stored(&self) -> impl Iterator<Item = &Arc<Stored>> {
        self.allocations.values()
    }

    pub(super) fn count(&self) -> usize {
        self.allocations.len()
    }

    pub(super) fn get(&self, owner: &str, resource: &str) -> Option<&Allocation> {
        let stored = self.allocations.get(&AllocationKey {
            owner: owner.into(),
            resource: resource.into(),
        })?;
        Some(&stored.allocation)
    }

    pub(super) fn of_owner(&self, owner: &str) -> Vec<Allocation> {
        let first = AllocationKey {
            owner: owner.into(),
            resource: String::new(),
        };
        let from_first = self.allocations.range(first..);
        from_first
            .take_while(|(key, _)| key.owner == owner)
            .map(|(_, stored)| stored.allocation.clone())
            .collect()
    }

    /// `None` if no device of the resource is reserved or allocated.
    pub(super) fn owners(&self, resource: &str) -> Option<&Owners> {
        self.owners.get(resource)
    }

    fn owner_of(&self, resource: &str, id: &str) -> Option<&str> {
        self.owners.get(resource)?.get(id).map(|owner| &**owner)
    }

    /// The owner that has a device in an allocation, and has not just reserved it.
    fn holder_of(&self, resource: &str, id: &String) -> Option<&str> {
        let owner = self.owner_of(resource, id)?;
        let allocation = self.get(owner, resource)?;
        if allocation.device_ids().contains(id) {
            Some(owner)
        } else {
            None
        }
    }

    /// Marks devices as an owner's, so that they are not free. One that has an owner keeps it.
    pub(super) fn reserve(&mut self, resource: &str, ids: &[String], owner: &str) {
        for id in ids {
            if self.owner_of(resource, id).is_none() {
                self.set_owner(resource, id, owner);
            }
        }
    }

    fn set_owner(&mut self, resource: &str, id: &str, owner: &str) {
        let owners = self.owners.entry(resource.into()).or_default();
        Arc::make_mut(owners).insert(id.into(), owner.into());
    }

    /// Undoes [`reserve`](Self::reserve), but for devices that a merge has allocated since.
    pub(super) fn cancel(&mut self, resource: &str, ids: &[String], owner: &str) {
        for id in ids {
            if self.owner_of(resource, id) == Some(owner) && self.holder_of(resource, id).is_none()
            {
                self.free(resource, id);
            }
        }
    }

    fn free(&mut self, resource: &str, id: &str) {
        let Some(owners) = self.owners.get_mut(resource) else {
            return;
        };
        Arc::make_mut(owners).remove(id);
        if owners.is_empty() {
            self.owners.remove(resource);
        }
    }

    /// Whether the reservation for this allocation still stands.
    pub(super) fn is_reserved_for(&self, allocation: &Allocation) -> bool {
        let (owner, resource) = (allocation.owner(), allocation.resource());
        let mut ids = allocation.device_ids().iter();
        self.get(owner, resource).is_none()
            && ids.all(|id| self.owner_of(resource, id) == Some(owner))
    }

    /// Adds an allocation, which takes its devices from any reservation.
    pub(super) fn add(&mut self, stored: Arc<Stored>) {
        let allocation = &stored.allocation;
        for id in allocation.device_ids() {
            self.set_owner(allocation.resource(), id, allocation.owner());
        }
        self.allocations.insert(allocation.key(), stored);
    }

    /// Removes an owner's allocations, and frees their devices.
    pub(super) fn remove_owner(&mut self, owner: &str) {
        for allocation in self.of_owner(owner) {
            self.allocations.remove(&allocation.key());
            for id in allocation.device_ids() {
                self.free(allocation.resource(), id);
            }
        }
    }

    /// Adds those of a file's allocations that are new and fit. They are taken in even beside a
    /// conflict, since the file may be replaced again before that has ended.
    pub(super) fn merge(&mut self, theirs: &[Arc<Stored>]) -> Merged {
        let mut merged = Merged::default();
        for stored in theirs {
            match self.is_new(&stored.allocation) {
                Ok(true) => {
                    self.add(stored.clone());
                    merged.added.push(stored.allocation.owner().into());
                }
                Ok(false) => {}
                Err(conflict) => merged.conflicts.push(conflict),
            }
        }
        merged
    }

    fn is_new(&self, theirs: &Allocation) -> Result<bool, Conflict> {
        let (owner, resource) = (theirs.owner(), theirs.resource());
        if let Some(ours) = self.get(owner, resource) {
            if ours.device_ids() == theirs.device_ids() {
                return Ok(false);
            }
            return Err(Conflict::Owner {
                resource: resource.into(),
                owner: owner.into(),
                ours: ours.device_ids().to_vec(),
                theirs: theirs.device_ids().to_vec(),
            });
        }

        for id in theirs.device_ids() {
            if let Some(holder) = self.holder_of(resource, id) {
                return Err(Conflict::Device {
                    resource: resource.into(),
                    id: id.clone(),
                    ours: holder.into(),
                    theirs: owner.into(),
                });
            }
        }
        Ok(true)
    }
}
