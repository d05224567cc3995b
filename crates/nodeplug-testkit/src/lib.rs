//! Scriptable plugins, child processes and a real cluster, for nodeplug's own tests.
#![allow(
    missing_docs,
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "test support"
)]

mod http;
pub mod isolation;
pub mod lab;
mod plugin;
mod process;
pub mod usage;
mod wait;

pub use http::http_get;
pub use plugin::{Fake, Script};
pub use process::Process;
pub use wait::{eventually, eventually_async, within};
