//! Support for writing a device plugin: implement [`Plugin`] to define what a container receives,
//! and send the list of [`Device`]s through a channel.
//!
//! A [`Service`] combines the two. A [`DeviceRegistration`](crate::DeviceRegistration) serves it
//! and keeps it registered.
//!
//! ```no_run
#![doc = include_str!("../../examples/device_plugin.rs")]
//! ```

mod plugin;
mod service;

pub use plugin::{Allocation, Device, Plugin, Preference};
pub use service::Service;
