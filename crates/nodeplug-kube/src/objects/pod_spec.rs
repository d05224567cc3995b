//! The spec of a Pod, or of a pod template.

use std::collections::BTreeMap;

use nodeplug_wire::names;
use serde::{Deserialize, Serialize};

use super::meta::{Labels, null_as_default};
use super::node::Taint;
use super::node_selector::NodeSelector;
use super::quantity::Quantity;
use super::volume::Volume;

/// A Pod's `spec`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodSpec {
    /// The node that the pod is bound to. It is empty until the pod is scheduled.
    pub node_name: String,
    /// The scheduler that is responsible for the pod.
    pub scheduler_name: String,
    /// The labels that the pod's node must have.
    pub node_selector: Labels,
    affinity: Affinity,
    /// The taints that the pod tolerates.
    pub tolerations: Vec<Toleration>,
    /// Whether the pod uses the node's network namespace.
    pub host_network: bool,
    /// The pod's ServiceAccount.
    pub service_account_name: String,
    /// The security settings that apply to all containers.
    #[serde(deserialize_with = "null_as_default")]
    pub security_context: PodSecurityContext,
    /// The init containers, in the order in which they start.
    #[serde(deserialize_with = "null_as_default")]
    pub init_containers: Vec<Container>,
    /// `Always`, `OnFailure` or `Never`.
    pub restart_policy: String,
    /// The regular containers.
    #[serde(deserialize_with = "null_as_default")]
    pub containers: Vec<Container>,
    /// The volumes that the containers may mount.
    #[serde(deserialize_with = "null_as_default")]
    pub volumes: Vec<Volume>,
    /// The ResourceClaims that the containers may use.
    #[serde(deserialize_with = "null_as_default")]
    pub resource_claims: Vec<PodResourceClaim>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

/// A Pod's `spec.securityContext`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodSecurityContext {
    /// The group that must own the files of the pod's volumes.
    pub fs_group: Option<i64>,
    /// `OnRootMismatch` or `Always`. Empty means `Always`.
    pub fs_group_change_policy: String,
}

/// A toleration, which lets a pod onto a node with a matching taint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Toleration {
    /// The taint's key. Empty matches every key.
    pub key: String,
    /// `Exists` or `Equal`. Empty means `Equal`.
    pub operator: String,
    /// The taint's value, for the operator `Equal`.
    pub value: String,
    /// The taint's effect. Empty matches every effect.
    pub effect: String,
}

/// A container or an init container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Container {
    /// The container's name.
    pub name: String,
    /// The container's image.
    pub image: String,
    /// The command that replaces the image's entry point.
    pub command: Vec<String>,
    /// The command's arguments.
    pub args: Vec<String>,
    /// The environment variables.
    pub env: Vec<EnvVar>,
    /// The volumes that the container mounts as file systems.
    pub volume_mounts: Vec<VolumeMount>,
    /// The volumes that the container uses as block devices.
    pub volume_devices: Vec<VolumeDevice>,
    /// The container's resource limits and claims.
    #[serde(deserialize_with = "null_as_default")]
    pub resources: Resources,
    /// An init container with `Always` is a sidecar, which runs alongside the other containers.
    pub restart_policy: String,
}

/// An environment variable.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct EnvVar {
    /// The variable's name.
    pub name: String,
    /// The value. It is empty if it comes from a Secret or a field reference.
    pub value: String,
}

/// An entry in a container's `volumeMounts`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeMount {
    /// The name of the pod's volume.
    pub name: String,
    /// The mount point in the container.
    pub mount_path: String,
    /// The directory of the volume that is mounted. Empty means its root.
    pub sub_path: String,
    /// Like `sub_path`, with references to environment variables, such as `$(POD_NAME)`.
    pub sub_path_expr: String,
    /// Whether the container may only read the volume.
    pub read_only: bool,
    /// `None`, `HostToContainer` or `Bidirectional`. Empty means `None`.
    pub mount_propagation: String,
}

/// An entry in a container's `volumeDevices`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeDevice {
    /// The name of the pod's volume.
    pub name: String,
}

/// A container's `resources`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Resources {
    /// The limit of each resource.
    #[serde(deserialize_with = "null_as_default")]
    pub limits: BTreeMap<String, Quantity>,
    /// The pod's ResourceClaims that the container uses.
    pub claims: Vec<ContainerClaim>,
}

/// An entry in a container's `resources.claims`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ContainerClaim {
    /// The name of an entry in the pod's `resourceClaims`.
    pub name: String,
    /// The one request of the claim that the container uses. Empty means all requests.
    pub request: String,
}

/// An entry in a pod's `spec.resourceClaims` or `status.resourceClaimStatuses`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodResourceClaim {
    /// The name by which the pod's containers refer to the claim.
    pub name: String,
    /// The ResourceClaim's name. In the spec, it is `None` if the claim is created from a template.
    pub resource_claim_name: Option<String>,
}

impl PodSpec {
    /// Returns the node affinity that the scheduler must satisfy.
    pub fn required_affinity(&self) -> Option<&NodeSelector> {
        self.affinity.node_affinity.required.as_ref()
    }

    /// Returns whether the pod can be scheduled despite the taint.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        let matches = |toleration: &Toleration| {
            (toleration.effect.is_empty() || toleration.effect == taint.effect)
                && (toleration.key.is_empty() || toleration.key == taint.key)
                && (toleration.operator == "Exists" || toleration.value == taint.value)
        };
        taint.effect == "PreferNoSchedule" || self.tolerations.iter().any(matches)
    }

    /// Returns all containers, starting with the init containers.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }

    /// Returns whether `container` is an init container that must finish before the other
    /// containers start. This is false for a sidecar, which keeps running.
    pub fn is_regular_init_container(&self, container: &Container) -> bool {
        let is_init = self
            .init_containers
            .iter()
            .any(|init| init.name == container.name);
        is_init && container.restart_policy != "Always"
    }

    /// Returns the number of devices of each resource that the pod needs at its peak.
    pub fn peak_device_counts(&self) -> BTreeMap<&str, u64> {
        let mut totals = BTreeMap::<&str, u64>::new();
        let mut init_container_counts = Vec::new();
        for container in self.all_containers() {
            for (resource, quantity) in &container.resources.limits {
                let count = quantity.count().unwrap_or(0);
                if count == 0 || names::check_resource_name(resource).is_err() {
                    continue;
                }
                let total = totals.entry(resource).or_default();
                if self.is_regular_init_container(container) {
                    // The sidecars that are listed earlier are already running.
                    init_container_counts.push((resource.as_str(), total.saturating_add(count)));
                } else {
                    *total = total.saturating_add(count);
                }
            }
        }

        // Later containers reuse the devices of an init container that has finished.
        for (resource, count) in init_container_counts {
            let total = totals.entry(resource).or_default();
            *total = count.max(*total);
        }
        totals
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn later_containers_reuse_the_devices_of_an_init_container() {
        let container = |name: &str, gpus: &str| json!({"name": name, "resources": {"limits": {"cpu": "1", "a.com/gpu": gpus}}});
        let peak_counts = |init_gpus: &str| {
            let spec = json!({
                "initContainers": [container("init", init_gpus)],
                "containers": [container("a", "1"), container("b", "2")],
            });
            let spec = PodSpec::deserialize(spec).unwrap();
            Vec::from_iter(spec.peak_device_counts().into_values())
        };
        assert_eq!(peak_counts("2"), [3]);
        assert_eq!(peak_counts("5"), [5]);
    }

    #[test]
    fn an_earlier_sidecar_keeps_its_devices_while_an_init_container_runs() {
        let gpus = |count: &str| json!({"limits": {"a.com/gpu": count}});
        let spec = json!({
            "initContainers": [
                {"name": "sidecar", "restartPolicy": "Always", "resources": gpus("1")},
                {"name": "init", "resources": gpus("2")},
            ],
            "containers": [{"name": "main", "resources": gpus("1")}],
        });

        let spec = PodSpec::deserialize(spec).unwrap();

        assert_eq!(spec.peak_device_counts()["a.com/gpu"], 3);
    }

    #[test]
    fn a_toleration_has_to_match_in_key_value_and_effect() {
        let taint =
            Taint::deserialize(json!({"key": "k", "value": "v", "effect": "NoSchedule"})).unwrap();
        let tolerates = |toleration: Value| {
            PodSpec::deserialize(json!({"tolerations": [toleration]}))
                .unwrap()
                .tolerates(&taint)
        };

        assert!(tolerates(json!({"operator": "Exists"})));
        assert!(tolerates(json!({"key": "k", "value": "v"})));
        assert!(!tolerates(json!({"key": "k", "value": "w"})));
        assert!(!tolerates(json!({"key": "j", "operator": "Exists"})));
        assert!(!tolerates(
            json!({"operator": "Exists", "effect": "NoExecute"})
        ));
    }
}
