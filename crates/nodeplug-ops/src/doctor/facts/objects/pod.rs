//! A Pod and its status.

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use super::meta::{Condition, Metadata, seconds};
use super::pod_spec::PodSpec;

/// A busy node always has some pod that is starting. A pod counts as stuck only after this many
/// seconds.
pub(crate) const POD_START_SECONDS: i64 = 60;
/// The kubelet resets a container's crash back-off after it has run for this many seconds.
const LONGEST_CRASH_LOOP_RUN: i64 = 600;
/// How many seconds the kubelet may take to report that a container has terminated.
const STATUS_DELAY: i64 = 5;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pod {
    pub(crate) metadata: Metadata,
    pub(crate) spec: PodSpec,
    pub(crate) status: PodStatus,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodStatus {
    pub(crate) phase: String,
    pub(crate) message: String,
    conditions: Vec<Condition>,
    pub(crate) init_container_statuses: Vec<ContainerStatus>,
    pub(crate) container_statuses: Vec<ContainerStatus>,
    pub(crate) resource_claim_statuses: Vec<ClaimStatus>,
    /// Set if DRA serves the pod's requests for extended resources.
    pub(crate) extended_resource_claim_status: Option<ClaimStatus>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClaimStatus {
    pub(crate) name: String,
    pub(crate) resource_claim_name: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ContainerStatus {
    pub(crate) name: String,
    pub(crate) ready: bool,
    pub(crate) restart_count: u32,
    pub(crate) state: State,
    pub(crate) last_state: State,
}

/// At most one of these is set.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    pub(crate) waiting: Option<Waiting>,
    pub(crate) running: Option<Running>,
    pub(crate) terminated: Option<Terminated>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Waiting {
    pub(crate) reason: String,
    pub(crate) message: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Running {
    pub(crate) started_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Terminated {
    pub(crate) exit_code: i32,
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) started_at: Option<Timestamp>,
    pub(crate) finished_at: Option<Timestamp>,
}

impl Pod {
    /// Returns the pod's node. A DaemonSet's pod names its node in its affinity even before it is
    /// scheduled.
    pub(crate) fn node(&self) -> Option<&str> {
        if self.is_scheduled() {
            return Some(&self.spec.node_name);
        }
        self.spec.required_affinity()?.only_node()
    }

    pub(crate) fn is_scheduled(&self) -> bool {
        !self.spec.node_name.is_empty()
    }

    /// Returns the scheduler's message, if the pod cannot be scheduled.
    pub(crate) fn scheduler_message(&self) -> Option<&str> {
        let condition = Condition::find(&self.status.conditions, "PodScheduled")?;
        if condition.is_true() {
            return None;
        }
        Some(&condition.message)
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.status.phase == "Pending"
    }

    /// Whether none of the pod's containers is running. The phase does not show this: after a
    /// reboot, a pod stays `Running` while it waits for its volumes again.
    pub(crate) fn has_no_running_container(&self) -> bool {
        let mut statuses = self.container_statuses();
        statuses.all(|status| status.running_since().is_none())
    }

    pub(crate) fn has_terminated(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub(crate) fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether the kubelet is still setting up the pod's volumes and resource claims. Once it has
    /// finished, the events about them are obsolete.
    pub(crate) fn is_being_prepared(&self) -> bool {
        let has_sandbox = Condition::find(&self.status.conditions, "PodReadyToStartContainers")
            .is_some_and(Condition::is_true);
        let is_untouched = self
            .container_statuses()
            .all(ContainerStatus::is_being_created);
        self.is_scheduled() && self.is_pending() && !has_sandbox && is_untouched
    }

    /// Returns the statuses of all containers, starting with the init containers.
    pub(crate) fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        let init = self.status.init_container_statuses.iter();
        init.chain(&self.status.container_statuses)
    }

    pub(crate) fn container_status(&self, name: &str) -> Option<&ContainerStatus> {
        self.container_statuses().find(|status| status.name == name)
    }

    pub(crate) fn is_owned_by(&self, owner: &Metadata) -> bool {
        let mut owners = self.metadata.owner_references.iter();
        owners.any(|reference| reference.uid == owner.uid)
    }
}

impl ContainerStatus {
    pub(crate) fn waiting_reason(&self) -> Option<&str> {
        Some(&self.state.waiting.as_ref()?.reason)
    }

    pub(crate) fn is_being_created(&self) -> bool {
        let is_first_start = self.last_state.terminated.is_none();
        is_first_start
            && matches!(
                self.waiting_reason(),
                Some("ContainerCreating" | "PodInitializing")
            )
    }

    pub(crate) fn running_since(&self) -> Option<Timestamp> {
        self.state.running.as_ref()?.started_at
    }

    /// Whether the container is running but appears to be in a crash loop: it has restarted
    /// repeatedly, and has not yet run longer than it did last time.
    pub(crate) fn is_crash_looping(&self, now: Timestamp) -> bool {
        let last_run = self
            .last_state
            .terminated
            .as_ref()
            .and_then(|run| Some(seconds(run.started_at?, run.finished_at?)));
        let (Some(since), Some(last_run)) = (self.running_since(), last_run) else {
            return false;
        };
        self.restart_count >= 2
            && last_run < LONGEST_CRASH_LOOP_RUN
            && seconds(since, now) <= last_run + STATUS_DELAY
    }

    /// Returns the container's most recent termination.
    pub(crate) fn last_exit(&self) -> Option<&Terminated> {
        self.state
            .terminated
            .as_ref()
            .or(self.last_state.terminated.as_ref())
    }
}
