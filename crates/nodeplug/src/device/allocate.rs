//! Handing devices out and taking them back. The file is written first, and the inventory then follows it.

use std::collections::HashSet;
use std::sync::Arc;

use nodeplug_wire::text::with_causes;
use tokio::time::Instant;

use super::allocation_file::Content;
use super::handler::Endpoint;
use super::inventory::Inventory;
use super::{Allocation, Availability, Error, Manager};
use crate::runtime::lock;

impl Manager {
    /// Gives `count` devices of a resource to `owner`, a name of your choice. The allocation is on disk when this
    /// returns, and asking again gives the same answer without a call to the plugin.
    ///
    /// Dropping the future does not stop the work: ask again to learn its result, or release the owner.
    pub async fn allocate(
        &self,
        resource: &str,
        owner: &str,
        count: usize,
    ) -> Result<Allocation, Error> {
        if owner.is_empty() || owner.len() > 1024 || owner.contains(char::is_control) {
            return Err(Error::InvalidRequest(
                "an owner's name has 1 to 1024 bytes, and no control character",
            ));
        }
        if count == 0 {
            return Err(Error::InvalidRequest("the count must be at least 1"));
        }
        let (manager, resource, owner) = (self.clone(), resource.to_owned(), owner.to_owned());
        let work =
            tokio::spawn(async move { manager.allocate_now(&resource, &owner, count).await });
        work.await.unwrap_or(Err(Error::Stopping))
    }

    /// Frees all that an owner has, and returns it. The protocol has no call for this, so no plugin is told.
    ///
    /// Dropping the future does not stop the work.
    pub async fn release(&self, owner: &str) -> Result<Vec<Allocation>, Error> {
        let (manager, owner) = (self.clone(), owner.to_owned());
        tokio::spawn(async move { manager.release_now(&owner).await })
            .await
            .unwrap_or(Err(Error::Stopping))
    }

    async fn allocate_now(
        &self,
        resource: &str,
        owner: &str,
        count: usize,
    ) -> Result<Allocation, Error> {
        let _owner = self.0.owners.lock(owner).await;
        self.require_file().await?;
        if let Some(held) = lock(&self.0.inventory)
            .allocations
            .get(&(owner.into(), resource.into()))
        {
            let differs = Error::CountDiffers {
                resource: resource.into(),
                owner: owner.into(),
                held: held.device_ids().len(),
            };
            return if held.device_ids().len() == count {
                Ok(Allocation::clone(held))
            } else {
                Err(differs)
            };
        }
        let (endpoint, device_ids) = self.reserve(resource, owner, count).await?;
        let result = async {
            let allocation = Arc::new(prepare(&endpoint, owner, device_ids.clone()).await?);
            let add = |inventory: &mut Inventory| {
                drop(
                    inventory
                        .allocations
                        .insert(allocation.key(), allocation.clone()),
                )
            };
            self.save(|content| content.allocations.push(allocation.clone()), add)
                .await?;
            Ok(Arc::unwrap_or_clone(allocation))
        };
        result.await.inspect_err(|_| {
            self.edit(|inventory| inventory.set_owner(resource, &device_ids, None, Instant::now()))
        })
    }

    async fn release_now(&self, owner: &str) -> Result<Vec<Allocation>, Error> {
        let _owner = self.0.owners.lock(owner).await;
        self.require_file().await?;
        let is_owned = |allocation: &&Arc<Allocation>| allocation.owner() == owner;
        let owned: Vec<_> = lock(&self.0.inventory)
            .allocations
            .values()
            .filter(is_owned)
            .map(|held| Allocation::clone(held))
            .collect();
        let free = |inventory: &mut Inventory| {
            for allocation in &owned {
                inventory.allocations.remove(&allocation.key());
                inventory.set_owner(
                    allocation.resource(),
                    allocation.device_ids(),
                    None,
                    Instant::now(),
                );
            }
        };
        if !owned.is_empty() {
            self.save(
                |content| {
                    content
                        .allocations
                        .retain(|allocation| allocation.owner() != owner)
                },
                free,
            )
            .await?;
        }
        Ok(owned)
    }

    /// Chooses devices and marks them as the owner's. Only the choice is serial: a slow `Allocate` delays nobody.
    async fn reserve(
        &self,
        name: &str,
        owner: &str,
        count: usize,
    ) -> Result<(Endpoint, Vec<String>), Error> {
        let _choosing = self.0.choosing.lock(name).await;
        let (endpoint, offered) = self.free_devices(name, count)?;
        let wants_say = endpoint.options.get_preferred_allocation_available;
        let preferred = if wants_say {
            ask_preference(&endpoint, offered, count).await?
        } else {
            Vec::new()
        };

        // Health may have changed meanwhile. As with the kubelet, a poor preference is topped up.
        let (endpoint, free) = self.free_devices(name, count)?;
        let mut unchosen: HashSet<_> = free.iter().collect();
        let chosen: Vec<_> = preferred
            .iter()
            .chain(&free)
            .filter(|id| unchosen.remove(id))
            .take(count)
            .cloned()
            .collect();
        self.edit(|inventory| inventory.set_owner(name, &chosen, Some(owner), Instant::now()));
        Ok((endpoint, chosen))
    }

    /// At least `count` IDs; all of them if the plugin is to choose.
    fn free_devices(&self, name: &str, count: usize) -> Result<(Endpoint, Vec<String>), Error> {
        let resource = self
            .resource(name)
            .ok_or_else(|| Error::UnknownResource(name.into()))?;
        let endpoint = match (
            resource.availability(),
            lock(&self.0.inventory).endpoint(name),
        ) {
            (Availability::Ready, Some(endpoint)) => endpoint,
            (Availability::Awaited, _) => return Err(Error::Awaited(name.into())),
            _ => return Err(Error::Offline(name.into())),
        };
        let limit = if endpoint.options.get_preferred_allocation_available {
            usize::MAX
        } else {
            count
        };
        let free: Vec<_> = resource
            .free()
            .take(limit)
            .map(|device| device.id().to_owned())
            .collect();
        if free.len() < count {
            return Err(Error::TooFew {
                resource: name.into(),
                wanted: count,
                free: free.len(),
            });
        }
        Ok((endpoint, free))
    }

    /// Writes a new resource's name down, so that it is awaited after a restart. Registration does not wait for that.
    pub(super) fn remember(&self, name: &str) {
        let (manager, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move {
            let _one_at_a_time = manager.0.remembering.lock().await;
            let is_due =
                |inventory: &Inventory| inventory.loaded && !inventory.saved.contains(&name);
            if is_due(&lock(&manager.0.inventory))
                && let Err(error) = manager.save(|_| {}, |_| {}).await
            {
                tracing::warn!(name, "{}", with_causes(&error));
            }
        });
    }

    async fn require_file(&self) -> Result<(), Error> {
        let is_lost = {
            let _writing = self.0.writing.lock().await;
            self.read_file().await?;
            !self.0.file.exists() && !lock(&self.0.inventory).allocations.is_empty()
        };
        // An answer promises that its allocation is on disk, also when somebody has moved the file away.
        if is_lost {
            self.save(|_| {}, |_| {}).await
        } else {
            Ok(())
        }
    }

    async fn read_file(&self) -> Result<(), Error> {
        let shared = self.0.clone();
        self.absorb(
            tokio::task::spawn_blocking(move || shared.file.read())
                .await
                .map_err(|_| Error::Stopping)?,
        )
    }

    /// The file fills the inventory once. From then on the inventory is the truth, and the file is only checked.
    pub(super) fn absorb(&self, content: Result<Content, Error>) -> Result<(), Error> {
        self.edit(|inventory| {
            inventory.unreadable = content.is_err();
            content.map(|content| {
                if !inventory.loaded {
                    inventory.load(content, Instant::now())
                }
            })
        })
    }

    async fn save(
        &self,
        change: impl FnOnce(&mut Content),
        apply: impl FnOnce(&mut Inventory),
    ) -> Result<(), Error> {
        let _writing = self.0.writing.lock().await;
        // A file that was damaged under us is evidence too.
        self.read_file().await?;
        let (shared, mut content) = (
            self.0.clone(),
            lock(&self.0.inventory).content(Instant::now()),
        );
        change(&mut content);
        let written = tokio::task::spawn_blocking(move || {
            shared.file.write(&content).map(|()| content.resources)
        });
        let saved = written.await.map_err(|_| Error::Stopping)??;
        self.edit(|inventory| {
            inventory.saved = saved;
            apply(inventory);
        });
        Ok(())
    }
}

fn plugin_error(endpoint: &Endpoint, error: &(dyn std::error::Error + 'static)) -> Error {
    Error::Plugin(format!(
        "the plugin of {}: {}",
        endpoint.name(),
        with_causes(error)
    ))
}

async fn ask_preference(
    endpoint: &Endpoint,
    available: Vec<String>,
    count: usize,
) -> Result<Vec<String>, Error> {
    let client = endpoint
        .client()
        .await
        .map_err(|error| plugin_error(endpoint, &error))?;
    let preferred = client.get_preferred_allocation(available, count).await;
    preferred.map_err(|error| plugin_error(endpoint, &error))
}

async fn prepare(
    endpoint: &Endpoint,
    owner: &str,
    device_ids: Vec<String>,
) -> Result<Allocation, Error> {
    let client = endpoint
        .client()
        .await
        .map_err(|error| plugin_error(endpoint, &error))?;
    let reply = client.allocate(device_ids.clone()).await;
    let reply = reply.map_err(|error| plugin_error(endpoint, &error))?;
    if endpoint.options.pre_start_required {
        let started = client.pre_start_container(device_ids.clone()).await;
        started.map_err(|error| plugin_error(endpoint, &error))?;
    }
    Ok(Allocation::new(endpoint.name(), owner, device_ids, reply))
}
