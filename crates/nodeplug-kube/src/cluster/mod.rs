//! Finding a cluster as kubectl does, and reading from it under a deadline.
//!
//! This is for nodeplug's own crates, and is not a stable API.

mod connect;
mod error;
mod read;

pub use connect::{connect, connect_from_pod};
pub use error::Error;
pub(crate) use read::request;
pub use read::{get, minor_release, server_release};
