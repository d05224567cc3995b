//! The examinations, each of which gathers facts and runs checks on them.

pub(super) mod cluster;
pub(super) mod node;
mod sockets;
