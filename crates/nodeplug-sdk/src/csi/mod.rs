//! Support for writing a CSI driver: implement [`Driver`], and serve its [`Service`] on an
//! [`Endpoint`](crate::Endpoint).
//!
//! The service answers the identity and capability calls, and rejects requests that lack a field
//! required by CSI. It does not support group snapshots or `ControllerModifyVolume`. A driver that
//! needs those generates its own tonic services from the CSI spec, and serves them on an `Endpoint`.
//!
//! ```no_run
//! use std::fs;
//! use std::io::{ErrorKind, Write};
//! use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
//! use std::path::PathBuf;
//!
//! use nodeplug_sdk::csi::{Driver, NodeInfo, Service, Target, Volume};
//! use nodeplug_sdk::{Endpoint, Failure};
//!
//! /// Gives each pod a directory with a greeting in it.
//! struct Greeter;
//!
//! impl Driver for Greeter {
//!     async fn node_info(&self) -> Result<NodeInfo, Failure> {
//!         Ok(NodeInfo::new("node-1"))
//!     }
//!
//!     async fn publish(&self, volume: Volume, target: Target) -> Result<(), Failure> {
//!         fs::DirBuilder::new().recursive(true).mode(0o755).create(target.path())?;
//!         let path = target.path().join("hello");
//!         let mut file = fs::File::options().write(true).create(true).mode(0o644).open(path)?;
//!         Ok(file.write_all(volume.id().as_bytes())?)
//!     }
//!
//!     async fn unpublish(&self, _volume: Volume, target: PathBuf) -> Result<(), Failure> {
//!         let _ = fs::remove_file(target.join("hello"));
//!         match fs::remove_dir(target) {
//!             Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
//!             _ => Ok(()),
//!         }
//!     }
//! }
//!
//! # async fn example() -> Result<(), nodeplug_sdk::Error> {
//! let service = Service::new("greeter.example.com", "1.0.0", Greeter);
//! Endpoint::new("/csi/csi.sock", service).run(std::future::pending()).await
//! # }
//! ```

mod driver;
mod requests;
mod responses;
mod service;
mod snapshot;

pub use driver::{Capability, Driver};
pub use requests::{Access, AccessMode, CapacityQuery, NewVolume, Size, Source, Target, Volume};
pub use responses::{Created, NodeInfo, Stats, Usage};
pub use service::Service;
pub use snapshot::{NewSnapshot, Snapshot};
