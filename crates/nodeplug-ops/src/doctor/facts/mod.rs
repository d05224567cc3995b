//! Collects facts from the node and from the API server. Nothing here creates a finding.

pub(super) mod access;
pub(super) mod activity;
pub(super) mod cluster;
pub(super) mod connections;
pub(super) mod host_root;
pub(super) mod inotify;
pub(super) mod kubelet;
mod mounts;
pub(super) mod node;
pub(super) mod nodeplug_host;
pub(super) mod objects;
pub(super) mod plugin;
pub(super) mod process;
pub(super) mod reader;
pub(super) mod remote;
pub(super) mod resource_name;
pub(super) mod sockets;
pub(super) mod strays;
