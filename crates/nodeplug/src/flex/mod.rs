//! Flexvolume drivers: executables at `<dir>/<vendor>~<driver>/<driver>`, run once for each call.
//!
//! A [`Prober`] finds the drivers in a directory and keeps them loaded. Look a [`Driver`] up in its
//! [`Drivers`], and call it. An [`Executable`] installs, checks or runs one without a prober.

// The `prober` sends the `edits` of each driver's directory to a `loader`, which runs `init` and
// has its `reporter` fill the table of `drivers`. A call goes from `driver` through `executable` to
// `process`, whose `output` is read as a `reply`.
mod capture;
mod driver;
mod drivers;
mod edits;
mod error;
mod executable;
mod install;
mod loader;
mod options;
mod output;
mod own_writes;
mod prober;
mod process;
mod redact;
mod reply;
mod reporter;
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
