//! What a program can ask about volumes, and how it gets one mounted.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::error::Error;
#[cfg(doc)]
use super::error::ErrorKind;
use super::locking::NameGuard;
use super::request::{Definition, MountRequest, Source};
use super::shared::Shared;
use super::status::{MountStatus, Status};
use super::table::Entry;
use super::{add, monitor, mounting, operations, record_watch, retries, teardown};
use crate::csi;
use crate::registry::Registry;
use crate::runtime::lock;

/// Keeps the volumes of a node, and their mounts. Clones share everything.
///
/// Requests for one volume run one at a time, and volumes never wait for each other. Every request
/// may be repeated. Dropping its future cancels a request that still waits for an earlier one. Work
/// that has begun goes on.
///
/// ```no_run
/// use nodeplug::volume::{self, Definition, MountRequest};
/// use nodeplug::{Host, csi};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let drivers = csi::Drivers::new();
/// let host = Host::builder("/var/lib/agent/plugins_registry")
///     .handler(csi::PLUGIN_TYPE, drivers.clone())
///     .build()?;
/// let volumes = volume::Manager::open("/var/lib/agent", drivers, host.registry());
/// tokio::spawn(host.run(std::future::pending()));
/// tokio::spawn(volumes.clone().run(std::future::pending()));
///
/// let disk = csi::NewVolume::new().size(1 << 30);
/// volumes.add("data", Definition::create("disk.example.com", disk)).await?;
/// let mount = volumes.mount("data", MountRequest::new("job-1")).await?;
/// println!("it is at {}", mount.path().display());
/// volumes.unmount("data", "job-1").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Manager {
    pub(super) shared: Arc<Shared>,
}

impl Manager {
    /// A manager that keeps its records and its mounts under `root`, which no other may use. This
    /// reads the records, and so blocks on the disk.
    ///
    /// `drivers` is the CSI handler of the host that has this `registry`. A record that is damaged
    /// or of a newer format is left as it is, and [`warnings`](Self::warnings) says what to do.
    pub fn open(root: impl AsRef<Path>, drivers: csi::Drivers, registry: Registry) -> Self {
        let shared = Shared::open(root.as_ref(), drivers, registry);
        Self {
            shared: Arc::new(shared),
        }
    }

    /// Finishes what a crash or an absent driver has left, checks every mount each 30 s, and
    /// writes a record again that somebody has deleted, until `shutdown` completes. Without this, only requests do any work.
    ///
    /// Stopping unmounts nothing, and steps that are under way go on. Dropping the future stops it
    /// in the same way.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        tokio::select! {
            _ = retries::run(&self.shared) => {}
            _ = record_watch::run(&self.shared) => {}
            _ = monitor::run(&self.shared) => {}
            () = shutdown => {}
        }
    }

    /// Every volume, ordered by name.
    pub fn list(&self) -> Vec<Status> {
        let table = lock(&self.shared.table);
        table.entries().map(Entry::status).collect()
    }

    /// Like [`list`](Self::list), after a check of each mount. One that has died, or that somebody
    /// has unmounted or replaced, shows as [lost](super::State::Lost). Dropping the future has no
    /// effect.
    pub async fn inspect(&self) -> Vec<Status> {
        monitor::check_all(&self.shared).await;
        self.list()
    }

    /// The volume of this name.
    pub fn get(&self, name: &str) -> Option<Status> {
        lock(&self.shared.table).get(name).map(Entry::status)
    }

    /// The records that cannot be used, and what to do about each. They are safe to print.
    pub fn warnings(&self) -> Vec<String> {
        let table = lock(&self.shared.table);
        let warnings = table.unlisted.iter().chain(table.unusable.values());
        warnings.cloned().collect()
    }

    /// The names whose records are damaged or of a newer format, each with what to do about it.
    /// Those volumes exist, but cannot be used.
    pub fn unreadable(&self) -> BTreeMap<String, String> {
        lock(&self.shared.table).unusable.clone()
    }

    /// Why the directory of records cannot be listed, if so. Any volume may then be missing from
    /// [`list`](Self::list).
    pub fn listing_error(&self) -> Option<String> {
        lock(&self.shared.table).unlisted.clone()
    }

    /// Creates or imports a volume under `name`, which has letters, digits and `_.-`.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if a volume with other settings has the name, or another
    /// has the handle. The driver has to be registered.
    pub async fn add(&self, name: &str, definition: Definition) -> Result<Status, Error> {
        let verb = match definition.source {
            Source::New(_) => "create",
            Source::Existing(_) => "import",
        };
        self.request(verb, name, |locked| add::add(locked, definition))
            .await
    }

    /// Attaches and stages a volume unless that is done, and publishes it for an owner.
    ///
    /// An owner whose mount is in place gets it without a call to the driver. One whose mount has
    /// gone or died gets it repaired, from the staging directory up if need be.
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`]. After [`Uncertain`](ErrorKind::Uncertain) the manager goes on, so mount
    /// again or unmount. After any other, what was done for a new owner is undone.
    pub async fn mount(&self, name: &str, request: MountRequest) -> Result<MountStatus, Error> {
        // The work sees from this whether the future has been dropped.
        let (caller, _waiting) = oneshot::channel::<()>();
        self.request("mount", name, async move |locked| {
            mounting::mount(locked.into_volume()?, request, || !caller.is_closed()).await
        })
        .await
    }

    /// Unpublishes a volume for an owner. After the last, it also unstages and detaches it. This
    /// needs no free disk space and no working mount.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict), with nothing changed, if a container or a bind mount still
    /// uses the volume, or if the target has somebody else's mount. After a failure of the driver,
    /// the manager goes on until the volume is unmounted. An owner that has no mount is no error.
    pub async fn unmount(&self, name: &str, owner: &str) -> Result<(), Error> {
        self.unmount_with(name, owner, false).await
    }

    /// Like [`unmount`](Self::unmount), whoever uses the volume and whatever is mounted at the
    /// target. A detach that the driver refuses counts as done, and so does a refused unpublish or
    /// unstage that has left nothing mounted.
    ///
    /// # Errors
    ///
    /// Any other failure of the driver.
    pub async fn force_unmount(&self, name: &str, owner: &str) -> Result<(), Error> {
        self.unmount_with(name, owner, true).await
    }

    async fn unmount_with(&self, name: &str, owner: &str, is_forced: bool) -> Result<(), Error> {
        let owner = owner.to_owned();
        self.request("unmount", name, async move |locked| {
            let mut guard = locked.into_volume()?;
            guard.is_forced = is_forced;
            teardown::unmount(&mut guard, &owner).await
        })
        .await
    }

    /// Like [`unmount`](Self::unmount), if this was the last [`User`](super::User) of the mount.
    /// It fails only if the user has not been counted out.
    #[doc(hidden)]
    pub async fn unmount_for_user(&self, name: &str, owner: &str, user: &str) -> Result<(), Error> {
        let (owner, user) = (owner.to_owned(), user.to_owned());
        self.request("unmount", name, async move |locked| {
            teardown::unmount_for_user(&mut locked.into_volume()?, &owner, &user).await;
            Ok(())
        })
        .await
    }

    /// Grows a volume to at least `size` bytes. If it is not mounted, the driver's part on the node
    /// follows the next mount.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if it is larger already, or a failure of the driver.
    pub async fn expand(&self, name: &str, size: u64) -> Result<Status, Error> {
        self.request("expand", name, async move |locked| {
            operations::expand(locked.into_volume()?, size).await
        })
        .await
    }

    /// Asks the driver how full a volume is. This waits for no other request, and dropping the
    /// future cancels it.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if it is not mounted, or a failure of the driver.
    pub async fn stats(&self, name: &str) -> Result<csi::Stats, Error> {
        let result = operations::stats(&self.shared, name).await;
        result.map_err(|error| error.of_request("measure", name))
    }

    /// Deletes a volume with its data, or forgets one that was imported. This needs no free disk
    /// space.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) while it is mounted here or the driver reports it on
    /// another node, or a failure of the driver.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.remove_with(name, false, None).await
    }

    /// Like [`remove`](Self::remove), even if the driver reports the volume on another node. If the
    /// driver keeps failing to create the volume, its record is dropped. A volume that is mounted
    /// for an owner is still refused.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) while it is mounted, or a failure of the driver.
    pub async fn force_remove(&self, name: &str) -> Result<(), Error> {
        self.remove_with(name, true, None).await
    }

    /// Like [`remove`](Self::remove), only for a volume that has this
    /// [`creator`](Definition::creator).
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if it has another creator or none, or as for `remove`.
    pub async fn remove_if_created_by(&self, name: &str, creator: &str) -> Result<(), Error> {
        self.remove_with(name, false, Some(creator.to_owned()))
            .await
    }

    async fn remove_with(
        &self,
        name: &str,
        is_forced: bool,
        creator: Option<String>,
    ) -> Result<(), Error> {
        self.request("remove", name, async move |locked| {
            let mut guard = locked.into_volume()?;
            if let Some(creator) = creator {
                teardown::check_creator(guard.volume(), &creator)?;
            }
            guard.is_forced = is_forced;
            teardown::remove(&mut guard).await
        })
        .await
    }

    /// Waits for the name's lock in the caller's future, and then does the work in a task.
    async fn request<T, F>(
        &self,
        verb: &str,
        name: &str,
        work: impl FnOnce(NameGuard) -> F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let result = match NameGuard::lock(&self.shared, name).await {
            Ok(locked) => operations::run_to_completion(work(locked)).await,
            Err(error) => Err(error),
        };
        result.map_err(|error| error.of_request(verb, name))
    }
}
