//! All that is known of one volume.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::csi;

/// How far one call has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It has had no effect. Only the running host knows that, so a record says `Uncertain`.
    Planned,
    Uncertain,
    Done,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Volume {
    pub(crate) name: String,
    pub(crate) driver: String,
    pub(crate) origin: Origin,
    /// Its handle is empty until `creation` is done.
    pub(crate) csi: csi::Volume,
    pub(crate) secrets_file: Option<PathBuf>,

    pub(crate) creation: Progress,
    pub(crate) attachment: Option<Attached>,
    pub(crate) staging: Option<Staged>,
    /// By owner.
    pub(crate) mounts: BTreeMap<String, Mount>,
    pub(crate) expansion: Option<Expanding>,
    /// The size that the last expansion asked for. The driver may have rounded it up.
    pub(crate) expanded_to: Option<u64>,
    /// Once this is done, only its record is left to remove.
    pub(crate) removal: Option<Progress>,

    pub(crate) unsaved: Unsaved,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Origin {
    /// These are the arguments of `CreateVolume`, which a repeat needs.
    Created {
        request_name: String,
        size: Option<u64>,
        parameters: BTreeMap<String, String>,
    },
    /// It is somebody else's, and is never deleted.
    Imported,
    /// It is the cluster's. It is known only for as long as something of it is on the node.
    Pod,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Attached {
    pub(crate) progress: Progress,
    pub(crate) attachment: csi::Attachment,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Staged {
    pub(crate) progress: Progress,
    pub(crate) path: PathBuf,
    /// Whether the driver has mounted something there. Not all do.
    pub(crate) is_mount_point: bool,
}

/// The volume at one owner's target.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Mount {
    pub(crate) target: PathBuf,
    pub(crate) is_read_only: bool,
    pub(crate) phase: Phase,
    /// Whether the owner has ever been given it. If so, only the owner takes it away.
    pub(crate) was_published: bool,
    /// What the target was right after it was last published.
    pub(crate) kind: MountKind,
    /// How often each user has it, if the owner shares it out. It goes with the last of them.
    pub(crate) users: Option<BTreeMap<String, u32>>,
}

/// What a driver has made of a target, as the host sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MountKind {
    /// Nothing yet, or a mount that does not reach the host's mount namespace.
    Unseen,
    MountPoint,
    /// A plain directory, which the driver has filled.
    Files,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Publishing {
        /// Whether `NodePublishVolume` may have had an effect.
        may_be_published: bool,
        /// Whether an earlier try has been left open, so that it waits for an absent driver.
        is_retry: bool,
    },
    Published,
    /// It was published, and has gone, as with a reboot. The owner has to ask for it again.
    Lost {
        /// Whether the driver has unpublished what was left of it.
        is_cleared: bool,
    },
    Unpublishing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Expanding {
    pub(crate) size: u64,
    pub(crate) side: Side,
    pub(crate) progress: Progress,
    /// The size of an expansion before this one, whose part on the node is still owed.
    pub(crate) earlier_size: Option<u64>,
}

/// Which of a driver's services is to make a volume larger next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Controller,
    Node,
}

/// What the record lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unsaved {
    Nothing,
    /// If these are lost, some calls are repeated.
    Results,
    /// This has to be on disk before the next call, and before any answer.
    Intent,
}

impl Volume {
    /// One that has to be created first, unless it is imported.
    pub(crate) fn new(name: String, driver: String, origin: Origin, csi: csi::Volume) -> Self {
        let creation = match origin {
            Origin::Created { .. } => Progress::Planned,
            Origin::Imported | Origin::Pod => Progress::Done,
        };
        Self {
            name,
            driver,
            origin,
            csi,
            secrets_file: None,
            creation,
            attachment: None,
            staging: None,
            mounts: BTreeMap::new(),
            expansion: None,
            expanded_to: None,
            removal: None,
            unsaved: Unsaved::Intent,
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.removal == Some(Progress::Done)
    }

    /// An owner for whom it is published.
    pub(crate) fn any_published(&self) -> Option<&str> {
        let mut mounts = self.mounts.iter();
        let (owner, _) = mounts.find(|(_, mount)| mount.phase == Phase::Published)?;
        Some(owner)
    }

    pub(super) fn note(&mut self, change: Unsaved) {
        self.unsaved = self.unsaved.max(change);
    }
}

impl Expanding {
    /// The node's part, after the controller's is done.
    pub(super) fn owed_on_node(size: u64) -> Self {
        Self {
            size,
            side: Side::Node,
            progress: Progress::Planned,
            earlier_size: None,
        }
    }
}

impl Mount {
    pub(crate) fn new(target: PathBuf, is_read_only: bool) -> Self {
        Self {
            target,
            is_read_only,
            phase: Phase::Publishing {
                may_be_published: false,
                is_retry: false,
            },
            was_published: false,
            kind: MountKind::Unseen,
            users: None,
        }
    }

    pub(crate) fn has_no_user_left(&self) -> bool {
        self.phase != Phase::Unpublishing && self.users.as_ref().is_some_and(BTreeMap::is_empty)
    }
}
