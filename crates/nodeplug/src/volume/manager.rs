//! [`Manager`], the public API for querying, mounting and removing volumes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_util::run_to_completion;
use tokio::sync::oneshot;

use super::description::Description;
use super::error::Error;
#[cfg(doc)]
use super::error::ErrorKind;
use super::health::{Health, MountChecker};
use super::locking::NameGuard;
use super::machine::{Goal, MountKind, Phase};
use super::node_expansion::{self, NodeExpansion};
use super::node_request::{NodeMount, NodeMountRequest};
use super::options::ReclaimPolicy;
use super::request::{DataAction, Definition, MountRequest, Removal, RemoveRequest, Source};
use super::secrets::SecretStore;
use super::shared::Shared;
use super::status::{MountStatus, Status};
use super::table::Entry;
use super::{add, monitor, mounting, operations, record_watch, retries, snapshots, teardown};
use crate::csi;
use crate::registry::Registry;
use crate::runtime::lock;

/// Manages the volumes of a node and their mounts. Clones share all state.
///
/// Requests for one volume run one at a time, and requests for different volumes never wait for
/// each other. Every request is safe to repeat. Dropping a request's future cancels the request if
/// it is still queued behind another request. Work that has already started continues.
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
/// println!("mounted at {}", mount.path().display());
/// volumes.unmount("data", "job-1").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Manager {
    pub(super) shared: Arc<Shared>,
}

impl Manager {
    /// Opens a manager that stores its records and mounts under `root`. No other manager may use
    /// the same directory. This reads the records, so it blocks on the disk.
    ///
    /// `drivers` must be the CSI handler of the host that `registry` belongs to. A record that is
    /// damaged or has a newer format is left untouched, and [`warnings`](Self::warnings) says how
    /// to fix it.
    pub fn open(root: impl AsRef<Path>, drivers: csi::Drivers, registry: Registry) -> Self {
        let shared = Shared::open(root.as_ref(), drivers, registry);
        Self {
            shared: Arc::new(shared),
        }
    }

    /// Sets where the Secrets that [volumes name](Definition::secret) are read from. Call this
    /// before [`run`](Self::run). Only the first call has an effect.
    pub fn set_secret_store(&self, store: impl SecretStore) {
        let _ = self.shared.secret_store.set(Box::new(store));
    }

    /// Runs the background work until `shutdown` completes. It finishes operations that a crash or
    /// an absent driver has interrupted, checks every mount every 30 s, and rewrites records that
    /// somebody has deleted. If this future is not running, the manager does work only while it
    /// handles a request.
    ///
    /// Stopping unmounts nothing, and steps that are in progress continue. Dropping the future has
    /// the same effect as `shutdown`.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        tokio::select! {
            _ = retries::run(&self.shared) => {}
            _ = record_watch::run(&self.shared) => {}
            _ = monitor::run(&self.shared) => {}
            _ = snapshots::run(&self.shared) => {}
            () = shutdown => {}
        }
    }

    /// Returns every volume, ordered by name.
    pub fn list(&self) -> Vec<Status> {
        let table = lock(&self.shared.table);
        table.entries().map(Entry::status).collect()
    }

    /// Like [`list`](Self::list), but checks each mount first. A mount is reported as
    /// [lost](super::State::Lost) if somebody has unmounted or replaced it, or if it is *dead*: its
    /// disk, FUSE server or export is permanently unavailable. This method is cancel safe.
    pub async fn inspect(&self) -> Vec<Status> {
        monitor::check_all(&self.shared).await;
        self.list()
    }

    /// Like [`inspect`](Self::inspect), for one volume.
    pub async fn inspect_one(&self, name: &str) -> Option<Status> {
        monitor::check_volume(&self.shared, &MountChecker::default(), name.to_owned()).await;
        self.get(name)
    }

    /// Returns the volume with this name.
    pub fn get(&self, name: &str) -> Option<Status> {
        lock(&self.shared.table).get(name).map(Entry::status)
    }

    /// Returns the settings of the volume with this name, with its secrets redacted.
    pub fn describe(&self, name: &str) -> Option<Description> {
        Some(Description::new(
            &lock(&self.shared.table).get(name)?.volume,
        ))
    }

    /// Returns the volumes that a driver has and that this host has no record of. Dropping the
    /// future cancels the calls.
    ///
    /// # Errors
    ///
    /// Returns [`Refused`](ErrorKind::Refused) if the driver cannot list its volumes, or the
    /// driver's error.
    pub async fn list_unknown(&self, driver: &str) -> Result<Vec<csi::Volume>, Error> {
        operations::list_unknown(&self.shared, driver).await
    }

    /// Returns a message for each record that cannot be used. Each message says how to fix the
    /// record, and is safe to print.
    pub fn warnings(&self) -> Vec<String> {
        [
            self.shared.records.warnings(),
            self.shared.snapshots.warnings(),
        ]
        .concat()
    }

    /// Returns the names of the volumes whose records are damaged or have a newer format, each with
    /// a message that says how to fix the record. These volumes exist, but cannot be used.
    pub fn unreadable_records(&self) -> BTreeMap<String, String> {
        self.shared.records.load_errors()
    }

    /// Returns the error if the directory of records cannot be listed. In that case any volume may
    /// be missing from [`list`](Self::list).
    pub fn listing_error(&self) -> Option<String> {
        self.shared.records.listing_error()
    }

    /// Creates or imports a volume under `name`, which consists of letters, digits and `_.-`.
    ///
    /// If a volume of this name is [retained](super::State::Retained), it is brought back into use
    /// with its data. It is expanded if the definition is larger, and takes the definition's mount
    /// flags, access mode, ownership and secrets.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the name belongs to a volume with different
    /// settings, or if another volume has the same handle. Also fails if the driver is not
    /// registered.
    pub async fn add(&self, name: &str, definition: Definition) -> Result<Status, Error> {
        let verb = match definition.source {
            Source::New(_) => "create",
            Source::Existing(_) => "import",
        };
        self.run_request(verb, name, |name_guard| add::add(name_guard, definition))
            .await
    }

    /// Attaches and stages a volume if necessary, and publishes it for an owner.
    ///
    /// If the owner already has a working mount, it is returned without a call to the driver. If
    /// the owner's mount is missing or dead, it is repaired, and the volume is staged again if
    /// necessary.
    ///
    /// # Errors
    ///
    /// Can return any [`ErrorKind`]. After [`Uncertain`](ErrorKind::Uncertain) the manager keeps
    /// retrying, so call `mount` again to wait for the result, or unmount the volume to cancel.
    /// After any other kind, the steps that were performed for a new owner are undone.
    pub async fn mount(&self, name: &str, request: MountRequest) -> Result<MountStatus, Error> {
        // The task uses this channel to detect that the caller has dropped the future.
        let (caller, _waiting) = oneshot::channel::<()>();
        self.run_request("mount", name, async move |name_guard| {
            mounting::mount(name_guard.into_volume()?, request, || !caller.is_closed()).await
        })
        .await
    }

    /// Stages and publishes a *node-only* volume: one that somebody else, such as a cluster,
    /// creates and attaches. Only the driver's node service is called.
    ///
    /// There is no need to [`add`](Self::add) the volume. The manager records it under `name` from
    /// its first mount until its last [`unmount`](Self::unmount). An unmount needs no secrets, and
    /// also works after a restart. Use the same name for all owners, so that the volume is staged
    /// once.
    ///
    /// A mount that is missing or dead is repaired. For a working mount, only `NodePublishVolume`
    /// is repeated, with the request's secrets, and the volume stays mounted if that call fails.
    ///
    /// ```no_run
    /// use nodeplug::csi;
    /// use nodeplug::volume::{self, NodeMountRequest};
    ///
    /// # async fn example(volumes: volume::Manager) -> Result<(), volume::Error> {
    /// let disk = csi::Volume::new("vol-0123", csi::Access::file_system());
    /// let request = NodeMountRequest::new("disk.example.com", disk, "job-1", "/srv/job-1/data")
    ///     .publish_context([("lun".into(), "7".into())].into())
    ///     .stage_secrets(csi::Secrets::from_iter([("password", "hunter2")]));
    /// let mount = volumes.mount_on_node("vol-0123", request).await?;
    /// println!("mounted at {}", mount.path().display());
    /// volumes.unmount("vol-0123", "job-1").await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Can return any [`ErrorKind`]. The manager does not keep the secrets, so it cannot retry a
    /// mount: after [`Uncertain`](ErrorKind::Uncertain), repeat the request or unmount the volume.
    /// After any other kind, the steps that were performed for a new owner are undone.
    pub async fn mount_on_node(
        &self,
        name: &str,
        request: NodeMountRequest,
    ) -> Result<NodeMount, Error> {
        self.run_request("mount", name, |name_guard| {
            mounting::mount_on_node(name_guard, request)
        })
        .await
    }

    /// Records that the caller has finished preparing the files of a node-only mount, for example
    /// by changing their group. See [`NodeMountRequest::needs_setup`].
    ///
    /// # Errors
    ///
    /// Returns an error if there is no such volume, or if its record cannot be written.
    pub async fn finish_setup(&self, name: &str, owner: &str) -> Result<(), Error> {
        let owner = owner.to_owned();
        self.run_request("finish the setup of", name, async move |name_guard| {
            let mut guard = name_guard.into_volume()?;
            guard.entry.volume.finish_setup(&owner);
            guard.drive(&Goal::Save).await
        })
        .await
    }

    /// Calls `NodeExpandVolume` on an owner's mount of a node-only volume. Choose a mount that is
    /// writable. `access` is the volume's access type, which the manager does not keep.
    ///
    /// # Errors
    ///
    /// Returns an error if the driver was not called, because it is absent or the volume has no
    /// working mount. The driver's own error is in the [`NodeExpansion`].
    pub async fn expand_on_node(
        &self,
        name: &str,
        owner: &str,
        access: csi::Access,
        size: u64,
        secrets: csi::Secrets,
    ) -> Result<NodeExpansion, Error> {
        let owner = owner.to_owned();
        self.run_request("expand", name, async move |name_guard| {
            node_expansion::expand(&name_guard.into_volume()?, &owner, access, size, &secrets).await
        })
        .await
    }

    /// Returns what is recorded about an owner's mount of a node-only volume. The mount may be
    /// unfinished or lost. Use [`is_mounted`](Self::is_mounted) to check that it exists.
    pub fn node_mount(&self, name: &str, owner: &str) -> Option<NodeMount> {
        NodeMount::from_volume(&lock(&self.shared.table).get(name)?.volume, owner)
    }

    /// Returns a volume's default staging directory, which is the one that a kubelet with the same
    /// root uses. [`NodeMountRequest::staging`] overrides it. `driver` must be a valid driver name.
    pub fn staging_path(&self, driver: &str, handle: &str) -> PathBuf {
        self.shared.layout.staging_dir(driver, handle)
    }

    /// Returns whether an owner's mount exists in the kernel and needs no repair. This neither
    /// calls the driver nor waits for other requests. This method is cancel safe.
    pub async fn is_mounted(&self, name: &str, owner: &str) -> bool {
        let mount = lock(&self.shared.table)
            .get(name)
            .and_then(|entry| entry.volume.mounts.get(owner).cloned());
        match mount {
            Some(mount)
                if mount.phase == Phase::Published && mount.kind == MountKind::MountPoint =>
            {
                let health = MountChecker::default().check(&mount).await;
                matches!(health, Ok(Health::Working | Health::Unresponsive))
            }
            _ => false,
        }
    }

    /// Unpublishes a volume for an owner. After the last owner, this also unstages and detaches the
    /// volume. It needs neither free disk space nor a working mount.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) and changes nothing if a container or a bind mount
    /// still uses the volume, or if something else is mounted at the target. If the driver fails,
    /// the manager keeps retrying until the volume is unmounted. It is not an error if the owner
    /// has no mount.
    pub async fn unmount(&self, name: &str, owner: &str) -> Result<(), Error> {
        self.unmount_inner(name, owner, false).await
    }

    /// Like [`unmount`](Self::unmount), but proceeds even if the volume is in use or something else
    /// is mounted at the target. A detach that the driver refuses counts as done. So does a refused
    /// unpublish or unstage, if nothing is left mounted.
    ///
    /// # Errors
    ///
    /// Returns an error for any other failure of the driver.
    pub async fn force_unmount(&self, name: &str, owner: &str) -> Result<(), Error> {
        self.unmount_inner(name, owner, true).await
    }

    async fn unmount_inner(&self, name: &str, owner: &str, is_forced: bool) -> Result<(), Error> {
        let owner = owner.to_owned();
        self.run_request("unmount", name, async move |name_guard| {
            let mut guard = name_guard.into_volume()?;
            guard.is_forced = is_forced;
            teardown::unmount(&mut guard, &owner).await
        })
        .await
    }

    /// Removes one [`User`](super::User) from a shared mount, and [unmounts](Self::unmount) the
    /// volume if that was the last user. If the driver fails, the manager keeps retrying.
    ///
    /// # Errors
    ///
    /// Returns an error only if the user was not removed, for example because there is no such
    /// volume.
    pub async fn unmount_for_user(&self, name: &str, owner: &str, user: &str) -> Result<(), Error> {
        let (owner, user) = (owner.to_owned(), user.to_owned());
        self.run_request("unmount", name, async move |name_guard| {
            teardown::unmount_for_user(&mut name_guard.into_volume()?, &owner, &user).await;
            Ok(())
        })
        .await
    }

    /// Expands a volume to at least `size` bytes. If the volume is not mounted, `NodeExpandVolume`
    /// is called after the next mount.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the volume is already larger. Returns the
    /// driver's error if a call fails.
    pub async fn expand(&self, name: &str, size: u64) -> Result<Status, Error> {
        self.run_request("expand", name, async move |name_guard| {
            operations::expand(&mut name_guard.into_volume()?, size).await
        })
        .await
    }

    /// Returns a volume's usage, as reported by the driver. This does not wait for other requests,
    /// and dropping the future cancels it.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the volume is not mounted. Returns the driver's
    /// error if the call fails.
    pub async fn stats(&self, name: &str) -> Result<csi::Stats, Error> {
        let result = operations::stats(&self.shared, name, None).await;
        result.map_err(|error| error.with_request_prefix("measure", name))
    }

    /// Like [`stats`](Self::stats), but measures the mount of one owner.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`stats`](Self::stats).
    pub async fn stats_of(&self, name: &str, owner: &str) -> Result<csi::Stats, Error> {
        let result = operations::stats(&self.shared, name, Some(owner)).await;
        result.map_err(|error| error.with_request_prefix("measure", name))
    }

    /// Checks that an owner's mount is usable. Unlike [`is_mounted`](Self::is_mounted), this accepts
    /// the result of a driver that publishes without a mount, and explains a problem.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the mount is missing or dead.
    pub async fn check_mount(&self, name: &str, owner: &str) -> Result<(), Error> {
        let volume = lock(&self.shared.table).get_cloned(name)?.volume;
        operations::check_mounted(&volume, owner).await
    }

    /// Changes what the removal of a volume does to its data.
    ///
    /// # Errors
    ///
    /// Returns an error if there is no such volume, or if its record cannot be written.
    pub async fn set_reclaim_policy(
        &self,
        name: &str,
        policy: ReclaimPolicy,
    ) -> Result<Status, Error> {
        self.run_request("update", name, async move |name_guard| {
            operations::set_reclaim_policy(&mut name_guard.into_volume()?, policy).await
        })
        .await
    }

    /// Deletes a volume and its data, unless its reclaim policy is `Retain`. For an imported volume,
    /// only the record is deleted. This needs no free disk space.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the volume is mounted on this node or the
    /// driver reports it on another node. Returns the driver's error if a call fails.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.remove_with(name, RemoveRequest::new()).await.map(drop)
    }

    /// Like [`remove`](Self::remove), but proceeds even if the driver reports the volume on another
    /// node. A volume that is mounted for an owner is still not removed.
    ///
    /// If the volume's creation never succeeded, the manager repeats `CreateVolume` to get the
    /// handle that `DeleteVolume` needs. If that fails again, only the volume's record is deleted.
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the volume is mounted. Returns the driver's
    /// error if a call fails.
    pub async fn force_remove(&self, name: &str) -> Result<(), Error> {
        self.remove_with(name, RemoveRequest::new().force(true))
            .await
            .map(drop)
    }

    /// Like [`remove`](Self::remove), but only if the volume has this
    /// [`creator`](Definition::creator).
    ///
    /// # Errors
    ///
    /// Returns [`Conflict`](ErrorKind::Conflict) if the volume has a different creator or none, and
    /// otherwise the same errors as `remove`.
    pub async fn remove_if_created_by(&self, name: &str, creator: &str) -> Result<(), Error> {
        let request = RemoveRequest::new().if_created_by(creator);
        self.remove_with(name, request).await.map(drop)
    }

    /// Like [`remove`](Self::remove), with options. Returns what has happened to the data.
    ///
    /// # Errors
    ///
    /// Returns the same errors as `remove`.
    pub async fn remove_with(&self, name: &str, request: RemoveRequest) -> Result<Removal, Error> {
        let verb = if request.data == DataAction::Keep {
            "forget"
        } else {
            "remove"
        };
        self.run_request(verb, name, async move |name_guard| {
            teardown::remove(&mut name_guard.into_volume()?, request).await
        })
        .await
    }

    /// Locks the volume name, and then runs `work` in a separate task. Dropping the future cancels
    /// the wait for the lock, but does not cancel `work`.
    async fn run_request<T, F>(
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
            Ok(name_guard) => run_to_completion(work(name_guard))
                .await
                .unwrap_or_else(operations::interrupted_error),
            Err(error) => Err(error),
        };
        result.map_err(|error| error.with_request_prefix(verb, name))
    }
}
