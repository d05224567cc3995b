//! Tests of the `volume` commands, with a scripted driver that records every out-of-order call.

mod commands;
mod crashes;
mod drivers;
mod engines;
mod failed_calls;
mod faults;
mod hangs;
mod in_use;
mod outside;
mod podman;
mod records;
mod safety;
mod samples;
mod settings;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nodeplug_testkit::storage::Storage;
use nodeplug_testkit::{Fake, Process, Script, eventually, http_post};
use serde_json::Value;

use crate::fixture::{CommandOutput, Root};

const DRIVER: &str = "disk.example.com";
const RECORD: &str = "volumes/data.json";
const CREATE: &str = "CreateVolume";
const ATTACH: &str = "ControllerPublishVolume";
const STAGE: &str = "NodeStageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";
const UNSTAGE: &str = "NodeUnstageVolume";
const DETACH: &str = "ControllerUnpublishVolume";
const DELETE: &str = "DeleteVolume";

/// A host with a driver that implements every optional call.
struct Node {
    host: Process,
    flags: String,
    driver: Fake,
    root: Root,
}

fn full_driver(root: &Root) -> Script {
    Script::csi(DRIVER).storage(Storage::full(root.path("disks")))
}

impl Node {
    fn new() -> Self {
        Self::in_root(Root::new(), "")
    }

    fn in_root(root: Root, flags: &str) -> Self {
        let host = root.host(flags);
        let driver = root.serve("disk.sock", full_driver(&root));
        root.expect(DRIVER, "registered");
        let flags = flags.to_owned();
        Self {
            host,
            flags,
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

    fn volume(&self, args: &str) -> CommandOutput {
        self.root.run(format!("volume {args}").trim_end())
    }

    #[track_caller]
    fn create(&self, name: &str, flags: &str) {
        self.volume(&format!("create {name} --driver {DRIVER} {flags}"))
            .ok();
    }

    /// Mounts `data`, and returns the path.
    #[track_caller]
    fn mount(&self, owner: &str) -> PathBuf {
        let output = self.volume(&format!("mount data --owner {owner}")).ok();
        output.stdout.trim_end().into()
    }

    fn storage(&self) -> Storage {
        self.driver.script().storage
    }

    /// Returns the volume calls since the last time, and clears the call log.
    fn take_calls(&self) -> Vec<&'static str> {
        let calls = self.storage().methods();
        self.driver.edit(|script| script.storage.requests.clear());
        calls
    }

    fn hang(&self, method: &'static str) {
        self.driver.edit(|script| {
            script.hanging.insert(method);
        });
    }

    fn fail(&self, method: &'static str, status: tonic::Status) {
        self.driver.edit(|script| {
            script.failing.insert(method, status);
        });
    }

    /// Simulates missing mount propagation: the host sees an empty directory where the driver
    /// publishes.
    fn stop_propagation(&self) {
        self.driver
            .edit(|script| script.storage.mounts_do_not_propagate = true);
    }

    /// Replaces the driver with a new instance that keeps the same volumes.
    fn upgrade_driver(&mut self, change: impl FnOnce(&mut Script)) {
        let script = self.driver.script().with(|script| script.notices.clear());
        self.driver.unlink();
        self.root.expect_no_plugins();
        self.driver = self.root.serve("disk.sock", script.with(change));
        self.root.expect(DRIVER, "registered");
    }

    /// Restores an earlier copy of the record of `data` while the host is stopped.
    fn restore_record(&mut self, backup: &[u8]) {
        self.host.kill();
        self.root.write(RECORD, backup);
        self.restart_host();
    }

    fn record(&self) -> Vec<u8> {
        std::fs::read(self.root.path(RECORD)).unwrap()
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
            self.storage().methods().contains(&method)
        });
    }

    fn restart_host(&mut self) {
        self.host.kill();
        self.host = self.root.host(&self.flags);
    }

    /// Returns the entry for `data` from `volume list`, or null.
    fn listed(&self) -> Value {
        let mut list = self.volume("list -o json").ok().json();
        let mut volumes = list["volumes"].as_array_mut().unwrap().drain(..);
        volumes
            .find(|volume| volume["name"] == "data")
            .unwrap_or_default()
    }

    #[track_caller]
    fn expect_state(&self, state: &str) {
        eventually(&format!("data is {state}"), || {
            self.listed()["state"] == state
        });
    }

    /// Simulates a reboot: changes the boot ID in the record of `data`, and removes its mounts.
    fn reboot(&mut self) {
        self.host.kill();
        let mut record: Value = serde_json::from_slice(&self.record()).unwrap();
        record["bootId"] = "earlier".into();
        self.root.write(RECORD, record.to_string());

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
