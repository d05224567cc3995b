//! One pod, with the objects that it references.

use super::objects::{DeviceClass, Event, Pod, ResourceClaim};
use super::{ReadResult, VolumeFacts};

pub(crate) struct PodFacts {
    pub(crate) pod: Pod,
    pub(crate) events: ReadResult<Vec<Event>>,
    /// Only the volumes that may need a plugin.
    pub(crate) volumes: Vec<VolumeFacts>,
    pub(crate) claims: Vec<DraClaim>,
}

pub(crate) struct DraClaim {
    /// The name under which the pod spec's `resourceClaims` lists the ResourceClaim.
    pub(crate) name_in_pod: String,
    /// The name of the ResourceClaim. `None` until it has been created from its template.
    pub(crate) name: Option<String>,
    pub(crate) claim: ReadResult<Option<ResourceClaim>>,
    /// The DeviceClasses. They are read only for a ResourceClaim that is not allocated.
    pub(crate) classes: ReadResult<Vec<DeviceClass>>,
}

impl PodFacts {
    pub(crate) fn may_need_plugin(pod: &Pod) -> bool {
        let spec = &pod.spec;
        spec.volumes.iter().any(VolumeFacts::may_need_plugin)
            || !spec.peak_device_counts().is_empty()
            || !spec.resource_claims.is_empty()
    }

    /// Returns the CSI drivers that the pod is known to need.
    pub(crate) fn csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.volumes
            .iter()
            .filter_map(|volume| Some(volume.csi()?.driver.as_str()))
    }
}
