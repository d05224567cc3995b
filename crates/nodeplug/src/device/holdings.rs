//! Who has which device. It has no I/O and no clock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::allocation::{Allocation, AllocationKey};
use super::file_content::Stored;
use super::request::Request;

/// The owner of each device of one resource. A [`Resource`](super::Resource) shares it, so it is
/// copied on write.
pub(super) type Owners = Arc<HashMap<String, Arc<str>>>;

/// The allocations, and the devices that are reserved for allocations to come.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    allocations: BTreeMap<AllocationKey, Arc<Stored>>,
    /// By resource, with the devices that are only reserved. No map is empty.
    owners: HashMap<String, Owners>,
    /// By resource and device: who had a device before its owner reused it, and still has it.
    earlier_owners: HashMap<(String, String), Vec<Arc<str>>>,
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

    /// All who have a device or have reserved it, the latest last.
    fn claimants(&self, resource: &str, id: &str) -> Vec<Arc<str>> {
        let Some(latest) = self.owners(resource).and_then(|owners| owners.get(id)) else {
            return Vec::new();
        };
        let earlier = self.earlier_owners.get(&(resource.into(), id.into()));
        let mut claimants = earlier.cloned().unwrap_or_default();
        claimants.push(latest.clone());
        claimants
    }

    fn set_claimants(&mut self, resource: &str, id: &str, mut claimants: Vec<Arc<str>>) {
        let owners = self.owners.entry(resource.into()).or_default();
        match claimants.pop() {
            Some(latest) => Arc::make_mut(owners).insert(id.into(), latest),
            None => Arc::make_mut(owners).remove(id),
        };
        if owners.is_empty() {
            self.owners.remove(resource);
        }

        let key = (resource.into(), id.into());
        if claimants.is_empty() {
            self.earlier_owners.remove(&key);
        } else {
            self.earlier_owners.insert(key, claimants);
        }
    }

    /// The allocation in which an owner has a device, if it has not just reserved it.
    fn holding(&self, owner: &str, resource: &str, id: &str) -> Option<&Allocation> {
        let allocation = self.get(owner, resource)?;
        let has_it = allocation.device_ids().iter().any(|held| held == id);
        has_it.then_some(allocation)
    }

    /// The devices that the owners which a request names have to themselves.
    pub(super) fn reusable(&self, request: &Request) -> HashSet<String> {
        let mut ids = HashSet::new();
        for owner in &request.reused_owners {
            if let Some(allocation) = self.get(owner, &request.resource) {
                ids.extend(allocation.device_ids().iter().cloned());
            }
        }
        ids.retain(|id| self.may_take(request, id));
        ids
    }

    fn may_take(&self, request: &Request, id: &str) -> bool {
        self.claimants(&request.resource, id).iter().all(|other| {
            request.reused_owners.iter().any(|owner| **owner == **other)
                && self.holding(other, &request.resource, id).is_some()
        })
    }

    /// Marks a device as the request's, so that it is not free, unless another owner is in the way.
    /// Gives the owners that it is shared with.
    pub(super) fn reserve(&mut self, request: &Request, id: &str) -> Vec<String> {
        if !self.may_take(request, id) {
            return Vec::new();
        }
        let mut claimants = self.claimants(&request.resource, id);
        let others = claimants.iter().map(|other| other.to_string()).collect();
        claimants.push(request.owner.as_str().into());
        self.set_claimants(&request.resource, id, claimants);
        others
    }

    /// Frees the owner's claim on each device that it does not have in an allocation.
    pub(super) fn cancel(&mut self, resource: &str, ids: &[String], owner: &str) {
        for id in ids {
            if self.holding(owner, resource, id).is_none() {
                let mut claimants = self.claimants(resource, id);
                claimants.retain(|claimant| **claimant != *owner);
                self.set_claimants(resource, id, claimants);
            }
        }
    }

    /// Whether the reservation for this allocation still stands.
    pub(super) fn is_reserved_for(&self, allocation: &Allocation) -> bool {
        let (owner, resource) = (allocation.owner(), allocation.resource());
        let is_reserved = |id: &String| self.claimants(resource, id).contains(&owner.into());
        self.get(owner, resource).is_none() && allocation.device_ids().iter().all(is_reserved)
    }

    /// Adds an allocation, which takes its devices from any reservation.
    pub(super) fn add(&mut self, stored: Arc<Stored>) {
        let (owner, resource) = (stored.allocation.owner(), stored.allocation.resource());
        for id in stored.allocation.device_ids() {
            let mut claimants = self.claimants(resource, id);
            claimants.retain(|other| self.holding(other, resource, id).is_some());
            claimants.push(owner.into());
            self.set_claimants(resource, id, claimants);
        }
        self.allocations.insert(stored.allocation.key(), stored);
    }

    /// Removes an owner's allocations, and frees those of their devices that no other has.
    pub(super) fn remove_owner(&mut self, owner: &str) {
        for allocation in self.of_owner(owner) {
            self.allocations.remove(&allocation.key());
            self.cancel(allocation.resource(), allocation.device_ids(), owner);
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
            for other in self.claimants(resource, id) {
                if let Some(ours) = self.holding(&other, resource, id)
                    && !ours.may_share_with(theirs)
                {
                    return Err(Conflict::Device {
                        resource: resource.into(),
                        id: id.clone(),
                        ours: other.to_string(),
                        theirs: owner.into(),
                    });
                }
            }
        }
        Ok(true)
    }
}
