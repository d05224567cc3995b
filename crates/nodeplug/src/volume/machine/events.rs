//! Updates a volume's state after the host has observed a change in the node or the driver.

use std::path::{Path, PathBuf};

use super::state::{
    AttachmentState, Mount, Origin, Phase, Progress, ResetLevel, StagingState, UnsavedChanges,
    Volume,
};
use crate::csi;

/// The steps that a driver requires before `NodePublishVolume`.
#[derive(Debug, Clone, Default)]
pub(crate) struct RequiredSteps {
    /// The ID of the node to attach to, if the driver attaches volumes.
    pub(crate) node_id: Option<String>,
    /// The staging directory, if the driver stages volumes.
    pub(crate) staging: Option<PathBuf>,
}

impl RequiredSteps {
    fn matches_attachment(&self, step: &AttachmentState) -> bool {
        self.node_id.as_ref() == Some(&step.attachment.node_id)
    }
}

impl Volume {
    /// Adapts the shared steps (attach and stage) to the driver's current requirements. An upgrade
    /// or a reboot can change the driver's capabilities and its node ID between any two calls, so
    /// this runs before each step of a mount.
    ///
    /// A step that no longer matches is undone first, unless another owner's mount works. In that
    /// case the step has served its purpose and is kept.
    pub(crate) fn apply_required_steps(&mut self, required: &RequiredSteps) {
        self.attachment.take_if(|step| {
            step.progress == Progress::Planned && !required.matches_attachment(step)
        });
        self.staging
            .take_if(|step| step.progress == Progress::Planned && required.staging.is_none());

        if let Some(reset) = self.outdated_steps(required) {
            self.begin_reset(reset);
        }
        if self.next_reset_call().is_none() {
            self.reset = None;
            self.plan_missing_steps(required);
        }
    }

    /// Returns the shared steps that no longer match the driver's requirements.
    pub(super) fn outdated_steps(&self, required: &RequiredSteps) -> Option<ResetLevel> {
        if self
            .attachment
            .iter()
            .any(|step| !required.matches_attachment(step))
        {
            Some(ResetLevel::Attachment)
        } else if self.staging.is_some() && required.staging.is_none() {
            Some(ResetLevel::Staging)
        } else {
            None
        }
    }

    fn plan_missing_steps(&mut self, required: &RequiredSteps) {
        if let (None, Some(node_id)) = (&self.attachment, &required.node_id) {
            self.attachment = Some(AttachmentState {
                progress: Progress::Planned,
                attachment: csi::Attachment::new(node_id, Default::default()),
            });
            self.mark_unsaved(UnsavedChanges::Intent);
        }
        if let (None, Some(path)) = (&self.staging, &required.staging) {
            self.staging = Some(StagingState {
                progress: Progress::Planned,
                path: path.clone(),
                is_mount_point: false,
            });
            self.mark_unsaved(UnsavedChanges::Intent);
        }
    }

    /// Returns the staging path if it is not `path`. A path that the driver has refused, or has
    /// never received, is forgotten instead, because undoing that stage could disconnect the disk that is staged at `path`.
    pub(crate) fn staging_other_than(&mut self, path: &Path) -> Option<&Path> {
        self.staging.take_if(|step| {
            matches!(step.progress, Progress::Planned | Progress::Refused) && step.path != path
        });
        let staged_at = self.staging.as_ref().map(|step| step.path.as_path());
        staged_at.filter(|&staged_at| staged_at != path)
    }

    /// Records that every system call on the staged mount fails. `NodeStageVolume` would find the
    /// dead mount and report success without mounting anything, so the volume is unstaged first.
    /// Call `on_mount_lost` for the owners' dead mounts before calling this.
    pub(crate) fn on_staging_dead(&mut self) {
        self.mark_shared_steps_uncertain();
        self.begin_reset(ResetLevel::Staging);
    }

    fn begin_reset(&mut self, reset: ResetLevel) {
        if self.any_published_owner().is_none() && self.reset < Some(reset) {
            self.reset = Some(reset);
            self.mark_shared_steps_uncertain();
            self.mark_unsaved(UnsavedChanges::Intent);
        }
    }

    /// Records a reboot of the node, which has removed every mount and stopped every container.
    pub(crate) fn on_reboot(&mut self) {
        self.unchecked_identities.clear();
        self.teardown_identity = None;
        self.mark_shared_steps_uncertain();
        for mount in self.mounts.values_mut() {
            if mount.phase == Phase::Published {
                mount.phase = Phase::Lost { is_cleared: false };
            }
            // If a mount has no identity, anything at its target counts as the driver's mount. No
            // mount from the previous boot can be there, so set an identity that matches nothing.
            if self.origin != Origin::NodeOnly {
                mount
                    .identity
                    .get_or_insert_with(|| Mount::LOST_IDENTITY.to_owned());
            }
            if let Some(users) = &mut mount.users {
                users.clear();
            }
        }
    }

    /// Remembers the identities of the published mounts, so that the host searches for bind mounts
    /// of them before it deletes the volume. The host normally searches for bind mounts during an
    /// unmount, but that search works only while the original mount exists. Call this when that
    /// search is skipped or may miss a bind mount.
    pub(crate) fn remember_unchecked_identities(&mut self) {
        let mounts = self.mounts.values();
        let published = mounts.filter(|mount| mount.phase == Phase::Published);
        let identities = published.filter_map(|mount| mount.identity.clone());
        self.unchecked_identities
            .extend(identities.chain(self.teardown_identity.take()));
    }

    /// Records that the volume is no longer available at the owner's target.
    pub(crate) fn on_mount_lost(&mut self, owner: &str) {
        self.remember_unchecked_identities();
        if let Some(mount) = self.mounts.get_mut(owner)
            && mount.phase == Phase::Published
        {
            mount.phase = Phase::Lost { is_cleared: false };
            self.mark_unsaved(UnsavedChanges::Intent);
        }
    }

    /// Call this after the record has been loaded and its lost mounts have been marked. A
    /// teardown that could not be saved may have undone the shared steps. They are therefore marked
    /// as uncertain, unless a published mount proves that they are still in effect.
    pub(crate) fn on_record_checked(&mut self) {
        if self.any_published_owner().is_none() {
            self.mark_shared_steps_uncertain();
        }
    }

    /// Adds mounts or an attachment that exist on the node but are missing from the record, for
    /// example after an older record was restored. All the `required` steps may have been
    /// performed, and the volume must not be deleted.
    pub(crate) fn adopt_unrecorded_state(
        &mut self,
        mounts: impl IntoIterator<Item = (String, Mount)>,
        required: &RequiredSteps,
    ) {
        self.removal = None;
        self.mounts.extend(mounts);
        self.plan_missing_steps(required);
        self.replace_shared_step_progress(Progress::Planned, Progress::Uncertain);
        self.mark_unsaved(UnsavedChanges::Intent);
    }

    /// Makes the next publish repeat the attach and the stage first.
    pub(crate) fn mark_shared_steps_uncertain(&mut self) {
        self.replace_shared_step_progress(Progress::Done, Progress::Uncertain);
    }

    fn replace_shared_step_progress(&mut self, from: Progress, to: Progress) {
        let attachment = self.attachment.as_mut().map(|step| &mut step.progress);
        let staging = self.staging.as_mut().map(|step| &mut step.progress);
        for progress in [attachment, staging].into_iter().flatten() {
            if *progress == from {
                *progress = to;
            }
        }
    }
}
