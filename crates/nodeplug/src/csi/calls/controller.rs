//! The calls to a driver's controller service: create, delete, attach, detach and expand.

use std::collections::BTreeMap;

use nodeplug_wire::proto::csi::{
    CapacityRange, ControllerExpandVolumeRequest, ControllerPublishVolumeRequest,
    ControllerUnpublishVolumeRequest, CreateVolumeRequest, DeleteVolumeRequest, Topology,
    TopologyRequirement, VolumeCapability, VolumeContentSource, volume_content_source,
};

use super::access::{Access, AccessMode};
use super::capabilities::ControllerCapabilities;
use super::client::Client;
use super::error::{Error, ErrorKind};
use super::secrets::Secrets;
use super::volume::{Volume, known_size};

/// The settings of a volume to create. See [`Client`] for an example.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct NewVolume {
    pub(crate) size: Option<u64>,
    pub(crate) parameters: BTreeMap<String, String>,
    pub(crate) access: Access,
}

impl NewVolume {
    /// Returns the settings for a file system volume of the driver's default size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the minimum size in bytes.
    pub fn size(mut self, bytes: u64) -> Self {
        self.size = Some(bytes);
        self
    }

    /// Adds a driver-specific setting, like an entry in a StorageClass's `parameters`.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.insert(key.into(), value.into());
        self
    }

    /// Sets how the volume will be accessed.
    pub fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }
}

/// The attachment of a volume to a node. See [`Client`] for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attachment {
    pub(crate) node_id: String,
    pub(crate) context: BTreeMap<String, String>,
}

impl Attachment {
    /// Describes an attachment that was made earlier, or by another component.
    pub fn new(node_id: impl Into<String>, context: BTreeMap<String, String>) -> Self {
        let node_id = node_id.into();
        Self { node_id, context }
    }

    /// Returns the driver's ID for the node.
    pub fn node_id(&self) -> &str {
        &self.node_id
    }

    /// Returns the publish context, which the node needs to find the volume. It may contain the
    /// device path, for example.
    pub fn context(&self) -> &BTreeMap<String, String> {
        &self.context
    }
}

/// The controller's response to [`Client::expand`].
///
/// ```no_run
/// use nodeplug::csi::{self, Secrets};
///
/// # async fn example(driver: csi::Client, volume: csi::Volume, target: csi::Target)
/// # -> Result<(), csi::Error> {
/// if driver.expand(&volume, 2 << 30, &Secrets::none()).await?.needs_node_expansion() {
///     driver.expand_on_node(&volume, &target, 2 << 30, &Secrets::none()).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expansion {
    pub(crate) capacity: Option<u64>,
    pub(crate) needs_node_expansion: bool,
}

impl Expansion {
    /// Returns the new size in bytes, if the driver reported it.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }

    /// Returns whether [`Client::expand_on_node`] has to be called next.
    pub fn needs_node_expansion(&self) -> bool {
        self.needs_node_expansion
    }
}

impl Client {
    /// Calls `CreateVolume`, with this node's topology as the topology requirement. Repeating the
    /// call with the same `name` returns the same volume. After an
    /// [uncertain](ErrorKind::Uncertain) result, repeating the call is the only way to learn the
    /// volume's handle (its CSI volume ID).
    pub async fn create(
        &self,
        name: &str,
        settings: &NewVolume,
        secrets: &Secrets,
    ) -> Result<Volume, Error> {
        let (volume, _) = self.create_from(name, settings, None, secrets).await?;
        Ok(volume)
    }

    /// Like [`create`](Self::create), with an optional source for the volume's data. Also returns
    /// whether the reply names a source. If it does not, the driver has created an empty volume.
    pub(crate) async fn create_from(
        &self,
        name: &str,
        settings: &NewVolume,
        source: Option<volume_content_source::Type>,
        secrets: &Secrets,
    ) -> Result<(Volume, bool), Error> {
        let controller = self.controller_service().await?;
        let mut requirements = None;
        if controller.capabilities.has_topology {
            requirements = topology_requirement(self.driver()?.topology());
        }
        let request = CreateVolumeRequest {
            name: name.to_owned(),
            capacity_range: settings.size.map(capacity_at_least),
            volume_capabilities: vec![volume_capability(&settings.access, controller.capabilities)],
            parameters: settings.parameters.clone(),
            secrets: secrets.0.clone(),
            accessibility_requirements: requirements,
            volume_content_source: source.map(|source| VolumeContentSource {
                r#type: Some(source),
            }),
            ..CreateVolumeRequest::default()
        };

        let placeholder = Volume::new("", settings.access.clone());
        let created = match self.send(&controller, request, &placeholder, secrets).await {
            Ok(reply) => reply.volume.unwrap_or_default(),
            // RESOURCE_EXHAUSTED is normally an uncertain result. For `CreateVolume` it means that
            // there is no capacity left, so the error is final.
            Err(error) if error.is_exhausted() => return Err(error.into_final()),
            Err(error) => return Err(error),
        };
        if created.volume_id.is_empty() {
            let reason = "CreateVolume returned no volume ID";
            return Err(Error::new(ErrorKind::Uncertain, &self.name, reason));
        }

        let has_source = (created.content_source.as_ref()).is_some_and(|it| it.r#type.is_some());
        Ok((
            Volume::from_reply(created, settings.access.clone()),
            has_source,
        ))
    }

    /// Calls `DeleteVolume`, which destroys the volume's data. The volume must be detached from
    /// every node.
    pub async fn delete(&self, volume: &Volume, secrets: &Secrets) -> Result<(), Error> {
        let controller = self.controller_service().await?;
        let request = DeleteVolumeRequest {
            volume_id: volume.handle.clone(),
            secrets: secrets.0.clone(),
        };
        self.send(&controller, request, volume, secrets).await?;
        Ok(())
    }

    /// Calls `ControllerPublishVolume` to attach the volume to this node.
    pub async fn attach(&self, volume: &Volume, secrets: &Secrets) -> Result<Attachment, Error> {
        let driver = self.driver()?;
        self.attach_to(driver.node_id(), volume, secrets).await
    }

    /// Attaches the volume to `node_id`. A retry must use the original node ID, even if the driver
    /// now reports a different one.
    pub(crate) async fn attach_to(
        &self,
        node_id: &str,
        volume: &Volume,
        secrets: &Secrets,
    ) -> Result<Attachment, Error> {
        let controller = self.controller_service().await?;
        let is_read_only = volume.access.mode == AccessMode::ReadOnlyMany;
        let request = ControllerPublishVolumeRequest {
            volume_id: volume.handle.clone(),
            node_id: node_id.to_owned(),
            volume_capability: Some(volume_capability(&volume.access, controller.capabilities)),
            readonly: is_read_only && controller.capabilities.can_attach_read_only,
            secrets: secrets.0.clone(),
            volume_context: volume.attributes.clone(),
        };
        let reply = self.send(&controller, request, volume, secrets).await?;
        Ok(Attachment::new(node_id, reply.publish_context))
    }

    /// Calls `ControllerUnpublishVolume`. An empty `node_id` is rejected, because the driver would
    /// then detach the volume from every node.
    pub async fn detach(
        &self,
        volume: &Volume,
        node_id: &str,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        if node_id.is_empty() {
            return Err(self.final_error("cannot detach a volume without a node ID"));
        }

        let controller = self.controller_service().await?;
        let request = ControllerUnpublishVolumeRequest {
            volume_id: volume.handle.clone(),
            node_id: node_id.to_owned(),
            secrets: secrets.0.clone(),
        };
        self.send(&controller, request, volume, secrets).await?;
        Ok(())
    }

    /// Calls `ControllerExpandVolume` to expand the volume to at least `size` bytes.
    pub async fn expand(
        &self,
        volume: &Volume,
        size: u64,
        secrets: &Secrets,
    ) -> Result<Expansion, Error> {
        let controller = self.controller_service().await?;
        let request = ControllerExpandVolumeRequest {
            volume_id: volume.handle.clone(),
            capacity_range: Some(capacity_at_least(size)),
            secrets: secrets.0.clone(),
            volume_capability: Some(volume_capability(&volume.access, controller.capabilities)),
        };
        let reply = self.send(&controller, request, volume, secrets).await?;
        Ok(Expansion {
            capacity: known_size(reply.capacity_bytes),
            needs_node_expansion: reply.node_expansion_required,
        })
    }
}

fn volume_capability(access: &Access, controller: ControllerCapabilities) -> VolumeCapability {
    access.to_capability(controller.has_single_node_multi_writer, false)
}

pub(super) fn capacity_at_least(bytes: u64) -> CapacityRange {
    CapacityRange {
        required_bytes: i64::try_from(bytes).unwrap_or(i64::MAX),
        limit_bytes: 0,
    }
}

fn topology_requirement(segments: &BTreeMap<String, String>) -> Option<TopologyRequirement> {
    if segments.is_empty() {
        return None;
    }
    let segments = segments.clone();
    let this_node = vec![Topology { segments }];
    Some(TopologyRequirement {
        requisite: this_node.clone(),
        preferred: this_node,
    })
}
