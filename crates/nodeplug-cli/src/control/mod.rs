//! The control API: JSON over HTTP on a socket that only the host's owner can open.
//!
//! This module has its routes, its messages and its client. `daemon::api` serves it. The commands
//! print the answers as they are under `-o json`, so keys may be added, and never removed.

mod absent;
mod client;
pub(crate) mod devices;
pub(crate) mod dra;
pub(crate) mod pods;
pub(crate) mod routes;
pub(crate) mod status;
pub(crate) mod volumes;

pub(crate) use client::{Client, POLL_PERIOD};
