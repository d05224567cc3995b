//! End-to-end tests that run the `nodeplug` program as a user would.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod cdi;
mod check;
mod clients;
mod debian_package;
mod devices;
mod doctor;
mod documented_programs;
mod dra;
mod examples;
mod fixture;
mod flex;
mod kubelet;
mod liveness;
mod manual;
mod migration;
mod pod_volumes;
mod pods;
mod proxy;
mod publish;
mod registrar;
mod released;
mod run;
mod sample_driver;
mod status;
mod third_party;
mod untaint;
mod version_and_completions;
mod volumes;
mod wait;
