//! The kubelet's plugin protocols, and gRPC over Unix sockets that Go clients can call.
//!
//! Hosts use the `nodeplug` crate and plugins use `nodeplug-sdk`. This crate holds what the two
//! share: the messages and services in [`proto`], and a [`Listener`] to serve them on. What its
//! documentation does not show serves nodeplug's own crates, and may change in any release.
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
