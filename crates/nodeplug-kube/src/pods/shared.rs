//! The state that all pod operations share.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use nodeplug::{Registry, csi, device, dra, flex, volume};
use nodeplug_util::procfs::boot_id;
use nodeplug_util::retry::Supervisor;
use nodeplug_util::{KeyedLock, lock};
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::cluster::Cluster;
use super::error::{Error, ErrorKind};
use super::events::Events;
use super::metrics::Metrics;
use super::pending::PendingRequests;
use super::pod::Pod;
use super::records::Records;
use super::volumes::{Check, InUseState, MonitoredVolumes, find_pods_with_sub_paths};

/// The components of a node that pod operations use.
#[derive(Debug, Clone)]
pub(crate) struct Parts {
    pub(crate) registry: Registry,
    pub(crate) csi: csi::Drivers,
    pub(crate) volumes: volume::Manager,
    pub(crate) flex: flex::Drivers,
    pub(crate) devices: device::Manager,
    pub(crate) dra: dra::Drivers,
    /// Cancelled when the [`Node`](crate::Node) stops running.
    pub(crate) stopped: CancellationToken,
}

/// See [`NodeBuilder`](crate::NodeBuilder) for the meaning of each setting.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) root: PathBuf,
    pub(crate) attach_deadline: Duration,
    pub(crate) republish_period: Duration,
    pub(crate) resize_period: Duration,
    pub(crate) stats_period: Duration,
    pub(crate) serves_pod_resources: bool,
    pub(crate) agent_resources: BTreeSet<String>,
}

/// Identifies a resource that only one operation at a time may change. Locks are taken in the order
/// of the variants.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum LockKey {
    /// A pod's volumes, by pod UID.
    VolumesOfPod(String),
    /// A pod's devices and ResourceClaims, by pod UID.
    DevicesOfPod(String),
    /// A Flexvolume device, by its global mount point.
    FlexDevice(PathBuf),
    /// A ResourceClaim, by driver name and claim UID. Multiple claims are locked in UID order.
    ResourceClaim(String, String),
    /// The expansion of a CSI volume, by its name in the volume manager.
    Expansion(String),
    /// The file tree that an `fsGroup` walk changes, by the device and inode numbers of its root.
    FileTree((u32, u32), u64),
}

pub(super) struct Shared {
    pub(super) parts: Parts,
    pub(super) settings: Settings,
    pub(super) records: Records,
    cluster: Option<Cluster>,
    locks: KeyedLock<LockKey>,
    pub(super) pending: PendingRequests,
    /// Locked while the Node's `volumesInUse` is read and patched.
    pub(super) in_use: AsyncMutex<InUseState>,
    /// The step that each volume is waiting for, keyed by the pod's `NAMESPACE/NAME` and the
    /// volume's name.
    pub(super) pending_steps: Mutex<BTreeMap<(String, String), String>>,
    pub(super) monitored: MonitoredVolumes,
    pub(super) checks: Supervisor<Check>,
    /// The UIDs of the pods that may have a subPath mounted.
    pub(super) pods_with_sub_paths: Mutex<BTreeSet<String>>,
    /// The pods that have got their devices and have not been released, by namespace and name.
    pub(super) admitted_pods: Mutex<BTreeMap<(String, String), Pod>>,
    pub(super) pod_resources_warning: OnceLock<String>,
    pub(super) events: Events,
    pub(super) metrics: Metrics,
    pub(super) boot_id: String,
}

impl Shared {
    /// Loads the pod records. This does blocking I/O.
    pub(super) fn open(parts: Parts, settings: Settings, cluster: Option<Cluster>) -> Self {
        let (metrics, monitored) = (Metrics::new(), MonitoredVolumes::default());
        let (call_metrics, volumes) = (metrics.clone(), monitored.clone());
        parts.csi.on_call(move |call| {
            call_metrics.record_call(
                call,
                volumes.is_migrated(call.driver(), call.volume_handle()),
            )
        });
        Self {
            metrics,
            monitored,
            checks: Supervisor::default(),
            pods_with_sub_paths: find_pods_with_sub_paths(&settings.root).into(),
            admitted_pods: Mutex::default(),
            pod_resources_warning: OnceLock::new(),
            events: Events::new(),
            boot_id: boot_id(),
            records: Records::open(settings.root.join("pod-records")),
            pending: PendingRequests::new(parts.stopped.clone()),
            parts,
            settings,
            cluster,
            locks: KeyedLock::default(),
            in_use: AsyncMutex::default(),
            pending_steps: Mutex::default(),
        }
    }

    pub(super) fn cluster(&self) -> Result<&Cluster, Error> {
        self.cluster.as_ref().ok_or_else(|| {
            Error::invalid(
                "this node is not connected to a cluster; start the host with --kubeconfig, or in \
                 Rust set NodeBuilder::publisher",
            )
        })
    }

    /// Lists the pod in the PodResources API, in place of any earlier pod with its name.
    pub(super) fn admit(&self, pod: &Pod) {
        let key = (pod.namespace().to_owned(), pod.name().to_owned());
        lock(&self.admitted_pods).insert(key, pod.clone());
    }

    pub(super) async fn lock(&self, lock_key: LockKey) -> OwnedMutexGuard<()> {
        self.locks.lock(lock_key).await
    }

    /// Waits until the registry knows whether a plugin is present. Without this wait, a node that
    /// has just started would report a plugin as missing only because the plugin has not been
    /// discovered yet.
    pub(super) async fn wait_for_discovery(
        &self,
        plugin_type: &str,
        name: &str,
    ) -> Result<(), Error> {
        let lookup = self.parts.registry.active(plugin_type, name);
        match self.parts.stopped.run_until_cancelled(lookup).await {
            Some(_) => Ok(()),
            None => Err(stopped_error()),
        }
    }
}

pub(super) fn stopped_error() -> Error {
    Error::new(
        ErrorKind::Cancelled,
        "the plugin host has stopped; retry after it restarts",
    )
}
