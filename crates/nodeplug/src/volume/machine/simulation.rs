//! Runs the state machine against a strict model of a driver, with a host that may crash at any
//! step.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::path::{Path, PathBuf};

use futures_util::FutureExt;
use nodeplug_util::disk::mount_point::Content;

use super::model_driver::Driver;
use super::*;
use crate::csi;
use crate::volume::error::{Error, ErrorKind};
use crate::volume::record;

/// The simulated outcome of one call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Succeeds,
    Refused,
    /// The call takes effect, and then returns a final error.
    RefusedAfterEffect,
    DriverAbsent,
    /// The call times out without taking effect.
    RequestLost,
    /// The call takes effect, and then times out.
    ReplyLost,
    /// The call succeeds, and the driver changes immediately afterwards.
    SucceedsThen(Change),
}

/// What an upgrade or a reboot changes about the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    NodeId,
    AttachCapability,
    StageCapability,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    Create,
    Mount(&'static str),
    Unmount(&'static str),
    /// The owner's mount breaks, and the owner requests it again.
    Repair(&'static str),
    Expand,
    Remove,
    /// The host retries its unfinished work.
    Retry,
    Reboot,
    ChangeDriver(Change),
    /// The volume's disk or FUSE server dies, and every mount of it fails from then on.
    KillDisk,
    /// The file system that stores the records fills up, or has free space again.
    SetDiskFull(bool),
    /// An operator backs up the record.
    BackUp,
    /// An operator restores the backup while the host is stopped.
    Restore,
}

#[derive(Debug, Default)]
pub(super) struct Simulation {
    pub(super) driver: Driver,
    pub(super) volume: Option<Volume>,
    /// The record as the host would read it after a restart.
    pub(super) record: Option<Vec<u8>>,
    /// The record as a power failure would leave it.
    synced_record: Option<Vec<u8>>,
    backup: Option<Vec<u8>>,
    is_disk_full: bool,
    /// If set, every check of a mount has this result.
    pub(super) mount_health: Option<Health>,
    boot_count: u32,
    creation_count: u32,
    /// The owners that have received a mount and have not requested an unmount.
    pub(super) owners_expecting_mount: BTreeSet<&'static str>,

    /// The outcomes of the upcoming calls, in reverse order. Once the list is empty, calls succeed.
    pub(super) outcomes: Vec<Outcome>,
    /// The number of points so far at which the host could have crashed.
    pub(super) crash_point_count: usize,
    pub(super) crash_at: BTreeSet<usize>,
    pub(super) save_count: usize,
}

impl Simulation {
    pub(super) fn new(driver: Driver) -> Self {
        Self {
            driver,
            ..Self::default()
        }
    }

    pub(super) fn handle(&mut self, request: Request) {
        // The future is pending only if the host has crashed, and nothing after the crash point
        // runs.
        if self.execute(request).now_or_never().is_none() {
            self.restart();
        }
        self.volume
            .take_if(|volume| volume.is_removed() && volume.unsaved == UnsavedChanges::Nothing);
        for owner in &self.owners_expecting_mount {
            assert!(self.driver.is_working(owner), "{owner} has lost its mount");
        }
    }

    async fn execute(&mut self, request: Request) {
        match (request, &mut self.volume) {
            (Request::Reboot, _) => self.reboot(),
            (Request::ChangeDriver(change), _) => self.driver.apply_change(change),
            (Request::KillDisk, _) => {
                self.driver.kill_disk();
                self.owners_expecting_mount.clear();
            }
            (Request::SetDiskFull(is_full), _) => self.is_disk_full = is_full,
            (Request::Mount(owner), None) if self.driver.is_node_only => {
                let csi = self.new_volume().csi;
                self.volume = Some(Volume::node_only("v".into(), "driver".into(), csi));
                self.mount(owner).await;
            }
            (Request::Create | Request::Expand | Request::BackUp, _)
                if self.driver.is_node_only => {}
            (Request::Create, None) if self.is_disk_full => {}
            (Request::Create, None) => {
                self.backup = None;
                self.volume = Some(self.new_volume());
                let _ = drive(self, &Goal::Create).await;
            }
            (_, None) => {}
            (Request::Create, Some(_)) => drop(drive(self, &Goal::Create).await),
            (Request::Mount(owner), Some(_)) => self.mount(owner).await,
            (Request::Repair(owner), Some(volume)) => {
                self.owners_expecting_mount.remove(owner);
                volume.on_mount_lost(owner);
                self.mount(owner).await;
            }
            (Request::Unmount(owner), Some(_)) => {
                self.owners_expecting_mount.remove(owner);
                let calls_will_succeed = self.outcomes.is_empty();
                let is_done = unmount(self, owner).await.is_ok();
                assert!(
                    is_done || !calls_will_succeed,
                    "the unmount failed although no driver call was set to fail"
                );
                assert!(!is_done || !self.driver.targets.contains(owner));
            }
            (Request::Expand, Some(volume)) => {
                let size = volume.csi.capacity.unwrap_or(0) + 1;
                if volume
                    .begin_expand(size, ExpansionService::Controller)
                    .is_ok()
                {
                    let _ = drive(self, &Goal::Expand).await;
                }
            }
            (Request::Remove, Some(volume)) => {
                if volume.begin_remove().is_ok() {
                    let _ = drive(self, &Goal::Remove).await;
                }
            }
            (Request::Retry, Some(volume)) => {
                for goal in volume.unfinished_goals() {
                    let _ = resume(self, &goal).await;
                }
            }
            (Request::BackUp, Some(volume)) => {
                if volume.creation == Progress::Done && volume.removal.is_none() {
                    self.backup.clone_from(&self.record);
                }
            }
            (Request::Restore, Some(_)) => self.restore(),
        }
    }

    fn new_volume(&mut self) -> Volume {
        let mut csi = csi::Volume::new("", csi::Access::default());
        self.creation_count += 1;
        let mut origin = Origin::Created {
            request_name: format!("v{}", self.creation_count),
            size: None,
            parameters: BTreeMap::new(),
        };
        if self.driver.is_imported {
            origin = Origin::Imported;
            csi.handle = "theirs".into();
            self.driver.volumes.insert(csi.handle.clone());
        }
        Volume::new("v".into(), "driver".into(), origin, csi)
    }

    async fn mount(&mut self, owner: &'static str) {
        let desired = DesiredMount {
            mount: new_mount(owner),
            adopts_target: self.driver.is_node_only,
            is_inline: false,
        };
        // A mount that the record lists as published and that works must survive the request.
        let recorded_mount = self.volume().mounts.get(owner);
        if recorded_mount.is_none_or(|mount| mount.phase != Phase::Published) {
            self.owners_expecting_mount.remove(owner);
        }
        if mount(self, owner, desired).await.is_ok() {
            self.owners_expecting_mount.insert(owner);
        }
    }

    /// Sends a call to the driver, with the next outcome.
    async fn send(&mut self, call: &Call) -> Result<Reply, Failure> {
        self.crash_point().await;
        let volume = self.volume.as_ref().unwrap();
        let outcome = self.outcomes.pop().unwrap_or(Outcome::Succeeds);

        self.driver.calls.push(call.method());
        let result = match outcome {
            Outcome::Succeeds => self.driver.serve(call, volume),
            Outcome::SucceedsThen(change) => {
                let result = self.driver.serve(call, volume);
                self.driver.apply_change(change);
                result
            }
            Outcome::RefusedAfterEffect => self.driver.serve(call, volume).and(Err(Failure::Final)),
            Outcome::Refused if *call == Call::Create && self.driver.volumes.is_empty() => {
                Err(Failure::CannotCreate)
            }
            Outcome::Refused => Err(Failure::Final),
            Outcome::DriverAbsent => Err(Failure::NotSent),
            Outcome::RequestLost => Err(Failure::Uncertain),
            Outcome::ReplyLost => self.driver.serve(call, volume).and(Err(Failure::Uncertain)),
        };
        self.crash_point().await;
        result
    }

    /// Never returns if the host is killed at this point.
    async fn crash_point(&mut self) {
        self.crash_point_count += 1;
        if self.crash_at.contains(&self.crash_point_count) {
            pending::<()>().await;
        }
    }

    /// Simulates a new host, which reads the record and compares it with the kernel's mounts.
    fn restart(&mut self) {
        let boot_id = self.boot_count.to_string();
        let read = |bytes: &Vec<u8>| record::decode(bytes, &boot_id).unwrap();
        self.volume = self.record.as_ref().map(read);
        if self.volume.is_none() {
            return;
        }

        let volume = self.volume.as_mut().unwrap();
        for owner in volume.mounts.clone().keys() {
            if !self.driver.targets.contains(owner) {
                volume.on_mount_lost(owner);
            }
        }
        volume.on_record_checked();
        let mut found = Vec::new();
        for owner in &self.driver.targets {
            if !volume.mounts.contains_key(owner) {
                found.push((owner.clone(), new_mount(owner).into_published(None)));
            }
        }
        if !found.is_empty() || (self.driver.is_staged && volume.staging.is_none()) {
            let mut required = self.driver.required_steps();
            if self.driver.is_staged {
                required.staging = Some("/staging".into());
            }
            volume.adopt_unrecorded_state(found, &required);
        }
    }

    /// Restores the backup, unless the host could not recover from the restore. The host can see
    /// mounts in the kernel, but it cannot see an attachment. So a restored record can be corrected
    /// only if every attachment has a mount that proves it, and uses the node's current ID.
    fn restore(&mut self) {
        let driver = &self.driver;
        let is_mounted = driver.is_staged || !driver.targets.is_empty();
        let is_attachment_detectable =
            driver.attached_to.is_empty() || (is_mounted && !driver.has_changed);
        if self.backup.is_some() && is_attachment_detectable && !self.is_disk_full {
            // If the backup has an unmount in progress, the host finishes that unmount.
            let backup = self
                .backup
                .as_ref()
                .map(|bytes| String::from_utf8_lossy(bytes));
            if backup.is_some_and(|text| text.contains("publishing") || text.contains("lost")) {
                self.owners_expecting_mount.clear();
            }
            self.record.clone_from(&self.backup);
            self.restart();
            let (volume, boot_id) = (self.volume.as_ref().unwrap(), self.boot_count.to_string());
            self.record = Some(record::encode(volume, &boot_id).unwrap());
            self.synced_record.clone_from(&self.record);
        }
    }

    /// Simulates a power failure. Disks stay attached.
    fn reboot(&mut self) {
        self.boot_count += 1;
        self.record = self.synced_record.clone();
        self.driver.reboot();
        self.owners_expecting_mount.clear();
        self.restart();
    }
}

impl Effects for Simulation {
    fn volume(&self) -> &Volume {
        self.volume.as_ref().unwrap()
    }

    fn volume_mut(&mut self) -> &mut Volume {
        self.volume.as_mut().unwrap()
    }

    async fn required_steps(&self) -> Result<RequiredSteps, Error> {
        Ok(self.driver.required_steps())
    }

    async fn call(&mut self, call: &Call) -> Result<(), Error> {
        match self.send(call).await {
            Ok(reply) => {
                self.volume_mut().on_reply(reply);
                Ok(())
            }
            Err(failure) => {
                self.volume_mut().on_failure(call, failure);
                Err(failure_to_error(failure))
            }
        }
    }

    async fn republish(&mut self, owner: &str) -> Result<(), Error> {
        let result = self.send(&Call::Publish(owner.to_owned())).await;
        result.map(drop).map_err(failure_to_error)
    }

    async fn save(&mut self) -> Result<(), Error> {
        self.crash_point().await;
        let boot_id = self.boot_count.to_string();
        let volume = self.volume.as_mut().unwrap();
        let unsaved = volume.unsaved;
        if unsaved == UnsavedChanges::Nothing {
            return Ok(());
        }
        // Deleting a record needs no free space.
        if self.is_disk_full && !volume.is_removed() {
            return Err(Error::disk("the disk is full"));
        }
        volume.on_saved();

        self.save_count += 1;
        self.record = (!volume.is_removed()).then(|| record::encode(volume, &boot_id).unwrap());
        if unsaved == UnsavedChanges::Intent {
            self.synced_record = self.record.clone();
        }
        self.crash_point().await;
        Ok(())
    }

    async fn reserve_and_save(&mut self) -> Result<(), Error> {
        self.save().await
    }

    async fn inspect(&self, path: &Path) -> Result<Content, Error> {
        Ok(match self.driver.health_at(path) {
            Health::NotMounted => Content::Missing,
            _ => Content::MountPoint,
        })
    }

    async fn check_path(&self, path: &Path) -> Result<Health, Error> {
        Ok(self.driver.health_at(path))
    }

    async fn check_mount(&self, mount: &Mount) -> Result<Health, Error> {
        Ok((self.mount_health).unwrap_or_else(|| self.driver.health_at(&mount.target)))
    }

    async fn is_foreign(&self, _: &Mount) -> bool {
        false
    }

    async fn find_lost_mounts(&self) -> Result<Vec<String>, Error> {
        let owners = self.volume().mounts.keys();
        let lost = owners.filter(|owner| !self.driver.is_working(owner));
        Ok(lost.cloned().collect())
    }

    fn update_status(&mut self, _: Option<&Error>) {}

    fn report_deferred_save(&mut self, _: Error) {}
}

fn failure_to_error(failure: Failure) -> Error {
    let kind = match failure {
        Failure::Uncertain => ErrorKind::Uncertain,
        Failure::NotSent => ErrorKind::DriverAbsent,
        _ => ErrorKind::Refused,
    };
    Error::new(kind, "the call failed")
}

fn new_mount(owner: &str) -> Mount {
    Mount::new(PathBuf::from("/").join(owner), false)
}
