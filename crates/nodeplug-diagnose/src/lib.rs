//! Finds why a node's plugins are not registered, and tests a plugin against a scripted kubelet.
#![allow(missing_docs, unreachable_pub)]

pub mod check;
pub mod doctor;
mod handshake;

/// Marks an error after which the question is still open.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CouldNotLook(String);
