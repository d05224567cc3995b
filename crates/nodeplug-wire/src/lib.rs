//! The kubelet's plugin protocols, and a gRPC transport over Unix sockets that works with Go
//! clients.
//!
//! To write a host, use the `nodeplug` crate. To write a plugin, use `nodeplug-sdk`. This crate
//! contains the protocol code that those two share: the messages and services in [`proto`], a
//! [`Listener`] to serve them on, and a [`client`] that calls plugins.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod client;
mod error_kind;
pub mod handshake;
pub mod names;
pub mod proto;
pub mod rules;
mod transport;

pub use error_kind::ErrorKind;
pub use tonic;
pub use transport::{
    AcceptedStream, BindError, Drain, GrpcService, IdleConnection, Listener, MAX_SOCKET_PATH,
    SocketFile, connect, is_listening,
};
