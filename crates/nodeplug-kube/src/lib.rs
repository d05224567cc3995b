//! Makes a node's plugins known to Kubernetes as the kubelet would, and keeps it so.
//!
//! Start at [`Publisher`], or at [`migration`]. Your program chooses the Kubernetes version through a feature of `k8s-openapi`.

// The hidden modules are for nodeplug's own crates, not a stable API.
#[doc(hidden)]
pub mod cluster;
pub mod migration;
mod publish;
#[doc(hidden)]
pub mod survey;

pub use publish::{CsiHandler, Error, Health, Publisher};
pub use {k8s_openapi, kube, nodeplug};
