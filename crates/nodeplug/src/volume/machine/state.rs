//! The complete state of one volume.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::csi;
use crate::volume::options::Options;

/// The progress of one call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The call has had no effect yet. The record stores this as `Uncertain`, because a host that
    /// restarts cannot tell whether the call was sent after the record was written.
    Planned,
    Uncertain,
    /// The driver has refused every attempt. The host still sends the reverse call, because a
    /// refused call may have had a partial effect. The driver may refuse the reverse call too.
    Refused,
    Done,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Volume {
    pub(crate) name: String,
    pub(crate) driver: String,
    pub(crate) origin: Origin,
    /// The handle is empty until `creation` is done.
    pub(crate) csi: csi::Volume,
    pub(crate) secrets_file: Option<PathBuf>,
    /// The name of the caller that added the volume, if the caller gave one.
    pub(crate) creator: Option<String>,
    pub(crate) options: Options,
    /// When the volume was added to this host, in RFC 3339 format. Older records lack it.
    pub(crate) created_at: Option<String>,
    /// Whether the volume has been removed under the reclaim policy `Retain`, and not used since.
    pub(crate) is_retained: bool,
    /// Whether the driver has created an empty volume instead of a copy. This is not saved in the
    /// record.
    pub(crate) lacks_source_data: bool,

    pub(crate) creation: Progress,
    pub(crate) attachment: Option<AttachmentState>,
    pub(crate) staging: Option<StagingState>,
    /// The mounts, keyed by owner.
    pub(crate) mounts: BTreeMap<String, Mount>,
    /// The identities of mounts that were lost, or unmounted by force, in this boot. The host could
    /// not search for bind mounts of them, so it searches before it deletes the volume.
    pub(crate) unchecked_identities: BTreeSet<String>,
    /// The identity of the published mount that most recently began to be unmounted. It is cleared
    /// once a search has found that nothing else uses the volume's files. If it is still set when
    /// the volume is to be deleted, the host searches for mounts with this identity too.
    pub(crate) teardown_identity: Option<String>,
    pub(crate) expansion: Option<ExpansionState>,
    /// The size that the last expansion requested. The driver may have rounded it up.
    pub(crate) expanded_to: Option<u64>,
    /// The progress of the volume's removal, or `None` if no removal is pending. Once the removal
    /// is done, only the record is left to delete.
    pub(crate) removal: Option<Progress>,

    /// The shared steps (attach and stage) that have to be undone before the next publish. This is
    /// not saved in the record, because a restarted host detects the cause again.
    pub(crate) reset: Option<ResetLevel>,

    pub(crate) unsaved: UnsavedChanges,
    /// Whether a save has failed since the last change. A teardown continues without saving.
    pub(crate) is_save_deferred: bool,
}

/// How far a volume has to be torn down before it is set up again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ResetLevel {
    /// The staged mount is dead, or the driver no longer stages.
    Staging,
    /// The node has a new ID, or the driver no longer attaches. The volume is unstaged first.
    Attachment,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Origin {
    /// The host creates the volume. The arguments of `CreateVolume` are kept for retries.
    Created {
        request_name: String,
        size: Option<u64>,
        parameters: BTreeMap<String, String>,
    },
    /// The volume was created elsewhere, and the host never deletes it.
    Imported,
    /// Somebody else, such as a cluster, creates and attaches the volume, and each mount request
    /// provides its settings and secrets. The host tracks it only while it is staged or published
    /// on this node.
    NodeOnly,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct AttachmentState {
    pub(crate) progress: Progress,
    pub(crate) attachment: csi::Attachment,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct StagingState {
    pub(crate) progress: Progress,
    pub(crate) path: PathBuf,
    /// Whether the driver has mounted something at `path`. Not every driver does.
    pub(crate) is_mount_point: bool,
}

/// One owner's mount of the volume.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Mount {
    /// The path as the owner wrote it. The driver receives it in this form.
    pub(crate) target: PathBuf,
    /// The target with the symlinks in its parents resolved. Targets are compared in this form.
    pub(crate) resolved_target: PathBuf,
    pub(crate) is_read_only: bool,
    pub(crate) phase: Phase,
    /// Whether the owner has ever received this mount. If so, only the owner's request removes it.
    pub(crate) was_published: bool,
    /// Whether only one `NodePublishVolume` has been sent so far, and the driver has refused it.
    /// This is not saved in the record.
    pub(crate) was_refused: bool,
    /// What the host found at the target immediately after the last publish.
    pub(crate) kind: MountKind,
    /// Distinguishes the driver's mount from any other mount at the target. It is `None` while a
    /// publish may be in progress, and any mount at the target then counts as the driver's.
    pub(crate) identity: Option<String>,
    /// The reference count of each user, such as a container, if the owner shares the mount among
    /// users. The volume is unmounted when the last user is removed.
    pub(crate) users: Option<BTreeMap<String, u32>>,
    /// Whether the owner still has to prepare the files, for example by applying an `fsGroup`.
    pub(crate) is_setup_pending: bool,
}

/// What the driver has put at a target, as seen from the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MountKind {
    /// Nothing yet, or a mount that does not propagate to the host's mount namespace.
    NotVisible,
    MountPoint,
    /// A plain directory into which the driver has written files.
    Files,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Publishing {
        /// Whether `NodePublishVolume` may have had an effect.
        may_be_published: bool,
        /// Whether an earlier attempt had an uncertain result. If so, the mount waits for an absent
        /// driver instead of failing.
        is_retry: bool,
    },
    Published,
    /// The mount was published and has disappeared, for example in a reboot. The owner has to
    /// request it again.
    Lost {
        /// Whether the driver has unpublished the remains of the mount.
        is_cleared: bool,
    },
    Unpublishing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ExpansionState {
    pub(crate) size: u64,
    pub(crate) side: ExpansionService,
    pub(crate) progress: Progress,
    /// The size of an earlier expansion whose `NodeExpandVolume` is still pending.
    pub(crate) earlier_size: Option<u64>,
}

/// The driver's service that has to expand the volume next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExpansionService {
    Controller,
    Node,
}

/// The kind of change that has not been written to the record yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum UnsavedChanges {
    Nothing,
    /// The results of calls. If they are lost, some calls are repeated.
    Results,
    /// A change that has to be on disk before the next call, and before the caller gets a response.
    Intent,
}

impl Volume {
    /// Returns a new volume. It still has to be created, unless it is imported or node-only.
    pub(crate) fn new(name: String, driver: String, origin: Origin, csi: csi::Volume) -> Self {
        let creation = match origin {
            Origin::Created { .. } => Progress::Planned,
            Origin::Imported | Origin::NodeOnly => Progress::Done,
        };
        Self {
            name,
            driver,
            origin,
            csi,
            secrets_file: None,
            creator: None,
            options: Options::default(),
            created_at: None,
            is_retained: false,
            lacks_source_data: false,
            creation,
            attachment: None,
            staging: None,
            mounts: BTreeMap::new(),
            unchecked_identities: BTreeSet::new(),
            teardown_identity: None,
            expansion: None,
            expanded_to: None,
            removal: None,
            reset: None,
            unsaved: UnsavedChanges::Intent,
            is_save_deferred: false,
        }
    }

    /// Returns a node-only volume that has no mount. Such a volume has no record, so it counts as
    /// removed until a mount begins.
    pub(crate) fn node_only(name: String, driver: String, csi: csi::Volume) -> Self {
        Self {
            removal: Some(Progress::Done),
            unsaved: UnsavedChanges::Nothing,
            ..Self::new(name, driver, Origin::NodeOnly, csi)
        }
    }

    pub(crate) fn is_node_only(&self) -> bool {
        self.origin == Origin::NodeOnly
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.removal == Some(Progress::Done)
    }

    /// Returns whether the volume may be attached, staged or published on this node.
    pub(crate) fn is_on_node(&self) -> bool {
        self.attachment.is_some() || self.staging.is_some() || !self.mounts.is_empty()
    }

    /// Returns the size that the driver has reported, or else the last size that was requested.
    pub(crate) fn size(&self) -> Option<u64> {
        let created_size = match self.origin {
            Origin::Created { size, .. } => size,
            Origin::Imported | Origin::NodeOnly => None,
        };
        self.csi.capacity.or(self.expanded_to).or(created_size)
    }

    /// Returns whether the driver created the volume with less capacity than was requested.
    pub(crate) fn is_too_small(&self) -> bool {
        match (&self.origin, self.csi.capacity) {
            (Origin::Created { size, .. }, Some(capacity)) => Some(capacity) < *size,
            _ => false,
        }
    }

    /// Returns whether `CreateVolume` may return the data of an earlier volume of the same name.
    pub(crate) fn may_have_earlier_data(&self) -> bool {
        let is_named_after_claim = matches!(
            &self.origin,
            Origin::Created { parameters, .. } if crate::volume::names_data_after_claim(parameters)
        );
        self.options.has_stable_name || is_named_after_claim
    }

    /// Returns an owner for which the volume is published, if there is one.
    pub(crate) fn any_published_owner(&self) -> Option<&str> {
        let mut mounts = self.mounts.iter();
        let (owner, _) = mounts.find(|(_, mount)| mount.phase == Phase::Published)?;
        Some(owner)
    }

    pub(crate) fn mark_unsaved(&mut self, change: UnsavedChanges) {
        self.is_save_deferred = false;
        self.unsaved = self.unsaved.max(change);
    }
}

impl ExpansionState {
    /// Returns the node expansion that follows a completed controller expansion.
    pub(super) fn pending_on_node(size: u64) -> Self {
        Self {
            size,
            side: ExpansionService::Node,
            progress: Progress::Planned,
            earlier_size: None,
        }
    }
}

impl Mount {
    /// The identity of a mount that is known to have disappeared. It matches no real mount.
    pub(crate) const LOST_IDENTITY: &str = "none";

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
            kind: MountKind::NotVisible,
            identity: None,
            users: None,
            is_setup_pending: false,
        }
    }

    /// Returns this mount in the published phase. Use it for a mount that exists in the kernel but
    /// is missing from the record.
    pub(crate) fn into_published(self, identity: Option<String>) -> Self {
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

    /// Returns whether the driver may consider the target published.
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
