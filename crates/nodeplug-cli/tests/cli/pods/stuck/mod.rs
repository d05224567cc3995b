//! Tests of `doctor` through the API server. Each test breaks plugins in real pods, and checks the
//! reported cause.
//!
//! A lab is slow to start, so each test has several drivers, with one problem each. This also shows
//! that a pod's report does not include the problems of another pod's driver.

mod access;
mod cluster;
mod debug_pod;
mod devices;
mod diagnosis;
mod dra;
mod driver_pods;
mod manifests;
mod node;
mod paths;
mod placement;
mod registration;
mod stages;
mod volumes;

use std::process::Command;

use nodeplug_testkit::lab;

use super::wait_until;
use crate::fixture::NODEPLUG;

/// Returns the command `nodeplug doctor` with these flags, as a user would run it on a laptop.
fn doctor_command(flags: &str) -> Command {
    let mut command = Command::new(NODEPLUG);
    command.arg("doctor").args(flags.split_whitespace());
    command
}

fn wait_until_running(pod: &str) {
    wait_until(&format!("{pod} runs"), || {
        lab::get(&format!("pod/{pod}"))["status"]["phase"] == "Running"
    });
}

fn wait_until_registered(driver: &str) {
    wait_until(&format!("{driver} is registered"), || {
        lab::csi_drivers().contains(&manifests::driver_name(driver))
    });
}

fn wait_until_unregistered(driver: &str) {
    wait_until(&format!("{driver} is not registered"), || {
        !lab::csi_drivers().contains(&manifests::driver_name(driver))
    });
}
