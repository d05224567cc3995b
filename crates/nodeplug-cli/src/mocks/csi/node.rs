//! The mock's Node service, which checks each request and hands it to [`Volumes`].

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use nodeplug_sdk::proto::csi_volumes::node_server::Node;
use nodeplug_sdk::proto::csi_volumes::node_service_capability::{Rpc, rpc};
use nodeplug_sdk::proto::csi_volumes::volume_capability::AccessType;
use nodeplug_sdk::proto::csi_volumes::*;
use nodeplug_wire::disk;
use tonic::{Request, Response, Result, Status};

use super::Driver;
use super::volumes::{self, Source, Volumes};

/// The attribute of a block volume that names its device.
const DEVICE_ATTRIBUTE: &str = "device";

pub(super) struct NodeService {
    pub(super) driver: Driver,
    pub(super) volumes: Volumes,
}

#[tonic::async_trait]
impl Node for NodeService {
    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> Result<Response<NodeGetInfoResponse>> {
        Ok(Response::new(NodeGetInfoResponse {
            node_id: self.driver.node_id.clone(),
            max_volumes_per_node: self.driver.max_volumes,
            accessible_topology: Some(Topology {
                segments: self.driver.topology.iter().cloned().collect(),
            }),
        }))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Result<Response<NodeGetCapabilitiesResponse>> {
        let staging = Rpc {
            r#type: rpc::Type::StageUnstageVolume.into(),
        };
        Ok(Response::new(NodeGetCapabilitiesResponse {
            capabilities: vec![NodeServiceCapability { rpc: Some(staging) }],
        }))
    }

    async fn node_stage_volume(
        &self,
        request: Request<NodeStageVolumeRequest>,
    ) -> Result<Response<NodeStageVolumeResponse>> {
        let request = request.into_inner();
        let staging = absolute(request.staging_target_path, "staging_target_path")?;
        let source = self.source(
            &request.volume_id,
            request.volume_capability,
            &request.volume_context,
        )?;
        on_disk("stage", move || volumes::stage(&source, &staging)).await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Result<Response<NodeUnstageVolumeResponse>> {
        let request = request.into_inner();
        let staging = absolute(request.staging_target_path, "staging_target_path")?;
        on_disk("unstage", move || volumes::unstage(&staging)).await
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Result<Response<NodePublishVolumeResponse>> {
        let request = request.into_inner();
        let staging = absolute(request.staging_target_path, "staging_target_path")?;
        let target = absolute(request.target_path, "target_path")?;
        let source = self.source(
            &request.volume_id,
            request.volume_capability,
            &request.volume_context,
        )?;
        let publish = move || volumes::publish(&source, &staging, &target, request.readonly);
        on_disk("publish", publish).await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Result<Response<NodeUnpublishVolumeResponse>> {
        let target = absolute(request.into_inner().target_path, "target_path")?;
        on_disk("unpublish", move || volumes::unpublish(&target)).await
    }
}

impl NodeService {
    fn source(
        &self,
        volume_id: &str,
        capability: Option<VolumeCapability>,
        attributes: &BTreeMap<String, String>,
    ) -> Result<Source> {
        match capability.and_then(|capability| capability.access_type) {
            Some(AccessType::Mount(_)) => self.volumes.directory(volume_id).ok_or_else(|| {
                Status::invalid_argument("the volume's ID must be the name of a directory")
            }),
            Some(AccessType::Block(_)) => {
                let device = attributes.get(DEVICE_ATTRIBUTE).cloned();
                let what = format!("a block volume's attribute {DEVICE_ATTRIBUTE:?}");
                Ok(Source::Device(absolute(device.unwrap_or_default(), &what)?))
            }
            None => Err(Status::invalid_argument("volume_capability is missing")),
        }
    }
}

fn absolute(path: String, what: &str) -> Result<PathBuf> {
    if !path.starts_with('/') {
        return Err(Status::invalid_argument(format!(
            "{what} must be an absolute path"
        )));
    }
    Ok(path.into())
}

/// Runs a step whose response is empty.
async fn on_disk<T: Default>(
    verb: &str,
    step: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> Result<Response<T>> {
    let Err(error) = disk::spawn(step).await.flatten() else {
        return Ok(Response::new(T::default()));
    };
    let message = format!("cannot {verb} the volume: {error}");
    Err(match error.kind() {
        ErrorKind::PermissionDenied => {
            Status::permission_denied(message + "; run the driver as root, or privileged")
        }
        ErrorKind::NotFound => Status::failed_precondition(message),
        _ => Status::internal(message),
    })
}
