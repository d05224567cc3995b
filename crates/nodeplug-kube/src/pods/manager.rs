//! What a program asks for its pods.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use nodeplug::device;

use super::claims::{self, PreparedClaims};
use super::cluster::Cluster;
use super::devices::{self, Allocations};
use super::error::Error;
use super::pending::{PendingRequest, Purpose};
use super::pod::{Pod, check_uid};
use super::shared::{Parts, Settings, Shared, Subject, stopped};
use super::volumes::{self, Volumes};

/// Readies and releases the volumes and devices of a node's pods. Clones share everything.
///
/// Every request may be repeated, also after a crash. Requests for one pod's volumes run one at a
/// time, and so do those for its devices. Dropping a request's future drops the request if it is
/// still queued, and otherwise does not stop it. Pods wait for each other only where they share a
/// volume or a ResourceClaim, and for the budget of requests to the API server.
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
/// async fn end(pods: &Pods, uid: &str) -> Result<(), Error> {
///     pods.release_devices(uid).await?;
///     pods.unmount_volumes(uid).await
/// }
/// ```
#[derive(Clone)]
pub struct Pods {
    pub(super) shared: Arc<Shared>,
}

impl Pods {
    /// Reads the records, and so blocks on the disk.
    pub(crate) fn open(parts: Parts, settings: Settings, cluster: Option<Cluster>) -> Self {
        volumes::remove_stale_directories(&settings.root);
        let shared = Arc::new(Shared::open(parts, settings, cluster));
        Self { shared }
    }

    pub(crate) async fn run(self) -> Infallible {
        volumes::look_after(&self.shared).await
    }

    /// Mounts each of the pod's volumes that a CSI or Flexvolume driver serves, all at once.
    ///
    /// A volume that is a mount point takes no request and no call, and one that has gone, as with a
    /// reboot, is repaired. One that has to be attached waits for that, for 2 minutes by default.
    ///
    /// # Errors
    ///
    /// Fails only if no volume could be tried, as for a pod that has ended. Each has its own result in [`Volumes`].
    pub async fn mount_volumes(&self, pod: &Pod) -> Result<Volumes, Error> {
        let request = self.add_pending(Purpose::Volumes, pod);
        self.mount_for(pod, request).await
    }

    /// Unmounts all that was mounted for a pod, and cancels the pod's mounts that are still
    /// waiting. This needs neither the pod, nor the API server, nor free disk space.
    ///
    /// # Errors
    ///
    /// Names each volume that is left. The node goes on with those by itself, also after a restart.
    /// A pod that has nothing is no error.
    pub async fn unmount_volumes(&self, uid: &str) -> Result<(), Error> {
        check_uid(uid)?;
        let (shared, uid) = (self.shared.clone(), uid.to_owned());
        shared.pending.cancel(Purpose::Volumes, &uid);
        let subject = Subject::VolumesOfPod(uid.clone());
        let unmounting = async move { volumes::unmount(&shared, &uid).await };
        self.run_locked(subject, unmounting).await
    }

    /// Gives each container the devices that its limits ask of device plugins. As with the kubelet,
    /// later containers reuse those of init containers.
    ///
    /// # Errors
    ///
    /// Names the container and the resource. A container that had no device before this call has
    /// none after it. A resource that no plugin offers is a retryable error, unless it is one of
    /// the [`agent_resources`](crate::NodeBuilder::agent_resources).
    pub async fn allocate_devices(&self, pod: &Pod) -> Result<Allocations, Error> {
        self.allocate_devices_with(pod, |_, request| request).await
    }

    /// Like [`allocate_devices`](Self::allocate_devices), but `adjust` gets each container's name
    /// and request, to prefer NUMA nodes or limit the candidates.
    ///
    /// # Errors
    ///
    /// Fails as [`allocate_devices`](Self::allocate_devices) does.
    pub async fn allocate_devices_with(
        &self,
        pod: &Pod,
        adjust: impl FnMut(&str, device::Request) -> device::Request,
    ) -> Result<Allocations, Error> {
        let requests = devices::requests_of(pod, adjust)?;
        let shared = self.shared.clone();
        let subject = Subject::DevicesOfPod(pod.uid().into());
        let allocating = async move { devices::allocate(&shared, requests).await };
        self.run_locked(subject, allocating).await
    }

    /// Has device plugins ready a container's devices. Call it before each start of the container.
    /// Dropping the future cancels the call.
    ///
    /// # Errors
    ///
    /// Fails if a plugin does, or is away. Do not start the container then.
    pub async fn pre_start(&self, pod: &Pod, container: &str) -> Result<(), Error> {
        devices::pre_start(&self.shared, pod, container).await
    }

    /// Has DRA drivers prepare the pod's ResourceClaims, with one call to each driver.
    ///
    /// # Errors
    ///
    /// Names each claim that is missing, not allocated, not reserved for the pod, or failed by its
    /// driver. What has been prepared stays until [`release_devices`](Self::release_devices).
    pub async fn prepare_claims(&self, pod: &Pod) -> Result<PreparedClaims, Error> {
        let (shared, pod) = (self.shared.clone(), pod.clone());
        let request = self.add_pending(Purpose::Devices, &pod);
        let subject = Subject::DevicesOfPod(pod.uid().into());
        let preparing = async move { claims::prepare(&shared, &pod, &request).await };
        self.run_locked(subject, preparing).await
    }

    /// Frees a pod's devices, and unprepares those of its claims that no other pod here has. This
    /// needs neither the pod, nor the API server, nor free disk space.
    ///
    /// # Errors
    ///
    /// Names what is left, so ask again. A pod that has nothing is no error.
    pub async fn release_devices(&self, uid: &str) -> Result<(), Error> {
        check_uid(uid)?;
        let (shared, uid) = (self.shared.clone(), uid.to_owned());
        shared.pending.cancel(Purpose::Devices, &uid);
        self.run_locked(Subject::DevicesOfPod(uid.clone()), async move {
            let released = devices::release(&shared, &uid).await;
            Error::join([released, claims::unprepare(&shared, &uid).await])
        })
        .await
    }

    /// The pods that have a volume, a device or a claim. Release those that have ended while your
    /// agent was down.
    pub fn uids(&self) -> BTreeSet<String> {
        let mut uids = devices::uids(&self.shared);
        uids.extend(volumes::uids(&self.shared));
        self.shared.records.for_each(|record| {
            if record.holds_anything() {
                uids.insert(record.uid.clone());
            }
        });
        uids
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.shared.records.warnings()
    }

    pub(super) async fn mount_for(
        &self,
        pod: &Pod,
        request: Arc<PendingRequest>,
    ) -> Result<Volumes, Error> {
        let (shared, pod) = (self.shared.clone(), pod.clone());
        let subject = Subject::VolumesOfPod(pod.uid().into());
        let mounting = async move { volumes::mount(&shared, &pod, &request).await };
        self.run_locked(subject, mounting).await
    }

    fn add_pending(&self, purpose: Purpose, pod: &Pod) -> Arc<PendingRequest> {
        let pending = &self.shared.pending;
        pending.add(purpose, pod.to_string(), Some(pod.uid()))
    }

    /// Waits for a lock, and then runs `work` as a task that holds it.
    ///
    /// The wait is part of the caller's future, so a request whose caller has left never starts.
    /// The work is not: if it were dropped half way, a call or a write would be in flight with no
    /// lock held.
    async fn run_locked<T: Send + 'static>(
        &self,
        subject: Subject,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let guard = self.shared.lock(subject).await;
        let task = tokio::spawn(async move {
            let _guard = guard;
            work.await
        });
        task.await.unwrap_or_else(|_| Err(stopped()))
    }
}

impl fmt::Debug for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pods")
            .field("root", &self.shared.settings.root)
            .finish_non_exhaustive()
    }
}
