//! The sample CSI driver and device plugin, each in its own process so that it can be killed.

use std::collections::BTreeMap;

use nodeplug_testkit::Process;

use crate::host::{assert_has_not_crashed, nodeplug, registry_dir};

pub(crate) const CSI_DRIVER: &str = "csi.example.com";
pub(crate) const RESOURCE: &str = "example.com/widget";

/// The number of devices. The simulated users request more in total, so they have to compete.
pub(crate) const DEVICES: usize = 10;

/// The names of the mocks, which are also the names of their sockets.
const MOCKS: [&str; 2] = ["csi", "device"];

pub(crate) struct Drivers {
    /// One process for each of [`MOCKS`]. Empty once the drivers are stopped.
    processes: Vec<Process>,
}

impl Drivers {
    pub(crate) fn start() -> Self {
        Self {
            processes: MOCKS.map(start_mock).into(),
        }
    }

    /// Kills a random driver, and starts it again.
    pub(crate) fn restart_one(&mut self, rng: &mut fastrand::Rng) {
        let index = rng.usize(..MOCKS.len());
        assert_has_not_crashed(&mut self.processes[index]);
        self.processes[index].kill();
        self.processes[index] = start_mock(MOCKS[index]);
    }

    /// Stops the drivers cleanly, so that they remove their sockets.
    pub(crate) fn stop(&mut self) {
        for mut process in self.processes.drain(..) {
            assert_eq!(process.terminate(), Some(0));
        }
    }

    pub(crate) fn names_by_path(&self) -> BTreeMap<String, String> {
        let mut names = BTreeMap::new();
        if !self.processes.is_empty() {
            for (socket, name) in MOCKS.into_iter().zip([CSI_DRIVER, RESOURCE]) {
                names.insert(format!("{}/{socket}", registry_dir()), name.into());
            }
        }
        names
    }

    pub(crate) fn csi_drivers(&self) -> Vec<String> {
        if self.processes.is_empty() {
            return Vec::new();
        }
        vec![CSI_DRIVER.into()]
    }
}

fn start_mock(name: &str) -> Process {
    let mut command = nodeplug();
    command.args(["mock", name, "--socket", name]);
    if name == "device" {
        command.arg(format!("--count={DEVICES}"));
    }
    Process::spawn(&mut command)
}
