//! A mock DRA driver, which prepares one fake device for every claim.

use nodeplug_sdk::proto::dra::v1::*;
use nodeplug_sdk::proto::dra::{v1, v1beta1};
use tonic::service::Routes;
use tonic::{Request, Response, Result};

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct Driver {
    /// The driver's name
    #[arg(long, default_value = "dra.example.com")]
    pub(super) name: String,
}

impl Driver {
    pub(super) fn routes(self) -> Routes {
        Routes::new(v1::dra_plugin_server::DraPluginServer::new(self.clone()))
            .add_service(v1beta1::dra_plugin_server::DraPluginServer::new(self))
    }

    fn prepare(&self, request: NodePrepareResourcesRequest) -> NodePrepareResourcesResponse {
        let mut response = NodePrepareResourcesResponse::default();
        for claim in request.claims {
            let device = Device {
                pool_name: "mock".into(),
                device_name: "gadget-0".into(),
                cdi_device_ids: vec![format!("{}/gadget={}", self.name, claim.uid)],
                ..Default::default()
            };
            let prepared = NodePrepareResourceResponse {
                devices: vec![device],
                error: String::new(),
            };
            response.claims.insert(claim.uid, prepared);
        }
        response
    }
}

/// Reports success for every ResourceClaim. The mock has nothing to undo, but a host treats a claim
/// that is missing from the response as failed.
fn unprepare(request: NodeUnprepareResourcesRequest) -> NodeUnprepareResourcesResponse {
    let mut response = NodeUnprepareResourcesResponse::default();
    for claim in request.claims {
        response.claims.insert(claim.uid, Default::default());
    }
    response
}

/// Implements one version of the DRA service. `v1` and `v1beta1` differ only in the service's name.
macro_rules! serve {
    ($version:ident) => {
        #[tonic::async_trait]
        impl $version::dra_plugin_server::DraPlugin for Driver {
            async fn node_prepare_resources(
                &self,
                request: Request<NodePrepareResourcesRequest>,
            ) -> Result<Response<NodePrepareResourcesResponse>> {
                Ok(Response::new(self.prepare(request.into_inner())))
            }

            async fn node_unprepare_resources(
                &self,
                request: Request<NodeUnprepareResourcesRequest>,
            ) -> Result<Response<NodeUnprepareResourcesResponse>> {
                Ok(Response::new(unprepare(request.into_inner())))
            }
        }
    };
}

serve!(v1);
serve!(v1beta1);
