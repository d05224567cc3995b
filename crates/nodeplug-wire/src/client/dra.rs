//! The calls to a DRA driver.

use super::{Client, Error, limits};
use crate::proto::dra::v1::dra_plugin_client::DraPluginClient as V1Client;
use crate::proto::dra::v1::{
    Claim, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse,
};
use crate::proto::dra::v1beta1::dra_plugin_client::DraPluginClient as V1beta1Client;
use crate::transport::Connection;

/// Which service a driver is called through. The two differ only in name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraService {
    /// From Kubernetes 1.34.
    V1,
    /// From Kubernetes 1.32.
    V1beta1,
}

impl Client {
    /// `NodePrepareResources`.
    pub async fn node_prepare_resources(
        &self,
        service: DraService,
        claims: Vec<Claim>,
    ) -> Result<NodePrepareResourcesResponse, Error> {
        let request = NodePrepareResourcesRequest { claims };
        let reply = async {
            match service {
                DraService::V1 => self.dra_v1().node_prepare_resources(request).await,
                DraService::V1beta1 => self.dra_v1beta1().node_prepare_resources(request).await,
            }
        };
        self.call("NodePrepareResources", limits::DRA_DEADLINE, reply)
            .await
    }

    /// `NodeUnprepareResources`.
    pub async fn node_unprepare_resources(
        &self,
        service: DraService,
        claims: Vec<Claim>,
    ) -> Result<NodeUnprepareResourcesResponse, Error> {
        let request = NodeUnprepareResourcesRequest { claims };
        let reply = async {
            match service {
                DraService::V1 => self.dra_v1().node_unprepare_resources(request).await,
                DraService::V1beta1 => self.dra_v1beta1().node_unprepare_resources(request).await,
            }
        };
        self.call("NodeUnprepareResources", limits::DRA_DEADLINE, reply)
            .await
    }

    fn dra_v1(&self) -> V1Client<Connection> {
        let limit = self.size_limit_or(limits::KUBELET_MAX_MESSAGE);
        V1Client::new(self.connection.clone()).max_decoding_message_size(limit)
    }

    fn dra_v1beta1(&self) -> V1beta1Client<Connection> {
        let limit = self.size_limit_or(limits::KUBELET_MAX_MESSAGE);
        V1beta1Client::new(self.connection.clone()).max_decoding_message_size(limit)
    }
}
