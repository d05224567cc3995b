//! A pod's volumes and devices: all that its plugins do for it, from its spec to its end.
//!
//! Get [`Pods`] from a [`Node`](crate::Node).

// `manager` is what a program calls. `volumes`, `devices` and `claims` do the work, and read what
// they need through `cluster`. What has to be undone later goes into the pod's `record` first.
mod by_name;
mod claims;
mod cluster;
mod devices;
mod error;
mod json;
mod manager;
mod pending;
mod pod;
mod record;
mod records;
mod shared;
mod volumes;

pub use claims::PreparedClaims;
pub(crate) use cluster::Cluster;
pub use devices::Allocations;
pub use error::Error;
pub use manager::Pods;
pub use pod::Pod;
pub(crate) use shared::{Parts, Settings};
#[doc(hidden)]
pub use volumes::attachment_name;
pub use volumes::{FailedVolume, MountedVolume, Volumes};
