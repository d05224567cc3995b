//! Tracks which owner has which device. This module does no I/O and reads no clock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::allocation::{Allocation, AllocationKey};
use super::file_content::StoredAllocation;
use super::request::Request;

/// Maps the device IDs of one resource to their owners. The map is shared with
/// [`Resource`](super::Resource) snapshots, so it is copied on write.
pub(super) type DeviceOwners = Arc<HashMap<String, Arc<str>>>;

/// The allocations, and the devices that are reserved for allocations in progress.
#[derive(Debug, Default)]
pub(super) struct AllocationTable {
    allocations: BTreeMap<AllocationKey, Arc<StoredAllocation>>,
    /// The device owners of each resource, including reservations. No inner map is empty.
    owners: HashMap<String, DeviceOwners>,
    /// The other owners of each reused device, keyed by resource and device ID. `owners` has only
    /// the latest owner. This map has those that had the device earlier and still have it.
    earlier_owners: HashMap<(String, String), Vec<Arc<str>>>,
}

/// The result of merging a file's allocations.
#[derive(Debug, Default)]
pub(super) struct MergeOutcome {
    /// The owners of the allocations that were new and have been added.
    pub(super) added_owners: Vec<String>,
    pub(super) conflicts: Vec<Conflict>,
}

/// Why an allocation in a file (`theirs`) cannot be merged with those in memory (`ours`).
#[derive(Debug, thiserror::Error)]
pub(super) enum Conflict {
    #[error("it assigns device {id:?} of {resource} to {theirs:?}, but {ours:?} has that device")]
    Device {
        resource: String,
        id: String,
        ours: String,
        theirs: String,
    },
    #[error("it assigns devices {theirs:?} of {resource} to {owner:?}, which has {ours:?}")]
    Owner {
        resource: String,
        owner: String,
        ours: Vec<String>,
        theirs: Vec<String>,
    },
}

impl AllocationTable {
    /// Every allocation, ordered by owner.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<StoredAllocation>> {
        self.allocations.values()
    }

    pub(super) fn allocation_count(&self) -> usize {
        self.allocations.len()
    }

    pub(super) fn get(&self, owner: &str, resource: &str) -> Option<&Allocation> {
        let stored = self.allocations.get(&AllocationKey {
            owner: owner.into(),
            resource: resource.into(),
        })?;
        Some(&stored.allocation)
    }

    pub(super) fn owned_by(&self, owner: &str) -> Vec<Allocation> {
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

    /// Returns the resource's device owners, or `None` if no device is reserved or allocated.
    pub(super) fn owners(&self, resource: &str) -> Option<&DeviceOwners> {
        self.owners.get(resource)
    }

    /// Returns every owner that has a *claim* on the device, that is, has allocated or reserved it.
    /// The term is unrelated to a ResourceClaim. The owners are ordered from earliest to latest.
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

    /// Returns the owner's allocation if it contains the device. A reservation does not count.
    fn allocation_containing(&self, owner: &str, resource: &str, id: &str) -> Option<&Allocation> {
        let allocation = self.get(owner, resource)?;
        let contains_device = allocation.device_ids().iter().any(|held| held == id);
        contains_device.then_some(allocation)
    }

    /// Returns the devices that the request may reuse: those that are allocated only to owners in
    /// its `reused_owners`.
    pub(super) fn reusable_devices(&self, request: &Request) -> HashSet<String> {
        let mut ids = HashSet::new();
        for owner in &request.reused_owners {
            if let Some(allocation) = self.get(owner, &request.resource) {
                ids.extend(allocation.device_ids().iter().cloned());
            }
        }
        ids.retain(|id| self.can_reserve(request, id));
        ids
    }

    fn can_reserve(&self, request: &Request, id: &str) -> bool {
        self.claimants(&request.resource, id).iter().all(|other| {
            request.reused_owners.iter().any(|owner| **owner == **other)
                && self
                    .allocation_containing(other, &request.resource, id)
                    .is_some()
        })
    }

    /// Reserves a device for the request's owner, so that it is no longer free. Does nothing if the
    /// device belongs to an owner whose devices the request may not reuse.
    ///
    /// Returns the other owners that share the device.
    pub(super) fn reserve(&mut self, request: &Request, id: &str) -> Vec<String> {
        if !self.can_reserve(request, id) {
            return Vec::new();
        }
        let mut claimants = self.claimants(&request.resource, id);
        let others = claimants.iter().map(|other| other.to_string()).collect();
        claimants.push(request.owner.as_str().into());
        self.set_claimants(&request.resource, id, claimants);
        others
    }

    /// Removes `owner` from the owners of each device in `ids`, unless the device is in that
    /// owner's allocation.
    pub(super) fn cancel_claims(&mut self, resource: &str, ids: &[String], owner: &str) {
        for id in ids {
            if self.allocation_containing(owner, resource, id).is_none() {
                let mut claimants = self.claimants(resource, id);
                claimants.retain(|claimant| **claimant != *owner);
                self.set_claimants(resource, id, claimants);
            }
        }
    }

    /// Whether the devices of this allocation are still reserved for its owner, and the owner has
    /// no allocation of the resource yet.
    pub(super) fn is_reservation_valid(&self, allocation: &Allocation) -> bool {
        let (owner, resource) = (allocation.owner(), allocation.resource());
        let is_reserved = |id: &String| self.claimants(resource, id).contains(&owner.into());
        self.get(owner, resource).is_none() && allocation.device_ids().iter().all(is_reserved)
    }

    /// Adds an allocation, and cancels any reservations of its devices.
    pub(super) fn add(&mut self, stored: Arc<StoredAllocation>) {
        let (owner, resource) = (stored.allocation.owner(), stored.allocation.resource());
        for id in stored.allocation.device_ids() {
            let mut claimants = self.claimants(resource, id);
            claimants.retain(|other| self.allocation_containing(other, resource, id).is_some());
            claimants.push(owner.into());
            self.set_claimants(resource, id, claimants);
        }
        self.allocations.insert(stored.allocation.key(), stored);
    }

    /// Removes an owner's allocations, and frees each device that no other owner shares.
    pub(super) fn remove_owner(&mut self, owner: &str) {
        for allocation in self.owned_by(owner) {
            self.allocations.remove(&allocation.key());
            self.cancel_claims(allocation.resource(), allocation.device_ids(), owner);
        }
    }

    /// Adds those allocations from a file that are new and do not conflict. They are added even if
    /// other allocations in the file conflict. Otherwise they would be lost if the file were
    /// replaced again before the conflict is resolved.
    pub(super) fn merge(&mut self, theirs: &[Arc<StoredAllocation>]) -> MergeOutcome {
        let mut merged = MergeOutcome::default();
        for stored in theirs {
            match self.is_new(&stored.allocation) {
                Ok(true) => {
                    self.add(stored.clone());
                    merged.added_owners.push(stored.allocation.owner().into());
                }
                Ok(false) => {}
                Err(conflict) => merged.conflicts.push(conflict),
            }
        }
        merged
    }

    /// Returns whether an allocation from a file is absent from this table, or an error if it
    /// conflicts with an allocation in the table.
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
                if let Some(ours) = self.allocation_containing(&other, resource, id)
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
