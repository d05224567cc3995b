//! Allocates and releases devices: takes the locks, reserves the devices, calls the plugin and
//! stores the result.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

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
        let reservation = {
            let _resource_lock = self.resource_locks.lock(request.resource.clone()).await;
            reserve(&self.store.inventory, request).await?
        };

        let result = self.allocate_reserved(&reservation, request).await;
        self.cancel_reservation_unless_stored(request, &reservation.device_ids, &result);
        result
    }

    pub(super) async fn adopt(
        &self,
        request: &Request,
        mut allocation: Allocation,
    ) -> Result<Allocation, Error> {
        let Request {
            resource, owner, ..
        } = request;
        let _owner_lock = self.owner_locks.lock(owner.clone()).await;
        if !self.store.is_in_sync() {
            self.store.sync().await?;
        }
        let ids = allocation.device_ids.clone();
        let conflict = || Error::AdoptionConflict {
            resource: resource.clone(),
            owner: owner.clone(),
        };
        if let Some(known) = self.existing_allocation(request)? {
            let has_same_devices =
                BTreeSet::from_iter(&known.device_ids) == BTreeSet::from_iter(&ids);
            return if has_same_devices {
                Ok(known)
            } else {
                Err(conflict())
            };
        }

        {
            let _resource_lock = self.resource_locks.lock(resource.clone()).await;
            allocation.reuses = self
                .store
                .inventory
                .edit(|inventory| inventory.reserve_devices(request, &ids, Instant::now()));
        }
        // A device that has another owner was not reserved, so the ledger refuses the allocation.
        let result = self.store_allocation(allocation).await;
        self.cancel_reservation_unless_stored(request, &ids, &result);
        result?.ok_or_else(conflict)
    }

    fn cancel_reservation_unless_stored(
        &self,
        request: &Request,
        device_ids: &[String],
        result: &Result<Option<Allocation>, Error>,
    ) {
        if !matches!(result, Ok(Some(_))) {
            self.store.inventory.edit(|inventory| {
                inventory
                    .allocations
                    .cancel_claims(&request.resource, device_ids, &request.owner);
            });
        }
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
        self.store_allocation(allocation).await
    }

    /// Returns `None` if the allocation's devices are not reserved for its owner.
    async fn store_allocation(&self, allocation: Allocation) -> Result<Option<Allocation>, Error> {
        let change = Change::Add(StoredAllocation::new(allocation.clone()));
        match self.store.commit(change).await? {
            Outcome::Added => Ok(Some(allocation)),
            Outcome::Refused(reason) => Err(Error::UnusableFile(reason)),
            Outcome::Superseded | Outcome::Released(_) => Ok(None),
        }
    }
}
