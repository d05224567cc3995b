//! A device plugin: a [`Plugin`] that says what a container gets, and a channel of [`Device`]s.
//!
//! A [`Service`] joins the two, and a [`DeviceRegistration`](crate::DeviceRegistration) serves that
//! and keeps it registered.
//!
//! ```no_run
#![doc = include_str!("../../examples/device_plugin.rs")]
//! ```

mod plugin;
mod service;

pub use plugin::{Allocation, Device, Plugin, Preference};
pub use service::Service;
