//! Sets up a pod's plugin volumes and devices from its spec, and releases them when the pod
//! terminates.
//!
//! Get [`Pods`] from a [`Node`](crate::Node).

// `manager` is the public API. `volumes`, `devices` and `claims` do the work, and read API objects
// through `cluster`. Anything that has to be undone later is first written to the pod's `record`.
// For a CSI volume, the pod's record only identifies the mount. `nodeplug::volume::Manager` keeps
// the state of that mount in its own record.
mod by_name;
mod claims;
mod cluster;
mod devices;
mod error;
mod events;
mod health;
mod manager;
mod metrics;
mod old_record;
mod pending;
mod pod;
mod pod_resources;
mod prepared;
mod record;
mod record_files;
mod records;
mod shared;
mod volumes;

pub use by_name::MountByName;
pub(crate) use cluster::Cluster;
pub use devices::Allocations;
pub use error::{Error, ErrorKind};
pub use health::DeviceHealth;
pub use manager::Pods;
pub use pod::Pod;
pub use prepared::PreparedClaims;
pub(crate) use shared::{Parts, Settings};
pub use volumes::{
    ContainerMount, ContainerSettings, ExistingMount, FailedVolume, MountedVolume, Volumes,
    attachment_name,
};
