//! The plugin's side of registration with the kubelet, or with any host that behaves like it.
//!
//! A [`Registration`] keeps any type of plugin registered, and a [`DeviceRegistration`] does so
//! through `kubelet.sock`. Put your own tonic services on [`serve`] or a [`Listener`]: the kubelet
//! cannot call a stock tonic server.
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

mod device;
mod endpoint;
mod error;
mod registration;
mod socket;
mod status;

pub use device::DeviceRegistration;
pub use endpoint::serve;
pub use error::Error;
pub use nodeplug_wire::{Accepted, BindError, Listener, SocketFile, proto, tonic};
pub use registration::Registration;
pub use status::{Status, StatusStream};
