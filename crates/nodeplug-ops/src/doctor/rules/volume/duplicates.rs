//! Finds volumes that the kubelet takes for one and the same. Kubernetes reports this nowhere.
//!
//! Code: `duplicate-volume-handle`.

use crate::doctor::facts::{CsiVolume, PodFacts, VolumeFacts};
use crate::doctor::report::Finding;

pub(crate) const CODE: &str = "duplicate-volume-handle";
pub(crate) const ADVICE: &str = "Recreate one of the PersistentVolumes with its own volumeHandle. First set the reclaim policy of both to Retain, because deleting either could delete the data of both.";

/// Returns a finding if an earlier volume of the pod has the same driver and handle as `volume`.
pub(super) fn check_within_pod(
    pod: &PodFacts,
    volume: &VolumeFacts,
    csi: &CsiVolume,
) -> Option<Finding> {
    let handle = csi.handle.as_ref()?;
    let mut earlier = pod
        .volumes
        .iter()
        .take_while(|other| other.name != volume.name);
    let other = earlier.find(|other| {
        other
            .csi()
            .is_some_and(|it| it.driver == csi.driver && it.handle == csi.handle)
    })?;
    let (first, second) = (other.name_in_events(), volume.name_in_events());

    let consequence = "The kubelet treats them as one volume, so it either never mounts the second or mounts the first in its place";
    let names = format!("the pod's volumes {} and {}", other.name, volume.name);
    if first == second {
        let message = format!(
            "{names} use the same claim. The kubelet mounts one, and keeps waiting for the other"
        );
        let advice = "List the claim once under the pod's volumes, and refer to that volume from each volumeMount.";
        return pod
            .pod
            .is_being_prepared()
            .then(|| Finding::error(CODE, pod.pod.metadata.full_name(), message, advice));
    }
    let message = format!(
        "{names} use the PersistentVolumes {first} and {second}, which have the same volumeHandle {handle}. {consequence}"
    );
    Some(Finding::error(
        CODE,
        format!("PersistentVolume {}", first.min(second)),
        message,
        ADVICE,
    ))
}
