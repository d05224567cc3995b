//! What follows when the node or the driver turns out to have changed.

use std::path::PathBuf;

use super::state::{Attached, Mount, Origin, Phase, Progress, Reset, Staged, Unsaved, Volume};
use crate::csi;

/// What a driver needs before it publishes.
#[derive(Debug, Clone, Default)]
pub(crate) struct RequiredSteps {
    /// The node to attach to, if it attaches.
    pub(crate) node_id: Option<String>,
    /// The directory to stage in, if it stages.
    pub(crate) staging: Option<PathBuf>,
}

impl Volume {
    /// Fits the shared steps to the driver as it is now. An upgrade or a reboot can change its
    /// capabilities and its node ID between any two calls, so this comes before each step of a mount.
    ///
    /// A step that no longer fits is undone first. If another owner's mount works, the step has
    /// served its purpose and stays.
    pub(crate) fn require(&mut self, required: &RequiredSteps) {
        let is_outdated =
            |step: &Attached| Some(&step.attachment.node_id) != required.node_id.as_ref();
        self.attachment
            .take_if(|step| step.progress == Progress::Planned && is_outdated(step));
        self.staging
            .take_if(|step| step.progress == Progress::Planned && required.staging.is_none());

        if self.attachment.as_ref().is_some_and(is_outdated) {
            self.begin_reset(Reset::Attachment);
        } else if self.staging.is_some() && required.staging.is_none() {
            self.begin_reset(Reset::Staging);
        }
        if self.next_to_reset().is_none() {
            self.reset = None;
            self.plan_missing_steps(required);
        }
    }

    fn plan_missing_steps(&mut self, required: &RequiredSteps) {
        if let (None, Some(node_id)) = (&self.attachment, &required.node_id) {
            self.attachment = Some(Attached {
                progress: Progress::Planned,
                attachment: csi::Attachment::new(node_id, Default::default()),
            });
            self.note(Unsaved::Intent);
        }
        if let (None, Some(path)) = (&self.staging, &required.staging) {
            self.staging = Some(Staged {
                progress: Progress::Planned,
                path: path.clone(),
                is_mount_point: false,
            });
            self.note(Unsaved::Intent);
        }
    }

    /// The staged mount fails every call. A driver that finds it there would not stage again, so it
    /// is unstaged first. Report the owners' dead mounts before this.
    pub(crate) fn on_staging_dead(&mut self) {
        self.mark_shared_steps_uncertain();
        self.begin_reset(Reset::Staging);
    }

    fn begin_reset(&mut self, reset: Reset) {
        if self.any_published().is_none() && self.reset < Some(reset) {
            self.reset = Some(reset);
            self.mark_shared_steps_uncertain();
            self.note(Unsaved::Intent);
        }
    }

    /// The machine has been restarted, which has ended every mount and every container.
    pub(crate) fn on_reboot(&mut self) {
        self.mark_shared_steps_uncertain();
        for mount in self.mounts.values_mut() {
            if mount.phase == Phase::Published {
                mount.phase = Phase::Lost { is_cleared: false };
            }
            // Whatever is mounted at the target now has not come from a call of the last boot.
            if self.origin != Origin::Pod {
                mount
                    .identity
                    .get_or_insert_with(|| Mount::NO_IDENTITY.to_owned());
            }
            if let Some(users) = &mut mount.users {
                users.clear();
            }
        }
    }

    /// The owner's target no longer leads to the volume.
    pub(crate) fn on_mount_gone(&mut self, owner: &str) {
        if let Some(mount) = self.mounts.get_mut(owner)
            && mount.phase == Phase::Published
        {
            mount.phase = Phase::Lost { is_cleared: false };
            self.note(Unsaved::Intent);
        }
    }

    /// The record has been loaded, and its lost mounts have been reported. With no mount left to
    /// vouch for them, the shared steps may have been undone by a teardown that was not saved.
    pub(crate) fn on_record_checked(&mut self) {
        if self.any_published().is_none() {
            self.mark_shared_steps_uncertain();
        }
    }

    /// The volume is on the node in ways that its record lacks, as after an older record was
    /// restored. It may have all the `required` steps behind it, and it must not be deleted.
    pub(crate) fn on_found_on_node(
        &mut self,
        mounts: impl IntoIterator<Item = (String, Mount)>,
        required: &RequiredSteps,
    ) {
        self.removal = None;
        self.mounts.extend(mounts);
        self.plan_missing_steps(required);
        self.set_shared_steps(Progress::Planned, Progress::Uncertain);
        self.note(Unsaved::Intent);
    }

    /// Has the attachment and the staging repeated before the next publish.
    pub(crate) fn mark_shared_steps_uncertain(&mut self) {
        self.set_shared_steps(Progress::Done, Progress::Uncertain);
    }

    fn set_shared_steps(&mut self, from: Progress, to: Progress) {
        let attachment = self.attachment.as_mut().map(|step| &mut step.progress);
        let staging = self.staging.as_mut().map(|step| &mut step.progress);
        for progress in [attachment, staging].into_iter().flatten() {
            if *progress == from {
                *progress = to;
            }
        }
    }
}
