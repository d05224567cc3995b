//! What all the work on pods shares.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use nodeplug::{Registry, csi, device, dra, flex, volume};
use nodeplug_wire::KeyedLock;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::cluster::Cluster;
use super::error::Error;
use super::pending::PendingRequests;
use super::records::Records;
use super::volumes::InUseState;

/// The parts of a node that pods use.
#[derive(Debug, Clone)]
pub(crate) struct Parts {
    pub(crate) registry: Registry,
    pub(crate) csi: csi::Drivers,
    pub(crate) volumes: volume::Manager,
    pub(crate) flex: flex::Drivers,
    pub(crate) devices: device::Manager,
    pub(crate) dra: dra::Drivers,
    /// Is cancelled when the node has stopped.
    pub(crate) stopped: CancellationToken,
}

/// See [`NodeBuilder`](crate::NodeBuilder) for what each means.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) root: PathBuf,
    pub(crate) attach_deadline: Duration,
    pub(crate) republish_period: Duration,
    pub(crate) agent_resources: BTreeSet<String>,
}

/// What one piece of work at a time may change. Locks are taken in this order.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    /// By the pod's UID.
    VolumesOfPod(String),
    /// By the pod's UID.
    DevicesOfPod(String),
    /// By its directory.
    FlexDevice(PathBuf),
    /// By its driver's name and its own UID. Several are locked in the order of their UIDs.
    Claim(String, String),
    /// The files that an `fsGroup` walk changes, by the device and the inode of their root.
    FileTree((u32, u32), u64),
}

pub(super) struct Shared {
    pub(super) parts: Parts,
    pub(super) settings: Settings,
    pub(super) records: Records,
    cluster: Option<Cluster>,
    locks: KeyedLock<Subject>,
    pub(super) pending: PendingRequests,
    /// Locked while the Node's `volumesInUse` is read and patched.
    pub(super) in_use: AsyncMutex<InUseState>,
    /// What each volume waits for, by `NAMESPACE/NAME` of its pod and its own name.
    pub(super) steps: Mutex<BTreeMap<(String, String), String>>,
}

impl Shared {
    /// Reads the records, and so blocks on the disk.
    pub(super) fn open(parts: Parts, settings: Settings, cluster: Option<Cluster>) -> Self {
        Self {
            records: Records::open(settings.root.join("pod-records")),
            pending: PendingRequests::new(parts.stopped.clone()),
            parts,
            settings,
            cluster,
            locks: KeyedLock::default(),
            in_use: AsyncMutex::default(),
            steps: Mutex::default(),
        }
    }

    pub(super) fn cluster(&self) -> Result<&Cluster, Error> {
        self.cluster.as_ref().ok_or_else(|| {
            Error::permanent("this node is in no cluster; start the host with --kubeconfig, or in Rust give the node a publisher")
        })
    }

    pub(super) async fn lock(&self, subject: Subject) -> OwnedMutexGuard<()> {
        self.locks.lock(subject).await
    }

    /// Waits until it is known whether a plugin is there. A node that has just started must not
    /// call one absent.
    pub(super) async fn look_for(&self, kind: &str, name: &str) -> Result<(), Error> {
        let looking = self.parts.registry.active(kind, name);
        match self.parts.stopped.run_until_cancelled(looking).await {
            Some(_) => Ok(()),
            None => Err(stopped()),
        }
    }
}

pub(super) fn stopped() -> Error {
    Error::retryable("the node has stopped; ask again once it is back")
}
