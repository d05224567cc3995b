//! What follows from the end of a step.

use super::state::{Expanding, MountKind, Phase, Progress, Side, Unsaved, Volume};
use super::steps::Call;
use crate::csi;

/// What a call that has succeeded has brought.
#[derive(Debug, Clone)]
pub(crate) enum Reply {
    Created(csi::Volume),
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
    /// The driver has refused.
    Final,
    /// The driver has refused the request itself, as for a mistyped handle or wrong credentials.
    Rejected,
    /// The driver can make no such volume, so no earlier try has made one.
    Impossible,
    /// The call has failed for good, and is known to have had an effect.
    Partial,
    Uncertain,
    /// The driver has not seen the call.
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
        self.unsaved = Unsaved::Nothing;
    }

    pub(crate) fn on_save_failed(&mut self) {
        self.is_save_deferred = true;
    }

    pub(crate) fn on_reply(&mut self, reply: Reply) {
        match reply {
            Reply::Created(volume) => {
                self.csi = volume;
                self.creation = Progress::Done;
                if self.is_too_small() {
                    // Nobody has been given it, so it stays wanted gone even if that is refused.
                    self.removal = Some(Progress::Uncertain);
                }
                // A repeat after its deletion would make another volume.
                self.note(Unsaved::Intent);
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
                self.end_if_unused_by_pods();
                self.note(Unsaved::Intent);
            }
            Reply::Detached => {
                self.attachment = None;
                self.note(Unsaved::Intent);
            }
            Reply::Expanded(reply) => self.on_expanded(reply),
            Reply::Deleted => self.end(),
        }
        self.note(Unsaved::Results);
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

        let is_owed = reply.needs_node || expansion.earlier_size.is_some();
        if expansion.side == Side::Controller && is_owed {
            self.expansion = Some(Expanding::owed_on_node(expansion.size));
        }
    }

    pub(crate) fn on_failure(&mut self, call: &Call, failure: Failure) {
        match call {
            Call::Create => self.on_create_failed(failure),
            Call::Attach(owner) | Call::Stage(owner) | Call::Publish(owner) => {
                self.on_mount_failed(call, owner, failure);
            }
            // These stay wanted, whatever has happened.
            Call::Unpublish(_) | Call::Unstage | Call::Detach => {}
            Call::ExpandController | Call::ExpandNode(_) => self.on_expand_failed(failure),
            Call::Delete if failure == Failure::Uncertain => {
                self.removal = Some(Progress::Uncertain);
            }
            Call::Delete if self.removal == Some(Progress::Planned) => {
                self.removal = None;
                self.note(Unsaved::Intent);
            }
            Call::Delete => {}
        }
    }

    fn on_create_failed(&mut self, failure: Failure) {
        match failure {
            Failure::Uncertain => self.creation = Progress::Uncertain,
            Failure::NotSent if self.creation == Progress::Planned => self.end(),
            Failure::NotSent => {}
            Failure::Impossible if self.removal.is_some() => self.end(),
            // It may exist, and its record is the only trace of the name that it was asked for under.
            _ if self.creation != Progress::Refused => {
                self.creation = Progress::Refused;
                self.note(Unsaved::Results);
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
            // An attach that has failed in any other way may well have attached the disk.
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
            // A repeat that fails removes nothing, since the owner may be using what is there.
            _ if mount.was_published => {
                mount.phase = Phase::Lost { is_cleared: false };
                self.note(Unsaved::Results);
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
            // The volume is larger already, so the node's part is still owed.
            _ if expansion.side == Side::Node => expansion.progress = Progress::Planned,
            _ => {
                self.expansion = expansion.earlier_size.map(Expanding::owed_on_node);
                self.note(Unsaved::Intent);
            }
        }
    }

    pub(super) fn end(&mut self) {
        self.removal = Some(Progress::Done);
        self.note(Unsaved::Intent);
    }
}
