//! Runs the state machine against a strict model of a driver, with a host that may crash at any
//! step.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::model_driver::Driver;
use super::*;
use crate::csi;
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
    Attaching,
    Staging,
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

/// The host has been killed.
struct Crash;

#[derive(Debug, Default)]
pub(super) struct Simulation {
    pub(super) driver: Driver,
    pub(super) volume: Option<Volume>,
    /// The record as the next host would read it.
    pub(super) record: Option<Vec<u8>>,
    /// The record as a power failure would leave it.
    synced_record: Option<Vec<u8>>,
    backup: Option<Vec<u8>>,
    is_disk_full: bool,
    boots: u32,
    creations: u32,
    /// The owners that have received a mount and have not requested an unmount.
    pub(super) promised: BTreeSet<&'static str>,

    /// The outcomes of the upcoming calls, in reverse order. Once the list is empty, calls succeed.
    pub(super) outcomes: Vec<Outcome>,
    /// The number of points so far at which the host could have crashed.
    pub(super) crash_points: usize,
    pub(super) crash_at: BTreeSet<usize>,
    pub(super) saves: usize,
}

impl Simulation {
    pub(super) fn new(driver: Driver) -> Self {
        Self {
            driver,
            ..Self::default()
        }
    }

    pub(super) fn handle(&mut self, request: Request) {
        if self.execute(request).is_err() {
            self.restart();
        }
        for owner in &self.promised {
            assert!(self.driver.is_working(owner), "{owner} has lost its mount");
        }
    }

    fn execute(&mut self, request: Request) -> Result<(), Crash> {
        match (request, &mut self.volume) {
            (Request::Reboot, _) => self.reboot(),
            (Request::ChangeDriver(change), _) => self.driver.change(change),
            (Request::KillDisk, _) => {
                self.driver.kill_disk();
                self.promised.clear();
            }
            (Request::SetDiskFull(is_full), _) => self.is_disk_full = is_full,
            (Request::Create, None) if self.is_disk_full => {}
            (Request::Create, None) => {
                self.backup = None;
                self.volume = Some(self.new_volume());
                self.drive(&Goal::Create)?;
            }
            (_, None) => {}
            (Request::Create, Some(_)) => drop(self.drive(&Goal::Create)?),
            (Request::Mount(owner), Some(_)) => self.mount(owner)?,
            (Request::Repair(owner), Some(volume)) => {
                self.promised.remove(owner);
                volume.on_mount_lost(owner);
                self.mount(owner)?;
            }
            (Request::Unmount(owner), Some(volume)) => {
                self.promised.remove(owner);
                volume.begin_unmount(owner);
                let is_certain = self.outcomes.is_empty();
                let is_done = self.drive(&Goal::Unmount(owner.into()))?;
                assert!(
                    is_done || !is_certain,
                    "only the driver can fail an unmount"
                );
                assert!(!is_done || !self.driver.targets.contains(owner));
            }
            (Request::Expand, Some(volume)) => {
                let size = volume.csi.capacity.unwrap_or(0) + 1;
                if volume.begin_expand(size, Side::Controller).is_ok() {
                    self.drive(&Goal::Expand)?;
                }
            }
            (Request::Remove, Some(_)) => self.remove()?,
            (Request::Retry, Some(volume)) => {
                for goal in volume.unfinished() {
                    if matches!(goal, Goal::Mount(_)) {
                        self.check_staging();
                    }
                    self.drive(&goal)?;
                }
            }
            (Request::BackUp, Some(volume)) => {
                if volume.creation == Progress::Done && volume.removal.is_none() {
                    self.backup.clone_from(&self.record);
                }
            }
            (Request::Restore, Some(_)) => self.restore(),
        }
        Ok(())
    }

    fn new_volume(&mut self) -> Volume {
        let mut csi = csi::Volume::new("", csi::Access::default());
        self.creations += 1;
        let mut origin = Origin::Created {
            request_name: format!("v{}", self.creations),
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

    fn mount(&mut self, owner: &'static str) -> Result<(), Crash> {
        self.detect_lost_mounts();
        let mount = self.volume.as_ref().unwrap().mounts.get(owner);
        if mount.is_some_and(|mount| mount.phase == Phase::Published) {
            self.promised.insert(owner);
            return Ok(());
        }
        self.promised.remove(owner);
        if !self.drive(&Goal::Clear(owner.into()))? {
            return Ok(());
        }
        self.check_staging();
        let required = self.driver.required_steps();
        let volume = self.volume.as_mut().unwrap();
        if self.is_disk_full
            || volume
                .begin_mount(owner, mount_of(owner), &required)
                .is_err()
        {
            return Ok(());
        }

        if self.drive(&Goal::Mount(owner.into()))? {
            self.promised.insert(owner);
        } else {
            self.drive(&Goal::Unmount(owner.into()))?;
        }
        Ok(())
    }

    fn remove(&mut self) -> Result<(), Crash> {
        let volume = self.volume.as_mut().unwrap();
        if volume.begin_remove().is_ok() {
            self.drive(&Goal::Remove)?;
        }
        Ok(())
    }

    /// Compares the recorded mounts with the simulated kernel's, and reports the lost ones.
    fn detect_lost_mounts(&mut self) {
        let volume = self.volume.as_mut().unwrap();
        for owner in volume.mounts.clone().keys() {
            if !self.driver.is_working(owner) {
                volume.on_mount_lost(owner);
            }
        }
    }

    fn check_staging(&mut self) {
        self.detect_lost_mounts();
        let volume = self.volume.as_mut().unwrap();
        if self.driver.is_staging_dead {
            volume.on_staging_dead();
        } else if volume.staging.is_some() && !self.driver.is_staged {
            volume.mark_shared_steps_uncertain();
        }
    }

    /// Runs the steps towards `goal`, and returns whether the goal was reached.
    fn drive(&mut self, goal: &Goal) -> Result<bool, Crash> {
        while let Some(volume) = &mut self.volume {
            if let Goal::Mount(owner) = goal
                && volume.mounts.get(owner).is_some_and(Mount::is_publishing)
            {
                volume.require(&self.driver.required_steps());
            }
            match volume.next_step(goal) {
                None => break,
                Some(Step::Save) if self.save()? => {}
                Some(Step::Save) if goal.is_teardown() => {
                    self.volume.as_mut().unwrap().on_save_failed();
                }
                Some(Step::Save) => return Ok(false),
                Some(Step::Call(call)) if self.call(&call)? => {}
                Some(Step::Call(_)) => {
                    self.save()?;
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Returns whether the record was saved. Deleting a record needs no free space.
    fn save(&mut self) -> Result<bool, Crash> {
        self.crash_point()?;
        let boot_id = self.boots.to_string();
        let volume = self.volume.as_mut().unwrap();
        let unsaved = volume.unsaved;
        if unsaved == Unsaved::Nothing {
            return Ok(true);
        }
        if self.is_disk_full && !volume.is_removed() {
            return Ok(false);
        }
        volume.on_saved();

        self.saves += 1;
        self.record = Some(record::write(volume, &boot_id).unwrap());
        if volume.is_removed() {
            self.record = None;
            self.volume = None;
        }
        if unsaved == Unsaved::Intent {
            self.synced_record = self.record.clone();
        }
        self.crash_point()?;
        Ok(true)
    }

    /// Returns whether the call succeeded.
    fn call(&mut self, call: &Call) -> Result<bool, Crash> {
        self.crash_point()?;
        let volume = self.volume.as_ref().unwrap();
        let outcome = self.outcomes.pop().unwrap_or(Outcome::Succeeds);

        self.driver.calls.push(call.method());
        let result = match outcome {
            Outcome::Succeeds => self.driver.serve(call, volume),
            Outcome::SucceedsThen(change) => {
                let result = self.driver.serve(call, volume);
                self.driver.change(change);
                result
            }
            Outcome::RefusedAfterEffect => self.driver.serve(call, volume).and(Err(Failure::Final)),
            Outcome::Refused if *call == Call::Create && self.driver.volumes.is_empty() => {
                Err(Failure::Impossible)
            }
            Outcome::Refused => Err(Failure::Final),
            Outcome::DriverAbsent => Err(Failure::NotSent),
            Outcome::RequestLost => Err(Failure::Uncertain),
            Outcome::ReplyLost => self.driver.serve(call, volume).and(Err(Failure::Uncertain)),
        };
        self.crash_point()?;

        let volume = self.volume.as_mut().unwrap();
        let has_succeeded = result.is_ok();
        match result {
            Ok(reply) => volume.on_reply(reply),
            Err(failure) => volume.on_failure(call, failure),
        }
        Ok(has_succeeded)
    }

    fn crash_point(&mut self) -> Result<(), Crash> {
        self.crash_points += 1;
        if self.crash_at.contains(&self.crash_points) {
            return Err(Crash);
        }
        Ok(())
    }

    /// Simulates a new host, which reads the record and compares it with the kernel's mounts.
    fn restart(&mut self) {
        let boot_id = self.boots.to_string();
        let read = |bytes: &Vec<u8>| record::read(bytes, &boot_id).unwrap();
        self.volume = self.record.as_ref().map(read);
        if self.volume.is_none() {
            return;
        }

        self.detect_lost_mounts();
        let volume = self.volume.as_mut().unwrap();
        volume.on_record_checked();
        let mut found = Vec::new();
        for owner in &self.driver.targets {
            if !volume.mounts.contains_key(owner) {
                found.push((owner.clone(), mount_of(owner).found_published(None)));
            }
        }
        if !found.is_empty() || (self.driver.is_staged && volume.staging.is_none()) {
            let mut required = self.driver.required_steps();
            if self.driver.is_staged {
                required.staging = Some("/staging".into());
            }
            volume.on_found_on_node(found, &required);
        }
    }

    /// Restores the backup, if the host could recover from that. The kernel shows mounts, but
    /// nothing shows an attachment. So a restored record can be corrected only if every attachment
    /// has a mount that proves it, and uses the node's current ID.
    fn restore(&mut self) {
        let driver = &self.driver;
        let is_mounted = driver.is_staged || !driver.targets.is_empty();
        let is_visible = driver.attached_to.is_empty() || (is_mounted && !driver.has_changed);
        if self.backup.is_some() && is_visible && !self.is_disk_full {
            // If the backup has an unmount in progress, the host finishes that unmount.
            let backup = self
                .backup
                .as_ref()
                .map(|bytes| String::from_utf8_lossy(bytes));
            if backup.is_some_and(|text| text.contains("publishing") || text.contains("lost")) {
                self.promised.clear();
            }
            self.record.clone_from(&self.backup);
            self.restart();
            let (volume, boot_id) = (self.volume.as_ref().unwrap(), self.boots.to_string());
            self.record = Some(record::write(volume, &boot_id).unwrap());
            self.synced_record.clone_from(&self.record);
        }
    }

    /// Simulates a power failure. Disks stay attached.
    fn reboot(&mut self) {
        self.boots += 1;
        self.record = self.synced_record.clone();
        self.driver.reboot();
        self.promised.clear();
        self.restart();
    }
}

fn mount_of(owner: &str) -> Mount {
    Mount::new(PathBuf::from("/").join(owner), false)
}
