//! The Kubernetes objects that `doctor` reads.
//!
//! Most are the shared types of [`nodeplug_kube::objects`]. The kinds that only `doctor` reads are
//! defined here. Like the shared types, they have only the fields that are used. Their methods
//! derive what `doctor` needs from those fields.

mod daemonset;
mod device_class;
mod event;

pub(crate) use daemonset::DaemonSet;
pub(crate) use device_class::DeviceClass;
pub(crate) use event::Event;
use k8s_openapi::jiff::Timestamp;
pub(crate) use nodeplug_kube::objects::{
    Container, ContainerStatus, CsiDriver, CsiNode, CsiNodeDriver, Lease, Metadata, Node,
    NodeSelector, PersistentVolumeClaim as Claim, Pod, PodSpec, ResourceClaim, ResourceSlice,
    StorageClass, Taint, Terminated, Volume, VolumeAttachment,
};

/// The number of seconds after which a pod that has not started counts as stuck. This grace period
/// is needed because a busy node always has some pod that is starting.
pub(crate) const POD_START_SECONDS: i64 = 60;

/// Returns the number of seconds from `start` to `end`.
pub(crate) fn seconds_between(start: Timestamp, end: Timestamp) -> i64 {
    end.duration_since(start).as_secs()
}
