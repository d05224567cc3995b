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

    fn prepare(&self, claim: Claim) -> (String, NodePrepareResourceResponse) {
        let device = Device {
            pool_name: "mock".into(),
            device_name: "gadget-0".into(),
            cdi_device_ids: vec![format!("{}/gadget={}", self.name, claim.uid)],
            ..Default::default()
        };
        (
            claim.uid,
            NodePrepareResourceResponse {
                devices: vec![device],
                error: String::new(),
            },
        )
    }
}

/// The two services differ only in name.
macro_rules! serve {
    ($version:ident) => {
        #[tonic::async_trait]
        impl $version::dra_plugin_server::DraPlugin for Driver {
            async fn node_prepare_resources(
                &self,
                request: Request<NodePrepareResourcesRequest>,
            ) -> Result<Response<NodePrepareResourcesResponse>> {
                let claims = request
                    .into_inner()
                    .claims
                    .into_iter()
                    .map(|claim| self.prepare(claim))
                    .collect();
                Ok(Response::new(NodePrepareResourcesResponse { claims }))
            }

            async fn node_unprepare_resources(
                &self,
                request: Request<NodeUnprepareResourcesRequest>,
            ) -> Result<Response<NodeUnprepareResourcesResponse>> {
                let claims = request
                    .into_inner()
                    .claims
                    .into_iter()
                    .map(|claim| (claim.uid, Default::default()));
                Ok(Response::new(NodeUnprepareResourcesResponse {
                    claims: claims.collect(),
                }))
            }
        }
    };
}

serve!(v1);
serve!(v1beta1);
