//! A DaemonSet.

use serde::Deserialize;

use super::meta::{Labels, Metadata};
use super::pod_spec::PodSpec;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DaemonSet {
    pub(crate) metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Spec {
    template: Template,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
    spec: PodSpec,
}

#[derive(Debug, Clone, Default, Deserialize)]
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

    /// Whether every node that should have a pod of it has one that is ready.
    pub(crate) fn is_ready(&self) -> bool {
        self.status.number_ready >= self.status.desired_number_scheduled
    }
}
