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
mod manager;
mod old_record;
mod pending;
mod pod;
mod record;
mod record_files;
mod records;
mod shared;
mod volumes;

pub use by_name::MountByName;
pub use claims::PreparedClaims;
pub(crate) use cluster::Cluster;
pub use devices::Allocations;
pub use error::{Error, ErrorKind};
pub use manager::Pods;
pub use pod::Pod;
pub(crate) use shared::{Parts, Settings};
pub use volumes::{FailedVolume, MountedVolume, Volumes, attachment_name};
