//! The CSI calls that identify a driver and its node, and check its readiness.

use super::{Client, Error, limits};
use crate::proto::csi::identity_client::IdentityClient;
use crate::proto::csi::node_client::NodeClient;
use crate::proto::csi::{
    GetPluginInfoRequest, GetPluginInfoResponse, NodeGetInfoRequest, NodeGetInfoResponse,
    ProbeRequest,
};
use crate::transport::Connection;

impl Client {
    /// Calls `GetPluginInfo`.
    pub async fn get_plugin_info(&self) -> Result<GetPluginInfoResponse, Error> {
        let mut service = self.csi_identity_client();
        let reply = service.get_plugin_info(GetPluginInfoRequest {});
        self.wait_for_reply("GetPluginInfo", limits::CSI_DEADLINE, reply)
            .await
    }

    /// Calls `Probe`, and returns whether the driver is ready.
    pub async fn probe(&self) -> Result<bool, Error> {
        let mut service = self.csi_identity_client();
        let reply = service.probe(ProbeRequest {});
        let response = self
            .wait_for_reply("Probe", limits::CSI_DEADLINE, reply)
            .await?;
        // The CSI spec treats a driver that omits the field as ready.
        Ok(response.ready.is_none_or(|ready| ready.value))
    }

    /// Calls `NodeGetInfo`.
    pub async fn node_get_info(&self) -> Result<NodeGetInfoResponse, Error> {
        let limit = self.size_limit_or(limits::MAX_MESSAGE_BYTES);
        let mut service = NodeClient::new(self.connection.clone()).max_decoding_message_size(limit);
        let reply = service.node_get_info(NodeGetInfoRequest {});
        self.wait_for_reply("NodeGetInfo", limits::CSI_DEADLINE, reply)
            .await
    }

    fn csi_identity_client(&self) -> IdentityClient<Connection> {
        let limit = self.size_limit_or(limits::MAX_MESSAGE_BYTES);
        IdentityClient::new(self.connection.clone()).max_decoding_message_size(limit)
    }
}
