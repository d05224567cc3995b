//! The calls to a driver's controller: create, delete, attach, detach and expand.

use std::collections::BTreeMap;

use nodeplug_wire::proto::csi_volumes::{
    CapacityRange, ControllerExpandVolumeRequest, ControllerPublishVolumeRequest,
    ControllerUnpublishVolumeRequest, CreateVolumeRequest, DeleteVolumeRequest, Topology,
    TopologyRequirement, VolumeCapability,
};

use super::access::{Access, AccessMode};
use super::capabilities::ControllerCapabilities;
use super::client::Client;
use super::error::{Error, ErrorKind};
use super::secrets::Secrets;
use super::volume::{Volume, known_size};

/// The volume that a driver is to make. See [`Client`] for an example.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct NewVolume {
    pub(crate) size: Option<u64>,
    pub(crate) parameters: BTreeMap<String, String>,
    pub(crate) access: Access,
}

impl NewVolume {
    /// A file system of the driver's usual size.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many bytes it is to have at least.
    pub fn size(mut self, bytes: u64) -> Self {
        self.size = Some(bytes);
        self
    }

    /// Adds a setting of the driver's own, as a StorageClass's `parameters` has them.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.insert(key.into(), value.into());
        self
    }

    /// How it will be used.
    pub fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }
}

/// That a volume is attached to a node. See [`Client`] for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attachment {
    pub(crate) node_id: String,
    pub(crate) context: BTreeMap<String, String>,
}

impl Attachment {
    /// One that was made earlier, or by somebody else.
    pub fn new(node_id: impl Into<String>, context: BTreeMap<String, String>) -> Self {
        let node_id = node_id.into();
        Self { node_id, context }
    }

    /// What the driver calls the node.
    pub fn node_id(&self) -> &str {
        &self.node_id
    }

    /// What the node needs to find the volume, such as the path of its device.
    pub fn context(&self) -> &BTreeMap<String, String> {
        &self.context
    }
}

/// A controller's answer to [`Client::expand`].
///
/// ```no_run
/// use nodeplug::csi::{self, Secrets};
///
/// # async fn example(driver: csi::Client, volume: csi::Volume, target: csi::Target)
/// # -> Result<(), csi::Error> {
/// if driver.expand(&volume, 2 << 30, &Secrets::none()).await?.needs_node() {
///     driver.expand_on_node(&volume, &target, 2 << 30, &Secrets::none()).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expansion {
    pub(crate) capacity: Option<u64>,
    pub(crate) needs_node: bool,
}

impl Expansion {
    /// The new size in bytes, if the driver has said.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }

    /// Whether [`Client::expand_on_node`] has to follow.
    pub fn needs_node(&self) -> bool {
        self.needs_node
    }
}

impl Client {
    /// `CreateVolume`, within reach of this node. A repeat with one `name` gives the same volume,
    /// and after an uncertain result only that reveals its handle.
    pub async fn create(
        &self,
        name: &str,
        new: &NewVolume,
        secrets: &Secrets,
    ) -> Result<Volume, Error> {
        let controller = self.controller().await?;
        let mut requirements = None;
        if controller.can.has_topology {
            requirements = within_reach(self.driver()?.topology());
        }
        let request = CreateVolumeRequest {
            name: name.to_owned(),
            capacity_range: new.size.map(at_least),
            volume_capabilities: vec![capability(&new.access, controller.can)],
            parameters: new.parameters.clone(),
            secrets: secrets.0.clone(),
            accessibility_requirements: requirements,
            ..CreateVolumeRequest::default()
        };

        let unnamed = Volume::new("", new.access.clone());
        let made = match self.send(&controller, request, &unnamed, secrets).await {
            Ok(reply) => reply.volume.unwrap_or_default(),
            // In this one call, the code means that there is no room.
            Err(error) if error.is_exhausted() => return Err(error.into_final()),
            Err(error) => return Err(error),
        };
        if made.volume_id.is_empty() {
            let reason = "CreateVolume gave no volume ID";
            return Err(Error::new(ErrorKind::Uncertain, &self.name, reason));
        }

        Ok(Volume {
            handle: made.volume_id,
            attributes: made.volume_context,
            access: new.access.clone(),
            capacity: known_size(made.capacity_bytes),
        })
    }

    /// `DeleteVolume`, which destroys its data. It has to be detached from every node.
    pub async fn delete(&self, volume: &Volume, secrets: &Secrets) -> Result<(), Error> {
        let controller = self.controller().await?;
        let request = DeleteVolumeRequest {
            volume_id: volume.handle.clone(),
            secrets: secrets.0.clone(),
        };
        self.send(&controller, request, volume, secrets).await?;
        Ok(())
    }

    /// `ControllerPublishVolume`, to this node.
    pub async fn attach(&self, volume: &Volume, secrets: &Secrets) -> Result<Attachment, Error> {
        let driver = self.driver()?;
        self.attach_to(driver.node_id(), volume, secrets).await
    }

    /// A repeat has to name the same node, even if the driver has another ID for it by now.
    pub(crate) async fn attach_to(
        &self,
        node_id: &str,
        volume: &Volume,
        secrets: &Secrets,
    ) -> Result<Attachment, Error> {
        let controller = self.controller().await?;
        let is_read_only = volume.access.mode == AccessMode::ReadOnlyMany;
        let request = ControllerPublishVolumeRequest {
            volume_id: volume.handle.clone(),
            node_id: node_id.to_owned(),
            volume_capability: Some(capability(&volume.access, controller.can)),
            readonly: is_read_only && controller.can.attaches_read_only,
            secrets: secrets.0.clone(),
            volume_context: volume.attributes.clone(),
        };
        let reply = self.send(&controller, request, volume, secrets).await?;
        Ok(Attachment::new(node_id, reply.publish_context))
    }

    /// `ControllerUnpublishVolume`. An empty `node_id` is refused, since a driver would then detach
    /// the volume from every node.
    pub async fn detach(
        &self,
        volume: &Volume,
        node_id: &str,
        secrets: &Secrets,
    ) -> Result<(), Error> {
        if node_id.is_empty() {
            return Err(self.invalid("a volume is not detached without a node's ID"));
        }

        let controller = self.controller().await?;
        let request = ControllerUnpublishVolumeRequest {
            volume_id: volume.handle.clone(),
            node_id: node_id.to_owned(),
            secrets: secrets.0.clone(),
        };
        self.send(&controller, request, volume, secrets).await?;
        Ok(())
    }

    /// `ControllerExpandVolume`, to at least this many bytes.
    pub async fn expand(
        &self,
        volume: &Volume,
        size: u64,
        secrets: &Secrets,
    ) -> Result<Expansion, Error> {
        let controller = self.controller().await?;
        let request = ControllerExpandVolumeRequest {
            volume_id: volume.handle.clone(),
            capacity_range: Some(at_least(size)),
            secrets: secrets.0.clone(),
            volume_capability: Some(capability(&volume.access, controller.can)),
        };
        let reply = self.send(&controller, request, volume, secrets).await?;
        Ok(Expansion {
            capacity: known_size(reply.capacity_bytes),
            needs_node: reply.node_expansion_required,
        })
    }
}

fn capability(access: &Access, controller: ControllerCapabilities) -> VolumeCapability {
    access.to_capability(controller.tells_writers_apart, false)
}

pub(super) fn at_least(bytes: u64) -> CapacityRange {
    CapacityRange {
        required_bytes: i64::try_from(bytes).unwrap_or(i64::MAX),
        limit_bytes: 0,
    }
}

fn within_reach(segments: &BTreeMap<String, String>) -> Option<TopologyRequirement> {
    if segments.is_empty() {
        return None;
    }
    let segments = segments.clone();
    let here = vec![Topology { segments }];
    Some(TopologyRequirement {
        requisite: here.clone(),
        preferred: here,
    })
}
