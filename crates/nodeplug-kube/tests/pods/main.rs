//! A node and its pods, with real plugins' sockets and an API server in memory.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod api_server;
mod attachment;
mod claims;
mod devices;
mod fixture;
mod flex;
mod node;
mod other_client;
mod volumes;
