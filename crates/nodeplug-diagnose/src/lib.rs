//! Diagnoses why a node's plugins are not registered, and tests a plugin against a scripted
//! kubelet.
//!
//! This is the library behind two commands of the `nodeplug` program:
//!
//! | Command | Entry point | Inspects | Modifies |
//! | --- | --- | --- | --- |
//! | `nodeplug doctor` | [`doctor::Doctor`] | A pod, a node or a cluster | Nothing, except for one pod that it may create |
//! | `nodeplug check` | [`check::Check`] | One plugin, which it starts | Its own root directory |
//!
//! Both entry points return a report, which serializes to the command's JSON output. Problems with
//! a plugin are part of the report. An [`Error`] means that no report could be produced.
//!
//! Both need a Tokio runtime with I/O and timers. Your program chooses the Kubernetes version
//! through a feature of `k8s-openapi`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod check;
pub mod doctor;
mod error;
mod handshake;

pub use error::{Error, ErrorKind};
