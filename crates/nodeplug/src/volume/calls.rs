//! Makes one of the machine's calls, with the directories and the secrets that it needs.

use std::collections::BTreeMap;
use std::path::Path;

use super::error::{Error, ErrorKind};
use super::machine::{Call, Failure, MountKind, Origin, Reply, Volume};
use super::places::{self, Content};
use super::request::Publication;
use super::secrets_file;
use super::shared::Shared;
use crate::csi::{self, Secrets};

pub(super) struct Failed {
    pub(super) failure: Failure,
    pub(super) error: Error,
}

/// Something on our side has failed before the call.
impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        let failure = Failure::NotSent;
        Self { failure, error }
    }
}

impl From<csi::Error> for Failed {
    fn from(error: csi::Error) -> Self {
        let failure = match error.kind() {
            csi::ErrorKind::Final => Failure::Final,
            csi::ErrorKind::Uncertain => Failure::Uncertain,
            csi::ErrorKind::Absent => Failure::NotSent,
        };
        let error = Error::call(error);
        Self { failure, error }
    }
}

/// The calls for one volume.
struct Calls<'a> {
    shared: &'a Shared,
    driver: csi::Client,
    volume: &'a Volume,
    publication: Option<&'a Publication>,
}

pub(super) async fn make(
    shared: &Shared,
    volume: &Volume,
    publication: Option<&Publication>,
    call: &Call,
) -> Result<Reply, Failed> {
    let calls = Calls {
        shared,
        driver: shared.client(&volume.driver).await,
        volume,
        publication,
    };
    match call {
        Call::Create => calls.create().await,
        Call::Attach(_) => calls.attach().await,
        Call::Stage(_) => calls.stage().await,
        Call::Publish(owner) => calls.publish(owner).await,
        Call::Unpublish(owner) => calls.unpublish(owner).await,
        Call::Unstage => calls.unstage().await,
        Call::Detach => calls.detach().await,
        Call::ExpandController => calls.expand().await,
        Call::ExpandNode(owner) => calls.expand_on_node(owner).await,
        Call::Delete => calls.delete().await,
    }
}

/// The way to an owner's target. With no owner, it ends at the staging directory.
pub(super) fn target_of(volume: &Volume, owner: Option<&str>) -> csi::Target {
    let mut target = csi::Target::at("");
    if let Some(step) = &volume.attachment {
        target.attachment = step.attachment.clone();
    }
    if let Some(step) = &volume.staging {
        target.staging = Some(step.path.clone());
    }
    if let Some(mount) = owner.and_then(|owner| volume.mounts.get(owner)) {
        target.path = mount.target.clone();
        target.is_read_only = mount.is_read_only;
    }
    target
}

impl Calls<'_> {
    async fn secrets(&self) -> Result<Secrets, Error> {
        match &self.volume.secrets_file {
            Some(file) => secrets_file::read(file).await,
            None => Ok(Secrets::none()),
        }
    }

    async fn create(&self) -> Result<Reply, Failed> {
        let Origin::Created {
            request_name,
            size,
            parameters,
        } = self.volume.origin.clone()
        else {
            return Ok(Reply::Created(self.volume.csi.clone()));
        };
        let new = csi::NewVolume {
            size,
            parameters,
            access: self.volume.csi.access.clone(),
        };
        let secrets = self.secrets().await?;
        let error = match self.driver.create(&request_name, &new, &secrets).await {
            Ok(made) => return Ok(Reply::Created(made)),
            Err(error) => error,
        };

        let is_impossible = error.rules_out_creation();
        let mut failed = Failed::from(error);
        if is_impossible {
            failed.failure = Failure::Impossible;
        } else if failed.failure == Failure::Final && self.volume.removal.is_some() {
            failed.error = failed.error.with_remark(format!(
                "an earlier try may have made a volume named {request_name}, and only this call \
                 gives its handle. To give it up, stop the host and delete {}",
                self.shared.records.path(&self.volume.name).display()
            ));
        }
        Err(failed)
    }

    async fn delete(&self) -> Result<Reply, Failed> {
        let secrets = self.secrets().await?;
        unless_unknown(self.driver.delete(&self.volume.csi, &secrets).await)?;
        Ok(Reply::Deleted)
    }

    async fn attach(&self) -> Result<Reply, Failed> {
        let node_id = target_of(self.volume, None).attachment.node_id;
        let secrets = self.secrets().await?;
        let attaching = self.driver.attach_to(&node_id, &self.volume.csi, &secrets);
        Ok(Reply::Attached(attaching.await?))
    }

    async fn detach(&self) -> Result<Reply, Failed> {
        let node_id = target_of(self.volume, None).attachment.node_id;
        let secrets = self.secrets().await?;
        unless_unknown(
            self.driver
                .detach(&self.volume.csi, &node_id, &secrets)
                .await,
        )?;
        Ok(Reply::Detached)
    }

    async fn stage(&self) -> Result<Reply, Failed> {
        let mut target = target_of(self.volume, None);
        let dir = target.staging.clone().unwrap_or_default();
        let (volume, secrets) = match self.publication {
            Some(pod) => (&pod.volume, pod.stage_secrets.clone()),
            None => (&self.volume.csi, self.secrets().await?),
        };
        places::make_dir(&dir).await?;
        if let Some(pod) = self.publication {
            target.attachment.context = pod.publish_context.clone();
            let mut description = pod.description.clone();
            description.retain(|key, _| key == "driverName" || key == "volumeHandle");
            self.describe(&dir, &description).await?;
        }

        let result = self.driver.stage(volume, &target, &secrets).await;
        let outcome = mount_kind_after(result, &dir).await;
        if matches!(&outcome, Err(failed) if failed.failure != Failure::Uncertain) {
            self.tidy_staging(&dir).await;
        }
        Ok(Reply::Staged {
            is_mount_point: outcome? == MountKind::MountPoint,
        })
    }

    async fn unstage(&self) -> Result<Reply, Failed> {
        let target = target_of(self.volume, None);
        let dir = target.staging.clone().unwrap_or_default();
        match self.driver.unstage(&self.volume.csi, &target).await {
            // An upgraded driver may have stopped staging.
            Err(error) if error.is_unimplemented() => {}
            result => unless_unknown(result)?,
        }

        check_unmounted("NodeUnstageVolume", &dir).await?;
        self.tidy_staging(&dir).await;
        Ok(Reply::Unstaged)
    }

    async fn publish(&self, owner: &str) -> Result<Reply, Failed> {
        let mut target = target_of(self.volume, Some(owner));
        let (mut volume, secrets) = match self.publication {
            Some(pod) => (pod.volume.clone(), pod.publish_secrets.clone()),
            None => (self.volume.csi.clone(), self.secrets().await?),
        };
        self.check_no_stray_files(owner).await?;
        places::make_dir(places::parent_of(&target.path)).await?;
        if let Some(pod) = self.publication {
            target.attachment.context = pod.publish_context.clone();
            volume.attributes.extend(pod.pod_context.clone());
            self.describe(&target.path, &pod.description).await?;
        }

        let result = self.driver.publish(&volume, &target, &secrets).await;
        let outcome = mount_kind_after(result, &target.path).await;
        let is_repeat = self
            .volume
            .mounts
            .get(owner)
            .is_some_and(|mount| mount.was_published);
        if !is_repeat && matches!(&outcome, Err(failed) if failed.failure != Failure::Uncertain) {
            self.tidy_target(&target.path).await;
        }
        Ok(Reply::Published {
            owner: owner.to_owned(),
            kind: outcome?,
        })
    }

    async fn unpublish(&self, owner: &str) -> Result<Reply, Failed> {
        let target = target_of(self.volume, Some(owner));
        self.check_no_stray_files(owner).await?;
        unless_unknown(self.driver.unpublish(&self.volume.csi, &target).await)?;

        check_unmounted("NodeUnpublishVolume", &target.path).await?;
        self.tidy_target(&target.path).await;
        Ok(Reply::Unpublished {
            owner: owner.to_owned(),
        })
    }

    /// A program may have written to a target while its mount was gone, or had not reached the
    /// host. Some drivers delete all that is in a target when they unpublish it.
    async fn check_no_stray_files(&self, owner: &str) -> Result<(), Error> {
        if let Some(mount) = self.volume.mounts.get(owner)
            && mount.kind != MountKind::Files
            && places::look(&mount.target).await? == Content::Files
        {
            return Err(Error::conflict(format!(
                "{} has files that are not on the volume, and the driver might delete them; \
                 move them away",
                mount.target.display()
            )));
        }
        Ok(())
    }

    async fn describe(&self, dir: &Path, keys: &BTreeMap<String, String>) -> Result<(), Error> {
        if self.volume.csi.access.is_block {
            return Ok(());
        }
        places::describe(dir, keys).await
    }

    async fn tidy_staging(&self, dir: &Path) {
        match self.volume.origin {
            // The staging directories of all block volumes have one parent.
            Origin::Pod if self.volume.csi.access.is_block => places::remove_if_empty(dir).await,
            Origin::Pod => places::tidy_described(dir).await,
            _ => places::tidy(dir).await,
        }
    }

    /// The directories around a caller's own target are the caller's.
    async fn tidy_target(&self, target: &Path) {
        let grandparent = places::parent_of(places::parent_of(target));
        if self.volume.origin == Origin::Pod {
            places::tidy_described(target).await;
        } else if grandparent == self.shared.layout.own_targets() {
            places::tidy(target).await;
        }
    }

    async fn expand(&self) -> Result<Reply, Failed> {
        let secrets = self.secrets().await?;
        let expands_on_node = self.driver.node_capabilities().await?.expands;
        let expanding = self
            .driver
            .expand(&self.volume.csi, self.new_size(), &secrets);
        let mut expansion = expanding.await?;
        expansion.needs_node &= expands_on_node;
        Ok(Reply::Expanded(expansion))
    }

    async fn expand_on_node(&self, owner: &str) -> Result<Reply, Failed> {
        let target = target_of(self.volume, Some(owner));
        let secrets = self.secrets().await?;
        let capacity = self
            .driver
            .expand_on_node(&self.volume.csi, &target, self.new_size(), &secrets)
            .await?;
        Ok(Reply::Expanded(csi::Expansion {
            capacity,
            needs_node: false,
        }))
    }

    fn new_size(&self) -> u64 {
        self.volume.expansion.map_or(0, |expansion| expansion.size)
    }
}

/// A driver that does not know a volume has nothing of it to undo.
fn unless_unknown(result: Result<(), csi::Error>) -> Result<(), csi::Error> {
    match result {
        Err(error) if error.is_not_found() => Ok(()),
        result => result,
    }
}

/// Tells what a call that has succeeded has made of `path`.
async fn mount_kind_after(
    result: Result<(), csi::Error>,
    path: &Path,
) -> Result<MountKind, Failed> {
    let kind = match places::look(path).await {
        Ok(content) if content.is_mounted() => MountKind::MountPoint,
        Ok(Content::Files) => MountKind::Files,
        _ => MountKind::Unseen,
    };
    let Err(error) = result else {
        return Ok(kind);
    };

    // A driver that fails half way may leave its mount, whatever its code says.
    let mut failed = Failed::from(error);
    if kind == MountKind::MountPoint && failed.failure == Failure::Final {
        failed.failure = Failure::Partial;
    }
    Err(failed)
}

/// The next step would take the volume away from under a mount that is still there.
async fn check_unmounted(method: &str, path: &Path) -> Result<(), Error> {
    if places::look(path).await? == Content::MountPoint {
        let path = path.display();
        let reason = format!("{path} is still a mount point after {method}; unmount it by hand");
        return Err(Error::new(ErrorKind::Refused, reason));
    }
    Ok(())
}
