//! Makes a node's plugins known to Kubernetes as the kubelet would, and keeps it so.
//!
//! Start at [`Publisher`]. Your program chooses the Kubernetes version through a feature of `k8s-openapi`.

mod publish;

pub use publish::{CsiHandler, Error, Health, Publisher};
pub use {k8s_openapi, kube, nodeplug};
