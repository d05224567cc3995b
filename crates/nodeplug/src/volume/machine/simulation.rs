//! Runs the machine against a strict model of a driver, with a host that may crash at any step.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::*;
use crate::csi;
use crate::volume::record;

pub(super) const NODE: &str = "node";

/// How a call goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Succeeds,
    Refused,
    /// A stage or a publish is refused after it has mounted. Any other call succeeds.
    RefusedHalfWay,
    DriverAbsent,
    /// It times out, and has had no effect.
    RequestLost,
    /// It times out, and has had its effect.
    ReplyLost,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    Create,
    Mount(&'static str),
    Unmount(&'static str),
    /// The owner's mount breaks, and the owner asks for it again.
    Repair(&'static str),
    Expand,
    Remove,
    /// The host finishes what is left.
    Retry,
    Reboot,
}

/// A driver that panics at a call which is out of order.
#[derive(Debug, Default)]
pub(super) struct Driver {
    pub(super) attaches: bool,
    pub(super) stages: bool,
    pub(super) is_imported: bool,

    /// The names under which volumes have been made, and not deleted.
    pub(super) volumes: BTreeSet<String>,
    pub(super) is_attached: bool,
    pub(super) is_staged: bool,
    pub(super) targets: BTreeSet<String>,
    pub(super) calls: Vec<&'static str>,
}

impl Driver {
    fn serve(&mut self, call: &Call, volume: &Volume) -> Reply {
        let handle = &volume.csi.handle;
        let is_ready_to_stage = self.volumes.contains(handle) && self.is_attached == self.attaches;
        let has_context = volume
            .attachment
            .as_ref()
            .is_none_or(|step| !step.attachment.context.is_empty());
        match call {
            Call::Create => {
                let Origin::Created { request_name, .. } = &volume.origin else {
                    panic!("an imported volume is created");
                };
                self.volumes.insert(request_name.clone());
                Reply::Created(csi::Volume::new(request_name, csi::Access::default()))
            }
            Call::Attach(_) => {
                assert!(self.attaches && self.volumes.contains(handle));
                self.is_attached = true;
                Reply::Attached(csi::Attachment::new(
                    NODE,
                    [("a".into(), "b".into())].into(),
                ))
            }
            Call::Stage(_) => {
                assert!(self.stages && is_ready_to_stage && has_context);
                self.is_staged = true;
                Reply::Staged {
                    is_mount_point: true,
                }
            }
            Call::Publish(owner) => {
                assert!(is_ready_to_stage && self.is_staged == self.stages && has_context);
                self.targets.insert(owner.clone());
                Reply::Published {
                    owner: owner.clone(),
                    kind: MountKind::MountPoint,
                }
            }
            Call::Unpublish(owner) => {
                self.targets.remove(owner);
                Reply::Unpublished {
                    owner: owner.clone(),
                }
            }
            Call::Unstage => {
                assert!(self.stages && self.targets.is_empty());
                self.is_staged = false;
                Reply::Unstaged
            }
            Call::Detach => {
                assert!(self.attaches && self.targets.is_empty() && !self.is_staged);
                assert_eq!(volume.attachment.as_ref().unwrap().attachment.node_id, NODE);
                self.is_attached = false;
                Reply::Detached
            }
            Call::ExpandController => {
                assert!(self.volumes.contains(handle));
                Reply::Expanded(csi::Expansion {
                    capacity: None,
                    needs_node: true,
                })
            }
            Call::ExpandNode(owner) => {
                assert!(self.targets.contains(owner));
                Reply::Expanded(csi::Expansion {
                    capacity: None,
                    needs_node: false,
                })
            }
            Call::Delete => {
                assert!(!self.is_imported && !handle.is_empty());
                assert!(self.targets.is_empty() && !self.is_staged && !self.is_attached);
                self.volumes.remove(handle);
                Reply::Deleted
            }
        }
    }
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
    boots: u32,
    creations: u32,
    /// The owners that have been given a mount, and have not asked for its end.
    pub(super) promised: BTreeSet<&'static str>,

    /// The fates of the coming calls, the next one last. Any further call succeeds.
    pub(super) fates: Vec<Fate>,
    /// The moments that have passed at which the host could have crashed.
    pub(super) moments: usize,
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
        if self.carry_out(request).is_err() {
            self.restart();
        }
        for owner in &self.promised {
            assert!(
                self.driver.targets.contains(*owner),
                "{owner} has lost its mount"
            );
        }
    }

    fn carry_out(&mut self, request: Request) -> Result<(), Crash> {
        match (request, &mut self.volume) {
            (Request::Reboot, _) => self.reboot(),
            (Request::Create, None) => {
                self.volume = Some(self.new_volume());
                self.drive(&Goal::Create)?;
            }
            (_, None) => {}
            (Request::Create, Some(_)) => drop(self.drive(&Goal::Create)?),
            (Request::Mount(owner), Some(_)) => self.mount(owner)?,
            (Request::Repair(owner), Some(volume)) => {
                self.promised.remove(owner);
                volume.on_mount_gone(owner);
                self.mount(owner)?;
            }
            (Request::Unmount(owner), Some(volume)) => {
                self.promised.remove(owner);
                volume.begin_unmount(owner);
                if self.drive(&Goal::Unmount(owner.into()))? {
                    assert!(!self.driver.targets.contains(owner));
                }
            }
            (Request::Expand, Some(volume)) => {
                let size = volume.csi.capacity.unwrap_or(0) + 1;
                if volume.begin_expand(size, Side::Controller).is_ok() {
                    self.drive(&Goal::Expand)?;
                }
            }
            (Request::Remove, Some(volume)) => {
                if volume.begin_remove().is_ok() {
                    self.drive(&Goal::Remove)?;
                }
            }
            (Request::Retry, Some(volume)) => {
                for goal in volume.unfinished() {
                    self.drive(&goal)?;
                }
            }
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
        let mut required = RequiredSteps::default();
        if self.driver.attaches {
            required.node_id = Some(NODE.into());
        }
        if self.driver.stages {
            required.staging = Some("/staging".into());
        }
        if !self.promised.contains(owner) {
            self.drive(&Goal::Clear(owner.into()))?;
        }
        let mount = Mount::new(PathBuf::from("/").join(owner), false);
        let volume = self.volume.as_mut().unwrap();
        if volume.begin_mount(owner, mount, required).is_err() {
            return Ok(());
        }

        if self.drive(&Goal::Mount(owner.into()))? {
            self.promised.insert(owner);
        } else {
            self.drive(&Goal::Unmount(owner.into()))?;
        }
        Ok(())
    }

    /// Tells whether the goal was reached.
    fn drive(&mut self, goal: &Goal) -> Result<bool, Crash> {
        while let Some(step) = self
            .volume
            .as_ref()
            .and_then(|volume| volume.next_step(goal))
        {
            match step {
                Step::Save => self.save()?,
                Step::Call(call) if self.call(&call)? => {}
                Step::Call(_) => {
                    self.save()?;
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn save(&mut self) -> Result<(), Crash> {
        self.pass_moment()?;
        let boot_id = self.boots.to_string();
        let volume = self.volume.as_mut().unwrap();
        let unsaved = volume.unsaved;
        if unsaved == Unsaved::Nothing {
            return Ok(());
        }
        volume.on_saved();

        self.saves += 1;
        self.record = Some(record::write(volume, &boot_id).unwrap());
        if volume.is_gone() {
            self.record = None;
            self.volume = None;
        }
        if unsaved == Unsaved::Intent {
            self.synced_record = self.record.clone();
        }
        self.pass_moment()
    }

    /// Tells whether the call succeeded.
    fn call(&mut self, call: &Call) -> Result<bool, Crash> {
        self.pass_moment()?;
        let volume = self.volume.as_ref().unwrap();
        let fate = self.fates.pop().unwrap_or(Fate::Succeeds);

        self.driver.calls.push(call.method());
        let result = match fate {
            Fate::RefusedHalfWay if matches!(call, Call::Stage(_) | Call::Publish(_)) => {
                self.driver.serve(call, volume);
                Err(Failure::Partial)
            }
            Fate::Succeeds | Fate::RefusedHalfWay => Ok(self.driver.serve(call, volume)),
            Fate::Refused if *call == Call::Create && self.driver.volumes.is_empty() => {
                Err(Failure::Impossible)
            }
            Fate::Refused => Err(Failure::Final),
            Fate::DriverAbsent => Err(Failure::NotSent),
            Fate::RequestLost => Err(Failure::Uncertain),
            Fate::ReplyLost => {
                self.driver.serve(call, volume);
                Err(Failure::Uncertain)
            }
        };
        self.pass_moment()?;

        let volume = self.volume.as_mut().unwrap();
        let has_succeeded = result.is_ok();
        match result {
            Ok(reply) => volume.on_reply(reply),
            Err(failure) => volume.on_failure(call, failure),
        }
        Ok(has_succeeded)
    }

    fn pass_moment(&mut self) -> Result<(), Crash> {
        self.moments += 1;
        if self.crash_at.contains(&self.moments) {
            return Err(Crash);
        }
        Ok(())
    }

    fn restart(&mut self) {
        let boot_id = self.boots.to_string();
        let read = |bytes: &Vec<u8>| record::read(bytes, &boot_id).unwrap();
        self.volume = self.record.as_ref().map(read);
    }

    /// The power fails. A disk stays attached through that.
    fn reboot(&mut self) {
        self.boots += 1;
        self.record = self.synced_record.clone();
        self.driver.is_staged = false;
        self.driver.targets.clear();
        self.promised.clear();
        self.restart();
    }
}
