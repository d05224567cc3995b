//! CSI's Node service.

use nodeplug_wire::proto::csi::node_server::Node;
use nodeplug_wire::proto::csi::node_service_capability::Rpc;
use nodeplug_wire::proto::csi::node_service_capability::rpc::Type;
use nodeplug_wire::proto::csi::*;
use tonic::{Request, Response, Result};

use super::{Inner, fields};
use crate::csi::driver::{Capability, Driver};
use crate::csi::requests::{Target, Volume};
use crate::csi::responses::saturating_i64;
use crate::failure::Failure;

const CAPABILITIES: &[(Capability, Type)] = &[
    (Capability::Stage, Type::StageUnstageVolume),
    (Capability::Stats, Type::GetVolumeStats),
    (Capability::ExpandOnNode, Type::ExpandVolume),
    (
        Capability::SingleNodeMultiWriter,
        Type::SingleNodeMultiWriter,
    ),
    (Capability::MountGroup, Type::VolumeMountGroup),
];

#[tonic::async_trait]
impl<D: Driver> Node for Inner<D> {
    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> Result<Response<NodeGetInfoResponse>> {
        let result = self.driver.node_info().await;
        Ok(Response::new(result.map_err(Failure::into_status)?.0))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Result<Response<NodeGetCapabilitiesResponse>> {
        let mut capabilities = Vec::new();
        for rpc_type in self.advertised_rpc_types(CAPABILITIES) {
            let rpc = Some(Rpc {
                r#type: rpc_type.into(),
            });
            capabilities.push(NodeServiceCapability { rpc });
        }
        Ok(Response::new(NodeGetCapabilitiesResponse { capabilities }))
    }

    async fn node_stage_volume(
        &self,
        request: Request<NodeStageVolumeRequest>,
    ) -> Result<Response<NodeStageVolumeResponse>> {
        let request = request.into_inner();
        let staging =
            fields::require_absolute_path(request.staging_target_path, "staging_target_path")?;
        let volume = Volume {
            context: request.volume_context,
            publish_context: request.publish_context,
            secrets: request.secrets,
            access: fields::parse_access(request.volume_capability)?,
            ..fields::volume_with_id(request.volume_id)?
        };

        let result = self.driver.stage(volume, staging).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(NodeStageVolumeResponse {}))
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Result<Response<NodeUnstageVolumeResponse>> {
        let request = request.into_inner();
        let staging =
            fields::require_absolute_path(request.staging_target_path, "staging_target_path")?;
        let volume = fields::volume_with_id(request.volume_id)?;

        let result = self.driver.unstage(volume, staging).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(NodeUnstageVolumeResponse {}))
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Result<Response<NodePublishVolumeResponse>> {
        let request = request.into_inner();
        let staging_path = match request.staging_target_path {
            path if path.is_empty() => None,
            path => Some(fields::require_absolute_path(path, "staging_target_path")?),
        };
        let target = Target {
            path: fields::require_absolute_path(request.target_path, "target_path")?,
            staging_path,
            is_read_only: request.readonly,
        };
        let volume = Volume {
            context: request.volume_context,
            publish_context: request.publish_context,
            secrets: request.secrets,
            access: fields::parse_access(request.volume_capability)?,
            ..fields::volume_with_id(request.volume_id)?
        };

        let result = self.driver.publish(volume, target).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(NodePublishVolumeResponse {}))
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Result<Response<NodeUnpublishVolumeResponse>> {
        let request = request.into_inner();
        let target = fields::require_absolute_path(request.target_path, "target_path")?;
        let volume = fields::volume_with_id(request.volume_id)?;

        let result = self.driver.unpublish(volume, target).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(NodeUnpublishVolumeResponse {}))
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>> {
        let request = request.into_inner();
        let path = fields::require_non_empty(request.volume_path, "volume_path")?;
        let volume = fields::volume_with_id(request.volume_id)?;

        let result = self.driver.stats(volume, path.into()).await;
        Ok(Response::new(result.map_err(Failure::into_status)?.0))
    }

    async fn node_expand_volume(
        &self,
        request: Request<NodeExpandVolumeRequest>,
    ) -> Result<Response<NodeExpandVolumeResponse>> {
        let request = request.into_inner();
        let path = fields::require_non_empty(request.volume_path, "volume_path")?;
        let size = fields::parse_size(request.capacity_range)?;
        let volume = Volume {
            secrets: request.secrets,
            access: fields::parse_access(request.volume_capability).unwrap_or_default(),
            ..fields::volume_with_id(request.volume_id)?
        };

        let result = self.driver.expand_on_node(volume, path.into(), size).await;
        Ok(Response::new(NodeExpandVolumeResponse {
            capacity_bytes: saturating_i64(result.map_err(Failure::into_status)?),
        }))
    }
}
