//! The logic of the `nodeplug` commands for cluster operators, without their flags and rendering.
//!
//! Do not depend on this crate directly. Its API can change in any release.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod client;
pub mod doctor;
pub mod migration;
pub mod survey;
pub mod taints;

pub use client::command_client;
