//! Device plugins: a live inventory of their devices, and allocations that survive a restart.
//!
//! Register a [`Manager`] with a host as the handler for [`PLUGIN_TYPE`], and allocate devices
//! through that manager.

// How the modules fit together:
// - `stream` receives each plugin's device lists, and stores them in the `inventory`.
// - `allocate` reserves devices in the inventory (`reserve`), calls the plugin (`endpoint`), and
//   submits the result to the `store`.
// - `ledger` keeps the inventory and the allocation file in sync: it merges external changes to the
//   file into the inventory, and writes the file.
// - `store` runs the ledger's blocking work on a thread, one job at a time.
// - The inventory's `allocation_table` records which owner has which device.
// - The `monitor` detects external changes to the file.
mod allocate;
mod allocation;
mod allocation_table;
mod endpoint;
mod error;
mod existing;
mod file_content;
mod handler;
mod inventory;
mod ledger;
mod manager;
mod monitor;
mod record;
mod request;
mod reserve;
mod resource;
mod store;
mod stream;
mod watch;

pub use allocation::{Allocation, DeviceNode, Mount};
pub use error::Error;
pub use existing::ExistingAllocation;
pub use handler::Instance;
pub use manager::Manager;
pub use request::Request;
pub use resource::{Availability, Device, Resource};
pub use watch::Watch;

/// The plugin type that [`Manager`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DEVICE_PLUGIN;
