//! The control API: JSON over HTTP, on a Unix socket that only the host's user can open.
//!
//! This module contains the routes, the messages and the client. `daemon::api` is the server. The
//! commands print the responses unchanged with `-o json`, so keys may be added but never removed.

mod client;
mod connect_error;
pub(crate) mod devices;
pub(crate) mod dra;
pub(crate) mod pods;
pub(crate) mod routes;
pub(crate) mod snapshots;
pub(crate) mod status;
pub(crate) mod volumes;

pub(crate) use client::{CONNECT_RETRY_PERIOD, Client};
