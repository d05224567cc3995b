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
    /// The driver has refused every try. The call is undone all the same, since it may have had a
    /// part of its effect, but the driver may refuse that too.
    Refused,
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
    /// Who has added it, if they have given a name.
    pub(crate) creator: Option<String>,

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

    /// The shared steps that have to be undone before the next publish. After a restart the host
    /// finds the reason again, so no record has this.
    pub(crate) reset: Option<Reset>,

    pub(crate) unsaved: Unsaved,
    /// Whether saving has failed since the last change. A teardown goes on without it.
    pub(crate) is_save_deferred: bool,
}

/// How far a volume has to be taken off the node before it is set up again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reset {
    /// The staged mount is dead, or the driver no longer stages.
    Staging,
    /// The node has a new ID, or the driver no longer attaches. The volume is unstaged first.
    Attachment,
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
    /// As the owner has spelled it, which is how the driver gets it.
    pub(crate) target: PathBuf,
    /// The target with the symlinks in its parents resolved, by which targets are compared.
    pub(crate) resolved_target: PathBuf,
    pub(crate) is_read_only: bool,
    pub(crate) phase: Phase,
    /// Whether the owner has ever been given it. If so, only the owner takes it away.
    pub(crate) was_published: bool,
    /// Whether the driver has refused the only `NodePublishVolume` so far. No record has this.
    pub(crate) was_refused: bool,
    /// What the target was right after it was last published.
    pub(crate) kind: MountKind,
    /// Tells the mount that the driver has made from any other at the target. It is `None` while a
    /// publish may be under way, and then any mount there is the driver's.
    pub(crate) identity: Option<String>,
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
            creator: None,
            creation,
            attachment: None,
            staging: None,
            mounts: BTreeMap::new(),
            expansion: None,
            expanded_to: None,
            removal: None,
            reset: None,
            unsaved: Unsaved::Intent,
            is_save_deferred: false,
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.removal == Some(Progress::Done)
    }

    /// Whether it may be attached, staged or published here.
    pub(crate) fn is_on_node(&self) -> bool {
        self.attachment.is_some() || self.staging.is_some() || !self.mounts.is_empty()
    }

    /// Whether the driver has created it with less capacity than was asked for.
    pub(crate) fn is_too_small(&self) -> bool {
        match (&self.origin, self.csi.capacity) {
            (Origin::Created { size, .. }, Some(capacity)) => Some(capacity) < *size,
            _ => false,
        }
    }

    /// An owner for whom it is published.
    pub(crate) fn any_published(&self) -> Option<&str> {
        let mut mounts = self.mounts.iter();
        let (owner, _) = mounts.find(|(_, mount)| mount.phase == Phase::Published)?;
        Some(owner)
    }

    pub(crate) fn note(&mut self, change: Unsaved) {
        self.is_save_deferred = false;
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
    /// The identity of a mount that is known to be gone. No other mount has it.
    pub(crate) const NO_IDENTITY: &str = "none";

    pub(crate) fn new(target: PathBuf, is_read_only: bool) -> Self {
        Self {
            resolved_target: target.clone(),
            target,
            is_read_only,
            phase: Phase::Publishing {
                may_be_published: false,
                is_retry: false,
            },
            was_published: false,
            was_refused: false,
            kind: MountKind::Unseen,
            identity: None,
            users: None,
        }
    }

    /// For a mount that the kernel has, and the record lacks.
    pub(crate) fn found_published(self, identity: Option<String>) -> Self {
        Self {
            phase: Phase::Published,
            was_published: true,
            kind: MountKind::MountPoint,
            identity,
            ..self
        }
    }

    pub(crate) fn is_publishing(&self) -> bool {
        matches!(self.phase, Phase::Publishing { .. })
    }

    /// Whether the driver may count the target as published.
    pub(crate) fn needs_unpublishing(&self) -> bool {
        match self.phase {
            Phase::Publishing {
                may_be_published, ..
            } => may_be_published,
            Phase::Lost { is_cleared } => !is_cleared,
            Phase::Published | Phase::Unpublishing => true,
        }
    }

    pub(crate) fn has_no_user_left(&self) -> bool {
        self.phase != Phase::Unpublishing && self.users.as_ref().is_some_and(BTreeMap::is_empty)
    }
}
