//! The information that a CSI driver reports about itself and this node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nodeplug_wire::{names, rules};

use crate::model::HandlerError;
use crate::plugin::Plugin;

/// A CSI driver and its response to `NodeGetInfo`. This is a snapshot, which is not updated when
/// the driver changes.
///
/// See [`Drivers`](super::Drivers) for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Driver {
    name: String,
    endpoint: PathBuf,
    version: String,
    node_id: String,
    pub(super) max_volumes: Option<i32>,
    topology: BTreeMap<String, String>,
}

impl Driver {
    /// Checks the plugin's name and versions, and calls `NodeGetInfo`.
    ///
    /// `failures` is the number of consecutive failed queries. Each failure lengthens the deadline.
    pub(super) async fn query(plugin: &Plugin, failures: u32) -> Result<Self, HandlerError> {
        names::check_driver_name(plugin.name()).map_err(HandlerError::refused)?;
        let version =
            rules::choose_csi_version(plugin.versions()).map_err(HandlerError::refused)?;

        let client = plugin
            .connect_endpoint()
            .await
            .map_err(HandlerError::from_call_error)?;
        let client = client.with_deadline(plugin.call_deadline(failures));
        let info = client
            .node_get_info()
            .await
            .map_err(HandlerError::from_client_error)?;
        if let Err(reason) = rules::check_node_info(&info) {
            return Err(HandlerError::refused(format!("NodeGetInfo: {reason}")));
        }

        Ok(Self {
            name: plugin.name().to_owned(),
            endpoint: plugin.endpoint().to_owned(),
            version: version.to_owned(),
            node_id: info.node_id,
            max_volumes: rules::volume_limit(info.max_volumes_per_node),
            topology: info.accessible_topology.unwrap_or_default().segments,
        })
    }

    /// Returns the driver's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the socket on which the driver serves CSI.
    pub fn endpoint(&self) -> &Path {
        &self.endpoint
    }

    /// Returns the highest CSI 1.x version that the driver supports.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Returns the storage system's ID for this node.
    pub fn node_id(&self) -> &str {
        &self.node_id
    }

    /// Returns the maximum number of the driver's volumes on this node, if the driver sets a limit.
    pub fn max_volumes(&self) -> Option<i32> {
        self.max_volumes
    }

    /// Returns the node's topology segments. They have been validated as Kubernetes labels.
    pub fn topology(&self) -> &BTreeMap<String, String> {
        &self.topology
    }
}
