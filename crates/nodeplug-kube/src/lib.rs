//! The kubelet's plugin system for a node agent. This crate hosts plugins, publishes them to the
//! cluster, and prepares the volumes and devices of pods.
//!
//! | To | Start at |
//! | --- | --- |
//! | Run every type of plugin as one future | [`Node`] |
//! | Prepare and release a pod's volumes and devices | [`pods`] |
//! | Publish a host's CSI drivers and devices in its Node and CSINode | [`Publisher`] |
//! | Route an in-tree volume to its CSI driver | [`migration`] |
//! | Make other requests to the API server, with the same deadlines and limits | [`api`], [`objects`] |
//!
//! # The feature `kube`
//!
//! This feature is enabled by default. It adds a dependency on kube 5, support for kube's client,
//! and the parts of [`migration`] that take typed objects. Your program then chooses the Kubernetes
//! version by depending on `k8s-openapi` with a feature such as `latest`. With
//! `default-features = false` neither crate is compiled, and you provide an [`ApiClient`].
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

#[cfg(doctest)]
#[doc = include_str!("../../../docs/pods.md")]
mod manual {}

pub mod api;
#[cfg(feature = "kube")]
mod cluster;
pub mod migration;
mod node;
pub mod objects;
pub mod pods;
mod publish;

pub use api::ApiClient;
#[cfg(feature = "kube")]
pub use cluster::{ClusterConfig, ConnectError, ConnectErrorKind, connect};
pub use node::{Node, NodeBuilder, NodeHandle, StoppedError};
pub use publish::{CsiHandler, Error, Health, Publisher};
pub use {http, nodeplug};
#[cfg(feature = "kube")]
pub use {k8s_openapi, kube};
