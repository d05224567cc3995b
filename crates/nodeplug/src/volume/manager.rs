//! What a program can ask about volumes, and how it gets one mounted.

use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use super::error::Error;
#[cfg(doc)]
use super::error::ErrorKind;
use super::locking::VolumeGuard;
use super::request::{Definition, MountRequest};
use super::shared::Shared;
use super::status::{MountStatus, Status};
use super::table::Entry;
use super::{operations, record_watch, retries, teardown};
use crate::csi;
use crate::registry::Registry;
use crate::runtime::lock;

/// A look may take a thread for a moment.
const LOOKS_AT_ONCE: usize = 4;

/// Keeps the volumes of a node, and their mounts. Clones share everything.
///
/// Requests for one volume take turns, and volumes never wait for each other. Every request may be
/// repeated, and dropping its future does not stop its work.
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

    /// Finishes what a crash or an absent driver has left, and writes a record again that somebody
    /// has deleted, until `shutdown` completes. Without this, only requests do any work.
    ///
    /// Stopping unmounts nothing, and steps that are under way go on. Dropping the future stops it
    /// in the same way.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        tokio::select! {
            _ = retries::run(&self.shared) => {}
            _ = record_watch::run(&self.shared) => {}
            () = shutdown => {}
        }
    }

    /// Every volume, ordered by name.
    pub fn list(&self) -> Vec<Status> {
        let table = lock(&self.shared.table);
        table.entries().map(Entry::status).collect()
    }

    /// Like [`list`](Self::list), after a look at each target. A mount that somebody has unmounted
    /// shows as [lost](super::State::Lost). Dropping the future has no effect.
    pub async fn inspect(&self) -> Vec<Status> {
        let entries = Vec::from_iter(lock(&self.shared.table).entries().cloned());
        let inspect = async |mut entry: Entry| {
            for (owner, mount) in entry.volume.mounts.clone() {
                if operations::has_vanished(&mount).await {
                    entry.volume.on_mount_gone(&owner);
                }
            }
            entry.status()
        };
        let statuses = stream::iter(entries).map(inspect);
        statuses.buffered(LOOKS_AT_ONCE).collect().await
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

    /// Creates or imports a volume under `name`, which has letters, digits and `_.-`.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if a volume with other settings has the name, or another
    /// has the handle. The driver has to be registered.
    pub async fn add(&self, name: &str, definition: Definition) -> Result<Status, Error> {
        self.request("add", name, async |shared, name| {
            super::add::add(&shared, &name, definition).await
        })
        .await
    }

    /// Attaches and stages a volume unless that is done, and publishes it for an owner.
    ///
    /// An owner whose mount is in place gets it without a call to the driver. One whose mount has
    /// gone, as with a reboot, gets it repaired.
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`]. After [`Uncertain`](ErrorKind::Uncertain) the manager goes on, so mount
    /// again or unmount. After any other, what was done for a new owner is undone.
    pub async fn mount(&self, name: &str, request: MountRequest) -> Result<MountStatus, Error> {
        // The work sees from this whether the future has been dropped.
        let (caller, _waiting) = oneshot::channel::<()>();
        self.request("mount", name, async move |shared, name| {
            operations::mount(&shared, &name, request, || !caller.is_closed()).await
        })
        .await
    }

    /// Unpublishes a volume for an owner. After the last, it also unstages and detaches it.
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`]. Unless it is [`Disk`](ErrorKind::Disk), the manager goes on until the
    /// volume is unmounted. An owner that has no mount is no error.
    pub async fn unmount(&self, name: &str, owner: &str) -> Result<(), Error> {
        let owner = owner.to_owned();
        self.request("unmount", name, async move |shared, name| {
            teardown::unmount(&mut VolumeGuard::lock(&shared, &name).await?, &owner).await
        })
        .await
    }

    /// Like [`unmount`](Self::unmount), if this was the last [`User`](super::User) of the mount.
    /// It fails only if the user has not been counted out.
    #[doc(hidden)]
    pub async fn unmount_for_user(&self, name: &str, owner: &str, user: &str) -> Result<(), Error> {
        let (owner, user) = (owner.to_owned(), user.to_owned());
        self.request("unmount", name, async move |shared, name| {
            teardown::unmount_for_user(
                &mut VolumeGuard::lock(&shared, &name).await?,
                &owner,
                &user,
            )
            .await;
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
        self.request("expand", name, async move |shared, name| {
            operations::expand(&shared, &name, size).await
        })
        .await
    }

    /// Asks the driver how full a volume is.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if it is not mounted, or a failure of the driver.
    pub async fn stats(&self, name: &str) -> Result<csi::Stats, Error> {
        self.request("measure", name, async |shared, name| {
            operations::stats(&shared, &name).await
        })
        .await
    }

    /// Deletes a volume with its data, or forgets one that was imported.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) while it is mounted, or a failure of the driver.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.request("remove", name, async |shared, name| {
            teardown::remove(&mut VolumeGuard::lock(&shared, &name).await?).await
        })
        .await
    }

    async fn request<T, F>(
        &self,
        verb: &str,
        name: &str,
        work: impl FnOnce(Arc<Shared>, String) -> F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let result =
            operations::run_to_completion(work(self.shared.clone(), name.to_owned())).await;
        result.map_err(|error| error.of_request(verb, name))
    }
}
