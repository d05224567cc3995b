//! Finding a cluster as kubectl does, and reading from it under a deadline.
//!
//! This is for nodeplug's own crates, and is not a stable API.

pub(crate) mod api_error;
pub(crate) mod clock;
mod connect;
mod error;
mod proxy;
mod read;
mod renewal;
pub(crate) mod requests;
pub(crate) mod throttle;
mod tunnel;
pub(crate) mod watch;

pub use connect::{connect, connect_in_root};
pub use error::Error;
pub(crate) use read::request;
pub use read::{get, minor_release, server_release};
pub use renewal::{connect_for_controller, connect_for_publishing};
