//! What to do next.

use super::state::{Expanding, Origin, Phase, Progress, Reset, Side, Unsaved, Volume};

/// What one request is after. A goal never waits for another owner's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Goal {
    Create,
    /// For this owner.
    Mount(String),
    /// Unpublish this owner's lost mount, ahead of its repair. A driver that finds a dead mount
    /// at a target, or the target in its own records, would answer a publish without mounting.
    Clear(String),
    /// For this owner, and then as for `Release`.
    Unmount(String),
    /// Unstage and detach, if no mount is left.
    Release,
    Expand,
    Remove,
    /// Only write what the record lacks.
    Save,
}

impl Goal {
    /// Whether it goes on when the record cannot be saved.
    pub(crate) fn is_teardown(&self) -> bool {
        matches!(self, Self::Unmount(_) | Self::Release | Self::Remove)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Step {
    /// Write the record, or remove it if the volume is gone.
    Save,
    Call(Call),
}

/// A call to the driver. Those that have a name are made for that owner.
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
    /// Its name in CSI.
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
    /// `None` means that the goal is reached, or is no longer wanted.
    pub(crate) fn next_step(&self, goal: &Goal) -> Option<Step> {
        match (self.unsaved, self.next_call(goal)) {
            (_, call) if self.is_save_deferred && goal.is_teardown() => call.map(Step::Call),
            (Unsaved::Intent, _) | (Unsaved::Results, None) => Some(Step::Save),
            (_, call) => call.map(Step::Call),
        }
    }

    /// What has been begun and is not done, the teardowns first.
    pub(crate) fn unfinished(&self) -> Vec<Goal> {
        let owners = || self.mounts.keys().cloned();
        let mut goals = vec![Goal::Remove, Goal::Release];
        // A creation that the driver has refused waits until it is asked for again.
        if self.creation != Progress::Refused {
            goals.push(Goal::Create);
        }
        goals.extend(owners().map(Goal::Unmount));
        // Only a request brings the secrets that a pod's mount needs.
        if self.origin != Origin::Pod {
            goals.extend(owners().map(Goal::Mount));
        }
        // One that the node has refused waits for the next mount, or to be asked for again.
        if self
            .expansion
            .is_some_and(|step| step.progress == Progress::Uncertain)
        {
            goals.push(Goal::Expand);
        }

        goals.retain(|goal| self.next_call(goal).is_some());
        if goals.is_empty() && self.unsaved != Unsaved::Nothing {
            goals.push(Goal::Save);
        }
        goals
    }

    fn next_call(&self, goal: &Goal) -> Option<Call> {
        if self.is_gone() {
            return None;
        }
        let is_created = self.creation == Progress::Done;
        match goal {
            Goal::Create if is_created || self.removal.is_some() => None,
            Goal::Create => Some(Call::Create),
            Goal::Mount(owner) => self.next_to_mount(owner),
            Goal::Clear(owner) => match self.mounts.get(owner)?.phase {
                Phase::Lost { is_cleared: false } => Some(Call::Unpublish(owner.clone())),
                _ => None,
            },
            Goal::Unmount(owner) => match self.mounts.get(owner) {
                Some(mount) if mount.phase == Phase::Unpublishing => {
                    Some(Call::Unpublish(owner.clone()))
                }
                _ => self.next_to_release(),
            },
            Goal::Release => self.next_to_release(),
            Goal::Expand => self.next_to_expand(self.expansion?),
            Goal::Remove if self.removal.is_none() => None,
            // Only a repeat reveals the handle of a volume that may have been made.
            Goal::Remove if !is_created => Some(Call::Create),
            Goal::Remove => Some(Call::Delete),
            Goal::Save => None,
        }
    }

    fn next_to_mount(&self, owner: &str) -> Option<Call> {
        if !self.mounts.get(owner)?.is_publishing() {
            return None;
        }
        if let Some(call) = self.next_to_reset() {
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

    /// CSI allows no unstage while any target is published, so every owner's goes first.
    pub(super) fn next_to_reset(&self) -> Option<Call> {
        let reset = self.reset?;
        let mut mounts = self.mounts.iter();
        if let Some((owner, _)) = mounts.find(|(_, mount)| mount.needs_unpublishing()) {
            Some(Call::Unpublish(owner.clone()))
        } else if self.staging.is_some() {
            Some(Call::Unstage)
        } else if reset == Reset::Attachment && self.attachment.is_some() {
            Some(Call::Detach)
        } else {
            None
        }
    }

    fn next_to_release(&self) -> Option<Call> {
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

    fn next_to_expand(&self, expansion: Expanding) -> Option<Call> {
        match expansion.side {
            _ if self.removal.is_some() => None,
            Side::Controller => Some(Call::ExpandController),
            Side::Node => Some(Call::ExpandNode(self.any_published()?.to_owned())),
        }
    }
}
