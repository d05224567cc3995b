//! One user of volumes and devices, who checks that the host keeps what it has promised.
//!
//! Any request may fail, since the host and the drivers are killed. A success is a promise, which
//! holds until the user asks for the reverse.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::drivers::{CSI_DRIVER, RESOURCE};
use crate::host::nodeplug;

/// All users share these, so a volume is staged and unstaged under each other's requests.
pub(crate) const VOLUMES: [&str; 3] = ["a", "b", "c"];

#[derive(Debug, Clone, Copy)]
pub(crate) enum Request {
    Mount(&'static str),
    Unmount(&'static str),
    Allocate,
    Release,
}

/// The owner to whom each device has been promised, for all users.
pub(crate) type Promised = Arc<Mutex<BTreeMap<String, String>>>;

pub(crate) struct User {
    owner: String,
    device_count: usize,
    /// Each mount that has been promised, by its volume.
    mounts: BTreeMap<&'static str, PathBuf>,
    promised: Promised,
}

impl User {
    pub(crate) fn new(number: usize, promised: Promised) -> Self {
        Self {
            owner: format!("user-{number}"),
            device_count: 2 + number % 3,
            mounts: BTreeMap::new(),
            promised,
        }
    }

    /// Gives the host's error, if it fails.
    pub(crate) fn ask(&mut self, request: Request) -> Result<(), String> {
        self.check_mounts();
        match request {
            Request::Mount(volume) => self.mount(volume),
            Request::Unmount(volume) => self.unmount(volume),
            Request::Allocate => self.allocate(),
            Request::Release => self.release(),
        }
    }

    /// The file that was written at each mount can be read only while that volume is there.
    fn check_mounts(&self) {
        for (volume, path) in &self.mounts {
            let content = fs::read_to_string(path.join(&self.owner));
            assert_eq!(content.ok().as_deref(), Some(*volume), "lost: {path:?}");
        }

        // A bind mount would outlive its staging, so that has to be looked at too.
        let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
        for volume in self.mounts.keys() {
            let source = format!("/sample-volumes/{volume}-");
            let is_staging = |line: &str| line.contains(&source) && line.contains("/globalmount ");
            assert!(table.lines().any(is_staging), "{volume} is not staged");
        }
    }

    fn mount(&mut self, volume: &'static str) -> Result<(), String> {
        ask_host(&format!("volume create {volume} --driver {CSI_DRIVER}"))?;
        let mount = ask_host(&format!("volume mount {volume} --owner {}", self.owner))?;
        assert_eq!(mount["warning"], Value::Null);

        let path = PathBuf::from(mount["path"].as_str().unwrap());
        fs::write(path.join(&self.owner), volume).unwrap();
        self.mounts.insert(volume, path);
        Ok(())
    }

    fn unmount(&mut self, volume: &str) -> Result<(), String> {
        let path = self.mounts.remove(volume);
        ask_host(&format!("volume unmount {volume} --owner {}", self.owner))?;
        if let Some(path) = path {
            assert!(!path.exists(), "still there: {path:?}");
        }
        Ok(())
    }

    fn allocate(&self) -> Result<(), String> {
        let (owner, count) = (&self.owner, self.device_count);
        let args = format!("device allocate {RESOURCE} --owner {owner} --count {count}");
        let allocation = ask_host(&args)?;

        let mut promised = self.promised.lock().unwrap();
        for id in allocation["deviceIds"].as_array().unwrap() {
            let id = id.as_str().unwrap().to_owned();
            let first_owner = promised.entry(id).or_insert(owner.clone());
            assert_eq!(first_owner, owner, "a device has two owners");
        }
        let held = promised.values().filter(|other| *other == owner).count();
        assert_eq!(held, count, "{owner} has got other devices than before");
        Ok(())
    }

    fn release(&self) -> Result<(), String> {
        // From here on the host may give them to another, even if we never hear of it.
        let is_of_another = |_: &String, owner: &mut String| *owner != self.owner;
        self.promised.lock().unwrap().retain(is_of_another);
        ask_host(&format!("device release --owner {}", self.owner))?;
        Ok(())
    }
}

pub(crate) fn ask_host(args: &str) -> Result<Value, String> {
    let mut command = nodeplug();
    command.args(args.split(' ')).args(["-o", "json"]);
    let output = command.output().unwrap();
    if !output.status.success() {
        assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    Ok(serde_json::from_slice(&output.stdout).unwrap())
}
