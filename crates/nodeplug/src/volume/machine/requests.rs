//! The requests that change the desired state of a volume.

use super::events::RequiredSteps;
use super::state::{
    ExpansionService, ExpansionState, Mount, Origin, Phase, Progress, UnsavedChanges, Volume,
};
use crate::csi::AccessMode;

/// The reason why a request is not allowed in the volume's current state.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StateError {
    #[error("it is being removed")]
    BeingRemoved,
    #[error("it is still being created")]
    NotCreated,
    #[error("it is mounted for {}; unmount it first", quoted(.0))]
    Mounted(Vec<String>),
    #[error("it is still being unmounted")]
    BeingUnmounted,
    #[error("its access mode allows one owner, and it is mounted for {0:?}")]
    OneOwnerOnly(String),
    #[error("its size is {0} bytes, and a volume cannot shrink")]
    CannotShrink(u64),
}

fn quoted(owners: &[String]) -> String {
    Vec::from_iter(owners.iter().map(|owner| format!("{owner:?}"))).join(", ")
}

impl Volume {
    /// Starts a mount for `owner`. An owner that already has a mount keeps its target, and every
    /// call is repeated for it.
    pub(crate) fn begin_mount(
        &mut self,
        owner: &str,
        new_mount: Mount,
        required: &RequiredSteps,
    ) -> Result<(), StateError> {
        if self.is_node_only() {
            // A node-only volume exists for as long as it has a mount.
            self.removal = None;
        }
        self.check_usable()?;
        if self.csi.access.mode == AccessMode::ReadWriteOncePod
            && let Some(other) = self.mounts.keys().find(|other| *other != owner)
        {
            return Err(StateError::OneOwnerOnly(other.clone()));
        }

        if let Some(mount) = self.mounts.get_mut(owner) {
            mount.identity = None;
            mount.was_refused = false;
            mount.is_setup_pending = new_mount.is_setup_pending;
            if mount.phase == Phase::Unpublishing {
                mount.was_published = false;
                mount.users = new_mount.users;
            }
            if !mount.is_publishing() {
                mount.phase = Phase::Publishing {
                    may_be_published: true,
                    is_retry: false,
                };
                self.mark_shared_steps_uncertain();
            }
        } else {
            self.mounts.insert(owner.to_owned(), new_mount);
        }

        self.is_retained = false;
        self.apply_required_steps(required);
        self.mark_unsaved(UnsavedChanges::Intent);
        Ok(())
    }

    /// Records that the owner has prepared the files of its mount.
    pub(crate) fn finish_setup(&mut self, owner: &str) {
        if let Some(mount) = self.mounts.get_mut(owner)
            && mount.is_setup_pending
        {
            mount.is_setup_pending = false;
            // If this change is lost, the owner only repeats the setup.
            self.mark_unsaved(UnsavedChanges::Results);
        }
    }

    /// Starts an unmount for `owner`. Does nothing if the owner has no mount.
    pub(crate) fn begin_unmount(&mut self, owner: &str) {
        let Some(mount) = self.mounts.get_mut(owner) else {
            return;
        };
        match mount.phase {
            Phase::Unpublishing => {}
            Phase::Publishing {
                may_be_published: false,
                ..
            } => self.forget_mount(owner),
            phase => {
                if phase == Phase::Published {
                    self.teardown_identity.clone_from(&mount.identity);
                }
                mount.phase = Phase::Unpublishing;
                self.mark_unsaved(UnsavedChanges::Intent);
            }
        }
    }

    /// Adds a user to the owner's mount. If `counts_each_mount` is set, the user has to unmount as
    /// many times as it has mounted.
    pub(crate) fn add_user(&mut self, owner: &str, user: &str, counts_each_mount: bool) {
        let Some(mount) = self.mounts.get_mut(owner) else {
            return;
        };
        let users = mount.users.get_or_insert_default();
        let count = users.entry(user.to_owned()).or_default();
        if counts_each_mount || *count == 0 {
            *count = count.saturating_add(1);
            self.mark_unsaved(UnsavedChanges::Intent);
        }
    }

    /// Removes one reference of `user`, and starts the unmount when no user is left.
    pub(crate) fn remove_user(&mut self, owner: &str, user: &str) {
        let Some(Mount {
            users: Some(users), ..
        }) = self.mounts.get_mut(owner)
        else {
            return;
        };
        let Some(count) = users.get_mut(user) else {
            return;
        };
        *count = count.saturating_sub(1);
        users.retain(|_, count| *count > 0);

        if users.is_empty() {
            self.begin_unmount(owner);
        }
        self.mark_unsaved(UnsavedChanges::Intent);
    }

    /// Starts to unmount the shared mounts that have no user. That happens if the mount request
    /// failed or its caller stopped waiting, or if a reboot stopped the users.
    pub(crate) fn drop_unused_mounts(&mut self) {
        let mut unused = self.mounts.clone();
        unused.retain(|_, mount| mount.has_no_user_left());
        for owner in unused.keys() {
            self.begin_unmount(owner);
        }
    }

    /// Starts an expansion. `side` is the driver's service that expands the volume first.
    pub(crate) fn begin_expand(
        &mut self,
        size: u64,
        side: ExpansionService,
    ) -> Result<(), StateError> {
        self.check_usable()?;
        if self.expansion.is_some_and(|step| step.size == size) {
            return Ok(());
        }

        // A driver may round a size up, so the capacity can exceed the size that was requested.
        // Repeating that request must not count as shrinking, so compare with the requested size.
        let requested_size = self.expanded_to.or(match self.origin {
            Origin::Created { size, .. } => size,
            Origin::Imported | Origin::NodeOnly => None,
        });
        if let Some(capacity) = self.csi.capacity.max(requested_size)
            && size <= capacity
        {
            if size < requested_size.unwrap_or(capacity) {
                return Err(StateError::CannotShrink(capacity));
            }
            return Ok(());
        }

        let earlier_size = match self.expansion {
            Some(earlier) if earlier.side == ExpansionService::Node => Some(earlier.size),
            Some(earlier) => earlier.earlier_size,
            None => None,
        };
        self.expansion = Some(ExpansionState {
            size,
            side,
            progress: Progress::Planned,
            earlier_size,
        });
        self.mark_unsaved(UnsavedChanges::Intent);
        Ok(())
    }

    fn check_not_on_node(&self) -> Result<(), StateError> {
        let mut active_mounts = self.mounts.clone();
        active_mounts.retain(|_, mount| mount.phase != Phase::Unpublishing);
        if !active_mounts.is_empty() {
            return Err(StateError::Mounted(active_mounts.into_keys().collect()));
        }
        if self.is_on_node() {
            return Err(StateError::BeingUnmounted);
        }
        Ok(())
    }

    /// Drops the record, and leaves the data. This also cancels a pending deletion.
    pub(crate) fn forget(&mut self) -> Result<(), StateError> {
        self.check_not_on_node()?;
        self.mark_removed();
        Ok(())
    }

    /// Keeps the record and the data of a volume that its user has removed.
    pub(crate) fn retain(&mut self) -> Result<(), StateError> {
        self.check_not_on_node()?;
        self.is_retained = true;
        self.mark_unsaved(UnsavedChanges::Intent);
        Ok(())
    }

    pub(crate) fn begin_remove(&mut self) -> Result<(), StateError> {
        self.check_not_on_node()?;
        match self.origin {
            Origin::Imported | Origin::NodeOnly => self.removal = Some(Progress::Done),
            Origin::Created { .. } => drop(self.removal.get_or_insert(Progress::Planned)),
        }
        self.mark_unsaved(UnsavedChanges::Intent);
        Ok(())
    }

    /// Drops the record of a volume whose handle the driver has never returned.
    pub(crate) fn abandon_creation(&mut self) {
        if self.creation != Progress::Done {
            self.mark_removed();
        }
    }

    /// Removes a mount that is known not to be published.
    pub(super) fn forget_mount(&mut self, owner: &str) {
        self.mounts.remove(owner);
        if self.mounts.is_empty() {
            self.attachment
                .take_if(|step| step.progress == Progress::Planned);
            self.staging
                .take_if(|step| step.progress == Progress::Planned);
            // Unstage and detach are the next calls, so a pending reset is unnecessary, and neither
            // step counts as done any longer.
            self.reset = None;
            self.mark_shared_steps_uncertain();
        }
        self.remove_if_node_only_and_unused();
        self.mark_unsaved(UnsavedChanges::Intent);
    }

    pub(super) fn remove_if_node_only_and_unused(&mut self) {
        if self.origin == Origin::NodeOnly && self.mounts.is_empty() && self.staging.is_none() {
            self.removal = Some(Progress::Done);
        }
    }

    fn check_usable(&self) -> Result<(), StateError> {
        if self.removal.is_some() {
            return Err(StateError::BeingRemoved);
        }
        if self.creation != Progress::Done {
            return Err(StateError::NotCreated);
        }
        Ok(())
    }
}
