//! The kubelet's plugin system for a node agent: plugins, their place in the cluster, and pods.
//!
//! | To | Start at |
//! | --- | --- |
//! | Run every type of plugin as one future | [`Node`] |
//! | Ready and release a pod's volumes and devices | [`pods`] |
//! | Show a host's CSI drivers and devices in its Node and its CSINode | [`Publisher`] |
//! | Send an in-tree volume through its CSI driver | [`migration`] |
//!
//! # The feature `kube`
//!
//! It is on by default, and brings kube 5: its client, and the parts of [`migration`] that take
//! typed objects. Your program then chooses the Kubernetes version, by depending on `k8s-openapi`
//! with a feature such as `latest`. With `default-features = false` neither crate is compiled, and
//! you bring an [`ApiClient`].
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

#[cfg(doctest)]
#[doc = include_str!("../../../docs/pods.md")]
mod manual {}

// The hidden modules are for nodeplug's own crates, not a stable API.
mod api;
#[cfg(feature = "kube")]
#[doc(hidden)]
pub mod cluster;
#[cfg(feature = "kube")]
mod connect;
pub mod migration;
mod node;
mod objects;
pub mod pods;
mod publish;
#[cfg(feature = "kube")]
#[doc(hidden)]
pub mod survey;
#[cfg(feature = "kube")]
#[doc(hidden)]
pub mod taints;

pub use api::ApiClient;
#[cfg(feature = "kube")]
pub use connect::{ConnectError, connect};
pub use node::{Node, NodeBuilder, NodeHandle, Stopped};
pub use publish::{CsiHandler, Error, Health, Publisher};
pub use {http, nodeplug};
#[cfg(feature = "kube")]
pub use {k8s_openapi, kube};
