//! The plugin's side of registration with the kubelet, or with any host that behaves like it.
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

mod error;
mod registration;
mod status;

pub use error::Error;
pub use nodeplug_wire::{Accepted, BindError, Listener, SocketFile, proto, tonic};
pub use registration::Registration;
pub use status::{Status, StatusStream};
