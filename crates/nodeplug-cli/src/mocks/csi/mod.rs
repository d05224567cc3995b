//! A mock CSI driver. A volume is a directory, or a device that is there already.

mod node;
mod volumes;

use std::path::PathBuf;

use nodeplug_sdk::proto::csi::identity_server::{Identity, IdentityServer};
use nodeplug_sdk::proto::csi::*;
use nodeplug_sdk::proto::csi_volumes::node_server::NodeServer;
use tonic::service::Routes;
use tonic::{Request, Response, Result};

use crate::root::Root;
use node::NodeService;
use volumes::Volumes;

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

/// Drivers usually take their endpoint as a URL.
fn socket_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = text.strip_prefix("unix://").unwrap_or(text);
    if path.is_empty() || path.contains("://") {
        return Err("give the path of a Unix socket, with or without unix://");
    }
    Ok(path.into())
}

impl Driver {
    pub(super) fn routes(self, root: &Root) -> Routes {
        let dir = match &self.volume_dir {
            Some(dir) => dir.clone(),
            None => root.path().join("sample-volumes"),
        };
        let node = NodeService {
            driver: self.clone(),
            volumes: Volumes::in_dir(dir),
        };
        Routes::new(IdentityServer::new(self)).add_service(NodeServer::new(node))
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
