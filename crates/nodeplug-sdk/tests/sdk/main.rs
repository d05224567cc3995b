//! Tests of the SDK on real sockets. Each test plays the role of the kubelet.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod csi;
mod device;
mod device_service;
mod drain;
mod endpoint;
mod fixture;
mod kubelet;
mod registration;
mod warnings;
mod widgets;
