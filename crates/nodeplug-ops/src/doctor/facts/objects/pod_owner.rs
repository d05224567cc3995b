//! An object that creates pods from a template.

use nodeplug_kube::api::paths::encode;
use nodeplug_kube::objects::{Condition, LabelSelector, Metadata, PodSpec};
use serde::{Deserialize, Serialize};

/// A kind of object that creates pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are Kubernetes' names")]
pub enum OwnerKind {
    Deployment,
    ReplicaSet,
    StatefulSet,
    DaemonSet,
    Job,
}

/// The fields that all kinds in [`OwnerKind`] have in common.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PodOwner {
    pub(crate) metadata: Metadata,
    pub(crate) spec: Spec,
    pub(crate) status: Status,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    pub(crate) replicas: Option<u32>,
    pub(crate) selector: LabelSelector,
    template: Template,
    strategy: Strategy,
    paused: bool,
    suspend: bool,
    parallelism: Option<u32>,
    completions: Option<u32>,
    #[serde(rename = "managedBy")]
    managed_by: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Strategy {
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) conditions: Vec<Condition>,
    replicas: u32,
    desired_number_scheduled: u32,
    current_number_scheduled: u32,
    available_replicas: u32,
    observed_generation: Option<i64>,
    active: u32,
    succeeded: u32,
    failed: u32,
}

impl OwnerKind {
    const ALL: [Self; 5] = [
        Self::Deployment,
        Self::ReplicaSet,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::Job,
    ];

    pub(crate) fn from_name(kind: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.to_string() == kind)
    }

    /// Returns the kind as kubectl takes it, such as `deployment`.
    pub(crate) fn lower_case(self) -> String {
        self.to_string().to_lowercase()
    }

    /// Returns the API path of the objects in one namespace, or in all of them.
    pub(crate) fn collection(self, namespace: Option<&str>) -> String {
        let group = if self == Self::Job { "batch" } else { "apps" };
        let scope = namespace.map(|name| format!("/namespaces/{}", encode(name)));
        format!(
            "/apis/{group}/v1{}/{}s",
            scope.unwrap_or_default(),
            self.lower_case()
        )
    }
}

impl std::fmt::Display for OwnerKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

impl PodOwner {
    pub(crate) fn template(&self) -> &PodSpec {
        &self.spec.template.spec
    }

    /// Whether this is a Deployment that starts new pods before it stops the old ones.
    pub(crate) fn has_rolling_update(&self) -> bool {
        self.spec.strategy.kind == "RollingUpdate"
    }

    /// Returns the condition in which a Deployment or a ReplicaSet reports that it cannot create a pod.
    pub(crate) fn replica_failure(&self) -> Option<&Condition> {
        Condition::find(&self.status.conditions, "ReplicaFailure").filter(|it| it.is_true())
    }

    /// If the object's controller should create a pod now, returns how many pods the object has by its
    /// status.
    pub(crate) fn pod_count_if_creation_is_due(&self, kind: OwnerKind) -> Option<u32> {
        let (spec, status) = (&self.spec, &self.status);
        let is_due = match kind {
            // A StatefulSet creates its next pod once the earlier ones are available.
            OwnerKind::StatefulSet => {
                self.lacks_pods(kind) && status.available_replicas == status.replicas
            }
            // The controller has not seen a DaemonSet that has no observed generation.
            OwnerKind::DaemonSet => self.lacks_pods(kind) || status.observed_generation.is_none(),
            // A Job waits between two attempts. Another controller may run its pods elsewhere.
            OwnerKind::Job => {
                let manager = spec.managed_by.as_deref();
                self.lacks_pods(kind)
                    && status.failed == 0
                    && manager.is_none_or(|it| it == "kubernetes.io/job-controller")
            }
            _ => self.lacks_pods(kind) && status.replicas == 0,
        };
        let count = match kind {
            OwnerKind::DaemonSet => status.current_number_scheduled,
            OwnerKind::Job => status.active,
            _ => status.replicas,
        };
        (is_due && !spec.paused && !spec.suspend && !self.metadata.is_being_deleted())
            .then_some(count)
    }

    /// Whether the object has fewer pods than it should have.
    pub(crate) fn lacks_pods(&self, kind: OwnerKind) -> bool {
        let status = &self.status;
        match kind {
            OwnerKind::DaemonSet => {
                status.current_number_scheduled < status.desired_number_scheduled
            }
            // A Job that has finished or is suspended has a condition.
            OwnerKind::Job => {
                let remaining = match self.spec.completions {
                    Some(completions) => completions.saturating_sub(status.succeeded),
                    // Such a Job starts no more pods once one has succeeded.
                    None if status.succeeded > 0 => 0,
                    None => u32::MAX,
                };
                status.active < self.spec.parallelism.unwrap_or(1).min(remaining)
                    && !status.conditions.iter().any(Condition::is_true)
            }
            _ => status.replicas < self.spec.replicas.unwrap_or(1),
        }
    }
}
