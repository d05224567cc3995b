//! The mock's Controller service. A directory is on its node from the start, so it attaches nothing.

use std::io::{self, ErrorKind};

use nodeplug_sdk::proto::csi_volumes::controller_server::Controller;
use nodeplug_sdk::proto::csi_volumes::controller_service_capability::{Rpc, rpc};
use nodeplug_sdk::proto::csi_volumes::validate_volume_capabilities_response::Confirmed;
use nodeplug_sdk::proto::csi_volumes::volume_capability::AccessType;
use nodeplug_sdk::proto::csi_volumes::*;
use tonic::{Request, Response, Result, Status};

use super::failure::{on_disk, required};
use super::node::DEVICE_ATTRIBUTE;
use super::store::Store;

pub(super) struct ControllerService {
    pub(super) store: Store,
}

#[tonic::async_trait]
impl Controller for ControllerService {
    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Result<Response<ControllerGetCapabilitiesResponse>> {
        let calls = [rpc::Type::CreateDeleteVolume, rpc::Type::ExpandVolume];
        let capabilities = calls.map(|call| ControllerServiceCapability {
            rpc: Some(Rpc {
                r#type: call.into(),
            }),
        });
        Ok(Response::new(ControllerGetCapabilitiesResponse {
            capabilities: capabilities.into(),
        }))
    }

    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Result<Response<CreateVolumeResponse>> {
        let request = request.into_inner();
        let volume = self.store.volume(&request.name)?;
        let capability = required(request.volume_capabilities.first(), "volume_capabilities")?;
        let is_block = matches!(capability.access_type, Some(AccessType::Block(_)));
        if is_block && !request.parameters.contains_key(DEVICE_ATTRIBUTE) {
            return Err(Status::invalid_argument(format!(
                "the sample driver makes no devices; name one in the parameter {DEVICE_ATTRIBUTE:?}"
            )));
        }

        let size = request.capacity_range.unwrap_or_default().required_bytes;
        on_disk("create", move || {
            if volume.size().is_some_and(|before| before != size) {
                let reason = "one of this name has another size";
                return Err(io::Error::new(ErrorKind::AlreadyExists, reason));
            }
            volume.create()?;
            volume.set_size(size)?;

            let volume = Some(Volume {
                capacity_bytes: size,
                volume_id: request.name,
                volume_context: request.parameters,
            });
            Ok(CreateVolumeResponse { volume })
        })
        .await
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Result<Response<DeleteVolumeResponse>> {
        let volume = self.store.volume(&request.into_inner().volume_id)?;
        on_disk("delete", move || {
            volume.delete()?;
            Ok(DeleteVolumeResponse {})
        })
        .await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Result<Response<ControllerExpandVolumeResponse>> {
        let request = request.into_inner();
        let volume = self.store.volume(&request.volume_id)?;
        let wanted = required(request.capacity_range, "capacity_range")?.required_bytes;
        on_disk("expand", move || {
            volume.require()?;
            let size = wanted.max(volume.size().unwrap_or(0));
            volume.set_size(size)?;
            Ok(ControllerExpandVolumeResponse {
                capacity_bytes: size,
                node_expansion_required: false,
            })
        })
        .await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Result<Response<ValidateVolumeCapabilitiesResponse>> {
        let request = request.into_inner();
        let volume = self.store.volume(&request.volume_id)?;
        required(request.volume_capabilities.first(), "volume_capabilities")?;
        on_disk("find", move || {
            volume.require()?;
            let volume_capabilities = request.volume_capabilities;
            Ok(ValidateVolumeCapabilitiesResponse {
                confirmed: Some(Confirmed {
                    volume_capabilities,
                }),
                message: String::new(),
            })
        })
        .await
    }

    async fn controller_publish_volume(
        &self,
        _: Request<ControllerPublishVolumeRequest>,
    ) -> Result<Response<ControllerPublishVolumeResponse>> {
        Err(attaches_nothing())
    }

    async fn controller_unpublish_volume(
        &self,
        _: Request<ControllerUnpublishVolumeRequest>,
    ) -> Result<Response<ControllerUnpublishVolumeResponse>> {
        Err(attaches_nothing())
    }
}

fn attaches_nothing() -> Status {
    Status::unimplemented("the capabilities do not offer this call")
}
