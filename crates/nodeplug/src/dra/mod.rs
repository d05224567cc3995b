//! Drivers for dynamic resource allocation (DRA), which prepare the devices of ResourceClaims.
//!
//! Register [`Drivers`] with a host as the handler for [`PLUGIN_TYPE`]. To call a driver, look up
//! its [`Driver`] with [`Drivers::get`].

mod claim;
mod device;
mod driver;
mod drivers;
mod health;

pub use claim::Claim;
pub use device::Device;
pub use driver::Driver;
pub use drivers::{Drivers, Instance};
pub use health::Health;

/// The plugin type that [`Drivers`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DRA_PLUGIN;
