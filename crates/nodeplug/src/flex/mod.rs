//! Flexvolume drivers: executables at `<dir>/<vendor>~<driver>/<driver>`, run once for each operation.
//!
//! ```no_run
//! use nodeplug::flex::{Options, Outcome, Prober};
//!
//! # async fn example() -> Result<(), nodeplug::flex::Error> {
//! let prober = Prober::new("/usr/libexec/kubernetes/kubelet-plugins/volume/exec");
//! let drivers = prober.drivers();
//! tokio::spawn(prober.run(std::future::pending()));
//!
//! if let Some(driver) = drivers.get("example.com/nfs").await {
//!     let options = Options::new("data").option("server", "nfs.example.com");
//!     if driver.mount("/mnt/data".as_ref(), &options).await? == Outcome::NotSupported {
//!         println!("the caller has to bind-mount it");
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod driver;
mod edits;
mod error;
mod executable;
mod loader;
mod options;
mod prober;
mod process;
mod redact;
mod reply;

pub use driver::{Driver, Outcome};
pub use error::Error;
pub use executable::Executable;
pub use options::Options;
pub use prober::{Drivers, Prober};
pub use reply::Reply;

pub use crate::model::Capabilities;

/// The type under which the [`Registry`](crate::Registry) lists these drivers.
pub const PLUGIN_TYPE: &str = crate::model::FLEX_PLUGIN_TYPE;
