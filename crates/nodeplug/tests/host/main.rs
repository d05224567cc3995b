//! Tests the host with real sockets and directories.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod bad_plugins;
mod call_errors;
mod devices;
mod discovery;
mod dra;
mod endpoints;
mod fixture;
mod lifecycle;
mod many_plugins;
mod node_mounts;
mod random;
mod recorder;
mod registry;
mod shutdown;
