//! What a program can ask about devices, and how it gets some.

use std::path::PathBuf;
use std::sync::Arc;

use nodeplug_wire::text::with_causes;
use tokio::time::Instant;

use super::allocate::Allocator;
use super::allocation::Allocation;
use super::error::Error;
use super::keeper::Keeper;
use super::request::Request;
use super::resource::{Availability, Resource};
use super::store::Store;
use super::watch::Watch;

/// The handler for device plugins, and the way to their devices. Clones share everything.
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
    pub(super) keeper: Arc<Keeper>,
}

impl Manager {
    /// A manager that keeps its allocations in `file`, which no other may use. This reads the
    /// file if it is there, and so blocks on the disk.
    ///
    /// A file that is deleted later is written again, and one that is put in its place is merged
    /// with what the manager holds. A file that is damaged, of a newer format, or gives a device to
    /// a second owner is left as it is. Allocating is then refused, [`warning`](Self::warning) says
    /// what to do, and the manager's own allocations are kept beside the file, with `.held-` and
    /// a number added to its name.
    pub fn open(file: impl Into<PathBuf>) -> Self {
        let store = Arc::new(Store::open(file.into()));
        Self {
            allocator: Arc::new(Allocator::new(store.clone())),
            keeper: Arc::new(Keeper::new(store.clone())),
            store,
        }
    }

    /// Every resource, ordered by name. The cost does not depend on the number of devices.
    ///
    /// One whose plugin has been gone for 5 minutes is left out, unless a device of it has an owner.
    pub fn resources(&self) -> Vec<Resource> {
        self.store.inventory.lock().resources(Instant::now())
    }

    /// The resource of this name.
    pub fn resource(&self, name: &str) -> Option<Resource> {
        self.store.inventory.lock().resource(name, Instant::now())
    }

    /// Every allocation, ordered by owner. An agent releases those whose owner has ended.
    pub fn allocations(&self) -> Vec<Allocation> {
        let inventory = self.store.inventory.lock();
        let stored = inventory.holdings.stored();
        stored.map(|stored| stored.allocation.clone()).collect()
    }

    /// Why allocations are refused, if the file could not be used when it was last checked.
    ///
    /// This never waits for the disk. It starts another check in the background, so a later call
    /// shows a repair. To wait for that check, use [`sync`](Self::sync).
    pub fn warning(&self) -> Option<String> {
        let warning = self.store.warning()?;
        drop(self.store.sync_in_background());
        Some(warning)
    }

    /// Puts the file right if somebody has changed it. From the first plugin, request or call of
    /// this on, the manager does so by itself within a moment. So call it at the start, and
    /// [`checkpoint`](Self::checkpoint) at the end.
    ///
    /// Dropping the future does not stop a write.
    ///
    /// # Errors
    ///
    /// [`Error::UnusableFile`], [`Error::Write`] or [`Error::Stopping`].
    pub async fn sync(&self) -> Result<(), Error> {
        self.keeper.start();
        self.store.sync().await
    }

    /// Like [`sync`](Self::sync), and then copies the allocations beside the file. Call it
    /// before the program exits.
    ///
    /// The next manager merges that copy with the allocation file. So no allocation is lost if the
    /// file is deleted, or replaced by an older backup, while no program runs. The copy is removed
    /// at the next change.
    ///
    /// Dropping the future does not stop a write.
    ///
    /// # Errors
    ///
    /// Those of [`sync`](Self::sync).
    pub async fn checkpoint(&self) -> Result<(), Error> {
        self.store.checkpoint().await
    }

    /// Follows the inventory.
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

    /// Gives `count` devices of a resource to `owner`, a name of your choice.
    ///
    /// The allocation is on disk when this returns, and asking again gives the same answer without
    /// a call to the plugin. Dropping the future does not stop the work: ask again to learn its
    /// result, or release the owner.
    ///
    /// # Errors
    ///
    /// Any [`Error`] but [`Error::Call`]. A failed call to the plugin is [`Error::Plugin`], which
    /// has only text. To tell a time-out from a refusal, use
    /// [`allocate_with`](Self::allocate_with).
    pub async fn allocate(
        &self,
        resource: &str,
        owner: &str,
        count: usize,
    ) -> Result<Allocation, Error> {
        match self
            .allocate_with(Request::new(resource, owner, count))
            .await
        {
            Err(Error::Call { resource, source }) => {
                let reason = format!("the plugin of {resource}: {}", with_causes(&source));
                Err(Error::Plugin(reason))
            }
            result => result,
        }
    }

    /// Like [`allocate`](Self::allocate), also when its future is dropped, with a say in which
    /// devices are chosen. An owner that asks again keeps those that it has.
    ///
    /// # Errors
    ///
    /// Any [`Error`] but [`Error::Plugin`]. A failed call is [`Error::Call`], which keeps its
    /// [`CallError`](crate::CallError). A plugin that is known to be absent is not called, and
    /// gives [`Error::Awaited`] or [`Error::Offline`].
    pub async fn allocate_with(&self, request: Request) -> Result<Allocation, Error> {
        request.check()?;
        self.keeper.start();
        let allocator = self.allocator.clone();
        run_to_completion(async move { allocator.allocate(&request).await }).await
    }

    /// Calls `PreStartContainer` for an owner's devices, on each plugin that requires it. The
    /// kubelet does so before each start of a container, and does not start it after a failure.
    ///
    /// Dropping the future cancels the call.
    ///
    /// # Errors
    ///
    /// [`Error::PreStart`], or [`Error::Awaited`] or [`Error::Offline`] for a plugin that is not
    /// there to say whether it requires the call. The owner keeps its devices.
    pub async fn pre_start(&self, owner: &str) -> Result<(), Error> {
        let inventory = &self.store.inventory;
        let allocations = inventory.lock().holdings.of_owner(owner);
        for allocation in allocations {
            let resource = allocation.resource().to_owned();
            let (_, endpoint) = inventory.lock().ready(&resource, Instant::now())?;
            if let Err(source) = endpoint.pre_start(allocation.device_ids()).await {
                return Err(Error::PreStart { resource, source });
            }
        }
        Ok(())
    }

    /// Frees all that an owner has, and returns it. The protocol has no call for this, so no plugin
    /// is told. This needs no free disk space, since room for the write is reserved beforehand.
    ///
    /// Dropping the future does not stop the work.
    ///
    /// # Errors
    ///
    /// [`Error::UnusableFile`], [`Error::Write`] or [`Error::Stopping`]. An owner that has nothing
    /// is no error.
    pub async fn release(&self, owner: &str) -> Result<Vec<Allocation>, Error> {
        let owner = owner.to_owned();
        self.keeper.start();
        let allocator = self.allocator.clone();
        run_to_completion(async move { allocator.release(&owner).await }).await
    }
}

/// Runs `work` as a task. If it could be dropped half way, devices would stay reserved for ever, or
/// the file would get ahead of the inventory.
async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work).await.unwrap_or(Err(Error::Stopping))
}
