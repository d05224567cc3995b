//! Updates a volume's state with the result of a step: a save, a reply or a failed call.

use super::state::{
    ExpansionService, ExpansionState, MountKind, Phase, Progress, UnsavedChanges, Volume,
};
use super::steps::Call;
use crate::csi;

/// The result of a successful call.
#[derive(Debug, Clone)]
pub(crate) enum Reply {
    Created(csi::Volume),
    /// The driver has created the volume, but has ignored the source of its data.
    CreatedEmpty(csi::Volume),
    Attached(csi::Attachment),
    Staged {
        is_mount_point: bool,
    },
    Published {
        owner: String,
        kind: MountKind,
        identity: Option<String>,
    },
    Unpublished {
        owner: String,
    },
    Unstaged,
    Detached,
    Expanded(csi::Expansion),
    Deleted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failure {
    /// The driver returned a final error.
    Final,
    /// The driver rejected the request itself, for example a mistyped handle or wrong credentials.
    Rejected,
    /// The driver cannot create a volume with these settings, so no earlier attempt can have
    /// created one.
    CannotCreate,
    /// `CreateVolume` returned a volume that another record already has.
    Duplicate,
    /// The call failed with a final error, and is known to have had an effect.
    PartialEffect,
    Uncertain,
    /// The call never reached the driver.
    NotSent,
}

impl Progress {
    fn after_failure(self, is_refusal: bool) -> Self {
        match self {
            Self::Planned | Self::Refused if is_refusal => Self::Refused,
            _ => Self::Uncertain,
        }
    }
}

impl Volume {
    pub(crate) fn on_saved(&mut self) {
        self.unsaved = UnsavedChanges::Nothing;
    }

    pub(crate) fn on_save_failed(&mut self) {
        self.is_save_deferred = true;
    }

    pub(crate) fn on_reply(&mut self, reply: Reply) {
        match reply {
            Reply::Created(volume) => self.on_created(volume),
            Reply::CreatedEmpty(volume) => {
                self.lacks_source_data = true;
                self.on_created(volume);
            }
            Reply::Attached(attachment) => {
                if let Some(step) = &mut self.attachment {
                    step.progress = Progress::Done;
                    step.attachment = attachment;
                }
            }
            Reply::Staged { is_mount_point } => {
                if let Some(step) = &mut self.staging {
                    step.progress = Progress::Done;
                    step.is_mount_point = is_mount_point;
                }
            }
            Reply::Published {
                owner,
                kind,
                identity,
            } => {
                if let Some(mount) = self.mounts.get_mut(&owner) {
                    mount.phase = Phase::Published;
                    mount.was_published = true;
                    mount.kind = kind;
                    mount.identity = identity;
                }
            }
            Reply::Unpublished { owner } => self.on_unpublished(&owner),
            Reply::Unstaged => {
                self.staging = None;
                self.remove_if_node_only_and_unused();
                self.mark_unsaved(UnsavedChanges::Intent);
            }
            Reply::Detached => {
                self.attachment = None;
                self.mark_unsaved(UnsavedChanges::Intent);
            }
            Reply::Expanded(reply) => self.on_expanded(reply),
            Reply::Deleted => self.mark_removed(),
        }
        self.mark_unsaved(UnsavedChanges::Results);
    }

    fn on_created(&mut self, volume: csi::Volume) {
        self.csi = volume;
        self.creation = Progress::Done;
        if self.is_too_small() || self.lacks_source_data {
            self.removal = Some(if self.may_have_earlier_data() {
                // The volume may be an earlier one that contains data, so drop only the record.
                Progress::Done
            } else {
                // Delete the volume. A `Planned` removal is cancelled if the driver refuses
                // `DeleteVolume`, and an `Uncertain` removal stays pending. Use `Uncertain`, because
                // no caller has received this volume.
                Progress::Uncertain
            });
        }
        // Save the handle before the next call, which may be `DeleteVolume`. Without the handle, a
        // restarted host would repeat `CreateVolume`, and would create a second volume if the first
        // had been deleted.
        self.mark_unsaved(UnsavedChanges::Intent);
    }

    fn on_unpublished(&mut self, owner: &str) {
        match self.mounts.get_mut(owner).map(|mount| &mut mount.phase) {
            Some(Phase::Lost { is_cleared }) => *is_cleared = true,
            Some(Phase::Publishing {
                may_be_published, ..
            }) => *may_be_published = false,
            _ => self.forget_mount(owner),
        }
    }

    fn on_expanded(&mut self, reply: csi::Expansion) {
        let Some(expansion) = self.expansion.take() else {
            return;
        };
        self.csi.capacity = reply
            .capacity
            .or(self.csi.capacity.max(Some(expansion.size)));
        self.expanded_to = Some(expansion.size);

        let needs_node_expansion = reply.needs_node_expansion || expansion.earlier_size.is_some();
        if expansion.side == ExpansionService::Controller && needs_node_expansion {
            self.expansion = Some(ExpansionState::pending_on_node(expansion.size));
        }
    }

    pub(crate) fn on_failure(&mut self, call: &Call, failure: Failure) {
        match call {
            Call::Create => self.on_create_failed(failure),
            Call::Attach(owner) | Call::Stage(owner) | Call::Publish(owner) => {
                self.on_mount_failed(call, owner, failure);
            }
            // A teardown stays pending after any kind of failure.
            Call::Unpublish(_) | Call::Unstage | Call::Detach => {}
            Call::ExpandController | Call::ExpandNode(_) => self.on_expand_failed(failure),
            Call::Delete if failure == Failure::Uncertain => {
                self.removal = Some(Progress::Uncertain);
            }
            Call::Delete if self.removal == Some(Progress::Planned) => {
                self.removal = None;
                self.mark_unsaved(UnsavedChanges::Intent);
            }
            Call::Delete => {}
        }
    }

    fn on_create_failed(&mut self, failure: Failure) {
        match failure {
            Failure::Uncertain => self.creation = Progress::Uncertain,
            Failure::NotSent if self.creation == Progress::Planned => self.mark_removed(),
            Failure::NotSent => {}
            Failure::Duplicate => self.mark_removed(),
            Failure::CannotCreate if self.removal.is_some() => self.mark_removed(),
            // The volume may exist, and its record is the only place that stores the name under
            // which it was requested.
            _ if self.creation != Progress::Refused => {
                self.creation = Progress::Refused;
                self.mark_unsaved(UnsavedChanges::Results);
            }
            _ => {}
        }
    }

    fn on_mount_failed(&mut self, call: &Call, owner: &str, failure: Failure) {
        let Some(mount) = self.mounts.get_mut(owner) else {
            return;
        };
        let Phase::Publishing {
            may_be_published,
            is_retry,
        } = &mut mount.phase
        else {
            return;
        };

        let is_refusal = matches!(failure, Failure::Final | Failure::Rejected);
        match (call, &mut self.attachment, &mut self.staging) {
            _ if failure == Failure::NotSent => {}
            // After any failure other than a rejection, the disk may be attached.
            (Call::Attach(_), Some(step), _) => {
                step.progress = step.progress.after_failure(failure == Failure::Rejected);
            }
            (Call::Stage(_), _, Some(step)) => {
                step.progress = step.progress.after_failure(is_refusal);
            }
            _ => {
                mount.was_refused = is_refusal && !*may_be_published;
                *may_be_published = true;
            }
        }

        match failure {
            Failure::Uncertain => *is_retry = true,
            Failure::NotSent if *is_retry => {}
            // A failed republish removes nothing, because the owner may be using the target.
            _ if mount.was_published => {
                mount.phase = Phase::Lost { is_cleared: false };
                self.mark_unsaved(UnsavedChanges::Results);
            }
            _ => self.begin_unmount(owner),
        }
    }

    fn on_expand_failed(&mut self, failure: Failure) {
        let Some(expansion) = &mut self.expansion else {
            return;
        };
        match failure {
            Failure::Uncertain => expansion.progress = Progress::Uncertain,
            Failure::NotSent if expansion.progress == Progress::Uncertain => {}
            // Only the node expansion is left, and any controller expansion before it cannot be
            // undone. So the node expansion stays pending.
            _ if expansion.side == ExpansionService::Node => expansion.progress = Progress::Planned,
            _ => {
                self.expansion = expansion.earlier_size.map(ExpansionState::pending_on_node);
                self.mark_unsaved(UnsavedChanges::Intent);
            }
        }
    }

    pub(super) fn mark_removed(&mut self) {
        self.removal = Some(Progress::Done);
        self.mark_unsaved(UnsavedChanges::Intent);
    }
}
