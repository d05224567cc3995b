//! Allocates and releases devices: takes the locks, reserves the devices, calls the plugin and
//! stores the result.

use std::sync::Arc;

use super::allocation::Allocation;
use super::error::Error;
use super::file_content::StoredAllocation;
use super::ledger::{Change, Outcome};
use super::request::Request;
use super::reserve::{Reservation, reserve};
use super::store::Store;
use crate::runtime::KeyedLock;

/// Allocates and releases devices.
///
/// Its futures must be run to completion. If one were dropped halfway, devices would stay reserved
/// indefinitely, or the allocation file would contain a change that the inventory lacks.
#[derive(Debug)]
pub(super) struct Allocator {
    store: Arc<Store>,
    /// An owner's lock is held for a whole request, so that a repeated request waits for the first
    /// one and finds its result.
    owner_locks: KeyedLock<String>,
    /// A resource's lock is held only while devices are chosen, so that a slow `Allocate` delays no
    /// other owner.
    resource_locks: KeyedLock<String>,
}

impl Allocator {
    pub(super) fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            owner_locks: KeyedLock::default(),
            resource_locks: KeyedLock::default(),
        }
    }

    pub(super) async fn allocate(&self, request: &Request) -> Result<Allocation, Error> {
        let _owner_lock = self.owner_locks.lock(request.owner.clone()).await;
        // The loop repeats only if the allocation file was changed externally during the previous
        // iteration.
        loop {
            // A successful return promises that the allocation is on disk. A repeated request is
            // answered from memory, and the file may have been changed or deleted since the first
            // request, so sync the file first.
            if !self.store.is_in_sync() {
                self.store.sync().await?;
            }
            if let Some(allocation) = self.existing_allocation(request)? {
                return Ok(allocation);
            }
            if let Some(allocation) = self.try_allocate(request).await? {
                return Ok(allocation);
            }
        }
    }

    /// Reserves and allocates devices. Returns `None` if the reservation was superseded. That
    /// happens if an external change to the allocation file is merged in the meantime, and the
    /// change either assigns the reserved devices or adds an allocation for this owner.
    async fn try_allocate(&self, request: &Request) -> Result<Option<Allocation>, Error> {
        let Request {
            resource, owner, ..
        } = request;
        let reservation = {
            let _resource_lock = self.resource_locks.lock(resource.clone()).await;
            reserve(&self.store.inventory, request).await?
        };

        let result = self.allocate_reserved(&reservation, request).await;
        if !matches!(result, Ok(Some(_))) {
            self.store.inventory.edit(|inventory| {
                inventory
                    .allocations
                    .cancel_claims(resource, &reservation.device_ids, owner);
            });
        }
        result
    }

    pub(super) async fn release(&self, owner: &str) -> Result<Vec<Allocation>, Error> {
        let _owner_lock = self.owner_locks.lock(owner.to_owned()).await;
        self.store.fail_if_hung().await?;
        let owner = owner.to_owned();
        match self.store.commit(Change::Release { owner }).await? {
            Outcome::Released(allocations) => Ok(allocations),
            // The ledger returns no other variant for a release.
            _ => Ok(Vec::new()),
        }
    }

    /// Returns the owner's existing allocation of the resource. As with the kubelet, asking for a
    /// different count is an error.
    fn existing_allocation(&self, request: &Request) -> Result<Option<Allocation>, Error> {
        let inventory = self.store.inventory.lock();
        let Some(allocation) = inventory.allocations.get(&request.owner, &request.resource) else {
            return Ok(None);
        };
        let held = allocation.device_ids().len();
        if held != request.count {
            return Err(Error::CountDiffers {
                resource: request.resource.clone(),
                owner: request.owner.clone(),
                held,
            });
        }
        Ok(Some(allocation.clone()))
    }

    /// Calls `Allocate` for the reserved devices, and writes the plugin's response to the
    /// allocation file. Returns `None` if the reservation was superseded.
    async fn allocate_reserved(
        &self,
        reservation: &Reservation,
        request: &Request,
    ) -> Result<Option<Allocation>, Error> {
        let Reservation {
            endpoint,
            device_ids,
            shared_with,
        } = reservation;
        let mut allocation = endpoint.allocate(request, device_ids).await?;
        allocation.reuses = shared_with.clone();
        let change = Change::Add(StoredAllocation::new(allocation.clone()));
        match self.store.commit(change).await? {
            Outcome::Added => Ok(Some(allocation)),
            Outcome::Refused(reason) => Err(Error::UnusableFile(reason)),
            Outcome::Superseded | Outcome::Released(_) => Ok(None),
        }
    }
}
