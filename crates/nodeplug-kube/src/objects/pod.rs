//! A Pod and its status.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::meta::{Condition, Metadata};
use super::pod_spec::{PodResourceClaim, PodSpec};

/// The kubelet resets a container's crash back-off once the container has run for this many
/// seconds.
const CRASH_BACKOFF_RESET_SECS: i64 = 600;
/// How many seconds the kubelet may take to report that a container has terminated.
const STATUS_DELAY_SECS: i64 = 5;

/// A Pod.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Pod {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The desired state.
    pub spec: PodSpec,
    /// The state that the kubelet and the controllers report.
    pub status: PodStatus,
}

/// A Pod's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodStatus {
    /// `Pending`, `Running`, `Succeeded`, `Failed` or `Unknown`.
    pub phase: String,
    /// A short reason for the phase, such as `Evicted`.
    pub reason: String,
    /// The explanation of the phase, such as why the kubelet rejected the pod.
    pub message: String,
    /// When the kubelet accepted the pod.
    pub start_time: Option<Timestamp>,
    /// The pod's conditions, such as `PodScheduled`.
    pub conditions: Vec<Condition>,
    /// The status of each init container.
    pub init_container_statuses: Vec<ContainerStatus>,
    /// The status of each regular container.
    pub container_statuses: Vec<ContainerStatus>,
    /// The ResourceClaims that were created from the pod's templates.
    pub resource_claim_statuses: Vec<PodResourceClaim>,
    /// Set if DRA serves the pod's requests for extended resources.
    pub extended_resource_claim_status: Option<ExtendedResourceClaimStatus>,
}

/// A Pod's `status.extendedResourceClaimStatus`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ExtendedResourceClaimStatus {
    /// The ResourceClaim that the scheduler has created for the pod.
    pub resource_claim_name: String,
    /// The claim's request for each container and resource.
    pub request_mappings: Vec<RequestMapping>,
}

/// Says which request of a ResourceClaim provides an extended resource to a container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RequestMapping {
    /// The container's name.
    pub container_name: String,
    /// The extended resource's name.
    pub resource_name: String,
    /// The name of the request in the ResourceClaim.
    pub request_name: String,
}

/// The status of one container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ContainerStatus {
    /// The container's name.
    pub name: String,
    /// Whether the container passes its readiness probe.
    pub ready: bool,
    /// False for a running container until its startup probe has passed.
    pub started: Option<bool>,
    /// How many times the container has been restarted.
    pub restart_count: u32,
    /// The current state.
    pub state: ContainerState,
    /// The state in which the previous run ended.
    pub last_state: ContainerState,
    /// The health of the container's devices, if the kubelet reports it.
    pub allocated_resources_status: Vec<ResourceStatus>,
}

/// The health of the devices that a container has of one resource or claim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ResourceStatus {
    /// The resource's name, or `claim:` followed by the pod's name for the claim.
    pub name: String,
    /// One entry for each device.
    pub resources: Vec<ResourceHealth>,
}

/// The health of one device.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ResourceHealth {
    /// The device's ID.
    #[serde(rename = "resourceID")]
    pub resource_id: String,
    /// `Healthy`, `Unhealthy` or `Unknown`.
    pub health: String,
    /// The DRA driver's explanation, if it has given one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

/// The state of a container. At most one of the fields is set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ContainerState {
    /// Set if the container has not started.
    pub waiting: Option<Waiting>,
    /// Set if the container is running.
    pub running: Option<Running>,
    /// Set if the container has exited.
    pub terminated: Option<Terminated>,
}

/// The details of a container that has not started.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Waiting {
    /// A short reason, such as `CrashLoopBackOff`.
    pub reason: String,
    /// The explanation for a human reader.
    pub message: String,
}

/// The details of a running container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Running {
    /// When the container started.
    pub started_at: Option<Timestamp>,
}

/// The details of a container that has exited.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Terminated {
    /// The exit code.
    pub exit_code: i32,
    /// A short reason, such as `OOMKilled`.
    pub reason: String,
    /// The container's termination message.
    pub message: String,
    /// When the container started.
    pub started_at: Option<Timestamp>,
    /// When the container exited.
    pub finished_at: Option<Timestamp>,
}

impl Pod {
    /// Returns the name of the pod's node. For a DaemonSet's pod that is not scheduled yet, this is
    /// the node that the pod's affinity names.
    pub fn node(&self) -> Option<&str> {
        if self.is_scheduled() {
            return Some(&self.spec.node_name);
        }
        self.spec.required_affinity()?.pinned_node()
    }

    /// Returns whether the pod is bound to a node.
    pub fn is_scheduled(&self) -> bool {
        !self.spec.node_name.is_empty()
    }

    /// Returns the scheduler's message, if the pod cannot be scheduled.
    pub fn scheduler_message(&self) -> Option<&str> {
        let condition = Condition::find(&self.status.conditions, "PodScheduled")?;
        if condition.is_true() {
            return None;
        }
        Some(&condition.message)
    }

    /// Returns whether the pod's phase is `Pending`.
    pub fn is_pending(&self) -> bool {
        self.status.phase == "Pending"
    }

    /// Returns whether none of the pod's containers is running. The phase does not show this: after
    /// a reboot, the phase stays `Running` while the pod waits for its volumes again.
    pub fn has_no_running_container(&self) -> bool {
        let mut statuses = self.container_statuses();
        statuses.all(|status| status.running_since().is_none())
    }

    /// Returns whether the pod's phase is `Succeeded` or `Failed`.
    pub fn has_terminated(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// Returns whether the pod's deletion has been requested.
    pub fn is_being_deleted(&self) -> bool {
        self.metadata.is_being_deleted()
    }

    /// Returns whether the kubelet has created the pod's sandbox.
    pub fn has_sandbox(&self) -> bool {
        Condition::find(&self.status.conditions, "PodReadyToStartContainers")
            .is_some_and(Condition::is_true)
    }

    /// Returns whether the kubelet is still setting up the pod's volumes and resource claims. Once
    /// the setup has finished, the pod's Events about those volumes and claims are obsolete. The
    /// kubelet repeats the setup after a reboot, while the pod's phase stays `Running`.
    pub fn is_being_prepared(&self) -> bool {
        let are_all_being_created = self.container_statuses().all(|status| {
            matches!(
                status.waiting_reason(),
                Some("ContainerCreating" | "PodInitializing")
            )
        });
        let is_first_start = self.is_pending() && !self.has_sandbox() && are_all_being_created;
        let has_lost_sandbox = self.status.phase == "Running"
            && self.has_no_running_container()
            && Condition::find(&self.status.conditions, "PodReadyToStartContainers")
                .is_some_and(|condition| !condition.is_true());
        self.is_scheduled() && !self.is_being_deleted() && (is_first_start || has_lost_sandbox)
    }

    /// Returns the statuses of all containers, starting with the init containers.
    pub fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        let init = self.status.init_container_statuses.iter();
        init.chain(&self.status.container_statuses)
    }

    /// Returns the resource and the ID of each of the pod's devices that is reported as unhealthy.
    pub fn unhealthy_devices(&self) -> impl Iterator<Item = (&str, &str)> {
        let resources = self
            .container_statuses()
            .flat_map(|it| &it.allocated_resources_status);
        resources.flat_map(|resource| {
            let unhealthy = resource
                .resources
                .iter()
                .filter(|it| it.health == "Unhealthy");
            unhealthy.map(|it| (resource.name.as_str(), it.resource_id.as_str()))
        })
    }

    /// Returns the status of the container or init container with this name.
    pub fn container_status(&self, name: &str) -> Option<&ContainerStatus> {
        self.container_statuses().find(|status| status.name == name)
    }

    /// Returns whether the object with this metadata is one of the pod's owners.
    pub fn is_owned_by(&self, owner: &Metadata) -> bool {
        self.metadata.is_owned_by(&owner.uid)
    }
}

impl ContainerStatus {
    /// Returns the reason why the container is waiting, if it is.
    pub fn waiting_reason(&self) -> Option<&str> {
        Some(&self.state.waiting.as_ref()?.reason)
    }

    /// Returns whether the container is waiting for its first start, with no error so far.
    pub fn is_being_created(&self) -> bool {
        let is_first_start = self.last_state.terminated.is_none();
        is_first_start
            && matches!(
                self.waiting_reason(),
                Some("ContainerCreating" | "PodInitializing")
            )
    }

    /// Returns when the container started, if it is running.
    pub fn running_since(&self) -> Option<Timestamp> {
        self.state.running.as_ref()?.started_at
    }

    /// Returns whether the container is running but appears to be in a crash loop: it has restarted
    /// repeatedly, and has not yet run longer than it did last time.
    pub fn is_crash_looping(&self, now: Timestamp) -> bool {
        let last_run_secs = self
            .last_state
            .terminated
            .as_ref()
            .and_then(|run| Some(run.finished_at?.duration_since(run.started_at?).as_secs()));
        let (Some(since), Some(last_run_secs)) = (self.running_since(), last_run_secs) else {
            return false;
        };
        self.restart_count >= 2
            && last_run_secs < CRASH_BACKOFF_RESET_SECS
            && now.duration_since(since).as_secs() <= last_run_secs + STATUS_DELAY_SECS
    }

    /// Returns the container's most recent termination.
    pub fn last_termination(&self) -> Option<&Terminated> {
        self.state
            .terminated
            .as_ref()
            .or(self.last_state.terminated.as_ref())
    }
}
