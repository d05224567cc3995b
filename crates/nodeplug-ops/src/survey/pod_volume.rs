//! Minimal Node, Pod and PersistentVolume types with only the fields that the survey reads.
//!
//! Volumes are kept as JSON, because the translation to CSI works on JSON.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::volume::{Source, VolumeUse};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Metadata {
    pub(super) name: String,
    namespace: String,
    pub(super) labels: Value,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub(super) metadata: Metadata,
    #[serde(default)]
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    volumes_in_use: Vec<String>,
    volumes_attached: Vec<AttachedVolume>,
}

#[derive(Deserialize)]
struct AttachedVolume {
    name: String,
}

impl Node {
    pub(super) fn in_tree_volumes(&self) -> BTreeSet<String> {
        let attached = self.status.volumes_attached.iter().map(|one| &one.name);
        let names = attached.chain(&self.status.volumes_in_use);
        names
            .filter(|name| !name.starts_with("kubernetes.io/csi/"))
            .cloned()
            .collect()
    }
}

/// The namespace and name of a PersistentVolumeClaim.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub(super) struct ClaimName {
    pub(super) namespace: String,
    pub(super) name: String,
}

/// A volume that is handled by a CSI driver, or by a migratable or removed in-tree plugin.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Volume {
    name: String,
    pub(super) source: Source,
}

#[derive(Deserialize)]
pub(super) struct PersistentVolume {
    metadata: Metadata,
    spec: Value,
    #[serde(default)]
    status: VolumeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct VolumeStatus {
    phase: String,
}

impl PersistentVolume {
    /// Returns `None` if the volume belongs to neither a CSI driver nor a migratable or removed
    /// plugin.
    pub(super) fn volume(&self) -> Option<Volume> {
        let manifest = || {
            json!({
                "kind": "PersistentVolume",
                "metadata": {"labels": self.metadata.labels},
                "spec": self.spec,
            })
        };
        Some(Volume {
            source: Source::of(&self.spec, manifest)?,
            name: self.metadata.name.clone(),
        })
    }

    pub(super) fn is_bound(&self) -> bool {
        self.status.phase == "Bound"
    }

    /// Returns the claim that the volume is bound to.
    pub(super) fn claim(&self) -> Option<ClaimName> {
        // A released volume still refers to its old claim, whose name may have been reused.
        if matches!(self.status.phase.as_str(), "Released" | "Failed") {
            return None;
        }
        ClaimName::deserialize(&self.spec["claimRef"]).ok()
    }
}

#[derive(Deserialize)]
pub(super) struct Pod {
    metadata: Metadata,
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    /// The time at which the kubelet accepted the pod.
    start_time: Option<Timestamp>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    volumes: Vec<Value>,
}

/// A [`VolumeUse`] whose claim may still have to be looked up.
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
    /// Combines this with the volume that its reference resolves to.
    pub(super) fn into_use(self, volume: Volume) -> VolumeUse {
        VolumeUse {
            pod: self.pod,
            node: self.node,
            volume: volume.name,
            source: volume.source,
        }
    }
}

impl Pod {
    /// Returns the pod's volumes that may need a driver. Others, such as ConfigMaps, are skipped.
    pub(super) fn volumes(&self) -> Vec<PodVolume> {
        let mut volumes = Vec::new();
        for volume in &self.spec.volumes {
            if let Some(reference) = self.reference(volume) {
                volumes.push(PodVolume {
                    pod: self.full_name(),
                    node: self.spec.node_name.clone(),
                    reference,
                });
            }
        }
        volumes
    }

    /// Returns the pod's start time if it is still pending and has no sandbox yet.
    pub(super) fn waiting_since(&self) -> Option<Timestamp> {
        let mut conditions = self.status.conditions.iter();
        let has_sandbox =
            conditions.any(|one| one.r#type == "PodReadyToStartContainers" && one.status == "True");
        if has_sandbox || self.status.phase != "Pending" {
            return None;
        }
        self.status.start_time
    }

    pub(super) fn full_name(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    fn reference(&self, volume: &Value) -> Option<Reference> {
        let volume_name = volume["name"].as_str()?;

        let manifest = || json!({"kind": "Pod", "spec": {"volumes": [volume]}});
        if let Some(source) = Source::of(volume, manifest) {
            let name = format!("{}:{volume_name}", self.full_name());
            return Some(Reference::Inline(Volume { name, source }));
        }

        let claim = if let Some(claim) = volume["persistentVolumeClaim"]["claimName"].as_str() {
            claim.to_owned()
        } else if volume["ephemeral"].is_object() {
            // This is how Kubernetes names the claim of a generic ephemeral volume.
            format!("{}-{volume_name}", self.metadata.name)
        } else {
            return None;
        };
        Some(Reference::Claim(ClaimName {
            namespace: self.metadata.namespace.clone(),
            name: claim,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::migration::InTreePlugin;

    /// Returns how the pod `shop/web` refers to a volume, or `None` if the survey skips the volume.
    fn reference(volume: Value) -> Option<Reference> {
        let pod = json!({
            "metadata": {"namespace": "shop", "name": "web"},
            "spec": {"nodeName": "a", "volumes": [volume]},
        });
        let kept = Pod::deserialize(pod).unwrap().volumes().pop()?;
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
        assert_eq!(reference(volume), Some(Reference::Inline(expected)));
    }

    #[test]
    fn a_claim_is_in_its_pods_namespace() {
        let volume = json!({"name": "v", "persistentVolumeClaim": {"claimName": "data"}});
        assert_eq!(reference(volume), Some(Reference::Claim(claim("data"))));
    }

    #[test]
    fn an_ephemeral_volume_has_a_claim_named_after_pod_and_volume() {
        let volume = json!({"name": "v", "ephemeral": {}});
        assert_eq!(reference(volume), Some(Reference::Claim(claim("web-v"))));
    }

    #[test]
    fn a_volume_that_needs_no_driver_is_skipped() {
        assert_eq!(reference(json!({"name": "v", "emptyDir": {}})), None);
    }

    #[test]
    fn an_in_tree_volume_is_classified_by_whether_it_can_be_translated() {
        let source = |id| ebs_volume(id, "Bound").volume().unwrap().source;
        let plugin = InTreePlugin::AwsEbs;
        assert_eq!(source("vol-1"), Source::InTree(plugin));
        assert_eq!(source("aws://a/b"), Source::Untranslatable(plugin));
    }

    #[test]
    fn a_pod_waits_from_its_start_until_it_has_a_sandbox() {
        let waits = |phase: &str, has_sandbox: &str| {
            let status = json!({
                "phase": phase,
                "startTime": "2026-01-01T12:00:00Z",
                "conditions": [{"type": "PodReadyToStartContainers", "status": has_sandbox}],
            });
            let pod = Pod::deserialize(json!({"metadata": {}, "spec": {}, "status": status}));
            pod.unwrap().waiting_since().is_some()
        };
        assert!(waits("Pending", "False"));
        assert!(!waits("Pending", "True"));
        assert!(!waits("Running", "False"));
    }

    #[test]
    fn a_volume_has_its_claim_until_it_is_released() {
        assert_eq!(ebs_volume("vol-1", "Bound").claim(), Some(claim("data")));
        assert_eq!(ebs_volume("vol-1", "Released").claim(), None);
        assert_eq!(ebs_volume("vol-1", "Failed").claim(), None);
    }
}
