//! The kubelet's plugin protocols, and a gRPC transport over Unix sockets that works with Go
//! clients.
//!
//! To write a host, use the `nodeplug` crate. To write a plugin, use `nodeplug-sdk`. This crate
//! contains the code that those two share: the messages and services in [`proto`], and a
//! [`Listener`] to serve them on. Items that are hidden from this documentation are internal to
//! nodeplug's crates, and may change in any release.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

#[doc(hidden)]
pub mod backoff;
#[doc(hidden)]
pub mod budget;
#[doc(hidden)]
pub mod client;
mod descriptors;
#[doc(hidden)]
pub mod disk;
mod keyed_lock;
mod lock;
#[doc(hidden)]
pub mod names;
#[cfg(feature = "program")]
mod program;
pub mod proto;
#[doc(hidden)]
pub mod rules;
#[doc(hidden)]
pub mod text;
mod transport;

#[doc(hidden)]
pub use descriptors::{connection_share, descriptor_limit};
#[doc(hidden)]
pub use keyed_lock::KeyedLock;
#[doc(hidden)]
pub use lock::lock;
#[cfg(feature = "program")]
#[doc(hidden)]
pub use program::{http_probe, log_queue, signals};
pub use tonic;
pub use transport::{Accepted, BindError, Listener, SocketFile};
#[doc(hidden)]
pub use transport::{
    Activity, Connection, Connections, DialError, Drain, FileId, GrpcService, IdleConnection,
    MAX_SOCKET_PATH, connect, is_listening,
};
