//! The stages in the life of a pod, a volume or a device, and the stage that a pod is waiting in.

use k8s_openapi::jiff::Timestamp;

use super::objects::{
    Condition, ContainerStatus, Pod, RETRY_SECONDS, seconds_between, seconds_since,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    PodCreation,
    Provisioning,
    Binding,
    Scheduling,
    Admission,
    Attach,
    Mount,
    FsGroup,
    DevicePreparation,
    Sandbox,
    ContainerStart,
    Use,
    Resize,
    Termination,
    Unmount,
    Detach,
    Deletion,
}

impl Stage {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::PodCreation => "pod creation",
            Self::Provisioning => "provisioning",
            Self::Binding => "binding",
            Self::Scheduling => "scheduling",
            Self::Admission => "admission",
            Self::Attach => "attach",
            Self::Mount => "mount",
            Self::FsGroup => "fsGroup",
            Self::DevicePreparation => "device preparation",
            Self::Sandbox => "sandbox creation",
            Self::ContainerStart => "container start",
            Self::Use => "use",
            Self::Resize => "resize",
            Self::Termination => "termination",
            Self::Unmount => "unmount",
            Self::Detach => "detach",
            Self::Deletion => "deletion",
        }
    }

    /// Returns the component that normally completes the stage.
    pub(crate) fn component(self) -> Option<&'static str> {
        Some(match self {
            Self::PodCreation | Self::Binding | Self::Deletion => "kube-controller-manager",
            Self::Provisioning => "the provisioner",
            Self::Scheduling => "the scheduler",
            Self::Attach | Self::Detach => "the driver's attacher",
            Self::Resize => "the driver's resizer",
            Self::Use => return None,
            _ => "the kubelet",
        })
    }
}

/// The first stage that a pod has not completed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PodStage {
    pub(crate) stage: Stage,
    pub(crate) since: Option<Timestamp>,
}

impl PodStage {
    /// Returns `None` for a pod that is running normally, or that has run and finished.
    pub(crate) fn of(pod: &Pod, now: Timestamp) -> Option<Self> {
        let changed =
            |kind: &str| Condition::find(&pod.status.conditions, kind)?.last_transition_time;
        let created = pod.metadata.creation_timestamp;
        let (stage, since) = if pod.is_being_deleted() {
            (Stage::Termination, pod.metadata.deletion_requested_at())
        } else if was_rejected(pod) {
            (Stage::Admission, pod.status.start_time)
        } else if pod.has_terminated() {
            return None;
        } else if !pod.is_scheduled() {
            (Stage::Scheduling, created)
        } else if pod.is_being_prepared() {
            (
                Stage::Mount,
                changed("PodReadyToStartContainers").or(changed("PodScheduled")),
            )
        } else if pod
            .container_statuses()
            .any(|it| is_failing(pod, it, now) || it.state.waiting.is_some())
        {
            // Each init container that starts or succeeds is progress.
            let steps = pod
                .status
                .init_container_statuses
                .iter()
                .filter(|it| !is_failing(pod, it, now));
            let last_step = steps
                .filter_map(|it| {
                    it.running_since()
                        .or_else(|| it.state.terminated.as_ref()?.finished_at)
                })
                .max();
            (
                Stage::ContainerStart,
                changed("ContainersReady")
                    .max(changed("Initialized"))
                    .max(last_step),
            )
        } else if pod.container_statuses().next().is_some() && pod.has_no_running_container() {
            let exits = pod
                .container_statuses()
                .filter_map(|it| it.last_termination()?.finished_at);
            (Stage::ContainerStart, exits.max())
        } else {
            return None;
        };
        Some(Self {
            stage,
            since: since.or(created),
        })
    }

    /// Whether the pod has been in this stage for so long that it may be stuck.
    pub(crate) fn is_overdue(self, pod: &Pod, now: Timestamp) -> bool {
        match self.stage {
            Stage::Termination => {
                seconds_since(pod.metadata.deletion_timestamp, now) > RETRY_SECONDS
            }
            Stage::Admission => true,
            // A container that is ready between its crashes keeps resetting the stage's time.
            Stage::ContainerStart
                if pod
                    .container_statuses()
                    .any(|it| it.restart_count >= 2 && is_failing(pod, it, now)) =>
            {
                true
            }
            // An init container may run, and a sidecar may take to start, any length of time.
            Stage::ContainerStart if runs_healthy_init_container(pod, now) => false,
            _ => seconds_since(self.since, now) > RETRY_SECONDS,
        }
    }
}

fn runs_healthy_init_container(pod: &Pod, now: Timestamp) -> bool {
    pod.spec.init_containers.iter().any(|container| {
        pod.container_status(&container.name).is_some_and(|it| {
            let is_running_to_completion =
                pod.spec.is_regular_init_container(container) && it.running_since().is_some();
            (is_running_to_completion || awaits_startup_probe(it)) && !is_failing(pod, it, now)
        })
    })
}

/// Whether the kubelet has refused to admit the pod, because of its devices or its volumes.
pub(crate) fn was_rejected(pod: &Pod) -> bool {
    let reason = pod.status.reason.as_str();
    let lacks_devices = reason.starts_with("OutOf") && reason.contains('/');
    pod.status.phase == "Failed"
        && (lacks_devices
            || [
                "UnexpectedAdmissionError",
                "VolumeAttachmentLimitExceeded",
                "TopologyAffinityError",
            ]
            .contains(&reason))
}

/// Whether the container cannot be created, or keeps exiting.
pub(crate) fn is_failing(pod: &Pod, status: &ContainerStatus, now: Timestamp) -> bool {
    // A program that should keep running may also exit with 0, again and again.
    let keeps_completing =
        status.restart_count >= 2 && is_restarted_after_success(pod, &status.name);
    let is_between_restarts = status.restart_count > 0
        && status
            .state
            .terminated
            .as_ref()
            .is_some_and(|exit| exit.exit_code != 0 || keeps_completing);
    let waits_after_error = status
        .waiting_reason()
        .is_some_and(|reason| !["ContainerCreating", "PodInitializing"].contains(&reason));
    let has_failed = status
        .last_termination()
        .is_some_and(|exit| exit.exit_code != 0);
    let has_just_restarted = status.is_crash_looping(now)
        && ((has_failed && !status.ready)
            || seconds_since(status.running_since(), now) < RETRY_SECONDS);
    waits_after_error
        || is_between_restarts
        || has_just_restarted
        || keeps_failing_startup_probe(status, now)
}

fn is_restarted_after_success(pod: &Pod, name: &str) -> bool {
    match pod.spec.init_containers.iter().find(|it| it.name == name) {
        Some(container) => !pod.spec.is_regular_init_container(container),
        None => !["Never", "OnFailure"].contains(&pod.spec.restart_policy.as_str()),
    }
}

fn awaits_startup_probe(status: &ContainerStatus) -> bool {
    status.running_since().is_some() && status.started == Some(false)
}

/// A container that the kubelet stops for its startup probe may have run for long, and may exit with 0.
fn keeps_failing_startup_probe(status: &ContainerStatus, now: Timestamp) -> bool {
    // A longer run had passed its probe, and was ended by something else, such as a reboot.
    const LONGEST_PROBE_SECONDS: i64 = 3600;
    let last_run = status
        .last_termination()
        .and_then(|run| Some(seconds_between(run.started_at?, run.finished_at?)));
    awaits_startup_probe(status)
        && status.restart_count >= 2
        && last_run.is_some_and(|seconds| {
            // The probe ends each run after the same time, so a run that has lasted longer is different.
            seconds < LONGEST_PROBE_SECONDS
                && seconds_since(status.running_since(), now) <= seconds + RETRY_SECONDS
        })
}
