//! What `doctor` reads from the node and from the API server. Nothing here makes a finding.

pub(super) mod cluster;
pub(super) mod host_root;
pub(super) mod inotify;
pub(super) mod kubelet;
mod mounts;
pub(super) mod node;
pub(super) mod plugin;
pub(super) mod process;
pub(super) mod sockets;
pub(super) mod strays;
