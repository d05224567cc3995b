pub(super) mod cluster;
pub(super) mod sockets;
