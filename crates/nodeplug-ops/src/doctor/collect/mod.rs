//! The examinations. Each one collects facts and runs checks on them.

mod causes;
pub(super) mod cluster;
pub(super) mod debug_pod;
pub(super) mod node;
pub(super) mod remote;
mod sockets;
