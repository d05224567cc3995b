//! A DaemonSet.

use nodeplug_kube::objects::{Labels, Metadata, PodSpec};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DaemonSet {
    pub(crate) metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    template: Template,
    update_strategy: serde_json::Value,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
    spec: PodSpec,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    desired_number_scheduled: u64,
    number_ready: u64,
}

impl DaemonSet {
    pub(crate) fn template(&self) -> &PodSpec {
        &self.spec.template.spec
    }

    pub(crate) fn template_labels(&self) -> &Labels {
        &self.spec.template.metadata.labels
    }

    /// Whether an update starts a node's new pod before it stops the old one.
    pub(crate) fn has_max_surge(&self) -> bool {
        let surge = &self.spec.update_strategy["rollingUpdate"]["maxSurge"];
        !surge.is_null() && surge != 0 && surge != "0%"
    }

    /// Whether the DaemonSet targets several nodes, and has a ready pod on at least one.
    pub(crate) fn may_work_on_other_nodes(&self) -> bool {
        self.status.desired_number_scheduled > 1 && self.status.number_ready > 0
    }

    /// Whether the DaemonSet has a ready pod on every node that should have one.
    pub(crate) fn is_ready(&self) -> bool {
        self.status.number_ready >= self.status.desired_number_scheduled
    }
}
