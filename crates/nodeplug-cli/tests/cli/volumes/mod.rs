//! Tests of the `volume` commands, with a scripted driver that records every out-of-order call.
//!
//! Most tests use one volume, named `data`. An *owner* is the name under which a caller holds a
//! mount, and a *record* is the file in which the host stores a volume's state. A mount is *lost*
//! if it is in the record but is missing or broken, for example after a reboot.

mod boot;
mod classes;
mod commands;
mod crashes;
mod docker;
mod doctor;
mod drivers;
mod engines;
mod failed_calls;
mod faults;
mod hangs;
mod in_use;
mod monitoring;
mod moving;
mod podman;
mod records;
mod retention;
mod safety;
mod samples;
mod settings;
mod snapshots;
mod third_party;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nodeplug_testkit::storage::Storage;
use nodeplug_testkit::{FakePlugin, Process, Script, eventually, http_post};
use serde_json::Value;

use crate::fixture::{CommandOutput, Root};

const DRIVER: &str = "disk.example.com";
const RECORD_PATH: &str = "volumes/data.json";
const CREATE: &str = "CreateVolume";
const ATTACH: &str = "ControllerPublishVolume";
const STAGE: &str = "NodeStageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";
const UNSTAGE: &str = "NodeUnstageVolume";
const DETACH: &str = "ControllerUnpublishVolume";
const DELETE: &str = "DeleteVolume";

/// A host with a driver that implements every optional call. Dropping it asserts that the driver
/// received no call out of order.
struct Node {
    host: Process,
    host_flags: String,
    driver: FakePlugin,
    root: Root,
}

fn full_driver_script(root: &Root) -> Script {
    Script::csi(DRIVER).storage(Storage::full_featured(root.path("disks")))
}

impl Node {
    fn new() -> Self {
        Self::in_root(Root::new(), "")
    }

    fn in_root(root: Root, flags: &str) -> Self {
        let host = root.start_host(flags);
        let driver = root.serve("disk.sock", full_driver_script(&root));
        root.wait_for_state(DRIVER, "registered");
        let flags = flags.to_owned();
        Self {
            host,
            host_flags: flags,
            driver,
            root,
        }
    }

    /// Returns a node that has the volume `data`, with an empty call log.
    fn with_volume() -> Self {
        let node = Self::new();
        node.create("data", "--size 1Gi");
        node.take_calls();
        node
    }

    fn run_volume_command(&self, args: &str) -> CommandOutput {
        self.root.run(format!("volume {args}").trim_end())
    }

    #[track_caller]
    fn create(&self, name: &str, flags: &str) {
        self.run_volume_command(&format!("create {name} --driver {DRIVER} {flags}"))
            .succeeds();
    }

    /// Mounts `data`, and returns the path.
    #[track_caller]
    fn mount(&self, owner: &str) -> PathBuf {
        let output = self
            .run_volume_command(&format!("mount data --owner {owner}"))
            .succeeds();
        output.stdout.trim_end().into()
    }

    fn storage(&self) -> Storage {
        self.driver.script().storage
    }

    /// Returns the volume calls that the driver has logged, and clears the call log. The host
    /// measures usage whenever it is asked for a list, so those calls are left out.
    fn take_calls(&self) -> Vec<&'static str> {
        let mut calls = self.storage().called_methods();
        calls.retain(|method| *method != "NodeGetVolumeStats");
        self.driver.edit(|script| script.storage.requests.clear());
        calls
    }

    fn hang_call(&self, method: &'static str) {
        self.driver.edit(|script| {
            script.hanging.insert(method);
        });
    }

    fn fail_call(&self, method: &'static str, status: tonic::Status) {
        self.driver.edit(|script| {
            script.failing.insert(method, status);
        });
    }

    /// Simulates missing mount propagation: the host sees an empty directory where the driver
    /// publishes.
    fn disable_mount_propagation(&self) {
        self.driver
            .edit(|script| script.storage.mounts_do_not_propagate = true);
    }

    /// Replaces the driver with a new instance that keeps the same volumes.
    fn upgrade_driver(&mut self, change: impl FnOnce(&mut Script)) {
        let script = self
            .driver
            .script()
            .with(|script| script.notifications.clear());
        self.driver.unlink();
        self.root.wait_for_no_plugins();
        self.driver = self.root.serve("disk.sock", script.with(change));
        self.root.wait_for_state(DRIVER, "registered");
    }

    /// Kills the host, replaces the record of `data` with `backup`, and starts the host again.
    fn restore_record(&mut self, backup: &[u8]) {
        self.host.kill();
        self.root.write(RECORD_PATH, backup);
        self.restart_host();
    }

    fn read_record(&self) -> Vec<u8> {
        std::fs::read(self.root.path(RECORD_PATH)).unwrap()
    }

    /// Lets every call succeed again.
    fn clear_faults(&self) {
        self.driver.edit(|script| {
            script.hanging.clear();
            script.failing.clear();
        });
    }

    #[track_caller]
    fn expect_call(&self, method: &str) {
        eventually(&format!("{method} is called"), || {
            self.storage().called_methods().contains(&method)
        });
    }

    fn restart_host(&mut self) {
        self.host.kill();
        self.host = self.root.start_host(&self.host_flags);
    }

    /// Returns the entry for `data` from `volume list`, or null.
    fn list_entry(&self) -> Value {
        let mut list = self.run_volume_command("list -o json").succeeds().json();
        let mut volumes = list["volumes"].as_array_mut().unwrap().drain(..);
        volumes
            .find(|volume| volume["name"] == "data")
            .unwrap_or_default()
    }

    #[track_caller]
    fn inspect(&self, name: &str) -> Value {
        self.run_volume_command(&format!("inspect {name} -o json"))
            .succeeds()
            .json()
    }

    #[track_caller]
    fn expect_state(&self, state: &str) {
        eventually(&format!("data is {state}"), || {
            self.list_entry()["state"] == state
        });
    }

    /// Simulates a reboot: changes the boot ID in the record of `data`, and removes its mounts.
    fn reboot(&mut self) {
        self.host.kill();
        let mut record: Value = serde_json::from_slice(&self.read_record()).unwrap();
        record["bootId"] = "earlier".into();
        self.root.write(RECORD_PATH, record.to_string());

        self.driver.edit(|script| {
            for volume in script.storage.volumes.values_mut() {
                volume.is_staged = false;
                for target in std::mem::take(&mut volume.targets) {
                    std::fs::remove_file(target).unwrap();
                }
            }
        });
        self.restart_host();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.storage().violations, [""; 0]);
        }
    }
}
