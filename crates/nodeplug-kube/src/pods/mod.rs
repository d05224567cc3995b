//! Sets up a pod's plugin volumes and devices from its spec, and releases them when the pod
//! terminates.
//!
//! Get [`Pods`] from a [`Node`](crate::Node).

// `manager` is the public API. `volumes`, `devices` and `claims` do the work, and read API objects
// through `cluster`. Anything that has to be undone later is first written to the pod's `record`.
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
mod record_files;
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
