//! The calls to the driver's controller service.

use nodeplug_wire::proto::csi::volume_content_source::{self, SnapshotSource, VolumeSource};

use super::{CallContext, FailedCall, build_target, ignore_not_found};
use crate::csi;
use crate::runtime::lock;
use crate::volume::error::{Error, ErrorKind};
use crate::volume::machine::{Failure, Origin, Progress, Reply};
use crate::volume::options::{DataSource, ResolvedSource};
use crate::volume::parameters;
use crate::volume::secrets::SecretUse;

impl CallContext<'_> {
    /// Under a stable name, `CreateVolume` may return a volume that has been imported under another
    /// name. With two records, the removal of one would delete the data of the other.
    fn check_handle_is_free(&self, handle: &str) -> Result<(), FailedCall> {
        let driver = &self.volume.driver;
        match lock(&self.shared.table).name_for_handle(driver, handle) {
            Some(other) if other != self.volume.name => Err(FailedCall {
                failure: Failure::Duplicate,
                error: Error::conflict(format!(
                    "{driver} returned the volume that this host already has as {other}; use that \
                     volume, or choose another name"
                )),
            }),
            _ => Ok(()),
        }
    }

    pub(super) async fn create(&self) -> Result<Reply, FailedCall> {
        let Origin::Created {
            request_name,
            size,
            parameters,
        } = self.volume.origin.clone()
        else {
            return Ok(Reply::Created(self.volume.csi.clone()));
        };
        let settings = csi::NewVolume {
            size,
            parameters: parameters::for_request(parameters, &request_name),
            access: self.volume.csi.access.clone(),
        };
        let secrets = self.read_secrets(SecretUse::Provisioner).await?;
        let source = self.volume.options.source.clone().map(to_content_source);
        let wants_copy = source.is_some();
        let creating = self
            .driver
            .create_from(&request_name, &settings, source, &secrets);
        let result = creating.await;
        if let Ok((created, _)) = &result {
            self.check_handle_is_free(&created.handle)?;
        }
        let error = match result {
            Ok((created, false)) if wants_copy => return Ok(Reply::CreatedEmpty(created)),
            Ok((created, _)) => return Ok(Reply::Created(created)),
            Err(error) => error,
        };

        let is_impossible = error.rules_out_creation();
        let mut failed = FailedCall::from(error);
        if is_impossible {
            failed.failure = Failure::CannotCreate;
        } else if failed.error.kind() == ErrorKind::Refused && self.volume.removal.is_some() {
            failed.error = failed.error.with_hint(format!(
                "an earlier attempt may have created a volume named {request_name}, and only this \
                 call returns its handle. To abandon that volume, run `nodeplug volume remove` \
                 with --force"
            ));
        }
        Err(failed)
    }

    pub(super) async fn delete(&self) -> Result<Reply, FailedCall> {
        let secrets = self.read_secrets(SecretUse::Provisioner).await?;
        ignore_not_found(self.driver.delete(&self.volume.csi, &secrets).await)?;
        Ok(Reply::Deleted)
    }

    pub(super) async fn attach(&self) -> Result<Reply, FailedCall> {
        let attachment = build_target(self.volume, None).attachment;
        // An upgraded driver may no longer support attaching. The state machine then drops the
        // attach step, unless another owner's mount still works. In that case the volume is already
        // attached, so report success without a call.
        if !self.driver.capabilities().await?.attaches() {
            return Ok(Reply::Attached(attachment));
        }
        let node_id = attachment.node_id;
        let secrets = self.read_secrets(SecretUse::ControllerPublish).await?;
        let attaching = self.driver.attach_to(&node_id, &self.volume.csi, &secrets);
        Ok(Reply::Attached(attaching.await?))
    }

    pub(super) async fn detach(&self) -> Result<Reply, FailedCall> {
        let node_id = build_target(self.volume, None).attachment.node_id;
        let secrets = self.read_secrets(SecretUse::ControllerPublish).await?;
        let detaching = self.driver.detach(&self.volume.csi, &node_id, &secrets);
        let Err(error) = detaching.await else {
            return Ok(Reply::Detached);
        };
        // An upgraded driver may no longer support attaching, so there is nothing to detach.
        if error.is_unimplemented() && !self.driver.capabilities().await?.attaches() {
            return Ok(Reply::Detached);
        }
        if error.kind() != csi::ErrorKind::Final {
            return Err(error.into());
        }

        // The CSI spec requires a driver to return OK if a missing volume or node means that the
        // volume is detached. An error, even NOT_FOUND, therefore means that the volume may still
        // be attached. Ignore the error only if the request is forced, or if the driver rejected
        // the attach too, as it does for a mistyped handle.
        let attachment = self.volume.attachment.as_ref();
        let was_rejected = attachment.is_some_and(|step| step.progress == Progress::Refused);
        if self.is_forced || (was_rejected && error.is_rejection()) {
            return Ok(Reply::Detached);
        }
        let mut failed = FailedCall::from(error);
        failed.error = failed.error.with_hint(format!(
            "the volume may still be attached to the node {node_id:?}. If the storage system shows \
             that it is not, run `nodeplug volume unmount` with --force"
        ));
        Err(failed)
    }

    pub(super) async fn expand(&self) -> Result<Reply, FailedCall> {
        let secrets = self.read_secrets(SecretUse::ControllerExpand).await?;
        let capabilities = self.driver.capabilities().await?;
        if capabilities.controller.expands_only_offline && self.volume.is_on_node() {
            let reason = format!(
                "{} expands a volume only while it is not in use; unmount it first",
                self.volume.driver
            );
            return Err(Error::conflict(reason).into());
        }

        let size = self.requested_size();
        let mut expansion = self.driver.expand(&self.volume.csi, size, &secrets).await?;
        if let Some(capacity) = expansion.capacity.filter(|&capacity| capacity < size) {
            let reason = format!(
                "{} reports only {capacity} of the {size} bytes after ControllerExpandVolume; \
                 request a size that the driver supports",
                self.volume.driver
            );
            return Err(FailedCall {
                failure: Failure::Final,
                error: Error::new(ErrorKind::Refused, reason),
            });
        }
        expansion.needs_node_expansion &= capabilities.expands_on_node();
        Ok(Reply::Expanded(expansion))
    }
}

fn to_content_source(source: ResolvedSource) -> volume_content_source::Type {
    match source.name {
        DataSource::Snapshot(_) => volume_content_source::Type::Snapshot(SnapshotSource {
            snapshot_id: source.handle,
        }),
        DataSource::Volume(_) => volume_content_source::Type::Volume(VolumeSource {
            volume_id: source.handle,
        }),
    }
}
