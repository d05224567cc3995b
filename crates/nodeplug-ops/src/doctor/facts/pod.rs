//! One pod, with the objects that it references.

use std::collections::HashMap;
use std::sync::Arc;

use super::objects::{DeviceClass, Event, Node, Pod, PodOwner, ResourceClaim, ResourceSlice};
use super::{Log, ReadResult, VolumeFacts};

pub(crate) struct PodFacts {
    pub(crate) pod: Pod,
    pub(crate) events: ReadResult<Vec<Event>>,
    /// Only the volumes that may need a plugin.
    pub(crate) volumes: Vec<VolumeFacts>,
    pub(crate) claims: Vec<DraClaim>,
    /// The DeviceClasses, if the pod is waiting for DRA devices or for an extended resource.
    pub(crate) device_classes: ReadResult<Vec<DeviceClass>>,
    /// The ResourceSlices that belong to no single node. They are read along with `device_classes`.
    pub(crate) shared_slices: ReadResult<Vec<ResourceSlice>>,
    /// The allocated ResourceClaims of all namespaces, if the scheduler has found no free device.
    pub(crate) allocated_claims: Arc<Vec<ResourceClaim>>,
    /// Every Node, if the pod is not scheduled and a volume limits where it can run.
    pub(crate) nodes: ReadResult<Arc<Vec<Node>>>,
    /// The pod's Deployment, if another pod has one of its volumes.
    pub(crate) deployment: Option<PodOwner>,
    /// The logs of the containers that have a volume and keep exiting, by container name.
    pub(crate) logs: HashMap<String, Log>,
}

pub(crate) struct DraClaim {
    /// The name under which the pod spec's `resourceClaims` lists the ResourceClaim.
    pub(crate) name_in_pod: String,
    /// The name of the ResourceClaim. `None` until it has been created from its template.
    pub(crate) name: Option<String>,
    pub(crate) claim: ReadResult<Option<ResourceClaim>>,
}

impl PodFacts {
    /// Returns the facts of a pod that has no events and refers to nothing.
    pub(crate) fn new(pod: Pod) -> Self {
        Self {
            pod,
            events: Ok(Vec::new()),
            volumes: Vec::new(),
            claims: Vec::new(),
            device_classes: Ok(Vec::new()),
            shared_slices: Ok(Vec::new()),
            nodes: Ok(Arc::default()),
            allocated_claims: Arc::default(),
            deployment: None,
            logs: HashMap::new(),
        }
    }

    pub(crate) fn may_need_plugin(pod: &Pod) -> bool {
        let spec = &pod.spec;
        spec.volumes.iter().any(VolumeFacts::may_need_plugin)
            || !spec.peak_device_counts().is_empty()
            || !spec.resource_claims.is_empty()
    }

    /// Whether the pod is running, and has a volume whose mount could die.
    pub(crate) fn has_mounted_volumes(pod: &Pod) -> bool {
        pod.status.phase == "Running" && pod.spec.volumes.iter().any(VolumeFacts::may_need_plugin)
    }

    /// Returns the CSI drivers that the pod is known to need.
    pub(crate) fn csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.volumes
            .iter()
            .filter_map(|volume| Some(volume.csi()?.driver.as_str()))
    }
}
