//! Device plugins: a live inventory of their devices, and allocations that survive a restart.
//!
//! ```no_run
//! use nodeplug::{Host, device};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let devices = device::Manager::open("/var/lib/agent/device-allocations.json");
//! let host = Host::builder("/var/lib/agent/plugins_registry")
//!     .device_plugin_dir("/var/lib/agent/device-plugins")
//!     .handler(device::PLUGIN_TYPE, devices.clone())
//!     .build()?;
//! tokio::spawn(host.run(std::future::pending()));
//!
//! devices.wait_for("example.com/gpu").await;
//! let allocation = devices.allocate("example.com/gpu", "pod-1/main", 2).await?;
//! println!("{:?}", allocation.envs());
//! # Ok(())
//! # }
//! ```

mod allocate;
mod allocation;
mod allocation_file;
mod error;
mod handler;
mod inventory;
mod record;
mod resource;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use allocation::{Allocation, DeviceNode, Mount};
use allocation_file::AllocationFile;
pub use error::Error;
pub use handler::Instance;
use inventory::Inventory;
pub use resource::{Availability, Device, Resource};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::runtime::{KeyedLock, lock, sleep_until};

/// The plugin type that [`Manager`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DEVICE_PLUGIN;

/// The handler for device plugins, and the way to their devices. Clones share everything.
#[derive(Debug, Clone)]
pub struct Manager(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    inventory: Mutex<Inventory>,
    changed: watch::Sender<()>,
    file: AllocationFile,
    /// Held from reading the inventory for a write until the inventory shows that write.
    writing: tokio::sync::Mutex<()>,
    /// Lets one write stand for all the resources that registered at once.
    remembering: tokio::sync::Mutex<()>,
    owners: KeyedLock,
    choosing: KeyedLock,
}

impl Manager {
    /// A manager that keeps its allocations in `file`, which no other may use. This reads the file, if it is there.
    ///
    /// A file that is damaged, or of a newer format, is left as it is. Allocating and releasing are then refused
    /// until it is readable or gone, and all else works.
    pub fn open(file: impl Into<PathBuf>) -> Self {
        let (inventory, changed, writing, remembering, owners, choosing) = Default::default();
        let manager = Self(Arc::new(Shared {
            inventory,
            changed,
            file: AllocationFile::new(file.into()),
            writing,
            remembering,
            owners,
            choosing,
        }));
        if let Err(error) = manager.absorb(manager.0.file.read()) {
            tracing::warn!("{error}");
        }
        manager
    }

    /// Every resource, ordered by name. The cost does not depend on the number of devices.
    pub fn resources(&self) -> Vec<Resource> {
        lock(&self.0.inventory).resources(Instant::now())
    }

    /// The resource of this name.
    pub fn resource(&self, name: &str) -> Option<Resource> {
        lock(&self.0.inventory).resource(name, Instant::now())
    }

    /// Every allocation, ordered by owner. An agent releases those whose owner has ended.
    pub fn allocations(&self) -> Vec<Allocation> {
        lock(&self.0.inventory)
            .allocations
            .values()
            .map(|allocation| Allocation::clone(allocation))
            .collect()
    }

    /// Why allocations are refused, if the file cannot be used. In that case this reads it again, to notice a repair.
    pub fn warning(&self) -> Option<String> {
        lock(&self.0.inventory).unreadable.then_some(())?;
        self.absorb(self.0.file.read())
            .err()
            .map(|error| error.to_string())
    }

    /// Follows the inventory.
    pub fn watch(&self) -> Watch {
        let mut changed = self.0.changed.subscribe();
        changed.mark_changed();
        Watch {
            manager: self.clone(),
            changed,
            seen_at: Instant::now(),
        }
    }

    /// Waits until a resource is [`Availability::Ready`]. Dropping the future has no effect.
    pub async fn wait_for(&self, name: &str) -> Resource {
        let mut watch = self.watch();
        loop {
            watch.changed().await;
            if let Some(resource) = self
                .resource(name)
                .filter(|resource| resource.availability() == Availability::Ready)
            {
                return resource;
            }
        }
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Inventory) -> T) -> T {
        let result = edit(&mut lock(&self.0.inventory));
        self.0.changed.send_replace(());
        result
    }
}

/// Tells when the inventory of a [`Manager`] is worth another look.
#[derive(Debug)]
pub struct Watch {
    manager: Manager,
    changed: watch::Receiver<()>,
    seen_at: Instant,
}

impl Watch {
    /// Returns at once the first time, and then after any change. Dropping the future loses none.
    pub async fn changed(&mut self) {
        let expiry = lock(&self.manager.0.inventory).next_expiry(self.seen_at);
        tokio::select! {
            _ = self.changed.changed() => {}
            () = sleep_until(expiry) => {}
        }
        self.seen_at = Instant::now();
    }
}
