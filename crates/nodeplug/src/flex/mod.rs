//! Flexvolume drivers: executables at `<dir>/<vendor>~<driver>/<driver>`, run once for each call.
//!
//! A [`Prober`] finds the drivers in a directory and keeps them loaded. Look up a [`Driver`] in the
//! prober's [`Drivers`] to call it. Use an [`Executable`] to install, check or run a driver without
//! a prober.

// How the modules fit together:
// - The `prober` sends the changes in each driver's directory to a `loader`, through the channel in
//   `changes`.
// - The `loader` runs the driver's `init` call. Its `reporter` publishes the result to the table
//   of loaded drivers (`drivers`) and to the registry.
// - A call passes from `driver` through `executable` to `process`, whose `output` is parsed as a
//   `reply`.
mod capture;
mod changes;
mod driver;
mod drivers;
mod error;
mod executable;
mod install;
mod loader;
mod options;
mod output;
mod prober;
mod process;
mod redact;
mod reply;
mod reporter;
mod rerun_limiter;
mod runnable;

pub use driver::{Driver, Outcome};
pub use drivers::Drivers;
pub use error::Error;
pub use executable::Executable;
pub use options::Options;
pub use prober::Prober;
pub use reply::Reply;

pub use crate::model::Capabilities;

/// The type under which the [`Registry`](crate::Registry) lists these drivers.
pub const PLUGIN_TYPE: &str = crate::model::FLEX_PLUGIN_TYPE;
