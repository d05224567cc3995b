//! The volumes of a scripted CSI driver. The driver records each call that arrives out of order.
//!
//! The driver mounts nothing, so it needs no privileges.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nodeplug_wire::proto::csi::{
    CapacityRange, VolumeStatus, controller_service_capability, node_service_capability,
};

/// The volume capabilities of a [`Script`](crate::Script)'s driver, and the state of its volumes.
#[derive(Debug, Clone, Default)]
pub struct Storage {
    /// The reply to `ControllerGetCapabilities`. If empty, the driver has no controller service.
    pub controller_capabilities: Vec<ControllerCapability>,
    /// The reply to `NodeGetCapabilities`.
    pub node_capabilities: Vec<NodeCapability>,
    /// If set, each volume is a subdirectory of this directory, and publishing creates a symlink to
    /// it at the target path. Otherwise the target is a plain directory that contains one file.
    pub dir: Option<PathBuf>,
    /// Whether a published target stays empty, as with a driver whose mounts do not propagate to
    /// the host.
    pub mounts_do_not_propagate: bool,
    /// Whether a call that fails still has its effect.
    pub acts_before_failing: bool,
    /// The maximum size of a volume. Larger requests are capped at this size.
    pub max_capacity: Option<i64>,
    /// Whether the driver reports that it supports only offline expansion.
    pub expands_only_offline: bool,
    /// The nodes that every volume is reported as published on.
    pub published_nodes: Vec<String>,
    /// The volumes by handle. A volume that was never created is added by the first call that names
    /// it.
    pub volumes: BTreeMap<String, Volume>,
    /// The snapshots, each with the handle of its volume.
    pub snapshots: BTreeMap<String, String>,
    /// Whether snapshots are reported as not ready to use.
    pub snapshots_are_pending: bool,
    /// Whether `CreateVolume` ignores its source, as a driver without that feature may.
    pub ignores_content_source: bool,
    /// If set, `NodeGetVolumeStats` reports an abnormal condition with this message.
    pub problem: Option<String>,
    /// The `grpc-timeout` header of the last `NodePublishVolume`.
    pub publish_timeout: Option<String>,
    /// Each volume request so far, as the method name and the request's `Debug` output.
    pub requests: Vec<(&'static str, String)>,
    /// The calls that arrived out of order, such as a publish before the stage.
    pub violations: Vec<String>,
}

/// A capability of the controller service.
pub type ControllerCapability = controller_service_capability::rpc::Type;
/// A capability of the node service.
pub type NodeCapability = node_service_capability::rpc::Type;

/// The state of one volume. See [`Storage`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Volume {
    /// Whether the volume is attached to the node.
    pub is_attached: bool,
    /// Whether the volume is staged.
    pub is_staged: bool,
    /// The paths at which the volume is published.
    pub targets: BTreeSet<PathBuf>,
}

/// The effect of a call on its volume.
pub(super) enum Effect<'a> {
    Create,
    Attach,
    Stage,
    Publish(&'a Path),
    Unpublish(&'a Path),
    Unstage,
    Detach,
    Delete,
    /// Takes the snapshot with this name.
    Snapshot(&'a str),
    /// Deletes a snapshot. The call's handle is that of the snapshot.
    DeleteSnapshot,
    None,
}

impl Storage {
    /// Creates storage that supports provisioning, attaching, staging, statistics, expansion,
    /// snapshots and clones, and keeps its volumes in `dir`.
    pub fn full_featured(dir: impl Into<PathBuf>) -> Self {
        Self {
            controller_capabilities: vec![
                ControllerCapability::CreateDeleteVolume,
                ControllerCapability::PublishUnpublishVolume,
                ControllerCapability::ExpandVolume,
                ControllerCapability::CreateDeleteSnapshot,
                ControllerCapability::CloneVolume,
            ],
            node_capabilities: vec![
                NodeCapability::StageUnstageVolume,
                NodeCapability::GetVolumeStats,
                NodeCapability::ExpandVolume,
            ],
            dir: Some(dir.into()),
            ..Self::default()
        }
    }

    /// Returns the method names of the requests so far.
    pub fn called_methods(&self) -> Vec<&'static str> {
        self.requests.iter().map(|(method, _)| *method).collect()
    }

    /// Returns the latest request to a method.
    #[track_caller]
    pub fn last_request(&self, method: &str) -> &str {
        let mut requests = self.requests.iter();
        let latest = requests.rfind(|(called, _)| *called == method);
        &latest
            .unwrap_or_else(|| panic!("no {method}: {:?}", self.called_methods()))
            .1
    }

    /// Returns whether no volume is attached, staged or published.
    pub fn is_idle(&self) -> bool {
        self.volumes
            .values()
            .all(|volume| *volume == Volume::default())
    }

    pub(super) fn granted_capacity(&self, range: Option<CapacityRange>) -> i64 {
        let required = range.unwrap_or_default().required_bytes;
        required.min(self.max_capacity.unwrap_or(required))
    }

    pub(super) fn volume_status(&self) -> Option<VolumeStatus> {
        let published_node_ids = self.published_nodes.clone();
        Some(VolumeStatus { published_node_ids })
    }

    pub(super) fn apply(&mut self, method: &str, handle: &str, effect: &Effect<'_>) {
        if let Effect::DeleteSnapshot = effect {
            self.snapshots.remove(handle);
            return;
        }
        let volume = self.volumes.entry(handle.to_owned()).or_default();
        let lacks_attachment = self
            .controller_capabilities
            .contains(&ControllerCapability::PublishUnpublishVolume)
            && !volume.is_attached;
        let lacks_staging = self
            .node_capabilities
            .contains(&NodeCapability::StageUnstageVolume)
            && !volume.is_staged;
        // The kubelet neither attaches nor stages an inline volume. It generates the handle of such
        // a volume itself, with the prefix `csi-`.
        let is_inline = handle.starts_with("csi-");

        let is_out_of_order = match effect {
            Effect::Stage => lacks_attachment,
            Effect::Publish(_) => !is_inline && (lacks_attachment || lacks_staging),
            Effect::Unstage => !volume.targets.is_empty(),
            Effect::Detach => !volume.targets.is_empty() || volume.is_staged,
            Effect::Delete => *volume != Volume::default(),
            _ => false,
        };
        if is_out_of_order {
            self.violations
                .push(format!("{method} of {handle}: {volume:?}"));
        }

        match *effect {
            Effect::Attach => volume.is_attached = true,
            Effect::Stage => volume.is_staged = true,
            Effect::Publish(target) => {
                volume.targets.insert(target.to_owned());
                if self.mounts_do_not_propagate {
                    fs::create_dir_all(target).unwrap();
                } else {
                    create_target(target, self.dir.as_ref().map(|dir| dir.join(handle)));
                }
            }
            Effect::Unpublish(target) => {
                volume.targets.remove(target);
                // Delete the target recursively, as the hostpath driver does. This does not follow
                // symlinks.
                let _ = fs::remove_dir_all(target);
            }
            Effect::Unstage => volume.is_staged = false,
            Effect::Detach => volume.is_attached = false,
            Effect::Delete => {
                self.volumes.remove(handle);
            }
            Effect::Snapshot(name) => {
                self.snapshots.insert(name.to_owned(), handle.to_owned());
            }
            Effect::Create | Effect::DeleteSnapshot | Effect::None => {}
        }
    }
}

fn create_target(target: &Path, volume_dir: Option<PathBuf>) {
    let Some(volume_dir) = volume_dir else {
        fs::create_dir_all(target).unwrap();
        fs::write(target.join("file"), "").unwrap();
        return;
    };
    // Ignore a failure, because a test may have put a mount with a dead server on `volume_dir`.
    let _ = fs::create_dir_all(&volume_dir);
    if !target.is_symlink() {
        let _ = fs::remove_dir(target);
        symlink(volume_dir, target).unwrap();
    }
}
