//! Requests and watches in raw JSON, through any [`ApiClient`]. This module does not need kube.

mod client;
pub(crate) mod clock;
mod connection;
pub(crate) mod error;
mod rate_limit;
pub(crate) mod requests;
pub(crate) mod throttle;
pub(crate) mod watch;

pub use client::ApiClient;
#[cfg(feature = "kube")]
pub(crate) use client::unwrap_service_error;
