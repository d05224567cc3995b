//! Finds why a node's plugins are not registered, and tests a plugin against a scripted kubelet.
//!
//! This is the library behind two commands of the `nodeplug` program:
//!
//! | Command | Entry point | Looks at | Changes |
//! | --- | --- | --- | --- |
//! | `nodeplug doctor` | [`doctor::Doctor`] | A pod, a node or a cluster | Nothing, or one pod of its own |
//! | `nodeplug check` | [`check::Check`] | One plugin, which it starts | A root of its own |
//!
//! Each gives a report, which serializes to the command's JSON. What is wrong with a plugin is a
//! part of the report. An [`Error`] means that there is no report.
//!
//! Both need a Tokio runtime with I/O and timers. Your program chooses the Kubernetes version
//! through a feature of `k8s-openapi`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod check;
pub mod doctor;
mod error;
mod handshake;

pub use error::{Error, ErrorKind};
