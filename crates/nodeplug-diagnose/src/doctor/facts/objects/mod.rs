//! The fields of Kubernetes' objects that `doctor` reads.
//!
//! These are not k8s-openapi's types, whose fields depend on the version that a program chooses,
//! and which would keep every field of 5,000 Nodes. A field that is absent is empty here.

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
pub(crate) use pod::{ContainerStatus, Pod, STARTS_WITHIN, Terminated};
pub(crate) use pod_spec::{Container, PodSpec, Volume};
pub(crate) use storage::{Claim, CsiDriver, StorageClass, VolumeAttachment};
