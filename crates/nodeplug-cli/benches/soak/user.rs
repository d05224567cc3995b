//! One simulated user of volumes and devices, which checks that the host honours every request that
//! succeeded.
//!
//! Any request may fail, because the host and the drivers are killed. But once a mount or an
//! allocation has succeeded, it must last until the user asks to unmount or release it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::drivers::{CSI_DRIVER, RESOURCE};
use crate::host::nodeplug;

/// All users share these volumes, so one user's requests stage and unstage a volume while others
/// use it.
pub(crate) const VOLUMES: [&str; 3] = ["a", "b", "c"];

#[derive(Debug, Clone, Copy)]
pub(crate) enum Request {
    Mount(&'static str),
    Unmount(&'static str),
    Allocate,
    Release,
}

/// The owner of each allocated device, by device ID. All users share this map.
pub(crate) type DeviceOwners = Arc<Mutex<BTreeMap<String, String>>>;

pub(crate) struct User {
    owner: String,
    device_count: usize,
    /// The path of each successful mount, by volume name.
    mounts: BTreeMap<&'static str, PathBuf>,
    device_owners: DeviceOwners,
}

impl User {
    pub(crate) fn new(number: usize, device_owners: DeviceOwners) -> Self {
        Self {
            owner: format!("user-{number}"),
            device_count: 2 + number % 3,
            mounts: BTreeMap::new(),
            device_owners,
        }
    }

    /// Sends a request. Returns the host's error message if it fails.
    pub(crate) fn request(&mut self, request: Request) -> Result<(), String> {
        self.check_mounts();
        match request {
            Request::Mount(volume) => self.mount(volume),
            Request::Unmount(volume) => self.unmount(volume),
            Request::Allocate => self.allocate(),
            Request::Release => self.release(),
        }
    }

    /// Checks that every mount still exists. The file that was written to a mount is readable only
    /// while its volume is mounted there.
    fn check_mounts(&self) {
        for (volume, path) in &self.mounts {
            let content = fs::read_to_string(path.join(&self.owner));
            assert_eq!(content.ok().as_deref(), Some(*volume), "lost: {path:?}");
        }

        // A bind mount would outlive its staging mount, so check the staging mount too.
        let mount_table = fs::read_to_string("/proc/self/mountinfo").unwrap();
        for volume in self.mounts.keys() {
            let source = format!("/sample-volumes/{volume}-");
            let is_staging = |line: &str| line.contains(&source) && line.contains("/globalmount ");
            assert!(
                mount_table.lines().any(is_staging),
                "{volume} is not staged"
            );
        }
    }

    fn mount(&mut self, volume: &'static str) -> Result<(), String> {
        run_command(&format!("volume create {volume} --driver {CSI_DRIVER}"))?;
        let mount = run_command(&format!("volume mount {volume} --owner {}", self.owner))?;
        assert_eq!(mount["warning"], Value::Null);

        let path = PathBuf::from(mount["path"].as_str().unwrap());
        fs::write(path.join(&self.owner), volume).unwrap();
        self.mounts.insert(volume, path);
        Ok(())
    }

    fn unmount(&mut self, volume: &str) -> Result<(), String> {
        let path = self.mounts.remove(volume);
        run_command(&format!("volume unmount {volume} --owner {}", self.owner))?;
        if let Some(path) = path {
            assert!(!path.exists(), "still there: {path:?}");
        }
        Ok(())
    }

    fn allocate(&self) -> Result<(), String> {
        let (owner, count) = (&self.owner, self.device_count);
        let args = format!("device allocate {RESOURCE} --owner {owner} --count {count}");
        let allocation = run_command(&args)?;

        let mut device_owners = self.device_owners.lock().unwrap();
        for id in allocation["deviceIds"].as_array().unwrap() {
            let id = id.as_str().unwrap().to_owned();
            let first_owner = device_owners.entry(id).or_insert(owner.clone());
            assert_eq!(first_owner, owner, "a device has two owners");
        }
        let held = device_owners
            .values()
            .filter(|other| *other == owner)
            .count();
        assert_eq!(
            held, count,
            "{owner} was allocated different devices than before"
        );
        Ok(())
    }

    fn release(&self) -> Result<(), String> {
        // Forget the devices first. The host may allocate them to another owner even if the reply
        // to this request is lost.
        let has_other_owner = |_: &String, owner: &mut String| *owner != self.owner;
        self.device_owners.lock().unwrap().retain(has_other_owner);
        run_command(&format!("device release --owner {}", self.owner))?;
        Ok(())
    }
}

pub(crate) fn run_command(args: &str) -> Result<Value, String> {
    let mut command = nodeplug();
    command.args(args.split(' ')).args(["-o", "json"]);
    let output = command.output().unwrap();
    if !output.status.success() {
        assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    Ok(serde_json::from_slice(&output.stdout).unwrap())
}
