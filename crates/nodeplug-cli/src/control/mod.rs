//! The control API: JSON over HTTP on a socket that only the host's owner can open.

mod client;
pub(crate) mod devices;
mod server;
mod status;

pub(crate) use client::Client;
pub(crate) use server::serve;
pub(crate) use status::{PluginRow, Status};
