//! The examinations, each of which gathers facts and runs checks on them.

mod causes;
pub(super) mod cluster;
pub(super) mod node;
pub(super) mod remote;
mod sockets;
pub(super) mod debug_pod;
