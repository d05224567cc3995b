//! gRPC over Unix sockets, in both directions, and sockets as files.

mod authority;
mod connection;
mod listener;
mod socket_file;
mod socket_path;

pub use authority::Accepted;
pub use connection::{Connection, DialError};
pub use listener::{BindError, Listener};
pub use socket_file::SocketFile;
pub use socket_path::{FileId, MAX_SOCKET_PATH, connect, is_listening};

/// How long to wait after a failed `accept`, whose usual cause is a lack of descriptors.
pub(crate) const ACCEPT_RETRY: std::time::Duration = std::time::Duration::from_millis(50);
