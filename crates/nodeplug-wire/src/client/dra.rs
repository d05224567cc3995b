//! The calls to a DRA driver.

use http::uri::PathAndQuery;
use tonic::{Request, Status, Streaming};

use super::entry_limit::{EntryLimit, EntryLimitCodec};
use super::{Client, Error, Method, limits};
use crate::proto::dra::health::{NodeWatchResourcesRequest, NodeWatchResourcesResponse};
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

const HEALTH_LIMITS: &[EntryLimit] = &[EntryLimit {
    field_path: &[],
    max: limits::MAX_DEVICES,
    noun: "devices",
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
        self.call(dra_method(path), Request::new(request)).await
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
        self.call(dra_method(path), Request::new(request)).await
    }

    /// Calls `NodeWatchResources`. The call has no deadline, because a driver may send nothing until
    /// it has a report.
    pub async fn node_watch_resources(&self) -> Result<DraHealthStream, Error> {
        let path = PathAndQuery::from_static("/v1alpha1.DRAResourceHealth/NodeWatchResources");
        let (request, codec) = (
            Request::new(NodeWatchResourcesRequest {}),
            EntryLimitCodec::new(HEALTH_LIMITS),
        );
        let mut client = self.grpc_client(limits::KUBELET_MAX_MESSAGE_BYTES);
        let response = client
            .server_streaming(request, path, codec)
            .await
            .map_err(stream_error)?;
        Ok(DraHealthStream {
            stream: response.into_inner(),
            _client: self.clone(),
        })
    }
}

/// An open `NodeWatchResources` stream. It keeps its connection open, and dropping it cancels the
/// stream.
#[derive(Debug)]
pub struct DraHealthStream {
    stream: Streaming<NodeWatchResourcesResponse>,
    _client: Client,
}

impl DraHealthStream {
    /// Waits for the next report. Returns `None` if the driver has ended the stream without an error.
    ///
    /// This method is cancel safe: dropping the future does not lose a report.
    ///
    /// # Errors
    ///
    /// Returns an error if the connection breaks, the driver sends an error, or a report exceeds the
    /// size limit.
    pub async fn next(&mut self) -> Result<Option<NodeWatchResourcesResponse>, Error> {
        self.stream.message().await.map_err(stream_error)
    }
}

fn dra_method(path: &'static str) -> Method {
    Method::new(path, limits::DRA_DEADLINE)
        .with_lists(limits::KUBELET_MAX_MESSAGE_BYTES, ENTRY_LIMITS)
}

fn stream_error(status: Status) -> Error {
    Error::from_status("NodeWatchResources", status)
}
