//! Chooses the next step towards a goal.

use super::state::{
    ExpansionService, ExpansionState, Phase, Progress, ResetLevel, UnsavedChanges, Volume,
};

/// The state that one request wants to reach. A goal never waits for another owner's goal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Goal {
    Create,
    /// Mount the volume for this owner.
    Mount(String),
    /// Unpublish this owner's lost mount before it is repaired. A driver that finds a dead mount at
    /// the target, or finds the target in its own records, would report a successful publish
    /// without mounting anything.
    ClearLostMount(String),
    /// Unpublish the volume for this owner, and then continue as for `Release`.
    Unmount(String),
    /// Unstage and detach, if no mount is left.
    Release,
    Expand,
    Remove,
    /// Only write the unsaved changes to the record.
    Save,
}

impl Goal {
    /// Returns whether this is a teardown, which continues even if the record cannot be saved.
    pub(crate) fn is_teardown(&self) -> bool {
        matches!(self, Self::Unmount(_) | Self::Release | Self::Remove)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Step {
    /// Write the record, or delete it if the volume has been removed.
    Save,
    Call(Call),
}

/// A call to the driver. The string in a variant is the owner for which the call is made.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Call {
    Create,
    Attach(String),
    Stage(String),
    Publish(String),
    Unpublish(String),
    Unstage,
    Detach,
    ExpandController,
    ExpandNode(String),
    Delete,
}

impl Call {
    /// Returns the name of the CSI method.
    pub(crate) fn method(&self) -> &'static str {
        match self {
            Self::Create => "CreateVolume",
            Self::Attach(_) => "ControllerPublishVolume",
            Self::Stage(_) => "NodeStageVolume",
            Self::Publish(_) => "NodePublishVolume",
            Self::Unpublish(_) => "NodeUnpublishVolume",
            Self::Unstage => "NodeUnstageVolume",
            Self::Detach => "ControllerUnpublishVolume",
            Self::ExpandController => "ControllerExpandVolume",
            Self::ExpandNode(_) => "NodeExpandVolume",
            Self::Delete => "DeleteVolume",
        }
    }
}

impl Volume {
    /// Returns the next step, or `None` if the goal has been reached or is no longer wanted.
    pub(crate) fn next_step(&self, goal: &Goal) -> Option<Step> {
        match (self.unsaved, self.next_call(goal)) {
            (_, call) if self.is_save_deferred && goal.is_teardown() => call.map(Step::Call),
            (UnsavedChanges::Intent, _) | (UnsavedChanges::Results, None) => Some(Step::Save),
            (_, call) => call.map(Step::Call),
        }
    }

    /// Returns the goals that have been started and not reached, teardowns first.
    pub(crate) fn unfinished_goals(&self) -> Vec<Goal> {
        let owners = || self.mounts.keys().cloned();
        let mut goals = vec![Goal::Remove, Goal::Release];
        // A creation that the driver has refused is retried only when it is requested again.
        if self.creation != Progress::Refused {
            goals.push(Goal::Create);
        }
        goals.extend(owners().map(Goal::Unmount));
        // A node-only mount needs secrets that only a request provides, so it is not retried here.
        if !self.is_node_only() {
            goals.extend(owners().map(Goal::Mount));
        }
        // An expansion that the node service has refused waits for the next mount or request.
        if self
            .expansion
            .is_some_and(|step| step.progress == Progress::Uncertain)
        {
            goals.push(Goal::Expand);
        }

        goals.retain(|goal| self.next_call(goal).is_some());
        if goals.is_empty() && self.unsaved != UnsavedChanges::Nothing {
            goals.push(Goal::Save);
        }
        goals
    }

    fn next_call(&self, goal: &Goal) -> Option<Call> {
        if self.is_removed() {
            return None;
        }
        let is_created = self.creation == Progress::Done;
        match goal {
            Goal::Create if is_created || self.removal.is_some() => None,
            Goal::Create => Some(Call::Create),
            Goal::Mount(owner) => self.next_mount_call(owner),
            Goal::ClearLostMount(owner) => match self.mounts.get(owner)?.phase {
                Phase::Lost { is_cleared: false } => Some(Call::Unpublish(owner.clone())),
                _ => None,
            },
            Goal::Unmount(owner) => match self.mounts.get(owner) {
                Some(mount) if mount.phase == Phase::Unpublishing => {
                    Some(Call::Unpublish(owner.clone()))
                }
                _ => self.next_release_call(),
            },
            Goal::Release => self.next_release_call(),
            Goal::Expand => self.next_expand_call(self.expansion?),
            Goal::Remove if self.removal.is_none() => None,
            // The volume may have been created, and only repeating `CreateVolume` returns its
            // handle.
            Goal::Remove if !is_created => Some(Call::Create),
            Goal::Remove => Some(Call::Delete),
            Goal::Save => None,
        }
    }

    fn next_mount_call(&self, owner: &str) -> Option<Call> {
        if !self.mounts.get(owner)?.is_publishing() {
            return None;
        }
        if let Some(call) = self.next_reset_call() {
            return Some(call);
        }

        let owner = owner.to_owned();
        if let Some(attachment) = &self.attachment
            && attachment.progress != Progress::Done
        {
            return Some(Call::Attach(owner));
        }
        if let Some(staging) = &self.staging
            && staging.progress != Progress::Done
        {
            return Some(Call::Stage(owner));
        }
        Some(Call::Publish(owner))
    }

    /// Returns the next call of a reset, which undoes the stage or the attach so that it can be
    /// repeated. CSI forbids an unstage while any target is published, so every owner's target is
    /// unpublished first.
    pub(super) fn next_reset_call(&self) -> Option<Call> {
        let reset = self.reset?;
        let mut mounts = self.mounts.iter();
        if let Some((owner, _)) = mounts.find(|(_, mount)| mount.needs_unpublishing()) {
            Some(Call::Unpublish(owner.clone()))
        } else if self.staging.is_some() {
            Some(Call::Unstage)
        } else if reset == ResetLevel::Attachment && self.attachment.is_some() {
            Some(Call::Detach)
        } else {
            None
        }
    }

    fn next_release_call(&self) -> Option<Call> {
        if !self.mounts.is_empty() {
            None
        } else if self.staging.is_some() {
            Some(Call::Unstage)
        } else if self.attachment.is_some() {
            Some(Call::Detach)
        } else {
            None
        }
    }

    fn next_expand_call(&self, expansion: ExpansionState) -> Option<Call> {
        match expansion.side {
            _ if self.removal.is_some() => None,
            ExpansionService::Controller => Some(Call::ExpandController),
            ExpansionService::Node => {
                Some(Call::ExpandNode(self.any_published_owner()?.to_owned()))
            }
        }
    }
}
