//! The calls to a driver's node service: stage, unstage, publish, unpublish, expand and stats.

use std::path::PathBuf;

use nodeplug_wire::proto::csi::{
    NodeExpandVolumeRequest, NodeGetVolumeStatsRequest, NodePublishVolumeRequest,
    NodeStageVolumeRequest, NodeUnpublishVolumeRequest, NodeUnstageVolumeRequest, VolumeCapability,
};

use super::capabilities::NodeCapabilities;
use super::client::Client;
use super::controller::{Attachment, capacity_at_least};
use super::error::Error;
use super::secrets::Secrets;
use super::stats::Stats;
use super::volume::{Volume, known_size};

/// The path at which a volume is published, with its staging directory and its attachment. See
/// [`Client`] for an example.
///
/// The caller creates the staging directory and the parent of the target. The driver creates the
/// target itself: a directory, or a file for a block volume.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Target {
    pub(crate) path: PathBuf,
    pub(crate) staging: Option<PathBuf>,
    pub(crate) attachment: Attachment,
    pub(crate) is_read_only: bool,
}

impl Target {
    /// Returns a writable target for a volume that is neither attached nor staged.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            staging: None,
            attachment: Attachment::new("", Default::default()),
            is_read_only: false,
        }
    }

    /// Sets the staging directory. All targets of a volume share the same one.
    pub fn staged_at(mut self, dir: impl Into<PathBuf>) -> Self {
        self.staging = Some(dir.into());
        self
    }

    /// Sets the volume's attachment to this node.
    pub fn attached(mut self, attachment: Attachment) -> Self {
        self.attachment = attachment;
        self
    }

    /// Sets whether the volume is published read-only.
    pub fn read_only(mut self, is_read_only: bool) -> Self {
        self.is_read_only = is_read_only;
        self
    }
}

impl Client {
    /// Calls `NodeStageVolume` with the target's staging directory.
    pub async fn stage(
        &self,
        volume: &Volume,
        target: &Target,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        let node = self.node_service().await?;
        let request = NodeStageVolumeRequest {
            volume_id: volume.handle.clone(),
            publish_context: target.attachment.context.clone(),
            staging_target_path: self.staging_path(target)?,
            volume_capability: Some(volume_capability(volume, node.capabilities)),
            secrets: secrets.0.clone(),
            volume_context: volume.attributes.clone(),
        };
        self.send(&node, request, volume, secrets).await?;
        Ok(())
    }

    /// Calls `NodeUnstageVolume`. Every target of the volume must have been unpublished.
    pub async fn unstage(&self, volume: &Volume, target: &Target) -> Result<(), Error> {
        let node = self.node_service_for_teardown().await?;
        let request = NodeUnstageVolumeRequest {
            volume_id: volume.handle.clone(),
            staging_target_path: self.staging_path(target)?,
        };
        self.send(&node, request, volume, &Secrets::none()).await?;
        Ok(())
    }

    /// Calls `NodePublishVolume`.
    pub async fn publish(
        &self,
        volume: &Volume,
        target: &Target,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        let node = self.node_service().await?;
        let request = NodePublishVolumeRequest {
            volume_id: volume.handle.clone(),
            publish_context: target.attachment.context.clone(),
            staging_target_path: self.staging_path(target)?,
            target_path: self.path_to_string(&target.path)?,
            volume_capability: Some(volume_capability(volume, node.capabilities)),
            readonly: target.is_read_only,
            secrets: secrets.0.clone(),
            volume_context: volume.attributes.clone(),
        };
        self.send(&node, request, volume, secrets).await?;
        Ok(())
    }

    /// Calls `NodeUnpublishVolume`. The driver removes the target, and some drivers also delete
    /// everything in it.
    pub async fn unpublish(&self, volume: &Volume, target: &Target) -> Result<(), Error> {
        let node = self.node_service_for_teardown().await?;
        let request = NodeUnpublishVolumeRequest {
            volume_id: volume.handle.clone(),
            target_path: self.path_to_string(&target.path)?,
        };
        self.send(&node, request, volume, &Secrets::none()).await?;
        Ok(())
    }

    /// Calls `NodeExpandVolume` on a published target. Returns the new size, if the driver reports
    /// it.
    pub async fn expand_on_node(
        &self,
        volume: &Volume,
        target: &Target,
        size: u64,
        secrets: &Secrets,
    ) -> Result<Option<u64>, Error> {
        let node = self.node_service().await?;
        let request = NodeExpandVolumeRequest {
            volume_id: volume.handle.clone(),
            volume_path: self.path_to_string(&target.path)?,
            capacity_range: Some(capacity_at_least(size)),
            staging_target_path: self.staging_path(target)?,
            volume_capability: Some(volume_capability(volume, node.capabilities)),
            secrets: secrets.0.clone(),
        };
        let reply = self.send(&node, request, volume, secrets).await?;
        Ok(known_size(reply.capacity_bytes))
    }

    /// Calls `NodeGetVolumeStats` on a published target.
    pub async fn stats(&self, volume: &Volume, target: &Target) -> Result<Stats, Error> {
        let node = self.node_service().await?;
        let request = NodeGetVolumeStatsRequest {
            volume_id: volume.handle.clone(),
            volume_path: self.path_to_string(&target.path)?,
            staging_target_path: self.staging_path(target)?,
        };
        let reply = self.send(&node, request, volume, &Secrets::none()).await?;
        let redact = |message: &str| self.redact(message, volume, &Secrets::none());
        Ok(Stats::from_reply(reply, redact))
    }

    fn staging_path(&self, target: &Target) -> Result<String, Error> {
        match &target.staging {
            Some(dir) => self.path_to_string(dir),
            None => Ok(String::new()),
        }
    }
}

fn volume_capability(volume: &Volume, node_capabilities: NodeCapabilities) -> VolumeCapability {
    let access = &volume.access;
    access.to_capability(
        node_capabilities.has_single_node_multi_writer,
        node_capabilities.sets_mount_group,
    )
}
