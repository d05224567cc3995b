//! The kubelet's plugin system as a library.
//!
//! A plugin creates a Unix socket in a directory. A [`Host`] finds the socket, asks the plugin for
//! its type and name, and registers it with the [`Handler`] for that type. When the socket is
//! removed, the host deregisters the plugin. The [`Registry`] lists the current plugins and reports
//! changes.
//!
//! ```no_run
//! use nodeplug::{Host, csi};
//!
//! # async fn example() -> Result<(), nodeplug::BuildError> {
//! let drivers = csi::Drivers::new();
//! let host = Host::builder("/var/lib/agent/plugins_registry")
//!     .handler(csi::PLUGIN_TYPE, drivers.clone())
//!     .build()?;
//! let registry = host.registry();
//! tokio::spawn(host.run(std::future::pending()));
//!
//! registry.wait_for(csi::PLUGIN_TYPE, "disk.example.com").await;
//! println!("{:?}", drivers.get("disk.example.com"));
//! # Ok(())
//! # }
//! ```
//!
//! # The built-in types of plugin
//!
//! | Plugins                             | Type in `GetInfo` | Handler             |
//! | ----------------------------------- | ----------------- | ------------------- |
//! | CSI drivers                         | `CSIPlugin`       | [`csi::Drivers`]    |
//! | Device plugins                      | `DevicePlugin`    | [`device::Manager`] |
//! | Dynamic Resource Allocation drivers | `DRAPlugin`       | [`dra::Drivers`]    |
//!
//! A host accepts only the types for which it has a handler. Flexvolume drivers are executables
//! without a socket, so a [`flex::Prober`] finds them instead, either alone or alongside a host.
//!
//! A [`volume::Manager`] mounts the volumes of CSI drivers, and recovers their state after a crash.
//!
//! # Adding a type of plugin
//!
//! 1. Choose the string that plugins of the new type return as their `type` in `GetInfo`.
//! 2. Implement [`Handler`]: `register` validates a plugin, and `deregister` releases it.
//! 3. Pass the string and the handler to [`HostBuilder::handler`].
//!
//! ```no_run
//! use nodeplug::{Handler, HandlerError, Host, Plugin, Reason};
//!
//! struct Loggers;
//!
//! impl Handler for Loggers {
//!     type Instance = Plugin;
//!
//!     async fn register(&self, plugin: &Plugin) -> Result<Plugin, HandlerError> {
//!         if !plugin.versions().iter().any(|version| version == "v1") {
//!             return Err(HandlerError::refused("a logger must support v1"));
//!         }
//!         println!("{:?} serves at {:?}", plugin.name(), plugin.endpoint());
//!         Ok(plugin.clone())
//!     }
//!
//!     async fn deregister(&self, plugin: Plugin, reason: Reason) {
//!         println!("{:?} was deregistered: {reason:?}", plugin.name());
//!     }
//! }
//!
//! let host = Host::builder("/var/lib/agent/plugins_registry")
//!     .handler("LoggerPlugin", Loggers)
//!     .build()?;
//! # Ok::<(), nodeplug::BuildError>(())
//! ```
//!
//! The host does the rest in the same way for every type: it finds the sockets, retries failures,
//! detects crashes, notifies each plugin of its registration status, and lists it in the registry.
//! The [`Handler`] example shows how to keep a map of plugins correct during a rolling update.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

// Each module imports only from the rows below its own:
//
//   volume                    mounts volumes, by calling `csi`
//   flex, csi, device, dra    the types of plugin
//   host                      the event loop, which connects the modules below
//   registry, handler         what a program reads, and what it implements
//   discovery, lifecycle      which sockets exist, and what to do about each
//   plugin                    the connections to one plugin
//   model, runtime            shared types and helpers
//
// To add a built-in type, create a module next to `dra`, which is the best example to read first.
// The module exports a `PLUGIN_TYPE` and a `Handler`, gets a row in the table above, and calls its
// plugins through the crate-private `Plugin::connect_endpoint`. No other module of this crate has
// to change. The other crates need these additions:
//
//   nodeplug-wire        its `.proto` file, its calls in `client/`, its versions in `rules.rs`
//   nodeplug-kube        its handler in `node/builder.rs`, its lookup in `node/handle.rs`
//   nodeplug-cli         its label in `daemon/metrics.rs`
//   nodeplug-wire        its type in `handshake/validate.rs`, for `doctor` and `check`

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
pub mod volume;

pub use handler::Handler;
pub use host::{BuildError, Host, HostBuilder};
pub use model::{HandlerError, Reason, State};
pub use nodeplug_wire::ErrorKind;
pub use plugin::{CallError, Plugin};
pub use registry::{Change, PluginStatus, Registry, Snapshot, Statistics, Subscription};

/// The kind of a [`CallError`]. This is the same type as [`ErrorKind`].
pub type CallErrorKind = ErrorKind;
