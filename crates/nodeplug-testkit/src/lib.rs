//! Scriptable plugins, child processes and a real cluster, for nodeplug's own tests.
#![allow(
    missing_docs,
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "test support"
)]

pub mod isolation;
pub mod lab;
mod plugin;
mod process;
mod services;
pub mod usage;
mod wait;

pub use plugin::{Fake, Script};
pub use process::{Process, http_get};
pub use wait::{eventually, eventually_async, within};
