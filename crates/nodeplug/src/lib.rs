//! The kubelet's plugin system as a library.
//!
//! A plugin puts a Unix socket into a directory. A [`Host`] finds it, shakes hands, gives it to the [`Handler`] for
//! its type, and lets it go when the socket goes. The [`Registry`] shows what is there, and what changes.
//!
//! [`csi`], [`device`] and [`dra`] have the built-in handlers, and [`flex`] the drivers that are executables.
//!
//! ```no_run
//! use nodeplug::{Host, csi};
//!
//! # async fn example() -> Result<(), nodeplug::BuildError> {
//! let drivers = csi::Drivers::new();
//! let host = Host::builder("/var/lib/agent/plugins_registry").handler(csi::PLUGIN_TYPE, drivers.clone()).build()?;
//! let registry = host.registry();
//! tokio::spawn(host.run(std::future::pending()));
//!
//! registry.wait_for(csi::PLUGIN_TYPE, "disk.example.com").await;
//! println!("{:?}", drivers.get("disk.example.com"));
//! # Ok(())
//! # }
//! ```

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
mod readme {}

pub mod csi;
pub mod device;
mod discovery;
pub mod dra;
pub mod flex;
mod handler;
mod host;
mod lifecycle;
mod model;
mod plugin;
mod registry;
mod runtime;

// For nodeplug-diagnose, which depends on this exact version. Not a stable API.
#[doc(hidden)]
pub use discovery::{Gap, Walk, WalkEvent};
pub use handler::Handler;
pub use host::{BuildError, Host, HostBuilder};
pub use model::{CallError, CallErrorKind, HandlerError, Reason, State};
pub use plugin::Plugin;
pub use registry::{Change, PluginStatus, Registry, Snapshot, Statistics, Subscription};
