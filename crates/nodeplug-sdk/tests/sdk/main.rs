//! The SDK on real sockets, with each test in the part of the kubelet.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod device;
mod endpoint;
mod fixture;
mod kubelet;
mod registration;
mod widgets;
