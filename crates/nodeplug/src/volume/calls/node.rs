//! The calls to the driver's node service, and the directories that those calls need.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::verify::{
    check_not_bound_to_empty_staging, check_published, check_writable, ensure_read_only,
    inspect_mount_kind,
};
use super::{CallContext, FailedCall, build_target, ignore_not_found};
use crate::csi;
use crate::volume::error::{Error, ErrorKind};
use crate::volume::fs_ops::{self, Content};
use crate::volume::health::{Health, MountChecker};
use crate::volume::machine::{Failure, Mount, MountKind, Origin, Phase, Progress, Reply};
use crate::volume::reconcile;
use crate::volume::secrets::SecretUse;

impl CallContext<'_> {
    pub(super) async fn stage(&self) -> Result<Reply, FailedCall> {
        // An upgraded driver may no longer support staging. The state machine then drops the
        // staging step, unless another owner's mount still works. In that case the step is kept
        // only for the later unstage, so report success without a call.
        if !self.driver.node_capabilities().await?.stages {
            let is_mount_point = false;
            return Ok(Reply::Staged { is_mount_point });
        }
        let mut target = build_target(self.volume, None);
        let dir = target.staging.clone().unwrap_or_default();
        let (volume, secrets) = match self.node_request {
            Some(request) => (&request.volume, request.stage_secrets.clone()),
            None => (
                &self.volume.csi,
                self.read_secrets(SecretUse::NodeStage).await?,
            ),
        };
        fs_ops::create_dir(&dir).await?;
        if let Some(request) = self.node_request {
            target.attachment.context = request.publish_context.clone();
            if let Some(mut keys) = self.vol_data().cloned() {
                keys.retain(|key, _| key == "driverName" || key == "volumeHandle");
                fs_ops::write_vol_data(&dir, &keys).await?;
            }
        }

        let result = self.driver.stage(volume, &target, &secrets).await;
        let outcome = mount_kind_after_call(result, &dir).await;
        if self.has_staging_progress(Progress::Planned) && was_not_sent(&outcome) {
            self.clean_up_staging(&dir).await;
        }
        Ok(Reply::Staged {
            is_mount_point: outcome? == MountKind::MountPoint,
        })
    }

    pub(super) async fn unstage(&self) -> Result<Reply, FailedCall> {
        let target = build_target(self.volume, None);
        let dir = target.staging.clone().unwrap_or_default();
        self.hide_secrets_from_errors().await;
        match self.driver.unstage(&self.volume.csi, &target).await {
            // An upgraded driver may no longer support staging.
            Err(error) if error.is_unimplemented() => {}
            // Some drivers refuse to unstage a volume that they refused to stage.
            Err(error)
                if is_final_error(&error)
                    && (self.is_forced || self.has_staging_progress(Progress::Refused)) => {}
            result => ignore_not_found(result)?,
        }

        check_unmounted("NodeUnstageVolume", &dir).await?;
        self.clean_up_staging(&dir).await;
        Ok(Reply::Unstaged)
    }

    pub(super) async fn publish(&self, owner: &str) -> Result<Reply, FailedCall> {
        let mut target = build_target(self.volume, Some(owner));
        let (mut volume, secrets) = match self.node_request {
            Some(request) => (request.volume.clone(), request.publish_secrets.clone()),
            None => (
                self.volume.csi.clone(),
                self.read_secrets(SecretUse::NodePublish).await?,
            ),
        };
        self.protect_stray_files(owner).await?;
        fs_ops::create_dir(fs_ops::parent_or_self(&target.path)).await?;
        if let Some(link) = self.target_link_path(&target.path, owner) {
            reconcile::create_link(&link, &target.path).await?;
        }
        if let Some(request) = self.node_request {
            target.attachment.context = request.publish_context.clone();
            volume.attributes.extend(request.publish_attributes.clone());
            if let Some(keys) = self.vol_data() {
                fs_ops::write_vol_data(&target.path, keys).await?;
            }
        }

        let result = self.driver.publish(&volume, &target, &secrets).await;
        let outcome = mount_kind_after_call(result, &target.path).await;
        let mount = self.volume.mounts.get(owner);
        if mount.is_some_and(|mount| !mount.needs_unpublishing()) && was_not_sent(&outcome) {
            self.clean_up_target(&target.path, owner).await;
        }
        let checking = self.verify_published_target(&target, mount, outcome?);
        let kind = checking.await.map_err(|error| FailedCall {
            failure: Failure::PartialEffect,
            error,
        })?;

        // Do not record the identity of a node-only mount. The identity only serves to detect a
        // foreign mount (one that another program has put at the target), and no other program
        // mounts in a pod's directory. A false alarm would also block the unmount, because a pod
        // has no `--force`.
        let mut identity = None;
        if kind == MountKind::MountPoint && !self.volume.is_node_only() {
            identity = MountChecker::default().identify(&target.path).await;
        }
        Ok(Reply::Published {
            owner: owner.to_owned(),
            kind,
            identity,
        })
    }

    async fn verify_published_target(
        &self,
        target: &csi::Target,
        mount: Option<&Mount>,
        kind: MountKind,
    ) -> Result<MountKind, Error> {
        let volume = self.volume;
        let is_first_mount =
            volume.mounts.len() == 1 && mount.is_some_and(|mount| !mount.was_published);
        let kind = check_published(&target.path, kind, is_first_mount).await?;
        if let Some(staging) = &target.staging {
            check_not_bound_to_empty_staging(&target.path, staging).await?;
        }
        // Under a kubelet, the container runtime enforces the read-only flag.
        let is_like_kubelet = self.node_request.is_some_and(|it| it.is_like_kubelet());
        if target.is_read_only && !is_like_kubelet && !volume.csi.access.is_block {
            ensure_read_only(&target.path).await?;
        }
        // The new mount is a bind mount of the same file system as the other owners' mounts, so it
        // is read-only if theirs have become read-only.
        let mut mounts = volume.mounts.values();
        if let Some(other) =
            mounts.find(|other| other.phase == Phase::Published && !other.is_read_only)
            && !target.is_read_only
            && MountChecker::default().has_become_read_only(other).await
        {
            return Err(Error::from_health(
                Health::Failing(Errno::ROFS),
                &other.target,
            ));
        }
        // If every other owner requested a read-only mount, the check above cannot detect that the
        // file system has become read-only. So check the new mount directly.
        if !is_first_mount
            && !target.is_read_only
            && !is_like_kubelet
            && volume.csi.access.allows_writes()
        {
            check_writable(&target.path).await?;
        }
        if !target.is_read_only && volume.csi.access.allows_writes() {
            volume.options.ownership.apply(&target.path).await?;
        }
        Ok(kind)
    }

    pub(super) async fn unpublish(&self, owner: &str) -> Result<Reply, FailedCall> {
        let target = build_target(self.volume, Some(owner));
        if let Some(mount) = self.volume.mounts.get(owner)
            && !self.is_forced
            && !self.has_verified_target
            && MountChecker::default().is_foreign(mount).await
        {
            return Err(Error::from_health(Health::Foreign, &mount.target).into());
        }
        self.protect_stray_files(owner).await?;
        self.hide_secrets_from_errors().await;
        match self.driver.unpublish(&self.volume.csi, &target).await {
            Err(error) if is_final_error(&error) && self.has_nothing_to_unpublish(owner).await => {}
            result => ignore_not_found(result)?,
        }

        check_unmounted("NodeUnpublishVolume", &target.path).await?;
        self.clean_up_target(&target.path, owner).await;
        Ok(Reply::Unpublished {
            owner: owner.to_owned(),
        })
    }

    /// Returns whether a refused `NodeUnpublishVolume` can be ignored. Some drivers refuse to
    /// unpublish a target that is not mounted. That must not block the repair of a lost mount, or
    /// the cleanup after a refused publish.
    async fn has_nothing_to_unpublish(&self, owner: &str) -> bool {
        let Some(mount) = self.volume.mounts.get(owner) else {
            return true;
        };
        (self.is_forced || mount.was_refused || mount.phase != Phase::Unpublishing)
            && fs_ops::inspect(&mount.target)
                .await
                .is_ok_and(|content| !content.is_mounted())
    }

    fn has_staging_progress(&self, progress: Progress) -> bool {
        let staging = self.volume.staging.as_ref();
        staging.is_some_and(|step| step.progress == progress)
    }

    /// Protects files that a program wrote to the target while the volume was not mounted there, by
    /// returning an error or by moving the directory aside. Some drivers delete everything in a
    /// target when they unpublish it.
    async fn protect_stray_files(&self, owner: &str) -> Result<(), Error> {
        let Some(mount) = self.volume.mounts.get(owner) else {
            return Ok(());
        };
        // A target that cannot be read, as on a dead disk, must not block a teardown.
        let content = fs_ops::inspect(&mount.target).await.ok();
        if mount.kind == MountKind::Files || content != Some(Content::NonEmpty) {
            return Ok(());
        }
        if mount.was_published || mount.kind == MountKind::MountPoint {
            return Err(Error::conflict(format!(
                "{} contains files that are not on the volume, and the driver might delete them; \
                 move them away",
                mount.target.display()
            )));
        }

        // The owner has never been given this target, so the files come from an interrupted
        // publish. However, an owner that chose the path itself may have written some of them, so
        // in that case move the directory aside.
        if self.target_link_path(&mount.target, owner).is_some() {
            let aside = fs_ops::set_aside(&mount.target).await?;
            tracing::warn!(
                volume = self.volume.name,
                path = ?aside,
                "the target of an unfinished mount contained files, so it was moved aside"
            );
        }
        Ok(())
    }

    fn target_link_path(&self, target: &Path, owner: &str) -> Option<PathBuf> {
        let link = self
            .shared
            .layout
            .link_path(target, &self.volume.name, owner);
        link.filter(|_| !self.volume.is_node_only())
    }

    /// Returns the content of `vol_data.json`, if the mount has that file.
    fn vol_data(&self) -> Option<&BTreeMap<String, String>> {
        let keys = self.node_request?.vol_data.as_ref();
        keys.filter(|_| !self.volume.csi.access.is_block)
    }

    async fn clean_up_staging(&self, dir: &Path) {
        let volume = self.volume;
        let is_default_path = || {
            dir == self
                .shared
                .layout
                .staging_dir(&volume.driver, &volume.csi.handle)
        };
        match volume.origin {
            // In the kubelet's layout, the staging directories of all block volumes share one
            // parent, so keep the parent.
            Origin::NodeOnly if volume.csi.access.is_block && !is_default_path() => {
                fs_ops::remove_if_empty(dir).await
            }
            Origin::NodeOnly => self.clean_up_node_only(dir).await,
            _ => fs_ops::remove_with_parent(dir).await,
        }
    }

    /// Removes the directories that the host created for a target. If the caller chose the target,
    /// its parent directories belong to the caller, and are left alone.
    async fn clean_up_target(&self, target: &Path, owner: &str) {
        if let Some(link) = self.target_link_path(target, owner) {
            reconcile::remove_link(&link).await;
        }
        let grandparent = fs_ops::parent_or_self(fs_ops::parent_or_self(target));
        if self.volume.is_node_only() {
            self.clean_up_node_only(target).await;
        } else if grandparent == self.shared.layout.default_targets_dir() {
            fs_ops::remove_with_parent(target).await;
        }
    }

    /// In the kubelet's layout, each mount has a parent directory of its own. Any other parent is the caller's.
    async fn clean_up_node_only(&self, dir: &Path) {
        if self.shared.layout.is_in_kubelet_layout(dir) {
            fs_ops::remove_with_vol_data(dir).await;
        } else {
            fs_ops::remove_if_empty(dir).await;
        }
    }

    pub(super) async fn expand_on_node(&self, owner: &str) -> Result<Reply, FailedCall> {
        let target = build_target(self.volume, Some(owner));
        let secrets = self.read_secrets(SecretUse::NodeExpand).await?;
        let capacity = self
            .driver
            .expand_on_node(&self.volume.csi, &target, self.requested_size(), &secrets)
            .await?;
        Ok(Reply::Expanded(csi::Expansion {
            capacity,
            needs_node_expansion: false,
        }))
    }
}

fn is_final_error(error: &csi::Error) -> bool {
    error.kind() == csi::ErrorKind::Final
}

/// Returns whether the call never reached the driver. After any other failure, the host sends the
/// reverse call (unstage or unpublish), and removes the directories then.
fn was_not_sent<T>(outcome: &Result<T, FailedCall>) -> bool {
    matches!(outcome, Err(failed) if failed.failure == Failure::NotSent)
}

/// Returns the kind of mount that a successful call has left at `path`, or the call's failure.
async fn mount_kind_after_call(
    result: Result<(), csi::Error>,
    path: &Path,
) -> Result<MountKind, FailedCall> {
    let kind = inspect_mount_kind(path).await;
    let Err(error) = result else {
        return Ok(kind);
    };

    // A driver that fails halfway may leave its mount behind, whatever status code it returns.
    let mut failed = FailedCall::from(error);
    if kind == MountKind::MountPoint && failed.error.kind() == ErrorKind::Refused {
        failed.failure = Failure::PartialEffect;
    }
    Err(failed)
}

/// Returns an error if `path` is still a mount point. The next teardown step would otherwise
/// unstage or detach the volume underneath that mount.
async fn check_unmounted(method: &str, path: &Path) -> Result<(), Error> {
    if fs_ops::inspect(path).await.ok() == Some(Content::MountPoint) {
        let path = path.display();
        let reason = format!("{path} is still a mount point after {method}; unmount it manually");
        return Err(Error::new(ErrorKind::Refused, reason));
    }
    Ok(())
}
