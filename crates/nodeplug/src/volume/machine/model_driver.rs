//! A model of a CSI driver and its mounts, for the simulation. It panics if a call arrives out of
//! order.

use std::collections::BTreeSet;
use std::path::Path;

use rustix::io::Errno;

use super::simulation::Change;
use super::*;
use crate::csi;

#[derive(Debug, Default)]
pub(super) struct Driver {
    pub(super) attaches: bool,
    pub(super) stages: bool,
    pub(super) is_imported: bool,
    /// Whether somebody else creates and attaches the volume.
    pub(super) is_node_only: bool,
    /// The numeric suffix of the node ID.
    pub(super) node_number: u32,
    /// Whether the node ID or a capability has ever changed.
    pub(super) has_changed: bool,

    /// The names of the volumes that have been created and not deleted.
    pub(super) volumes: BTreeSet<String>,
    /// The IDs of the nodes that the volume is attached to.
    pub(super) attached_to: BTreeSet<String>,
    pub(super) is_staged: bool,
    pub(super) targets: BTreeSet<String>,
    /// Whether every system call on the staged mount fails. Staging again does not repair it.
    pub(super) is_staging_dead: bool,
    pub(super) dead_targets: BTreeSet<String>,
    pub(super) calls: Vec<&'static str>,
}

impl Driver {
    pub(super) fn required_steps(&self) -> RequiredSteps {
        RequiredSteps {
            node_id: self.attaches.then(|| self.node_id()),
            staging: self.stages.then(|| "/staging".into()),
        }
    }

    fn node_id(&self) -> String {
        format!("node-{}", self.node_number)
    }

    pub(super) fn is_working(&self, owner: &str) -> bool {
        self.targets.contains(owner) && !self.dead_targets.contains(owner)
    }

    /// Returns the health of the staging directory, or of the target `/OWNER`.
    pub(super) fn health_at(&self, path: &Path) -> Health {
        let (is_mounted, is_dead) = match &path.to_str().unwrap()[1..] {
            "staging" => (self.is_staged, self.is_staging_dead),
            owner => (
                self.targets.contains(owner),
                self.dead_targets.contains(owner),
            ),
        };
        match (is_mounted, is_dead) {
            (false, _) => Health::NotMounted,
            (true, true) => Health::Dead(Errno::IO),
            (true, false) => Health::Working,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.targets.is_empty() && !self.is_staged && self.attached_to.is_empty()
    }

    pub(super) fn apply_change(&mut self, change: Change) {
        self.has_changed = true;
        match change {
            Change::NodeId => self.node_number += 1,
            Change::AttachCapability => self.attaches = !self.attaches && !self.is_node_only,
            Change::StageCapability => self.stages = !self.stages,
        }
    }

    pub(super) fn kill_disk(&mut self) {
        self.is_staging_dead = self.is_staged;
        self.dead_targets.clone_from(&self.targets);
    }

    pub(super) fn reboot(&mut self) {
        self.is_staged = false;
        self.targets.clear();
        self.kill_disk();
    }

    /// Returns whether the disk is attached to this machine. A working mount proves that it is,
    /// whichever node ID it was attached under.
    fn is_reachable(&self) -> bool {
        !self.attaches
            || self.attached_to.contains(&self.node_id())
            || (!self.attached_to.is_empty()
                && self.targets.iter().any(|owner| self.is_working(owner)))
    }

    pub(super) fn serve(&mut self, call: &Call, volume: &Volume) -> Result<Reply, Failure> {
        let handle = &volume.csi.handle;
        let attachment = volume.attachment.as_ref().map(|step| &step.attachment);
        let has_publish_context =
            !self.attaches || attachment.is_some_and(|it| !it.context.is_empty());
        // A record that could not be saved, or that was restored, can outlive its volume.
        let needs_volume = !matches!(
            call,
            Call::Create | Call::Unpublish(_) | Call::Unstage | Call::Detach | Call::Delete
        );
        if needs_volume && !self.volumes.contains(handle) {
            return Err(Failure::Rejected);
        }

        Ok(match call {
            Call::Create => {
                let Origin::Created { request_name, .. } = &volume.origin else {
                    panic!("CreateVolume was called for an imported volume");
                };
                self.volumes.insert(request_name.clone());
                assert_eq!(self.volumes.len(), 1, "a second volume was created");
                Reply::Created(csi::Volume::new(request_name, csi::Access::default()))
            }
            Call::Attach(_) => {
                let node_id = &attachment.unwrap().node_id;
                self.attached_to.insert(node_id.clone());
                assert_eq!(
                    self.attached_to.len(),
                    1,
                    "the volume is attached to two nodes"
                );
                let context = [("a".into(), "b".into())].into();
                Reply::Attached(csi::Attachment::new(node_id, context))
            }
            Call::Stage(_) => {
                assert!(self.is_reachable() && has_publish_context);
                self.is_staged = true;
                Reply::Staged {
                    is_mount_point: true,
                }
            }
            Call::Publish(owner) => {
                assert!(self.is_reachable() && has_publish_context);
                // A republish of a working mount uses no staging directory.
                let is_republish = self.is_node_only && self.is_working(owner);
                assert!(!self.stages || self.is_staged || is_republish);
                if self.targets.insert(owner.clone()) && self.stages && self.is_staging_dead {
                    self.dead_targets.insert(owner.clone());
                }
                // The host checks the mount after the call.
                if !self.is_working(owner) {
                    return Err(Failure::PartialEffect);
                }
                Reply::Published {
                    owner: owner.clone(),
                    kind: MountKind::MountPoint,
                    identity: None,
                }
            }
            Call::Unpublish(owner) => {
                self.targets.remove(owner);
                self.dead_targets.remove(owner);
                Reply::Unpublished {
                    owner: owner.clone(),
                }
            }
            Call::Unstage => {
                assert!(self.targets.is_empty());
                self.is_staged = false;
                self.is_staging_dead = false;
                Reply::Unstaged
            }
            Call::Detach => {
                assert!(self.targets.is_empty() && !self.is_staged);
                self.attached_to.remove(&attachment.unwrap().node_id);
                Reply::Detached
            }
            Call::ExpandController => Reply::Expanded(csi::Expansion {
                capacity: None,
                needs_node_expansion: true,
            }),
            Call::ExpandNode(owner) => {
                assert!(self.targets.contains(owner));
                Reply::Expanded(csi::Expansion {
                    capacity: None,
                    needs_node_expansion: false,
                })
            }
            Call::Delete => {
                assert!(!self.is_imported && !handle.is_empty() && self.is_idle());
                self.volumes.remove(handle);
                Reply::Deleted
            }
        })
    }
}
