//! The volumes of a scripted CSI driver, which notes each call that comes out of order.
//!
//! It mounts nothing, so any user can run it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nodeplug_wire::proto::csi_volumes::{
    CapacityRange, VolumeStatus, controller_service_capability, node_service_capability,
};

/// What a [`Script`](crate::Script)'s driver can do with volumes, and what it has done.
#[derive(Debug, Clone, Default)]
pub struct Storage {
    /// The answer to `ControllerGetCapabilities`. With none, it has no controller.
    pub controller: Vec<ControllerCall>,
    /// The answer to `NodeGetCapabilities`.
    pub node: Vec<NodeCall>,
    /// If set, a target is a symlink to the volume's directory in here. Otherwise it is a plain
    /// directory with a file in it.
    pub dir: Option<PathBuf>,
    /// Whether a target is left empty, as by a driver whose mounts do not propagate.
    pub is_out_of_sight: bool,
    /// Whether a call that fails has its effect all the same.
    pub acts_before_failing: bool,
    /// The size at which volumes are cut off, whatever is asked for.
    pub max_capacity: Option<i64>,
    /// Whether the driver says that it expands only volumes which are not in use.
    pub expands_only_offline: bool,
    /// The nodes that every volume is reported as published on.
    pub published_nodes: Vec<String>,
    /// By handle. One that was not created appears with its first call.
    pub volumes: BTreeMap<String, Volume>,
    /// Each request about a volume so far, after its method, as `Debug` shows it.
    pub requests: Vec<(&'static str, String)>,
    /// What the caller has done wrong.
    pub violations: Vec<String>,
}

/// An optional call of a controller.
pub type ControllerCall = controller_service_capability::rpc::Type;
/// An optional call of a node.
pub type NodeCall = node_service_capability::rpc::Type;

/// How far one volume has come. See [`Storage`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Volume {
    /// Whether it is attached to the node.
    pub is_attached: bool,
    /// Whether it is staged.
    pub is_staged: bool,
    /// Where it is published.
    pub targets: BTreeSet<PathBuf>,
}

/// What a call does to its volume.
pub(super) enum Effect<'a> {
    Create,
    Attach,
    Stage,
    Publish(&'a Path),
    Unpublish(&'a Path),
    Unstage,
    Detach,
    Delete,
    None,
}

impl Storage {
    /// One that has every optional call, and keeps its volumes in `dir`.
    pub fn full(dir: impl Into<PathBuf>) -> Self {
        Self {
            controller: vec![
                ControllerCall::CreateDeleteVolume,
                ControllerCall::PublishUnpublishVolume,
                ControllerCall::ExpandVolume,
            ],
            node: vec![
                NodeCall::StageUnstageVolume,
                NodeCall::GetVolumeStats,
                NodeCall::ExpandVolume,
            ],
            dir: Some(dir.into()),
            ..Self::default()
        }
    }

    /// The methods of the requests so far.
    pub fn methods(&self) -> Vec<&'static str> {
        self.requests.iter().map(|(method, _)| *method).collect()
    }

    /// The latest request of a method.
    #[track_caller]
    pub fn request(&self, method: &str) -> &str {
        let mut requests = self.requests.iter();
        let latest = requests.rfind(|(called, _)| *called == method);
        &latest
            .unwrap_or_else(|| panic!("no {method}: {:?}", self.methods()))
            .1
    }

    /// Whether no volume is attached, staged or published.
    pub fn is_idle(&self) -> bool {
        self.volumes.values().all(|one| *one == Volume::default())
    }

    pub(super) fn capacity_for(&self, range: Option<CapacityRange>) -> i64 {
        let required = range.unwrap_or_default().required_bytes;
        required.min(self.max_capacity.unwrap_or(required))
    }

    pub(super) fn status(&self) -> Option<VolumeStatus> {
        let published_node_ids = self.published_nodes.clone();
        Some(VolumeStatus { published_node_ids })
    }

    pub(super) fn apply(&mut self, method: &str, handle: &str, effect: &Effect<'_>) {
        let volume = self.volumes.entry(handle.to_owned()).or_default();
        let lacks_attachment = self
            .controller
            .contains(&ControllerCall::PublishUnpublishVolume)
            && !volume.is_attached;
        let lacks_staging = self.node.contains(&NodeCall::StageUnstageVolume) && !volume.is_staged;
        // The kubelet neither attaches nor stages an inline volume, whose handle it makes up.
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
                if self.is_out_of_sight {
                    fs::create_dir_all(target).unwrap();
                } else {
                    make_target(target, self.dir.as_ref().map(|dir| dir.join(handle)));
                }
            }
            Effect::Unpublish(target) => {
                volume.targets.remove(target);
                // As the hostpath driver does. This follows no symlink.
                let _ = fs::remove_dir_all(target);
            }
            Effect::Unstage => volume.is_staged = false,
            Effect::Detach => volume.is_attached = false,
            Effect::Delete => {
                self.volumes.remove(handle);
            }
            Effect::Create | Effect::None => {}
        }
    }
}

fn make_target(target: &Path, linked: Option<PathBuf>) {
    let Some(linked) = linked else {
        fs::create_dir_all(target).unwrap();
        fs::write(target.join("file"), "").unwrap();
        return;
    };
    // A test may have put a dead mount there.
    let _ = fs::create_dir_all(&linked);
    if !target.is_symlink() {
        let _ = fs::remove_dir(target);
        symlink(linked, target).unwrap();
    }
}
