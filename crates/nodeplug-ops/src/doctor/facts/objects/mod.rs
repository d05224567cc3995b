//! The Kubernetes objects that `doctor` reads.
//!
//! Most are the shared types of [`nodeplug_kube::objects`]. The kinds that only `doctor` reads are
//! defined here. Like the shared types, they have only the fields that are used. Their methods
//! derive what `doctor` needs from those fields.

mod daemonset;
mod device_class;
mod event;
mod pod_owner;
mod volume_snapshot;

pub(crate) use daemonset::DaemonSet;
pub(crate) use device_class::DeviceClass;
pub(crate) use event::Event;
use k8s_openapi::jiff::Timestamp;
pub(crate) use nodeplug_kube::objects::{
    Condition, Container, ContainerStatus, CsiDriver, CsiNode, CsiNodeDriver, Lease, Metadata,
    Node, NodeSelector, PersistentVolume, PersistentVolumeClaim as Claim, Pod, PodSpec,
    ResourceClaim, ResourceSlice, StorageClass, Taint, Terminated, Volume, VolumeAttachment,
    VolumeMount,
};
pub use pod_owner::OwnerKind;
pub(crate) use pod_owner::PodOwner;
pub(crate) use volume_snapshot::VolumeSnapshot;

/// The number of seconds after which a pod that has not started counts as stuck. This grace period
/// is needed because a busy node always has some pod that is starting.
pub(crate) const POD_START_SECONDS: i64 = 60;

/// The number of seconds after which an error that Kubernetes keeps retrying counts as lasting.
pub(crate) const RETRY_SECONDS: i64 = 30;

/// Returns the number of seconds from `start` to `end`.
pub(crate) fn seconds_between(start: Timestamp, end: Timestamp) -> i64 {
    end.duration_since(start).as_secs()
}

/// Returns the number of seconds since `start`, or zero if that time is unknown.
pub(crate) fn seconds_since(start: Option<Timestamp>, now: Timestamp) -> i64 {
    seconds_between(start.unwrap_or(now), now)
}
