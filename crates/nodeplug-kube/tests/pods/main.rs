//! Tests for a node and its pods, with plugins on real sockets and an in-memory API server.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod adoption;
mod api_load;
mod api_server;
mod attachment;
mod cancellation;
mod claims;
mod device_health;
mod devices;
mod events;
mod expansion;
mod fixture;
mod flex;
mod fs_group;
mod full_disk;
mod late_patch;
mod leftovers;
mod mount_preconditions;
mod node;
mod other_client;
mod pod_resources;
mod stats;
mod sub_path;
mod upgrade;
mod volumes;
