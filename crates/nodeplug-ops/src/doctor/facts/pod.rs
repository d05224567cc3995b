//! One pod, with the objects that it references.

use super::objects::{DeviceClass, Event, Pod, ResourceClaim};
use super::{Read, VolumeFacts};

pub(crate) struct PodFacts {
    pub(crate) pod: Pod,
    pub(crate) events: Read<Vec<Event>>,
    /// Only the volumes that may need a plugin.
    pub(crate) volumes: Vec<VolumeFacts>,
    pub(crate) claims: Vec<DraClaim>,
}

pub(crate) struct DraClaim {
    /// The claim's name in the pod spec.
    pub(crate) reference: String,
    /// The name of the ResourceClaim. `None` until it has been created from its template.
    pub(crate) name: Option<String>,
    pub(crate) claim: Read<Option<ResourceClaim>>,
    /// These are read only for a claim that is not allocated.
    pub(crate) classes: Read<Vec<DeviceClass>>,
}

impl PodFacts {
    pub(crate) fn may_need_plugin(pod: &Pod) -> bool {
        let spec = &pod.spec;
        spec.volumes.iter().any(VolumeFacts::may_need_plugin)
            || !spec.devices().is_empty()
            || !spec.resource_claims.is_empty()
    }

    /// Returns the CSI drivers that the pod is known to need.
    pub(crate) fn csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.volumes
            .iter()
            .filter_map(|volume| Some(volume.csi()?.driver.as_str()))
    }
}
