//! Tests Flexvolume support with drivers that are real shell scripts.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod calls;
mod errors;
mod fixture;
mod prober;
mod process;
mod replies;
