//! A mock CSI driver, which answers only the calls of registration and of health checks.

use nodeplug_sdk::proto::csi::identity_server::{Identity, IdentityServer};
use nodeplug_sdk::proto::csi::node_server::{Node, NodeServer};
use nodeplug_sdk::proto::csi::*;
use tonic::service::Routes;
use tonic::{Request, Response, Result};

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct Driver {
    /// The driver's name
    #[arg(long, default_value = "csi.example.com")]
    pub(super) name: String,
    /// What the driver calls this node
    #[arg(long, value_name = "ID", default_value = "mock-node")]
    node_id: String,
    /// How many volumes the node can hold; 0 sets no limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_volumes: i64,
    /// A topology segment; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = crate::flags::key_value)]
    topology: Vec<(String, String)>,
}

impl Driver {
    pub(super) fn routes(self) -> Routes {
        Routes::new(IdentityServer::new(self.clone())).add_service(NodeServer::new(self))
    }
}

#[tonic::async_trait]
impl Identity for Driver {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Result<Response<GetPluginInfoResponse>> {
        Ok(Response::new(GetPluginInfoResponse {
            name: self.name.clone(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
        }))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>> {
        Ok(Response::new(ProbeResponse {
            ready: Some(Readiness { value: true }),
        }))
    }
}

#[tonic::async_trait]
impl Node for Driver {
    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> Result<Response<NodeGetInfoResponse>> {
        Ok(Response::new(NodeGetInfoResponse {
            node_id: self.node_id.clone(),
            max_volumes_per_node: self.max_volumes,
            accessible_topology: Some(Topology {
                segments: self.topology.iter().cloned().collect(),
            }),
        }))
    }
}
