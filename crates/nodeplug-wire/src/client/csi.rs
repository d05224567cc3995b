//! The CSI calls that identify a driver and its node, and check its readiness.

use tonic::Request;

use super::{Client, Error, Method, limits};
use crate::proto::csi::{
    GetPluginInfoRequest, GetPluginInfoResponse, NodeGetInfoRequest, NodeGetInfoResponse,
    ProbeRequest, ProbeResponse,
};

const GET_PLUGIN_INFO: Method = Method::new("/csi.v1.Identity/GetPluginInfo", limits::CSI_DEADLINE);
const PROBE: Method = Method::new("/csi.v1.Identity/Probe", limits::CSI_DEADLINE);
const NODE_GET_INFO: Method = Method::new("/csi.v1.Node/NodeGetInfo", limits::CSI_DEADLINE);

impl Client {
    /// Calls `GetPluginInfo`.
    pub async fn get_plugin_info(&self) -> Result<GetPluginInfoResponse, Error> {
        self.call(GET_PLUGIN_INFO, Request::new(GetPluginInfoRequest {}))
            .await
    }

    /// Calls `Probe`, and returns whether the driver is ready.
    pub async fn probe(&self) -> Result<bool, Error> {
        let response: ProbeResponse = self.call(PROBE, Request::new(ProbeRequest {})).await?;
        // The CSI spec treats a driver that omits the field as ready.
        Ok(response.ready.is_none_or(|ready| ready.value))
    }

    /// Calls `NodeGetInfo`.
    pub async fn node_get_info(&self) -> Result<NodeGetInfoResponse, Error> {
        self.call(NODE_GET_INFO, Request::new(NodeGetInfoRequest {}))
            .await
    }
}
