//! Makes a node's plugins known to Kubernetes as the kubelet would, and keeps it so.
//!
//! | To | Start at |
//! | --- | --- |
//! | Show a host's CSI drivers and devices in its Node and its CSINode | [`Publisher`] |
//! | Send an in-tree volume through its CSI driver | [`migration`] |
//!
//! Your program chooses the Kubernetes version, by depending on `k8s-openapi` with a feature such
//! as `latest`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

// The hidden modules are for nodeplug's own crates, not a stable API.
#[doc(hidden)]
pub mod cluster;
pub mod migration;
mod publish;
#[doc(hidden)]
pub mod survey;
#[doc(hidden)]
pub mod taints;

pub use publish::{CsiHandler, Error, Health, Publisher};
pub use {k8s_openapi, kube, nodeplug};
