//! Makes a node's plugins known to Kubernetes as the kubelet would, and keeps it so.
//!
//! Start at [`Publisher`], or at [`migration`]. Your program chooses the Kubernetes version through a feature of `k8s-openapi`.

pub mod migration;
mod publish;

pub use publish::{CsiHandler, Error, Health, Publisher};
pub use {k8s_openapi, kube, nodeplug};
