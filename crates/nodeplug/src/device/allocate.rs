//! The steps of allocating and of releasing, in their order.

use std::sync::Arc;

use tokio::time::Instant;

use super::allocation::Allocation;
use super::error::Error;
use super::reserve::{Request, Reservation, reserve};
use super::store::Store;
use crate::runtime::KeyedLock;

/// Hands devices out and takes them back. Its futures must be run to completion.
#[derive(Debug)]
pub(super) struct Allocator {
    store: Arc<Store>,
    /// Held for all of a request, so that a repeated one waits for the first and finds its result.
    owner_locks: KeyedLock,
    /// Held only while devices are chosen, so that a slow `Allocate` delays no other owner.
    resource_locks: KeyedLock,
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
        let _owner_lock = self.owner_locks.lock(&request.owner).await;
        self.store.check_file().await?;
        if let Some(allocation) = self.earlier_allocation(request)? {
            return Ok(allocation);
        }

        let reservation = {
            let _resource_lock = self.resource_locks.lock(&request.resource).await;
            reserve(&self.store, request).await?
        };
        let result = self.complete(&reservation, &request.owner).await;
        if result.is_err() {
            self.store.edit(|inventory| {
                inventory.free(&request.resource, &reservation.device_ids, Instant::now());
            });
        }
        result
    }

    pub(super) async fn release(&self, owner: &str) -> Result<Vec<Allocation>, Error> {
        let _owner_lock = self.owner_locks.lock(owner).await;
        self.store.check_file().await?;
        let owned = self.store.inventory().allocations_of(owner);
        if !owned.is_empty() {
            self.store.remove_owner(owner).await?;
        }
        Ok(owned)
    }

    /// What the owner has of the resource already. As with the kubelet, another count is an error.
    fn earlier_allocation(&self, request: &Request) -> Result<Option<Allocation>, Error> {
        let inventory = self.store.inventory();
        let Some(allocation) = inventory.allocation(&request.owner, &request.resource) else {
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

    /// Has the plugin prepare the reserved devices, and writes its answer down.
    async fn complete(&self, reservation: &Reservation, owner: &str) -> Result<Allocation, Error> {
        let Reservation {
            endpoint,
            device_ids,
        } = reservation;
        let allocation = endpoint.allocate(owner, device_ids).await?;
        self.store.add(allocation.clone()).await?;
        Ok(allocation)
    }
}
