use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nodeplug_wire::names;
use nodeplug_wire::proto::csi::node_client::NodeClient;
use nodeplug_wire::proto::csi::{NodeGetInfoRequest, NodeGetInfoResponse};

use crate::call::{MAX_REPLY, call};
use crate::{HandlerError, Plugin};

const MAX_NODE_ID: usize = 256;

/// A CSI driver, and what it says about this node.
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
    /// Checks the plugin's name and versions, and asks it about the node.
    pub(super) async fn query(plugin: &Plugin, failures: u32) -> Result<Self, HandlerError> {
        names::check_driver_name(plugin.name()).map_err(HandlerError::refused)?;
        let version = super::version::choose(plugin.versions()).map_err(HandlerError::refused)?;
        let mut client = NodeClient::new(plugin.dial_endpoint().await?).max_decoding_message_size(MAX_REPLY);
        let reply = call("NodeGetInfo", plugin.patience(failures), client.node_get_info(NodeGetInfoRequest {})).await;
        let info = reply.map_err(HandlerError::call)?;
        check_node_info(&info).map_err(|fault| HandlerError::refused(format!("NodeGetInfo: {fault}")))?;
        Ok(Self {
            name: plugin.name().to_owned(),
            endpoint: plugin.endpoint().to_owned(),
            version: version.to_owned(),
            node_id: info.node_id,
            // Like the kubelet, take a negative limit as none, and clamp a huge one.
            max_volumes: (info.max_volumes_per_node > 0)
                .then(|| info.max_volumes_per_node.try_into().unwrap_or(i32::MAX)),
            topology: info.accessible_topology.unwrap_or_default().segments,
        })
    }

    /// The driver's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The socket on which it serves CSI.
    pub fn endpoint(&self) -> &Path {
        &self.endpoint
    }

    /// The highest 1.x version that it supports.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// What the storage system calls this node.
    pub fn node_id(&self) -> &str {
        &self.node_id
    }

    /// How many of its volumes the node can hold, if it sets a limit.
    pub fn max_volumes(&self) -> Option<i32> {
        self.max_volumes
    }

    /// Where the node is, as valid labels.
    pub fn topology(&self) -> &BTreeMap<String, String> {
        &self.topology
    }
}

/// The API server would refuse the same things, later and less clearly.
fn check_node_info(info: &NodeGetInfoResponse) -> Result<(), String> {
    match info.node_id.len() {
        0 => return Err("the node ID is empty; check the driver's node ID setting".into()),
        length if length > MAX_NODE_ID => {
            return Err(format!(
                "the node ID has {length} bytes, and Kubernetes takes {MAX_NODE_ID}; use a shorter one"
            ));
        }
        _ => {}
    }
    for (key, value) in info.accessible_topology.iter().flat_map(|topology| &topology.segments) {
        names::check_qualified_name(key, "topology key").map_err(|error| error.to_string())?;
        names::check_label_value(value).map_err(|error| format!("topology key {key}: {error}"))?;
    }
    Ok(())
}
