//! The plugin side of the kubelet's plugin protocols. It works with the kubelet and with any host
//! that behaves like it.
//!
//! | To write | Implement | Serve it with |
//! | --- | --- | --- |
//! | A device plugin | [`device::Plugin`] | [`DeviceRegistration`] |
//! | A CSI driver | [`csi::Driver`] | [`Endpoint`] |
//! | Anything else | Your own tonic services | [`Endpoint`] or a [`Listener`] |
//!
//! The kubelet cannot call a stock tonic server, because tonic rejects the `:authority` that the
//! kubelet sends. Serve through one of the types above instead. A [`Registration`] keeps any type
//! of plugin registered:
//!
//! ```no_run
//! use nodeplug_sdk::Registration;
//!
//! # async fn example() -> Result<(), nodeplug_sdk::Error> {
//! Registration::csi("disk.example.com", "/var/lib/kubelet/plugins/disk.example.com/csi.sock")
//!     .run("/var/lib/kubelet/plugins_registry", std::future::pending())
//!     .await
//! # }
//! ```
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod csi;
pub mod device;
mod endpoint;
mod error;
mod failure;
mod kubelet_socket;
mod registration;
mod socket;
mod status;
mod warnings;

pub use endpoint::Endpoint;
pub use error::Error;
pub use failure::Failure;
pub use kubelet_socket::DeviceRegistration;
pub use nodeplug_wire::{AcceptedStream, BindError, ErrorKind, Listener, SocketFile, proto, tonic};
pub use registration::Registration;
pub use status::{Status, StatusStream};
