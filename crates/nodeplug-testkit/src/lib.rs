//! Scriptable plugins, child processes and a real cluster, for nodeplug's own tests.
//!
//! | To                                     | Use                                              |
//! | -------------------------------------- | ------------------------------------------------ |
//! | Serve a plugin with scripted behaviour | [`Script`], [`FakePlugin`]                       |
//! | Run a program and read its log         | [`Process`], [`http_get`]                        |
//! | Wait for a condition                   | [`eventually`], [`eventually_within`]            |
//! | Wait until a condition stays true      | [`settles_within`]                               |
//! | Mount file systems                     | [`isolation`], [`HungMount`], [`disks`]          |
//! | Use a real Kubernetes cluster          | [`isolation`], [`lab`]                           |
//! | Measure a process's resource usage     | [`usage`]                                        |
//!
//! These helpers panic on failure, which fails the test.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "test support"
)]

pub mod disks;
mod http;
mod hung_mount;
pub mod isolation;
pub mod lab;
mod plugin;
mod process;
pub mod usage;
mod wait;

pub use http::{http_get, http_post, read_http_response};
pub use hung_mount::HungMount;
pub use plugin::{FakePlugin, Script, storage};
pub use process::Process;
pub use wait::{eventually, eventually_async, eventually_within, settles_within, skip_time};
