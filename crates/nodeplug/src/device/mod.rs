//! Device plugins: a live inventory of their devices, and allocations that survive a restart.
//!
//! Give a [`Manager`] to a host as the handler for [`PLUGIN_TYPE`], and allocate through it.

// Lists of devices go from a plugin's `stream` into the `inventory`. To `allocate` is to `reserve`
// devices there, call the plugin's `endpoint`, and have the `store` run the `ledger`, which writes
// the `allocation_file`. The inventory's `holdings` say who has what, and the `keeper` notices
// when somebody else changes the file.
mod allocate;
mod allocation;
mod allocation_file;
mod endpoint;
mod error;
mod file_content;
mod handler;
mod held_files;
mod holdings;
mod inventory;
mod keeper;
mod ledger;
mod manager;
mod record;
mod request;
mod reserve;
mod resource;
mod store;
mod stream;
mod watch;

pub use allocation::{Allocation, DeviceNode, Mount};
pub use error::Error;
pub use handler::Instance;
pub use manager::Manager;
pub use request::Request;
pub use resource::{Availability, Device, Resource};
pub use watch::Watch;

/// The plugin type that [`Manager`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DEVICE_PLUGIN;
