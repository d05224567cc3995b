//! The client and server sides of gRPC over Unix sockets, and the handling of socket files.

mod authority;
mod connection;
mod drain;
mod frame_header;
mod idle;
mod listener;
mod serve;
mod socket_file;
mod socket_path;

pub use authority::AcceptedStream;
pub(crate) use connection::{Connection, DialError};
pub use drain::Drain;
pub use idle::IdleConnection;
pub use listener::{BindError, Listener};
pub use serve::GrpcService;
pub use socket_file::SocketFile;
pub use socket_path::{MAX_SOCKET_PATH, connect, is_listening};
