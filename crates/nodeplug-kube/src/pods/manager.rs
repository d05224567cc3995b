//! The public API for setting up and releasing pods.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use futures_util::Stream;
use futures_util::future::BoxFuture;
use nodeplug::{csi, device};
use nodeplug_util::{lock, run_to_completion};

use super::cluster::Cluster;
use super::devices::{self, Allocations};
use super::error::Error;
use super::health::{self, DeviceHealth};
use super::pending::{PendingRequest, Purpose};
use super::pod::{Pod, check_uid};
use super::prepared::PreparedClaims;
use super::shared::{LockKey, Parts, Settings, Shared};
use super::volumes::{
    self, ContainerMount, ContainerRequest, ContainerSettings, ExistingMount, Volumes,
};
use super::{claims, pod_resources};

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
        let shared = &self.shared;
        tokio::select! {
            never = volumes::run_background_tasks(shared) => never,
            never = shared.events.write(shared.cluster().ok()) => never,
            never = pod_resources::serve(shared) => never,
        }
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

    /// Returns what the container runtime has to mount for each of a container's `volumeMounts`, and
    /// mounts each `subPath` where the pod cannot swap it for a symlink. Call this before each start of
    /// the container. `volumes` is the result of [`mount_volumes`](Self::mount_volumes).
    ///
    /// ```no_run
    /// use nodeplug_kube::pods::{ContainerSettings, Error, Pod, Pods};
    ///
    /// # async fn example(pods: Pods, pod: Pod) -> Result<(), Error> {
    /// let volumes = pods.mount_volumes(&pod).await?.complete()?;
    /// let settings = ContainerSettings::new()
    ///     .env("POD_NAME", pod.name())
    ///     .agent_volume("scratch", "/var/lib/agent/scratch");
    /// for mount in pods.container_mounts(&pod, "main", &volumes, &settings).await? {
    ///     println!("{} at {}", mount.host_path().display(), mount.container_path());
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// The error names the first entry whose volume is not mounted, or whose `subPath` is invalid or
    /// leads out of the volume. Do not start the container in that case.
    pub async fn container_mounts(
        &self,
        pod: &Pod,
        container: &str,
        volumes: &Volumes,
        settings: &ContainerSettings,
    ) -> Result<Vec<ContainerMount>, Error> {
        let (shared, request) = (
            self.shared.clone(),
            self.register_request(Purpose::Volumes, pod),
        );
        let mounts = ContainerRequest {
            pod: pod.clone(),
            container: container.to_owned(),
            volumes: volumes.clone(),
            settings: settings.clone(),
        };
        let mounting = async move { mounts.run(&shared, &request).await };
        let result = self
            .run_locked(LockKey::VolumesOfPod(pod.uid().into()), mounting)
            .await;
        self.report(pod, "Failed", "Error: ", result)
    }

    /// Takes over a CSI volume that the agent has already mounted for a running pod. `volume` is its
    /// name in the pod spec. From then on, the volume is treated like any other, at its own path.
    ///
    /// Call this before [`mount_volumes`](Self::mount_volumes), which would mount the volume a second
    /// time. A mount at the kubelet's own paths needs no such call.
    ///
    /// ```no_run
    /// use nodeplug_kube::pods::{Error, ExistingMount, Pod, Pods};
    ///
    /// # async fn example(pods: Pods, pod: Pod) -> Result<(), Error> {
    /// let mount = ExistingMount::at("/srv/pods/web/data").staged_at("/srv/staging/disk-1");
    /// pods.adopt_volume(&pod, "data", mount).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an error if nothing is mounted at the path, or if `mount_volumes` would return one for
    /// this volume. The volume stays mounted in any case.
    pub async fn adopt_volume(
        &self,
        pod: &Pod,
        volume: &str,
        existing: ExistingMount,
    ) -> Result<(), Error> {
        let (shared, pod, name) = (self.shared.clone(), pod.clone(), volume.to_owned());
        let request = self.register_request(Purpose::Volumes, &pod);
        let lock_key = LockKey::VolumesOfPod(pod.uid().into());
        let adopting =
            async move { volumes::adopt(&shared, &pod, &name, &existing, &request).await };
        let result = self.run_locked(lock_key, adopting).await;
        result.map_err(|error| error.context(format!("volume {volume}")))
    }

    /// Asks the drivers for the usage and the condition of a pod's CSI volumes, and returns the results
    /// by the volumes' names in the pod spec. A volume whose driver reports no usage is left out.
    /// Dropping the future cancels the calls.
    pub async fn volume_stats(&self, uid: &str) -> BTreeMap<String, Result<csi::Stats, Error>> {
        volumes::measure_pod(&self.shared, uid).await
    }

    /// Returns the kubelet's volume metrics in Prometheus' text format, for the agent to add to its own
    /// `/metrics`. The usage is from the last periodic measurement, so this calls no driver.
    pub fn metrics(&self) -> String {
        self.shared
            .metrics
            .to_text(&self.shared.monitored.measurements())
    }

    /// Unmounts all of a pod's volumes and subPaths, and cancels the pod's pending mounts. This works without
    /// the Pod object, the API server or free disk space.
    ///
    /// # Errors
    ///
    /// The error names each volume that could not be unmounted. The node keeps retrying those
    /// volumes in the background, even after a restart. If only a subPath of the agent's own volume is
    /// busy, the caller has to retry. It is not an error if the pod has no volumes.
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
        let requests = devices::build_requests(pod, adjust);
        let shared = self.shared.clone();
        let allocating = async move { devices::allocate(&shared, requests?).await };
        let result = self.admit_after(pod, allocating).await;
        self.report(pod, "UnexpectedAdmissionError", "Allocate failed: ", result)
    }

    /// Takes over the device plugin allocations that the containers of a running pod already have. Each
    /// allocation comes with the name of its container. No plugin is called.
    ///
    /// Do this for all running pods before the first [`allocate_devices`](Self::allocate_devices), which
    /// treats their devices as free until then.
    ///
    /// ```no_run
    /// use nodeplug_kube::nodeplug::device::ExistingAllocation;
    /// use nodeplug_kube::pods::{Error, Pod, Pods};
    ///
    /// # async fn example(pods: Pods, pod: Pod) -> Result<(), Error> {
    /// let gpu = ExistingAllocation::new("example.com/gpu", ["gpu-0"]).env("VISIBLE_DEVICES", "0");
    /// pods.adopt_devices(&pod, [("main", gpu)]).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an error if an allocation does not match its container's limit, or if another pod has one
    /// of its devices. The allocations before that one stay adopted.
    pub async fn adopt_devices(
        &self,
        pod: &Pod,
        allocations: impl IntoIterator<Item = (impl Into<String>, device::ExistingAllocation)>,
    ) -> Result<(), Error> {
        let existing = Vec::from_iter(
            allocations
                .into_iter()
                .map(|(container, it)| (container.into(), it)),
        );
        let (shared, owned_pod) = (self.shared.clone(), pod.clone());
        self.admit_after(pod, async move {
            devices::adopt(&shared, &owned_pod, existing).await
        })
        .await
    }

    /// Calls `PreStartContainer` on the device plugins that require it. Call this before each start
    /// of the container. Dropping the future cancels the call.
    ///
    /// # Errors
    ///
    /// Returns an error if a plugin that requires the call fails it or is unavailable. Do not start the
    /// container in that case.
    pub async fn pre_start(&self, pod: &Pod, container: &str) -> Result<(), Error> {
        let result = devices::pre_start(&self.shared, pod, container).await;
        self.report(pod, "Failed", "Error: ", result)
    }

    /// Prepares the pod's ResourceClaims, including the one for its extended resources, with one call to
    /// each DRA driver. Until the next reboot, a repeated request returns the same result, and needs
    /// neither the drivers nor the API server.
    ///
    /// # Errors
    ///
    /// The error names each claim that is missing, not allocated or not reserved for the pod, and
    /// each claim that its driver could not prepare. Claims that were prepared stay prepared until
    /// [`release_devices`](Self::release_devices) is called.
    pub async fn prepare_claims(&self, pod: &Pod) -> Result<PreparedClaims, Error> {
        let (shared, owned_pod) = (self.shared.clone(), pod.clone());
        let request = self.register_request(Purpose::Devices, pod);
        let preparing = async move { claims::prepare(&shared, &owned_pod, &request).await };
        let result = self.admit_after(pod, preparing).await;
        self.report(
            pod,
            "FailedPrepareDynamicResources",
            "Failed to prepare dynamic resources: ",
            result,
        )
    }

    /// Returns the current health of the devices that the pod has from device plugins and DRA drivers.
    pub fn device_health(&self, pod: &Pod) -> DeviceHealth {
        health::current(&self.shared, pod)
    }

    /// Returns a stream that yields the current [`device_health`](Self::device_health), and then each
    /// change. A slow reader gets only the latest state. The stream ends when the node stops, so drop it
    /// when you release the pod.
    ///
    /// ```no_run
    /// use futures_util::StreamExt;
    ///
    /// # async fn example(pods: nodeplug_kube::pods::Pods, pod: nodeplug_kube::pods::Pod) {
    /// let mut changes = pods.watch_device_health(&pod);
    /// while let Some(health) = changes.next().await {
    ///     println!("{:?}", health.of("main"));
    /// }
    /// # }
    /// ```
    pub fn watch_device_health(
        &self,
        pod: &Pod,
    ) -> impl Stream<Item = DeviceHealth> + Send + Unpin + use<> {
        health::watch(self.shared.clone(), pod.clone())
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
            lock(&shared.admitted_pods).retain(|_, pod| pod.uid() != uid);
            let released = devices::release(&shared, &uid).await;
            Error::join([released, claims::unprepare(&shared, &uid).await])
        })
        .await
    }

    /// Returns the UIDs of the pods that have a volume, a device or a ResourceClaim. Use it after a
    /// restart to release the pods that terminated while your agent was down. Set up the other pods
    /// again, which changes nothing that works, and lists them in the PodResources API.
    pub fn uids(&self) -> BTreeSet<String> {
        let mut uids = devices::pod_uids(&self.shared);
        uids.extend(volumes::pod_uids_with_mounts(&self.shared));
        uids.extend(lock(&self.shared.pods_with_sub_paths).iter().cloned());
        self.shared.records.for_each(|record| {
            if record.has_volumes_or_claims() {
                uids.insert(record.uid.clone());
            }
        });
        uids
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = self.shared.records.warnings();
        warnings.extend(self.shared.pod_resources_warning.get().cloned());
        warnings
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

    /// Runs `work` with the lock for the pod's devices. If it succeeds, the pod is listed in the
    /// PodResources API.
    async fn admit_after<T: Send + 'static>(
        &self,
        pod: &Pod,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let (shared, pod) = (self.shared.clone(), pod.clone());
        let lock_key = LockKey::DevicesOfPod(pod.uid().into());
        self.run_locked(lock_key, async move {
            work.await.inspect(|_| shared.admit(&pod))
        })
        .await
    }

    /// Writes an Event on the pod if `result` is an error.
    fn report<T>(
        &self,
        pod: &Pod,
        reason: &'static str,
        prefix: &str,
        result: Result<T, Error>,
    ) -> Result<T, Error> {
        result.inspect_err(|error| self.shared.events.failure(pod, reason, prefix, error))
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
    fn run_locked<T: Send + 'static>(
        &self,
        lock_key: LockKey,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> impl Future<Output = Result<T, Error>> + Send {
        // The work's future is large. Each copy of it would end up in the caller's future, and on its stack.
        let work: BoxFuture<'static, Result<T, Error>> = Box::pin(work);
        async move {
            let guard = self.shared.lock(lock_key).await;
            let task = run_to_completion(async move {
                let _guard = guard;
                work.await
            });
            task.await.map_err(Error::node)?
        }
    }
}

impl fmt::Debug for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pods")
            .field("root", &self.shared.settings.root)
            .finish_non_exhaustive()
    }
}
