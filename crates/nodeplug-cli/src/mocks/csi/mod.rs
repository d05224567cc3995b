//! A mock CSI driver. A volume is a directory, or a device that is there already.

mod controller;
mod failure;
mod mounts;
mod node;
mod store;

use std::path::PathBuf;

use nodeplug_sdk::proto::csi_volumes::controller_server::ControllerServer;
use nodeplug_sdk::proto::csi_volumes::identity_server::{Identity, IdentityServer};
use nodeplug_sdk::proto::csi_volumes::node_server::NodeServer;
use nodeplug_sdk::proto::csi_volumes::plugin_capability::{
    Service, Type, VolumeExpansion, service, volume_expansion,
};
use nodeplug_sdk::proto::csi_volumes::*;
use tonic::service::Routes;
use tonic::{Request, Response, Result};

use crate::root::Root;
use controller::ControllerService;
use mounts::Mounter;
use node::NodeService;
use store::Store;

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
    /// Serve only this socket, and leave the registration to a registrar
    #[arg(long, value_name = "SOCKET", value_parser = socket_path)]
    pub(super) endpoint: Option<PathBuf>,
    /// Where the volumes' directories go [default: sample-volumes in the root]
    #[arg(long, value_name = "DIR")]
    volume_dir: Option<PathBuf>,
}

fn socket_path(text: &str) -> Result<PathBuf, &'static str> {
    crate::flags::socket_path(text).map(PathBuf::from)
}

impl Driver {
    pub(super) fn routes(self, root: &Root) -> Routes {
        let dir = match &self.volume_dir {
            Some(dir) => dir.clone(),
            None => root.path().join("sample-volumes"),
        };
        let store = Store::in_dir(dir);
        // Root behind a registrar is in a container, where a symlink would hide a lack of privilege.
        let is_in_pod = self.endpoint.is_some() && rustix::process::geteuid().is_root();
        let node = NodeService {
            driver: self.clone(),
            store: store.clone(),
            mounter: Mounter {
                scratch_dir: store.scratch_dir(),
                may_link: !is_in_pod,
            },
        };
        Routes::new(IdentityServer::new(self))
            .add_service(ControllerServer::new(ControllerService { store }))
            .add_service(NodeServer::new(node))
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

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Result<Response<GetPluginCapabilitiesResponse>> {
        let controller = Type::Service(Service {
            r#type: service::Type::ControllerService.into(),
        });
        let expansion = Type::VolumeExpansion(VolumeExpansion {
            r#type: volume_expansion::Type::Online.into(),
        });
        let capabilities =
            [controller, expansion].map(|one| PluginCapability { r#type: Some(one) });
        Ok(Response::new(GetPluginCapabilitiesResponse {
            capabilities: capabilities.into(),
        }))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>> {
        Ok(Response::new(ProbeResponse {
            ready: Some(Readiness { value: true }),
        }))
    }
}
