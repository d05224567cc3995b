//! Connects to a cluster as kubectl does, and sends requests to it with a deadline.
//!
//! This is for nodeplug's own crates, and is not a stable API.

mod connect;
mod error;
mod proxy;
mod read;
mod renewal;
mod transport;

pub use crate::objects::minor_release;
pub use connect::{connect, connect_in_root};
pub use error::Error;
pub use read::request;
pub use read::{get, server_release};
pub use renewal::{connect_for_controller, connect_for_publishing};
