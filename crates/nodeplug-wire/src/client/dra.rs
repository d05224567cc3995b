//! The calls to a DRA driver.

use super::entry_limit::EntryLimit;
use super::{Client, Error, limits};
use crate::proto::dra::v1::{
    Claim, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse,
};

/// The limit counts the claims, their devices, and the items in each device's lists.
const ENTRY_LIMITS: &[EntryLimit] = &[EntryLimit {
    field_path: &[1, 2, 1],
    max: limits::MAX_DEVICES,
    noun: "entries",
}];

/// The version of the gRPC service through which a driver is called. The two versions differ only
/// in the service name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraService {
    /// The service of Kubernetes 1.34 and later.
    V1,
    /// The service of Kubernetes 1.32 and later.
    V1beta1,
}

impl Client {
    /// Calls `NodePrepareResources`.
    pub async fn node_prepare_resources(
        &self,
        service: DraService,
        claims: Vec<Claim>,
    ) -> Result<NodePrepareResourcesResponse, Error> {
        let path = match service {
            DraService::V1 => "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources",
            DraService::V1beta1 => {
                "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources"
            }
        };
        let request = NodePrepareResourcesRequest { claims };
        let reply = self.send_with_entry_limits(
            path,
            request,
            limits::KUBELET_MAX_MESSAGE_BYTES,
            ENTRY_LIMITS,
        );
        self.wait_for_reply("NodePrepareResources", limits::DRA_DEADLINE, reply)
            .await
    }

    /// Calls `NodeUnprepareResources`.
    pub async fn node_unprepare_resources(
        &self,
        service: DraService,
        claims: Vec<Claim>,
    ) -> Result<NodeUnprepareResourcesResponse, Error> {
        let path = match service {
            DraService::V1 => "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources",
            DraService::V1beta1 => {
                "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodeUnprepareResources"
            }
        };
        let request = NodeUnprepareResourcesRequest { claims };
        let reply = self.send_with_entry_limits(
            path,
            request,
            limits::KUBELET_MAX_MESSAGE_BYTES,
            ENTRY_LIMITS,
        );
        self.wait_for_reply("NodeUnprepareResources", limits::DRA_DEADLINE, reply)
            .await
    }
}
