//! The mock's Node service, which checks each request and hands it to the [`Mounter`].

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use nodeplug_sdk::proto::csi_volumes::node_server::Node;
use nodeplug_sdk::proto::csi_volumes::node_service_capability::{Rpc, rpc};
use nodeplug_sdk::proto::csi_volumes::volume_capability::AccessType;
use nodeplug_sdk::proto::csi_volumes::volume_usage::Unit;
use nodeplug_sdk::proto::csi_volumes::*;
use tonic::{Request, Response, Result, Status};

use super::Driver;
use super::failure::{at, on_disk, required};
use super::mounts::{self, Mounter, Source};
use super::store::Store;

/// The attribute of a block volume that names its device.
pub(super) const DEVICE_ATTRIBUTE: &str = "device";

pub(super) struct NodeService {
    pub(super) driver: Driver,
    pub(super) store: Store,
    pub(super) mounter: Mounter,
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
        let calls = [rpc::Type::StageUnstageVolume, rpc::Type::GetVolumeStats];
        let capabilities = calls.map(|call| NodeServiceCapability {
            rpc: Some(Rpc {
                r#type: call.into(),
            }),
        });
        Ok(Response::new(NodeGetCapabilitiesResponse {
            capabilities: capabilities.into(),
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
        let mounter = self.mounter.clone();
        on_disk("stage", move || {
            mounter.stage(&source, &staging)?;
            Ok(NodeStageVolumeResponse {})
        })
        .await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Result<Response<NodeUnstageVolumeResponse>> {
        let request = request.into_inner();
        let staging = absolute(request.staging_target_path, "staging_target_path")?;
        self.store.volume(&request.volume_id)?;
        on_disk("unstage", move || {
            mounts::unstage(&staging)?;
            Ok(NodeUnstageVolumeResponse {})
        })
        .await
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
        let mounter = self.mounter.clone();
        on_disk("publish", move || {
            mounter.publish(&source, &staging, &target, request.readonly)?;
            Ok(NodePublishVolumeResponse {})
        })
        .await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Result<Response<NodeUnpublishVolumeResponse>> {
        let request = request.into_inner();
        let target = absolute(request.target_path, "target_path")?;
        self.store.volume(&request.volume_id)?;
        on_disk("unpublish", move || {
            mounts::unpublish(&target)?;
            Ok(NodeUnpublishVolumeResponse {})
        })
        .await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>> {
        let request = request.into_inner();
        let volume = self.store.volume(&request.volume_id)?;
        let path = Some(request.volume_path).filter(|path| !path.is_empty());
        let path = PathBuf::from(required(path, "volume_path")?);
        on_disk("measure", move || {
            volume.require()?;
            stats_of(&path)
        })
        .await
    }

    async fn node_expand_volume(
        &self,
        _: Request<NodeExpandVolumeRequest>,
    ) -> Result<Response<NodeExpandVolumeResponse>> {
        Err(Status::unimplemented("a directory grows by itself"))
    }
}

/// A directory has no size, so these are of the file system that it is in.
fn stats_of(path: &Path) -> io::Result<NodeGetVolumeStatsResponse> {
    let stats = rustix::fs::statvfs(path).map_err(|error| at(path, error))?;
    let usage = |unit: Unit, [total, free, available]: [u64; 3]| {
        let signed = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
        VolumeUsage {
            total: signed(total),
            used: signed(total.saturating_sub(free)),
            available: signed(available),
            unit: unit.into(),
        }
    };

    let blocks = [stats.f_blocks, stats.f_bfree, stats.f_bavail];
    let bytes = blocks.map(|count| count.saturating_mul(stats.f_frsize));
    let inodes = [stats.f_files, stats.f_ffree, stats.f_favail];
    Ok(NodeGetVolumeStatsResponse {
        usage: vec![usage(Unit::Bytes, bytes), usage(Unit::Inodes, inodes)],
        volume_condition: None,
    })
}

impl NodeService {
    fn source(
        &self,
        volume_id: &str,
        capability: Option<VolumeCapability>,
        attributes: &BTreeMap<String, String>,
    ) -> Result<Source> {
        let volume = self.store.volume(volume_id)?;
        match capability.and_then(|capability| capability.access_type) {
            Some(AccessType::Mount(_)) => Ok(Source::Directory(volume.dir)),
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
