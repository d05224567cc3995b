//! The `nodeplug` program, as a user runs it.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod check;
mod clients;
mod devices;
mod doctor;
mod dra;
mod examples;
mod fixture;
mod flex;
mod kubelet;
mod migration;
mod outside;
mod program;
mod proxy;
mod publish;
mod registrar;
mod released;
mod run;
mod status;
mod wait;
