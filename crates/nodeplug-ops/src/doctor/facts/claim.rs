//! A PersistentVolumeClaim, with the objects that its current stage depends on.
//!
//! A field is empty unless the claim is in a stage that needs it.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use nodeplug_kube::migration::InTreePlugin;

use super::objects::{Claim, Event, Node, PersistentVolume, Pod, StorageClass, VolumeSnapshot};
use super::{ControllerFacts, PodStage, ReadResult};

/// The provisioner of a class whose volumes are all created by hand.
pub(crate) const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

pub(crate) struct ClaimFacts {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) claim: ReadResult<Option<Claim>>,
    pub(crate) volume: ReadResult<Option<PersistentVolume>>,
    pub(crate) events: ReadResult<Vec<Event>>,
    pub(crate) classes: ReadResult<Vec<StorageClass>>,
    /// The pods that refer to the claim.
    pub(crate) users: ReadResult<Vec<ClaimUser>>,
    /// The PersistentVolumes that are not bound, if the claim needs an existing one.
    pub(crate) unbound_volumes: ReadResult<Arc<Vec<PersistentVolume>>>,
    /// The Node that the scheduler has chosen for the claim's new volume.
    pub(crate) selected_node: ReadResult<Option<Node>>,
    pub(crate) source: Option<ClaimSource>,
    /// The claim's snapshots that are not ready, if they keep it from being deleted.
    pub(crate) unready_snapshots: Vec<VolumeSnapshot>,
    /// The driver's controller, if the claim is waiting for its provisioner or its resizer.
    pub(crate) controller: ControllerFacts,
}

/// The object that a claim's data is copied from.
pub(crate) enum ClaimSource {
    Snapshot(Box<ReadResult<Option<VolumeSnapshot>>>),
    Claim(Box<ReadResult<Option<Claim>>>),
}

/// The few fields that are kept of each pod that has a claim. A cluster may have 100,000 such pods.
#[derive(Debug, Clone)]
pub(crate) struct ClaimUser {
    pub(crate) name: String,
    /// Empty if the pod is not scheduled.
    pub(crate) node: String,
    pub(crate) has_terminated: bool,
    pub(crate) created_at: Option<Timestamp>,
    /// The end of the pod's grace period, if the pod is being deleted.
    pub(crate) deletion_deadline: Option<Timestamp>,
    /// The name of the pod's controller, such as its ReplicaSet.
    pub(crate) owner: Option<String>,
    pub(crate) scheduler_message: Option<String>,
    /// The pod's stage, if it may be stuck there.
    pub(crate) overdue: Option<PodStage>,
    pub(crate) claims: Vec<String>,
}

impl ClaimUser {
    /// Returns `None` if the pod has no claim.
    pub(crate) fn from_pod(pod: &Pod, now: Timestamp) -> Option<Self> {
        let volumes = pod.spec.volumes.iter();
        let claims =
            Vec::from_iter(volumes.filter_map(|volume| volume.claim_name(&pod.metadata.name)));
        (!claims.is_empty()).then(|| Self {
            name: pod.metadata.name.clone(),
            node: pod.spec.node_name.clone(),
            has_terminated: pod.has_terminated(),
            created_at: pod.metadata.creation_timestamp,
            deletion_deadline: pod.metadata.deletion_timestamp,
            owner: pod.metadata.controller().map(|owner| owner.name.clone()),
            scheduler_message: pod.scheduler_message().map(String::from),
            overdue: PodStage::of(pod, now).filter(|it| it.is_overdue(pod, now)),
            claims,
        })
    }

    /// Whether the pod is on a node, and has not terminated.
    pub(crate) fn is_active(&self) -> bool {
        !self.node.is_empty() && !self.has_terminated
    }
}

impl ClaimFacts {
    /// Returns the facts of a claim that does not exist.
    pub(crate) fn absent(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            claim: Ok(None),
            volume: Ok(None),
            events: Ok(Vec::new()),
            classes: Ok(Vec::new()),
            users: Ok(Vec::new()),
            unbound_volumes: Ok(Arc::default()),
            selected_node: Ok(None),
            source: None,
            unready_snapshots: Vec::new(),
            controller: ControllerFacts::NotRead,
        }
    }

    pub(crate) fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub(crate) fn known_claim(&self) -> Option<&Claim> {
        self.claim.as_ref().ok()?.as_ref()
    }

    pub(crate) fn known_volume(&self) -> Option<&PersistentVolume> {
        self.volume.as_ref().ok()?.as_ref()
    }

    /// Returns the claim's StorageClass. The classes are read only for a claim that is not bound.
    pub(crate) fn class(&self) -> Option<&StorageClass> {
        let name = self.known_claim()?.class_name();
        self.classes
            .iter()
            .flatten()
            .find(|class| class.metadata.name == name)
    }

    /// Returns the provisioner of the claim's class. For an in-tree provisioner that is migrated,
    /// this is its CSI driver.
    pub(crate) fn provisioner(&self) -> Option<&str> {
        let provisioner = &self.class()?.provisioner;
        Some(migrated_plugin(provisioner).map_or(provisioner.as_str(), |plugin| plugin.driver()))
    }
}

/// Returns the in-tree plugin of this name, if a CSI driver replaces it.
pub(crate) fn migrated_plugin(provisioner: &str) -> Option<InTreePlugin> {
    InTreePlugin::ALL
        .iter()
        .copied()
        .find(|plugin| plugin.name() == provisioner)
}

/// Returns the CSI driver or the external provisioner that is responsible for a PersistentVolume.
pub(crate) fn driver_of(volume: &PersistentVolume) -> Option<&str> {
    let annotation = |key: &str| volume.metadata.annotations.get(key);
    let driver = volume.spec.csi.as_ref().map(|csi| &csi.driver);
    let name = driver
        .or(annotation("pv.kubernetes.io/migrated-to"))
        .or(annotation("pv.kubernetes.io/provisioned-by"));
    name.map(String::as_str)
}
