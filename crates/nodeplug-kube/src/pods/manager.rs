//! The public API for setting up and releasing pods.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use nodeplug::device;
use nodeplug_util::run_to_completion;

use super::claims::{self, PreparedClaims};
use super::cluster::Cluster;
use super::devices::{self, Allocations};
use super::error::Error;
use super::pending::{PendingRequest, Purpose};
use super::pod::{Pod, check_uid};
use super::shared::{LockKey, Parts, Settings, Shared};
use super::volumes::{self, Volumes};

/// Sets up and releases the volumes and devices of a node's pods. Clones share the same state.
///
/// Every request is idempotent, even across a crash. Requests for one pod's volumes run one at a
/// time, and so do requests for its devices. Dropping a request's future cancels the request if it
/// is still queued, but does not stop a request that has started. Pods wait for each other only if
/// they share a volume or a ResourceClaim, or when they reach the API request rate limit.
///
/// ```no_run
/// use nodeplug_kube::pods::{Error, Pod, Pods};
///
/// async fn start(pods: &Pods, pod: &Pod) -> Result<(), Error> {
///     let volumes = pods.mount_volumes(pod).await?.complete()?;
///     let devices = pods.allocate_devices(pod).await?;
///     let claims = pods.prepare_claims(pod).await?;
///
///     pods.pre_start(pod, "main").await?;
///     println!("{:?}", (volumes.mounted(), devices.of("main"), claims.of("main")));
///     Ok(())
/// }
///
/// async fn release(pods: &Pods, uid: &str) -> Result<(), Error> {
///     pods.release_devices(uid).await?;
///     pods.unmount_volumes(uid).await
/// }
/// ```
#[derive(Clone)]
pub struct Pods {
    pub(super) shared: Arc<Shared>,
}

impl Pods {
    /// Loads the pod records. This does blocking I/O.
    pub(crate) fn open(parts: Parts, settings: Settings, cluster: Option<Cluster>) -> Self {
        volumes::remove_stale_directories(&settings.root);
        let shared = Arc::new(Shared::open(parts, settings, cluster));
        Self { shared }
    }

    pub(crate) async fn run_background_tasks(self) -> Infallible {
        volumes::run_background_tasks(&self.shared).await
    }

    /// Mounts all of the pod's CSI and Flexvolume volumes concurrently.
    ///
    /// A volume that is already mounted causes no API request and no driver call. A volume whose
    /// mount has disappeared, for example after a reboot, is mounted again. If a volume requires
    /// attachment, this waits until the volume is attached, for up to 2 minutes by default.
    ///
    /// # Errors
    ///
    /// Returns an error only if no volume could be attempted, for example because the pod has
    /// terminated. Otherwise each volume has its own result in [`Volumes`].
    pub async fn mount_volumes(&self, pod: &Pod) -> Result<Volumes, Error> {
        let request = self.register_request(Purpose::Volumes, pod);
        self.run_mount_request(pod, request).await
    }

    /// Unmounts all of a pod's volumes, and cancels the pod's pending mounts. This works without
    /// the Pod object, the API server or free disk space.
    ///
    /// # Errors
    ///
    /// The error names each volume that could not be unmounted. The node keeps retrying those
    /// volumes in the background, even after a restart. It is not an error if the pod has no
    /// volumes.
    pub async fn unmount_volumes(&self, uid: &str) -> Result<(), Error> {
        check_uid(uid)?;
        let (shared, uid) = (self.shared.clone(), uid.to_owned());
        shared.pending.cancel(Purpose::Volumes, &uid);
        let lock_key = LockKey::VolumesOfPod(uid.clone());
        let unmounting = async move { volumes::unmount(&shared, &uid).await };
        self.run_locked(lock_key, unmounting).await
    }

    /// Allocates the device plugin resources that each container requests in its limits. As with
    /// the kubelet, later containers reuse the devices of init containers.
    ///
    /// # Errors
    ///
    /// The error names the container and the resource. On error, every container that had no
    /// devices before this call is left with none. If no plugin offers a requested resource, the
    /// result is a retryable error, unless the resource is one of the
    /// [`agent_resources`](crate::NodeBuilder::agent_resources).
    pub async fn allocate_devices(&self, pod: &Pod) -> Result<Allocations, Error> {
        self.allocate_devices_with(pod, |_, request| request).await
    }

    /// Like [`allocate_devices`](Self::allocate_devices), but first passes each container's name
    /// and request to `adjust`, which can prefer NUMA nodes or restrict the candidate devices.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`allocate_devices`](Self::allocate_devices).
    pub async fn allocate_devices_with(
        &self,
        pod: &Pod,
        adjust: impl FnMut(&str, device::Request) -> device::Request,
    ) -> Result<Allocations, Error> {
        let requests = devices::build_requests(pod, adjust)?;
        let shared = self.shared.clone();
        let lock_key = LockKey::DevicesOfPod(pod.uid().into());
        let allocating = async move { devices::allocate(&shared, requests).await };
        self.run_locked(lock_key, allocating).await
    }

    /// Calls `PreStartContainer` on the device plugins that require it. Call this before each start
    /// of the container. Dropping the future cancels the call.
    ///
    /// # Errors
    ///
    /// Returns an error if a plugin fails the call or is unavailable. Do not start the container in
    /// that case.
    pub async fn pre_start(&self, pod: &Pod, container: &str) -> Result<(), Error> {
        devices::pre_start(&self.shared, pod, container).await
    }

    /// Prepares the pod's ResourceClaims, with one call to each DRA driver.
    ///
    /// # Errors
    ///
    /// The error names each claim that is missing, not allocated or not reserved for the pod, and
    /// each claim that its driver could not prepare. Claims that were prepared stay prepared until
    /// [`release_devices`](Self::release_devices) is called.
    pub async fn prepare_claims(&self, pod: &Pod) -> Result<PreparedClaims, Error> {
        let (shared, pod) = (self.shared.clone(), pod.clone());
        let request = self.register_request(Purpose::Devices, &pod);
        let lock_key = LockKey::DevicesOfPod(pod.uid().into());
        let preparing = async move { claims::prepare(&shared, &pod, &request).await };
        self.run_locked(lock_key, preparing).await
    }

    /// Frees a pod's devices, and unprepares its ResourceClaims unless another pod on this node
    /// uses them. This works without the Pod object, the API server or free disk space.
    ///
    /// # Errors
    ///
    /// The error names what could not be released, and the caller should retry. It is not an error
    /// if the pod has no devices or claims.
    pub async fn release_devices(&self, uid: &str) -> Result<(), Error> {
        check_uid(uid)?;
        let (shared, uid) = (self.shared.clone(), uid.to_owned());
        shared.pending.cancel(Purpose::Devices, &uid);
        self.run_locked(LockKey::DevicesOfPod(uid.clone()), async move {
            let released = devices::release(&shared, &uid).await;
            Error::join([released, claims::unprepare(&shared, &uid).await])
        })
        .await
    }

    /// Returns the UIDs of the pods that have a volume, a device or a ResourceClaim. Use it after a
    /// restart to release the pods that terminated while your agent was down.
    pub fn uids(&self) -> BTreeSet<String> {
        let mut uids = devices::pod_uids(&self.shared);
        uids.extend(volumes::pod_uids_with_mounts(&self.shared));
        self.shared.records.for_each(|record| {
            if record.has_volumes_or_claims() {
                uids.insert(record.uid.clone());
            }
        });
        uids
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.shared.records.warnings()
    }

    pub(super) async fn run_mount_request(
        &self,
        pod: &Pod,
        request: Arc<PendingRequest>,
    ) -> Result<Volumes, Error> {
        let (shared, pod) = (self.shared.clone(), pod.clone());
        let lock_key = LockKey::VolumesOfPod(pod.uid().into());
        let mounting = async move { volumes::mount(&shared, &pod, &request).await };
        self.run_locked(lock_key, mounting).await
    }

    fn register_request(&self, purpose: Purpose, pod: &Pod) -> Arc<PendingRequest> {
        let pending = &self.shared.pending;
        pending.add(purpose, pod.to_string(), Some(pod.uid()))
    }

    /// Waits for a lock, and then runs `work` in a task that holds the lock.
    ///
    /// The wait is part of the caller's future, so a request never starts if its future is dropped
    /// while it is queued. The work runs in its own task because it must not be dropped midway:
    /// that would leave a call or a write in flight with no lock held.
    async fn run_locked<T: Send + 'static>(
        &self,
        lock_key: LockKey,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let guard = self.shared.lock(lock_key).await;
        let task = run_to_completion(async move {
            let _guard = guard;
            work.await
        });
        task.await.map_err(Error::node)?
    }
}

impl fmt::Debug for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pods")
            .field("root", &self.shared.settings.root)
            .finish_non_exhaustive()
    }
}
