//! The calls to a DRA driver.

use super::counted::EntryLimit;
use super::{Client, Error, limits};
use crate::proto::dra::v1::{
    Claim, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse,
};

/// The claims, their devices and each device's lists.
const LIMITS: &[EntryLimit] = &[EntryLimit {
    nested: &[1, 2, 1],
    max: limits::MAX_DEVICES,
    noun: "entries",
}];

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
        let path = match service {
            DraService::V1 => "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources",
            DraService::V1beta1 => {
                "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources"
            }
        };
        let request = NodePrepareResourcesRequest { claims };
        let reply = self.send_counted(path, request, limits::KUBELET_MAX_MESSAGE, LIMITS);
        self.call("NodePrepareResources", limits::DRA_DEADLINE, reply)
            .await
    }

    /// `NodeUnprepareResources`.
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
        let reply = self.send_counted(path, request, limits::KUBELET_MAX_MESSAGE, LIMITS);
        self.call("NodeUnprepareResources", limits::DRA_DEADLINE, reply)
            .await
    }
}
