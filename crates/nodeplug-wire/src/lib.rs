//! The kubelet's plugin protocols, and gRPC over Unix sockets that Go clients can call.
//!
//! Hosts use the `nodeplug` crate and plugins use `nodeplug-sdk`. This crate holds what the two share. What its
//! documentation does not show serves nodeplug's own crates, and may change in any release.

mod authority;
#[doc(hidden)]
pub mod call;
mod connection;
#[doc(hidden)]
pub mod http_probe;
mod listener;
#[doc(hidden)]
pub mod names;
pub mod proto;
#[doc(hidden)]
pub mod rules;
#[doc(hidden)]
pub mod signals;
mod socket_file;
mod socket_path;
#[doc(hidden)]
pub mod text;

pub use authority::Accepted;
#[doc(hidden)]
pub use connection::{Connection, DialError};
pub use listener::{BindError, Listener};
pub use socket_file::SocketFile;
#[doc(hidden)]
pub use socket_path::{FileId, MAX_SOCKET_PATH, connect, is_listening};
pub use tonic;
