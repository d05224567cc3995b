//! The public API for querying, allocating and releasing devices.

use std::path::PathBuf;
use std::sync::Arc;

use nodeplug_util::run_to_completion;
use tokio::time::Instant;

use super::allocate::Allocator;
use super::allocation::Allocation;
use super::error::Error;
use super::existing::ExistingAllocation;
use super::monitor::Monitor;
use super::request::Request;
use super::resource::{Availability, Resource};
use super::store::{Store, interruption_error};
use super::watch::Watch;

/// The handler for device plugins, through which a program lists, allocates and releases their
/// devices. Clones share the same state.
///
/// ```no_run
/// use nodeplug::{Host, device};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let devices = device::Manager::open("/var/lib/agent/device-allocations.json");
/// let host = Host::builder("/var/lib/agent/plugins_registry")
///     .device_plugin_dir("/var/lib/agent/device-plugins")
///     .handler(device::PLUGIN_TYPE, devices.clone())
///     .build()?;
/// tokio::spawn(host.run(std::future::pending()));
///
/// devices.wait_for("example.com/gpu").await;
/// let allocation = devices.allocate("example.com/gpu", "pod-1/main", 2).await?;
/// println!("{:?}", allocation.envs());
/// devices.release("pod-1/main").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Manager {
    pub(super) store: Arc<Store>,
    allocator: Arc<Allocator>,
    pub(super) monitor: Arc<Monitor>,
}

impl Manager {
    /// Creates a manager that stores its allocations in `file`, which no other manager may use.
    /// This reads the file if it exists, and so does blocking I/O.
    ///
    /// If the file is deleted later, the manager writes it again. If it is replaced, the manager
    /// merges the new file with its own allocations.
    ///
    /// A file that is damaged, is in a newer format, or assigns a device to a second owner is left
    /// untouched. Allocations are then refused, and [`warning`](Self::warning) says how to fix the
    /// problem. Meanwhile the manager saves its own allocations next to the file, under the same
    /// name followed by `.held-` and a number.
    pub fn open(file: impl Into<PathBuf>) -> Self {
        let store = Arc::new(Store::open(file.into()));
        Self {
            allocator: Arc::new(Allocator::new(store.clone())),
            monitor: Arc::new(Monitor::new(store.clone())),
            store,
        }
    }

    /// Returns every resource, ordered by name. The cost does not depend on the number of devices.
    ///
    /// A resource whose plugin has been offline for 5 minutes is omitted, unless one of its devices
    /// has an owner.
    pub fn resources(&self) -> Vec<Resource> {
        self.store.inventory.lock().resources(Instant::now())
    }

    /// Returns the resource with this name.
    pub fn resource(&self, name: &str) -> Option<Resource> {
        self.store.inventory.lock().resource(name, Instant::now())
    }

    /// Returns every allocation, ordered by owner. An agent should release the allocations of
    /// owners that no longer run.
    pub fn allocations(&self) -> Vec<Allocation> {
        let inventory = self.store.inventory.lock();
        let stored = inventory.allocations.iter();
        stored.map(|stored| stored.allocation.clone()).collect()
    }

    /// Returns one owner's allocations, ordered by resource.
    pub fn allocations_of(&self, owner: &str) -> Vec<Allocation> {
        self.store.inventory.lock().allocations.owned_by(owner)
    }

    /// Returns the reason why allocations are refused, if the file was unusable at the last check.
    ///
    /// This never waits for the disk. If there is a warning, this method also starts another check
    /// in the background, so that a later call returns `None` if the file has been repaired. To
    /// wait for the result of a check, use [`sync`](Self::sync).
    pub fn warning(&self) -> Option<String> {
        let warning = self.store.warning()?;
        drop(self.store.sync_in_background());
        Some(warning)
    }

    /// Merges or rewrites the allocation file if it has been changed externally.
    ///
    /// The manager also syncs automatically, shortly after each external change. Automatic syncing
    /// starts only when a plugin registers, a request is made or this method is called. So call
    /// this method at startup, and call [`checkpoint`](Self::checkpoint) before the program exits.
    ///
    /// Dropping the future does not stop a write.
    ///
    /// # Errors
    ///
    /// [`Error::UnusableFile`] or [`Error::Write`].
    pub async fn sync(&self) -> Result<(), Error> {
        self.monitor.start();
        self.store.sync().await
    }

    /// Runs [`sync`](Self::sync), and then writes a copy of the allocations next to the file. Call
    /// it before the program exits.
    ///
    /// At the next start, the manager merges that copy with the allocation file. No allocation is
    /// then lost if the file is deleted, or replaced by an older backup, while the program is
    /// stopped. The copy is removed the next time that the allocations change, or by the first
    /// successful sync after the next start.
    ///
    /// Dropping the future does not stop a write.
    ///
    /// # Errors
    ///
    /// The same as for [`sync`](Self::sync).
    pub async fn checkpoint(&self) -> Result<(), Error> {
        self.store.checkpoint().await
    }

    /// Returns a [`Watch`] that reports changes to the inventory.
    pub fn watch(&self) -> Watch {
        Watch::new(self.store.inventory.clone())
    }

    /// Waits until a resource is [`Availability::Ready`]. Dropping the future has no effect.
    pub async fn wait_for(&self, name: &str) -> Resource {
        let mut watch = self.watch();
        loop {
            watch.changed().await;
            if let Some(resource) = self.resource(name)
                && resource.availability() == Availability::Ready
            {
                return resource;
            }
        }
    }

    /// Allocates `count` devices of a resource to `owner`, which is a name of your choice.
    ///
    /// The allocation is on disk when this returns. Repeating the request returns the same
    /// allocation without calling the plugin. Dropping the future does not stop the work: repeat
    /// the request to learn its result, or release the owner.
    ///
    /// # Errors
    ///
    /// The same as for [`allocate_with`](Self::allocate_with).
    pub async fn allocate(
        &self,
        resource: &str,
        owner: &str,
        count: usize,
    ) -> Result<Allocation, Error> {
        self.allocate_with(Request::new(resource, owner, count))
            .await
    }

    /// Like [`allocate`](Self::allocate), but the [`Request`] can influence which devices are
    /// chosen. An owner that repeats a request keeps the devices that it has. Dropping the future
    /// does not stop the work.
    ///
    /// # Errors
    ///
    /// Any [`Error`] except [`Error::PreStart`]. A failed call to the plugin returns
    /// [`Error::Call`], which contains the [`CallError`](crate::CallError). If the plugin is known
    /// to be absent, it is not called, and the error is [`Error::Awaited`] or [`Error::Offline`].
    pub async fn allocate_with(&self, request: Request) -> Result<Allocation, Error> {
        request.validate()?;
        self.monitor.start();
        let allocator = self.allocator.clone();
        let allocating = async move { allocator.allocate(&request).await };
        run_to_completion(allocating)
            .await
            .map_err(interruption_error)?
    }

    /// Records that `owner` already has these devices, for example from another plugin host. The
    /// plugin is not called, and may be absent. The devices may also belong to the `reused_owners`,
    /// as with [`Request::reuse`].
    ///
    /// Adopt every existing allocation before you allocate anything, because the manager treats the
    /// devices as free until then. Dropping the future does not stop the work.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidRequest`] if a name is invalid. [`Error::AdoptionConflict`] if another owner
    /// has one of the devices, or if `owner` has different ones. Also fails if the allocation file
    /// cannot be written.
    pub async fn adopt(
        &self,
        owner: &str,
        existing: ExistingAllocation,
        reused_owners: &[String],
    ) -> Result<Allocation, Error> {
        let (request, allocation) = existing.for_owner(owner, reused_owners)?;
        self.monitor.start();
        let allocator = self.allocator.clone();
        let adopting = async move { allocator.adopt(&request, allocation).await };
        run_to_completion(adopting)
            .await
            .map_err(interruption_error)?
    }

    /// Calls `PreStartContainer` for an owner's devices, on each plugin that requires it. The
    /// kubelet does this before each start of a container, and does not start the container if the
    /// call fails.
    ///
    /// Dropping the future cancels the call.
    ///
    /// # Errors
    ///
    /// [`Error::PreStart`] if the call fails. [`Error::Awaited`] or [`Error::Offline`] if a plugin
    /// is absent, and required the call when it was last seen. In each case the owner keeps
    /// its devices.
    pub async fn pre_start(&self, owner: &str) -> Result<(), Error> {
        let inventory = &self.store.inventory;
        for allocation in self.allocations_of(owner) {
            let endpoint = inventory
                .lock()
                .endpoint_for_pre_start(&allocation, Instant::now())?;
            if let Some(endpoint) = endpoint
                && let Err(source) = endpoint.pre_start(allocation.device_ids()).await
            {
                let resource = allocation.resource;
                return Err(Error::PreStart { resource, source });
            }
        }
        Ok(())
    }

    /// Releases all of an owner's allocations, and returns them. The protocol has no call for a
    /// release, so no plugin is notified. This needs no free disk space: on a full disk the release
    /// takes effect in memory, and is written later.
    ///
    /// Dropping the future does not stop the work.
    ///
    /// # Errors
    ///
    /// [`Error::UnusableFile`], [`Error::Write`] or [`Error::Stopping`]. It is not an error if
    /// the owner has no devices.
    pub async fn release(&self, owner: &str) -> Result<Vec<Allocation>, Error> {
        let owner = owner.to_owned();
        self.monitor.start();
        let allocator = self.allocator.clone();
        let releasing = async move { allocator.release(&owner).await };
        run_to_completion(releasing)
            .await
            .map_err(interruption_error)?
    }
}
