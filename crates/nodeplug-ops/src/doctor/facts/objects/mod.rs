//! The fields of Kubernetes' objects that `doctor` reads.
//!
//! These are not k8s-openapi's types, for two reasons. Their fields depend on the Kubernetes
//! version that the final program selects, and they would keep every field of 5,000 Nodes in
//! memory. An absent field gets its default value here.

mod daemonset;
mod dra;
mod event;
mod meta;
mod node;
mod pod;
mod pod_spec;
mod storage;

pub(crate) use daemonset::DaemonSet;
pub(crate) use dra::{DeviceClass, ResourceClaim, ResourceSlice};
pub(crate) use event::Event;
pub(crate) use meta::{Metadata, seconds};
pub(crate) use node::{Lease, Node, Taint};
pub(crate) use nodeplug_kube::survey::NodeSelector;
pub(crate) use pod::{ContainerStatus, POD_START_SECONDS, Pod, Terminated};
pub(crate) use pod_spec::{Container, PodSpec, Volume};
pub(crate) use storage::{Claim, CsiDriver, StorageClass, VolumeAttachment};
