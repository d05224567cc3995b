//! Injects faults into disks, volume records and drivers. Each fault uses a dedicated volume, and
//! random events continue between the fault and the check of its outcome.

use std::fs;
use std::path::{Path, PathBuf};

use nodeplug_testkit::disks::{LoopDisk, fill_disk};
use nodeplug_testkit::storage::Storage;
use nodeplug_testkit::{HungMount, Script, eventually};
use serde_json::Value;

use crate::Soak;
use crate::drivers::CSI_DRIVER;
use crate::host::{ROOT, records_dir, registry_dir};
use crate::user::run_command;

const VOLUME: &str = "faulty";
const CHANGING_DRIVER: &str = "changing.example.com";

impl Soak {
    /// Injects each kind of fault once, with `events` random events in total. The API server must
    /// be running.
    pub(crate) fn inject_faults(&mut self, events: usize) {
        let faults = [
            Self::inject_dead_disk,
            Self::inject_full_disk,
            Self::inject_hung_mount,
            Self::inject_restored_record,
            Self::inject_driver_change,
        ];
        for fault in faults {
            fault(self, events / faults.len());
            if !find_listed_volume().is_null() {
                unmount_and_remove();
            }
        }
    }

    fn inject_dead_disk(&mut self, events: usize) {
        let source = create_on_sample_driver();
        let disk = LoopDisk::mount("xfs", &source);
        mount();
        disk.shut_down_and_unmount();

        self.churn(events);

        assert_eq!(find_listed_volume()["state"], "lost");
        fs::write(source.join("fresh"), "").unwrap();
        assert!(mount().join("fresh").exists());
    }

    fn inject_full_disk(&mut self, events: usize) {
        create_on_sample_driver();
        let target = mount();
        let _filler = fill_disk(&records_dir());

        self.churn(events);

        // Fill the disk again, because another volume's record may have been removed meanwhile.
        let _second_filler = fill_disk(&records_dir());
        retry_until_success(&format!("volume unmount {VOLUME} --owner a"));
        assert!(!target.exists());
    }

    fn inject_hung_mount(&mut self, events: usize) {
        create_on_sample_driver();
        let _hung = HungMount::mount_at(mount());

        self.churn(events);

        assert_ne!(find_listed_volume()["mounts"][0]["warning"], Value::Null);
        self.users.check_that_each_can_mount();
    }

    fn inject_restored_record(&mut self, events: usize) {
        let source = create_on_sample_driver();
        let record = records_dir().join(format!("{VOLUME}.json"));
        let backup = fs::read(&record).unwrap();
        fs::write(mount().join("user-data"), "").unwrap();
        self.host
            .restart_with(|| fs::write(&record, backup).unwrap());
        self.host_kills += 1;

        self.churn(events);

        eventually("the removal is refused", || {
            let error = run_command(&format!("volume remove {VOLUME}")).unwrap_err();
            error.contains("it is mounted for")
        });
        assert!(source.join("user-data").exists());
    }

    /// The mount is lost, and the driver restarts with another node ID and with staging enabled.
    fn inject_driver_change(&mut self, events: usize) {
        let socket = format!("{}/changing", registry_dir());
        let storage = Storage::full_featured(format!("{ROOT}/changing"));
        let node_capabilities = storage.node_capabilities.clone();
        let script = Script::csi(CHANGING_DRIVER).storage(storage);
        let old_driver = script
            .with(|script| script.storage.node_capabilities.clear())
            .serve(&socket);
        retry_until_success(&format!(
            "volume create {VOLUME} --driver {CHANGING_DRIVER}"
        ));
        fs::remove_file(mount()).unwrap();

        let script = old_driver.script().node_id("node-2");
        old_driver.shut_down();
        let new_driver = script
            .with(|script| script.storage.node_capabilities = node_capabilities)
            .serve(&socket);
        self.churn(events);

        mount();
        let storage = new_driver.script().storage;
        assert!(
            storage
                .last_request("ControllerUnpublishVolume")
                .contains("node-1")
        );
        assert!(
            storage
                .last_request("ControllerPublishVolume")
                .contains("node-2")
        );
        unmount_and_remove();
        let storage = new_driver.script().storage;
        assert!(
            storage.volumes.is_empty() && storage.violations.is_empty(),
            "{storage:?}"
        );
        new_driver.shut_down();
    }
}

/// Repeats a request until it succeeds, since the host or a driver may be restarting.
fn retry_until_success(args: &str) -> Value {
    let mut answer = Err(String::new());
    eventually(&format!("`{args}` succeeds"), || {
        answer = run_command(args);
        answer.is_ok()
    });
    answer.unwrap()
}

/// Creates the volume on the sample driver, and returns the directory that contains its data.
fn create_on_sample_driver() -> PathBuf {
    let volume = retry_until_success(&format!("volume create {VOLUME} --driver {CSI_DRIVER}"));
    Path::new(ROOT)
        .join("sample-volumes")
        .join(volume["handle"].as_str().unwrap())
}

fn mount() -> PathBuf {
    let mount = retry_until_success(&format!("volume mount {VOLUME} --owner a"));
    mount["path"].as_str().unwrap().into()
}

fn unmount_and_remove() {
    retry_until_success(&format!("volume unmount {VOLUME} --owner a"));
    retry_until_success(&format!("volume remove {VOLUME}"));
}

fn find_listed_volume() -> Value {
    let list = retry_until_success("volume list");
    let mut volumes = list["volumes"].as_array().unwrap().iter();
    volumes
        .find(|volume| volume["name"] == VOLUME)
        .cloned()
        .unwrap_or_default()
}
