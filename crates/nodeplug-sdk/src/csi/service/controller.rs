//! CSI's Controller service.

use std::collections::BTreeMap;

use nodeplug_wire::proto::csi::controller_server::Controller;
use nodeplug_wire::proto::csi::controller_service_capability::Rpc;
use nodeplug_wire::proto::csi::controller_service_capability::rpc::Type;
use nodeplug_wire::proto::csi::validate_volume_capabilities_response::Confirmed;
use nodeplug_wire::proto::csi::*;
use tonic::{Request, Response, Result, Status};

use super::pages::select_page;
use super::{Inner, fields};
use crate::csi::driver::{Capability, Driver};
use crate::csi::requests::{CapacityQuery, NewVolume, Source, Volume};
use crate::csi::responses::saturating_i64;
use crate::csi::snapshot::NewSnapshot;
use crate::failure::Failure;

const CAPABILITIES: &[(Capability, Type)] = &[
    (Capability::Create, Type::CreateDeleteVolume),
    (Capability::Attach, Type::PublishUnpublishVolume),
    (Capability::AttachReadOnly, Type::PublishReadonly),
    (Capability::Expand, Type::ExpandVolume),
    (Capability::Snapshot, Type::CreateDeleteSnapshot),
    (Capability::Clone, Type::CloneVolume),
    (Capability::ListVolumes, Type::ListVolumes),
    (Capability::ListSnapshots, Type::ListSnapshots),
    (Capability::Capacity, Type::GetCapacity),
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

impl<D: Driver> Inner<D> {
    /// Converts the source of a new volume, and rejects one that the driver cannot copy. Ignoring
    /// the source would silently create an empty volume.
    fn parse_source(&self, source: VolumeContentSource) -> Result<Source> {
        let (capability, action, source) = match source.r#type {
            Some(volume_content_source::Type::Snapshot(source)) => {
                let id = fields::require_non_empty(source.snapshot_id, "snapshot_id")?;
                (
                    Capability::Snapshot,
                    "restore a snapshot",
                    Source::Snapshot(id),
                )
            }
            Some(volume_content_source::Type::Volume(source)) => {
                let id = fields::require_non_empty(source.volume_id, "volume_id")?;
                (Capability::Clone, "clone a volume", Source::Volume(id))
            }
            None => {
                return Err(fields::missing_field_error(
                    "the type of volume_content_source",
                ));
            }
        };
        if !self.has_capability(capability) {
            return Err(Status::invalid_argument(format!(
                "volume_content_source is set, but this driver cannot {action}; remove dataSource \
                 from the claim to get an empty volume"
            )));
        }
        Ok(source)
    }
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
        // A `Driver` never sees this field, and would silently create a volume without it.
        if !request.mutable_parameters.is_empty() {
            return Err(Status::invalid_argument(
                "mutable_parameters is set, but this driver cannot modify volumes; remove \
                 volumeAttributesClassName from the claim",
            ));
        }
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

        let result = match request.volume_content_source.clone() {
            Some(source) => {
                self.driver
                    .create_from(volume, self.parse_source(source)?)
                    .await
            }
            None => self.driver.create(volume).await,
        };
        let mut created = result.map_err(Failure::into_status)?.0;
        created.content_source = request.volume_content_source;
        Ok(Response::new(CreateVolumeResponse {
            volume: Some(created),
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

    async fn list_volumes(
        &self,
        request: Request<ListVolumesRequest>,
    ) -> Result<Response<ListVolumesResponse>> {
        let request = request.into_inner();
        let volumes = self.driver.list_volumes().await;
        let (page, next_token) = select_page(
            volumes.map_err(Failure::into_status)?,
            |volume| &volume.0.volume_id,
            request.max_entries,
            &request.starting_token,
        )?;
        let entries = page.into_iter().map(|volume| list_volumes_response::Entry {
            volume: Some(volume.0),
            status: None,
        });
        Ok(Response::new(ListVolumesResponse {
            entries: entries.collect(),
            next_token,
        }))
    }

    async fn get_capacity(
        &self,
        request: Request<GetCapacityRequest>,
    ) -> Result<Response<GetCapacityResponse>> {
        let request = request.into_inner();
        let capabilities = request.volume_capabilities.into_iter().map(Some);
        let query = CapacityQuery {
            accesses: capabilities
                .map(fields::parse_access)
                .collect::<Result<_>>()?,
            parameters: request.parameters,
            topology: request.accessible_topology.unwrap_or_default().segments,
        };

        let result = self.driver.capacity(query).await;
        Ok(Response::new(GetCapacityResponse {
            available_capacity: saturating_i64(result.map_err(Failure::into_status)?),
        }))
    }

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Result<Response<CreateSnapshotResponse>> {
        let request = request.into_inner();
        let snapshot = NewSnapshot {
            name: fields::require_non_empty(request.name, "name")?,
            volume_id: fields::require_non_empty(request.source_volume_id, "source_volume_id")?,
            parameters: request.parameters,
            secrets: request.secrets,
        };

        let result = self.driver.create_snapshot(snapshot).await;
        Ok(Response::new(CreateSnapshotResponse {
            snapshot: Some(result.map_err(Failure::into_status)?.0),
        }))
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Result<Response<DeleteSnapshotResponse>> {
        let request = request.into_inner();
        let id = fields::require_non_empty(request.snapshot_id, "snapshot_id")?;

        let result = self.driver.delete_snapshot(id, request.secrets).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(DeleteSnapshotResponse {}))
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Result<Response<ListSnapshotsResponse>> {
        let request = request.into_inner();
        let snapshots = self.driver.list_snapshots(request.secrets).await;
        let mut snapshots = snapshots.map_err(Failure::into_status)?;
        let passes = |filter: &str, value: &str| filter.is_empty() || filter == value;
        snapshots.retain(|snapshot| {
            passes(&request.snapshot_id, &snapshot.0.snapshot_id)
                && passes(&request.source_volume_id, &snapshot.0.source_volume_id)
        });

        let (page, next_token) = select_page(
            snapshots,
            |snapshot| &snapshot.0.snapshot_id,
            request.max_entries,
            &request.starting_token,
        )?;
        let entries = page
            .into_iter()
            .map(|snapshot| list_snapshots_response::Entry {
                snapshot: Some(snapshot.0),
            });
        Ok(Response::new(ListSnapshotsResponse {
            entries: entries.collect(),
            next_token,
        }))
    }
}
