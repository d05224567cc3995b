//! The CSI services of a scripted plugin.

use std::fmt::Debug;

use nodeplug_wire::proto::csi::controller_server::Controller;
use nodeplug_wire::proto::csi::identity_server::Identity;
use nodeplug_wire::proto::csi::node_server::Node;
use nodeplug_wire::proto::csi::*;
use tonic::{Request, Response, Result};

use super::script::Script;
use super::services::Service;
use super::storage::Effect;

impl Service {
    /// Records a volume request, applies its effect, and replies. A call that hangs has already had
    /// its effect. A call that fails has none, unless `acts_before_failing` is set.
    async fn handle_volume_call<T>(
        &self,
        method: &'static str,
        request: &impl Debug,
        volume_id: &str,
        effect: Effect<'_>,
        reply: T,
    ) -> Result<Response<T>> {
        self.script.send_modify(|script| {
            script
                .storage
                .requests
                .push((method, format!("{request:?}")));
            if script.storage.acts_before_failing || !script.failing.contains_key(method) {
                script.storage.apply(method, volume_id, &effect);
            }
        });
        self.answer(method, |_| reply).await
    }
}

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Result<Response<GetPluginInfoResponse>> {
        let reply = |script: &Script| GetPluginInfoResponse {
            name: script.info.name.clone(),
            ..Default::default()
        };
        self.answer("GetPluginInfo", reply).await
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Result<Response<GetPluginCapabilitiesResponse>> {
        use plugin_capability::{Service, Type, VolumeExpansion, service, volume_expansion};

        let reply = |script: &Script| {
            let mut capabilities = Vec::new();
            if !script.storage.controller_capabilities.is_empty() {
                let r#type = service::Type::ControllerService.into();
                let r#type = Some(Type::Service(Service { r#type }));
                capabilities.push(PluginCapability { r#type });
            }
            if script.storage.expands_only_offline {
                let r#type = volume_expansion::Type::Offline.into();
                let r#type = Some(Type::VolumeExpansion(VolumeExpansion { r#type }));
                capabilities.push(PluginCapability { r#type });
            }
            GetPluginCapabilitiesResponse { capabilities }
        };
        self.answer("GetPluginCapabilities", reply).await
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>> {
        self.answer("Probe", |_| Default::default()).await
    }
}

#[tonic::async_trait]
impl Controller for Service {
    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Result<Response<ControllerGetCapabilitiesResponse>> {
        let reply = |script: &Script| {
            let mut capabilities = Vec::new();
            for &rpc_type in &script.storage.controller_capabilities {
                let rpc = Some(controller_service_capability::Rpc {
                    r#type: rpc_type.into(),
                });
                capabilities.push(ControllerServiceCapability { rpc });
            }
            ControllerGetCapabilitiesResponse { capabilities }
        };
        self.answer("ControllerGetCapabilities", reply).await
    }

    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Result<Response<CreateVolumeResponse>> {
        let request = request.into_inner();
        let reply = CreateVolumeResponse {
            volume: Some(Volume {
                accessible_topology: Vec::new(),
                content_source: (request.volume_content_source.clone())
                    .filter(|_| !self.script.borrow().storage.ignores_content_source),
                capacity_bytes: self
                    .script
                    .borrow()
                    .storage
                    .granted_capacity(request.capacity_range),
                volume_id: request.name.clone(),
                volume_context: request.parameters.clone(),
            }),
        };
        self.handle_volume_call(
            "CreateVolume",
            &request,
            &request.name,
            Effect::Create,
            reply,
        )
        .await
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Result<Response<DeleteVolumeResponse>> {
        let request = request.into_inner();

        self.handle_volume_call(
            "DeleteVolume",
            &request,
            &request.volume_id,
            Effect::Delete,
            DeleteVolumeResponse {},
        )
        .await
    }

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Result<Response<CreateSnapshotResponse>> {
        let request = request.into_inner();
        let snapshot = Some(Snapshot {
            snapshot_id: request.name.clone(),
            source_volume_id: request.source_volume_id.clone(),
            ready_to_use: !self.script.borrow().storage.snapshots_are_pending,
            ..Snapshot::default()
        });
        self.handle_volume_call(
            "CreateSnapshot",
            &request,
            &request.source_volume_id,
            Effect::Snapshot(&request.name),
            CreateSnapshotResponse { snapshot },
        )
        .await
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Result<Response<DeleteSnapshotResponse>> {
        let request = request.into_inner();
        self.handle_volume_call(
            "DeleteSnapshot",
            &request,
            &request.snapshot_id,
            Effect::DeleteSnapshot,
            DeleteSnapshotResponse {},
        )
        .await
    }

    /// Returns one volume per page. The token is the index of the next volume.
    async fn list_volumes(
        &self,
        request: Request<ListVolumesRequest>,
    ) -> Result<Response<ListVolumesResponse>> {
        let index: usize = request.into_inner().starting_token.parse().unwrap_or(0);
        let reply = |script: &Script| {
            let Some(volume_id) = script.storage.volumes.keys().nth(index) else {
                return ListVolumesResponse::default();
            };
            let entry = list_volumes_response::Entry {
                volume: Some(Volume {
                    volume_id: volume_id.clone(),
                    ..Default::default()
                }),
                status: script.storage.volume_status(),
            };
            ListVolumesResponse {
                entries: vec![entry],
                next_token: (index + 1).to_string(),
            }
        };
        self.answer("ListVolumes", reply).await
    }

    async fn controller_get_volume(
        &self,
        _: Request<ControllerGetVolumeRequest>,
    ) -> Result<Response<ControllerGetVolumeResponse>> {
        let reply = |script: &Script| ControllerGetVolumeResponse {
            volume: None,
            status: script.storage.volume_status(),
        };
        self.answer("ControllerGetVolume", reply).await
    }

    async fn controller_publish_volume(
        &self,
        request: Request<ControllerPublishVolumeRequest>,
    ) -> Result<Response<ControllerPublishVolumeResponse>> {
        let request = request.into_inner();
        let reply = ControllerPublishVolumeResponse {
            publish_context: [("device".into(), "/dev/fake".into())].into(),
        };
        self.handle_volume_call(
            "ControllerPublishVolume",
            &request,
            &request.volume_id,
            Effect::Attach,
            reply,
        )
        .await
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<ControllerUnpublishVolumeRequest>,
    ) -> Result<Response<ControllerUnpublishVolumeResponse>> {
        let request = request.into_inner();

        self.handle_volume_call(
            "ControllerUnpublishVolume",
            &request,
            &request.volume_id,
            Effect::Detach,
            ControllerUnpublishVolumeResponse {},
        )
        .await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Result<Response<ControllerExpandVolumeResponse>> {
        let request = request.into_inner();
        let reply = ControllerExpandVolumeResponse {
            capacity_bytes: self
                .script
                .borrow()
                .storage
                .granted_capacity(request.capacity_range),
            node_expansion_required: true,
        };
        self.handle_volume_call(
            "ControllerExpandVolume",
            &request,
            &request.volume_id,
            Effect::None,
            reply,
        )
        .await
    }
}

#[tonic::async_trait]
impl Node for Service {
    async fn node_get_info(
        &self,
        _: Request<NodeGetInfoRequest>,
    ) -> Result<Response<NodeGetInfoResponse>> {
        let reply = |script: &Script| {
            let node = script.node_info.clone();
            let topology = node.accessible_topology;
            NodeGetInfoResponse {
                node_id: node.node_id,
                max_volumes_per_node: node.max_volumes_per_node,
                accessible_topology: topology.map(|topology| Topology {
                    segments: topology.segments,
                }),
            }
        };
        self.answer("NodeGetInfo", reply).await
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Result<Response<NodeGetCapabilitiesResponse>> {
        let reply = |script: &Script| {
            let mut capabilities = Vec::new();
            for &rpc_type in &script.storage.node_capabilities {
                let rpc = Some(node_service_capability::Rpc {
                    r#type: rpc_type.into(),
                });
                capabilities.push(NodeServiceCapability { rpc });
            }
            NodeGetCapabilitiesResponse { capabilities }
        };
        self.answer("NodeGetCapabilities", reply).await
    }

    async fn node_stage_volume(
        &self,
        request: Request<NodeStageVolumeRequest>,
    ) -> Result<Response<NodeStageVolumeResponse>> {
        let request = request.into_inner();

        self.handle_volume_call(
            "NodeStageVolume",
            &request,
            &request.volume_id,
            Effect::Stage,
            NodeStageVolumeResponse {},
        )
        .await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Result<Response<NodeUnstageVolumeResponse>> {
        let request = request.into_inner();

        self.handle_volume_call(
            "NodeUnstageVolume",
            &request,
            &request.volume_id,
            Effect::Unstage,
            NodeUnstageVolumeResponse {},
        )
        .await
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Result<Response<NodePublishVolumeResponse>> {
        let timeout = request.metadata().get("grpc-timeout");
        let timeout = timeout.map(|value| value.to_str().unwrap().to_owned());
        self.script
            .send_modify(|script| script.storage.publish_timeout = timeout);
        let request = request.into_inner();

        self.handle_volume_call(
            "NodePublishVolume",
            &request,
            &request.volume_id,
            Effect::Publish(request.target_path.as_ref()),
            NodePublishVolumeResponse {},
        )
        .await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Result<Response<NodeUnpublishVolumeResponse>> {
        let request = request.into_inner();

        self.handle_volume_call(
            "NodeUnpublishVolume",
            &request,
            &request.volume_id,
            Effect::Unpublish(request.target_path.as_ref()),
            NodeUnpublishVolumeResponse {},
        )
        .await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>> {
        let request = request.into_inner();
        let reply = NodeGetVolumeStatsResponse {
            usage: vec![VolumeUsage {
                total: 100,
                used: 30,
                available: 70,
                unit: volume_usage::Unit::Bytes.into(),
            }],
            volume_condition: self.script.borrow().storage.problem.clone().map(|message| {
                VolumeCondition {
                    abnormal: true,
                    message,
                }
            }),
        };
        self.handle_volume_call(
            "NodeGetVolumeStats",
            &request,
            &request.volume_id,
            Effect::None,
            reply,
        )
        .await
    }

    async fn node_expand_volume(
        &self,
        request: Request<NodeExpandVolumeRequest>,
    ) -> Result<Response<NodeExpandVolumeResponse>> {
        let request = request.into_inner();
        let reply = NodeExpandVolumeResponse {
            capacity_bytes: self
                .script
                .borrow()
                .storage
                .granted_capacity(request.capacity_range),
        };
        self.handle_volume_call(
            "NodeExpandVolume",
            &request,
            &request.volume_id,
            Effect::None,
            reply,
        )
        .await
    }
}
