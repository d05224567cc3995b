//! CSI's Controller service.

use std::collections::BTreeMap;

use nodeplug_wire::proto::csi::controller_server::Controller;
use nodeplug_wire::proto::csi::controller_service_capability::Rpc;
use nodeplug_wire::proto::csi::controller_service_capability::rpc::Type;
use nodeplug_wire::proto::csi::validate_volume_capabilities_response::Confirmed;
use nodeplug_wire::proto::csi::*;
use tonic::{Request, Response, Result};

use super::{Inner, fields};
use crate::csi::driver::{Capability, Driver};
use crate::csi::requests::{NewVolume, Volume};
use crate::csi::responses::saturating_i64;
use crate::failure::Failure;

const CAPABILITIES: &[(Capability, Type)] = &[
    (Capability::Create, Type::CreateDeleteVolume),
    (Capability::Attach, Type::PublishUnpublishVolume),
    (Capability::AttachReadOnly, Type::PublishReadonly),
    (Capability::Expand, Type::ExpandVolume),
    (
        Capability::SingleNodeMultiWriter,
        Type::SingleNodeMultiWriter,
    ),
];

fn into_segment_maps(topologies: Vec<Topology>) -> Vec<BTreeMap<String, String>> {
    topologies
        .into_iter()
        .map(|topology| topology.segments)
        .collect()
}

/// Rejects a request that sets fields which a [`Driver`] never sees. If the fields were ignored, a
/// request to restore data would silently create an empty volume, and a request with mutable
/// parameters would silently create a volume without them.
fn refuse_unsupported_fields(request: &CreateVolumeRequest) -> Result<()> {
    let reason = if request.volume_content_source.is_some() {
        "volume_content_source is set, but this driver cannot restore a snapshot or clone a \
         volume; remove dataSource from the claim to get an empty volume"
    } else if !request.mutable_parameters.is_empty() {
        "mutable_parameters is set, but this driver cannot modify volumes; remove \
         volumeAttributesClassName from the claim"
    } else {
        return Ok(());
    };
    Err(Failure::invalid_argument(reason).into_status())
}

#[tonic::async_trait]
impl<D: Driver> Controller for Inner<D> {
    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Result<Response<ControllerGetCapabilitiesResponse>> {
        let mut capabilities = Vec::new();
        for rpc_type in self.advertised_rpc_types(CAPABILITIES) {
            let rpc = Some(Rpc {
                r#type: rpc_type.into(),
            });
            capabilities.push(ControllerServiceCapability { rpc });
        }
        Ok(Response::new(ControllerGetCapabilitiesResponse {
            capabilities,
        }))
    }

    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Result<Response<CreateVolumeResponse>> {
        let request = request.into_inner();
        refuse_unsupported_fields(&request)?;
        let topology = request.accessibility_requirements.unwrap_or_default();
        let volume = NewVolume {
            name: fields::require_non_empty(request.name, "name")?,
            size: fields::parse_size(request.capacity_range)?,
            accesses: fields::parse_accesses(request.volume_capabilities)?,
            parameters: request.parameters,
            secrets: request.secrets,
            requisite_topology: into_segment_maps(topology.requisite),
            preferred_topology: into_segment_maps(topology.preferred),
        };

        let result = self.driver.create(volume).await;
        Ok(Response::new(CreateVolumeResponse {
            volume: Some(result.map_err(Failure::into_status)?.0),
        }))
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Result<Response<DeleteVolumeResponse>> {
        let request = request.into_inner();
        let volume = Volume {
            secrets: request.secrets,
            ..fields::volume_with_id(request.volume_id)?
        };

        let result = self.driver.delete(volume).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(DeleteVolumeResponse {}))
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Result<Response<ValidateVolumeCapabilitiesResponse>> {
        let request = request.into_inner();
        let volume = Volume {
            context: request.volume_context,
            secrets: request.secrets,
            ..fields::volume_with_id(request.volume_id)?
        };

        for access in fields::parse_accesses(request.volume_capabilities.clone())? {
            let volume = Volume {
                access,
                ..volume.clone()
            };
            let result = self.driver.validate(volume).await;
            if !result.map_err(Failure::into_status)? {
                return Ok(Response::new(ValidateVolumeCapabilitiesResponse {
                    confirmed: None,
                    message: "the driver does not confirm these volume capabilities".into(),
                }));
            }
        }
        Ok(Response::new(ValidateVolumeCapabilitiesResponse {
            confirmed: Some(Confirmed {
                volume_capabilities: request.volume_capabilities,
            }),
            message: String::new(),
        }))
    }

    async fn controller_publish_volume(
        &self,
        request: Request<ControllerPublishVolumeRequest>,
    ) -> Result<Response<ControllerPublishVolumeResponse>> {
        let request = request.into_inner();
        let node_id = fields::require_non_empty(request.node_id, "node_id")?;
        let volume = Volume {
            context: request.volume_context,
            secrets: request.secrets,
            access: fields::parse_access(request.volume_capability)?,
            ..fields::volume_with_id(request.volume_id)?
        };

        let result = self.driver.attach(volume, node_id, request.readonly).await;
        Ok(Response::new(ControllerPublishVolumeResponse {
            publish_context: result.map_err(Failure::into_status)?,
        }))
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<ControllerUnpublishVolumeRequest>,
    ) -> Result<Response<ControllerUnpublishVolumeResponse>> {
        let request = request.into_inner();
        let node_id = Some(request.node_id).filter(|id| !id.is_empty());
        let volume = Volume {
            secrets: request.secrets,
            ..fields::volume_with_id(request.volume_id)?
        };

        let result = self.driver.detach(volume, node_id).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(ControllerUnpublishVolumeResponse {}))
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Result<Response<ControllerExpandVolumeResponse>> {
        let request = request.into_inner();
        if request.capacity_range.is_none() {
            return Err(fields::missing_field_error("capacity_range"));
        }
        let size = fields::parse_size(request.capacity_range)?;
        let volume = Volume {
            secrets: request.secrets,
            access: fields::parse_access(request.volume_capability).unwrap_or_default(),
            ..fields::volume_with_id(request.volume_id)?
        };

        let result = self.driver.expand(volume, size).await;
        Ok(Response::new(ControllerExpandVolumeResponse {
            capacity_bytes: saturating_i64(result.map_err(Failure::into_status)?),
            node_expansion_required: self.has_capability(Capability::ExpandOnNode),
        }))
    }
}
