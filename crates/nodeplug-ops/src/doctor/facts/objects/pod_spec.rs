//! The spec of a Pod, or of a DaemonSet's template.

use std::collections::BTreeMap;

use nodeplug_wire::names;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::NodeSelector;
use super::meta::Labels;
use super::node::{Taint, count};

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    pub(crate) node_name: String,
    pub(crate) node_selector: Labels,
    affinity: Affinity,
    pub(crate) tolerations: Vec<Toleration>,
    pub(crate) host_network: bool,
    pub(crate) init_containers: Vec<Container>,
    pub(crate) containers: Vec<Container>,
    pub(crate) volumes: Vec<Volume>,
    pub(crate) resource_claims: Vec<ClaimReference>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Container {
    pub(crate) name: String,
    pub(crate) image: String,
    pub(crate) command: Vec<String>,
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<Variable>,
    pub(crate) volume_mounts: Vec<VolumeMount>,
    resources: Resources,
    /// An init container with `Always` is a sidecar, which runs alongside the other containers.
    restart_policy: String,
}

/// An environment variable. Its value is empty if it comes from a Secret or a field reference.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) value: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VolumeMount {
    pub(crate) name: String,
    pub(crate) mount_path: String,
    pub(crate) sub_path: String,
    pub(crate) mount_propagation: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Volume {
    pub(crate) name: String,
    pub(crate) host_path: Option<HostPath>,
    /// Any other volume source, keyed by its field name.
    #[serde(flatten)]
    pub(crate) source: Map<String, Value>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct HostPath {
    pub(crate) path: String,
    #[serde(rename = "type")]
    pub(crate) kind: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClaimReference {
    pub(crate) name: String,
    /// `None` if the claim is created from a template.
    pub(crate) resource_claim_name: Option<String>,
}

impl PodSpec {
    pub(crate) fn required_affinity(&self) -> Option<&NodeSelector> {
        self.affinity.node_affinity.required.as_ref()
    }

    /// Whether the pod can be scheduled despite the taint.
    pub(crate) fn tolerates(&self, taint: &Taint) -> bool {
        let matches = |toleration: &Toleration| {
            (toleration.effect.is_empty() || toleration.effect == taint.effect)
                && (toleration.key.is_empty() || toleration.key == taint.key)
                && (toleration.operator == "Exists" || toleration.value == taint.value)
        };
        taint.effect == "PreferNoSchedule" || self.tolerations.iter().any(matches)
    }

    /// Returns all containers, starting with the init containers.
    pub(crate) fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }

    /// Whether this is an init container that must finish before the other containers start.
    pub(crate) fn runs_once(&self, container: &Container) -> bool {
        let is_init = self
            .init_containers
            .iter()
            .any(|init| init.name == container.name);
        is_init && container.restart_policy != "Always"
    }

    /// Returns the number of devices of each resource that the pod needs at its peak.
    pub(crate) fn devices(&self) -> BTreeMap<&str, u64> {
        let mut together = BTreeMap::<&str, u64>::new();
        let mut alone = Vec::new();
        for container in self.all_containers() {
            for (resource, quantity) in &container.resources.limits {
                let wanted = count(quantity);
                if wanted == 0 || names::check_resource_name(resource).is_err() {
                    continue;
                }
                let total = together.entry(resource).or_default();
                if self.runs_once(container) {
                    alone.push((resource.as_str(), wanted));
                } else {
                    *total = total.saturating_add(wanted);
                }
            }
        }

        // Later containers reuse the devices of an init container that has finished.
        for (resource, wanted) in alone {
            let total = together.entry(resource).or_default();
            *total = wanted.max(*total);
        }
        together
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_init_containers_devices_are_reused() {
        let container = |name: &str, gpus: &str| json!({"name": name, "resources": {"limits": {"cpu": "1", "a.com/gpu": gpus}}});
        let needed = |init: &str| {
            let spec = json!({
                "initContainers": [container("init", init)],
                "containers": [container("a", "1"), container("b", "2")],
            });
            let spec = PodSpec::deserialize(spec).unwrap();
            Vec::from_iter(spec.devices().into_values())
        };
        assert_eq!(needed("2"), [3]);
        assert_eq!(needed("5"), [5]);
    }

    #[test]
    fn a_toleration_has_to_match_in_key_value_and_effect() {
        let taint =
            Taint::deserialize(json!({"key": "k", "value": "v", "effect": "NoSchedule"})).unwrap();
        let tolerated = |toleration: Value| {
            PodSpec::deserialize(json!({"tolerations": [toleration]}))
                .unwrap()
                .tolerates(&taint)
        };

        assert!(tolerated(json!({"operator": "Exists"})));
        assert!(tolerated(json!({"key": "k", "value": "v"})));
        assert!(!tolerated(json!({"key": "k", "value": "w"})));
        assert!(!tolerated(json!({"key": "j", "operator": "Exists"})));
        assert!(!tolerated(
            json!({"operator": "Exists", "effect": "NoExecute"})
        ));
    }
}
