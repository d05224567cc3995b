//! Extracts the few fields that the survey keeps from each Pod and PersistentVolume.

use nodeplug_kube::objects::{self, PersistentVolume, Pod};
use serde_json::json;

use super::volume::{Source, VolumeUse};

/// The namespace and name of a PersistentVolumeClaim.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct ClaimName {
    pub(super) namespace: String,
    pub(super) name: String,
}

impl ClaimName {
    /// Returns the claim that a volume is bound to.
    pub(super) fn from_claim_ref(volume: &PersistentVolume) -> Option<Self> {
        // A released volume still refers to its old claim, whose name may have been reused.
        if matches!(volume.status.phase.as_str(), "Released" | "Failed") {
            return None;
        }
        let claim = volume.spec.claim_ref.as_ref()?;
        Some(Self {
            namespace: claim.namespace.clone(),
            name: claim.name.clone(),
        })
    }
}

/// A volume that is handled by a CSI driver, or by a migratable or removed in-tree plugin.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Volume {
    name: String,
    pub(super) source: Source,
}

impl Volume {
    /// Returns `None` if the volume belongs to neither a CSI driver nor a migratable or removed
    /// plugin.
    pub(super) fn from_persistent_volume(volume: &PersistentVolume) -> Option<Self> {
        let source = match &volume.spec.csi {
            Some(csi) => Source::Csi(csi.driver.clone()),
            None => Source::classify_in_tree(&volume.spec.other, || volume.to_manifest())?,
        };
        let name = volume.metadata.name.clone();
        Some(Self { name, source })
    }
}

/// A [`VolumeUse`] whose PersistentVolumeClaim may still have to be looked up.
pub(super) struct PodVolume {
    pod: String,
    node: String,
    pub(super) reference: Reference,
}

/// How a pod refers to a volume.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Reference {
    Inline(Volume),
    Claim(ClaimName),
}

impl PodVolume {
    /// Returns the pod's volumes that may need a driver. Others, such as ConfigMaps, are skipped.
    pub(super) fn all_in_pod(pod: &Pod) -> impl Iterator<Item = Self> {
        pod.spec.volumes.iter().filter_map(|volume| {
            Some(Self {
                reference: Reference::new(pod, volume)?,
                pod: pod.metadata.full_name(),
                node: pod.spec.node_name.clone(),
            })
        })
    }

    /// Combines the pod and node names with `volume`, which is the volume that `reference` resolves
    /// to.
    pub(super) fn into_use(self, volume: Volume) -> VolumeUse {
        VolumeUse {
            pod: self.pod,
            node: self.node,
            volume: volume.name,
            source: volume.source,
        }
    }
}

impl Reference {
    fn new(pod: &Pod, volume: &objects::Volume) -> Option<Self> {
        if let Some(name) = volume.claim_name(&pod.metadata.name) {
            let namespace = pod.metadata.namespace.clone();
            return Some(Self::Claim(ClaimName { namespace, name }));
        }

        let manifest = || json!({"kind": "Pod", "spec": {"volumes": [volume]}});
        let source = match volume.csi() {
            Ok(Some(csi)) => Source::Csi(csi.driver),
            _ => Source::classify_in_tree(&volume.source, manifest)?,
        };
        let name = format!("{}:{}", pod.metadata.full_name(), volume.name);
        Some(Self::Inline(Volume { name, source }))
    }
}

#[cfg(test)]
mod tests {
    use nodeplug_kube::migration::InTreePlugin;
    use serde::Deserialize;
    use serde_json::Value;

    use super::*;

    /// Returns how the pod `shop/web` refers to a volume, or `None` if the survey skips the volume.
    fn parse_reference(volume: Value) -> Option<Reference> {
        let pod = json!({
            "metadata": {"namespace": "shop", "name": "web"},
            "spec": {"nodeName": "a", "volumes": [volume]},
        });
        let kept = PodVolume::all_in_pod(&Pod::deserialize(pod).unwrap()).next()?;
        Some(kept.reference)
    }

    fn claim(name: &str) -> ClaimName {
        ClaimName {
            namespace: "shop".into(),
            name: name.into(),
        }
    }

    fn ebs_volume(id: &str, phase: &str) -> PersistentVolume {
        let volume = json!({
            "metadata": {"name": "pv"},
            "spec": {
                "awsElasticBlockStore": {"volumeID": id},
                "claimRef": {"namespace": "shop", "name": "data"},
            },
            "status": {"phase": phase},
        });
        PersistentVolume::deserialize(volume).unwrap()
    }

    #[test]
    fn an_inline_volume_is_named_after_its_pod() {
        let expected = Volume {
            name: "shop/web:v".into(),
            source: Source::Csi("d".into()),
        };
        let volume = json!({"name": "v", "csi": {"driver": "d"}});
        assert_eq!(parse_reference(volume), Some(Reference::Inline(expected)));
    }

    #[test]
    fn a_claim_is_in_its_pods_namespace() {
        let volume = json!({"name": "v", "persistentVolumeClaim": {"claimName": "data"}});
        assert_eq!(
            parse_reference(volume),
            Some(Reference::Claim(claim("data")))
        );
    }

    #[test]
    fn an_ephemeral_volume_has_a_claim_named_after_pod_and_volume() {
        let volume = json!({"name": "v", "ephemeral": {}});
        assert_eq!(
            parse_reference(volume),
            Some(Reference::Claim(claim("web-v")))
        );
    }

    #[test]
    fn a_volume_that_needs_no_driver_is_skipped() {
        assert_eq!(parse_reference(json!({"name": "v", "emptyDir": {}})), None);
    }

    #[test]
    fn an_in_tree_volume_is_classified_by_whether_it_can_be_translated() {
        let source = |id| {
            Volume::from_persistent_volume(&ebs_volume(id, "Bound"))
                .unwrap()
                .source
        };
        let plugin = InTreePlugin::AwsEbs;
        assert_eq!(source("vol-1"), Source::InTree(plugin));
        assert_eq!(source("aws://a/b"), Source::Untranslatable(plugin));
    }

    #[test]
    fn a_released_or_failed_volume_has_no_claim() {
        assert_eq!(
            ClaimName::from_claim_ref(&ebs_volume("vol-1", "Bound")),
            Some(claim("data"))
        );
        assert_eq!(
            ClaimName::from_claim_ref(&ebs_volume("vol-1", "Released")),
            None
        );
        assert_eq!(
            ClaimName::from_claim_ref(&ebs_volume("vol-1", "Failed")),
            None
        );
    }
}
