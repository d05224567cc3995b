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
use crate::host::{ROOT, records_dir, registry};
use crate::user::request_host;

const VOLUME: &str = "faulty";
const CHANGING_DRIVER: &str = "changing.example.com";

impl Soak {
    /// Injects each kind of fault once, with `events` random events in total. The API server must
    /// be running.
    pub(crate) fn inject_faults(&mut self, events: usize) {
        let faults = [
            Self::dead_disk,
            Self::full_disk,
            Self::hung_mount,
            Self::restored_record,
            Self::changing_driver,
        ];
        for fault in faults {
            fault(self, events / faults.len());
            if !listed().is_null() {
                unmount_and_remove();
            }
        }
    }

    fn dead_disk(&mut self, events: usize) {
        let source = create_on_sample_driver();
        let disk = LoopDisk::mount("xfs", &source);
        mount();
        disk.kill();

        self.churn(events);

        assert_eq!(listed()["state"], "lost");
        fs::write(source.join("fresh"), "").unwrap();
        assert!(mount().join("fresh").exists());
    }

    fn full_disk(&mut self, events: usize) {
        create_on_sample_driver();
        let target = mount();
        let _filler = fill_disk(&records_dir());

        self.churn(events);

        // Fill the disk again, because another volume's record may have been removed meanwhile.
        let _rest = fill_disk(&records_dir());
        retry_until_success(&format!("volume unmount {VOLUME} --owner a"));
        assert!(!target.exists());
    }

    fn hung_mount(&mut self, events: usize) {
        create_on_sample_driver();
        let _hung = HungMount::at(mount());

        self.churn(events);

        assert_ne!(listed()["mounts"][0]["warning"], Value::Null);
        self.users.check_that_each_can_mount();
    }

    fn restored_record(&mut self, events: usize) {
        let source = create_on_sample_driver();
        let record = records_dir().join(format!("{VOLUME}.json"));
        let backup = fs::read(&record).unwrap();
        fs::write(mount().join("thesis"), "").unwrap();
        self.host
            .restart_after(|| fs::write(&record, backup).unwrap());
        self.host_kills += 1;

        self.churn(events);

        eventually("the removal is refused", || {
            let error = request_host(&format!("volume remove {VOLUME}")).unwrap_err();
            error.contains("it is mounted for")
        });
        assert!(source.join("thesis").exists());
    }

    /// The mount is lost, and the driver restarts with another node ID and with staging enabled.
    fn changing_driver(&mut self, events: usize) {
        let socket = format!("{}/changing", registry());
        let storage = Storage::full(format!("{ROOT}/changing"));
        let stages = storage.node.clone();
        let script = Script::csi(CHANGING_DRIVER).storage(storage);
        let old = script
            .with(|script| script.storage.node.clear())
            .serve(&socket);
        retry_until_success(&format!(
            "volume create {VOLUME} --driver {CHANGING_DRIVER}"
        ));
        fs::remove_file(mount()).unwrap();

        let script = old.script().node_id("node-2");
        old.uninstall();
        let new = script
            .with(|script| script.storage.node = stages)
            .serve(&socket);
        self.churn(events);

        mount();
        let storage = new.script().storage;
        assert!(
            storage
                .request("ControllerUnpublishVolume")
                .contains("node-1")
        );
        assert!(
            storage
                .request("ControllerPublishVolume")
                .contains("node-2")
        );
        unmount_and_remove();
        let storage = new.script().storage;
        assert!(
            storage.volumes.is_empty() && storage.violations.is_empty(),
            "{storage:?}"
        );
        new.uninstall();
    }
}

/// Repeats a request until it succeeds, since the host or a driver may be restarting.
fn retry_until_success(args: &str) -> Value {
    let mut answer = Err(String::new());
    eventually(&format!("`{args}` succeeds"), || {
        answer = request_host(args);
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

fn listed() -> Value {
    let list = retry_until_success("volume list");
    let mut volumes = list["volumes"].as_array().unwrap().iter();
    volumes
        .find(|volume| volume["name"] == VOLUME)
        .cloned()
        .unwrap_or_default()
}
