//! The CSI volume calls. They differ only in their message types, so one generic method sends them
//! all.

use prost::Message;
use tonic::Request;

use super::entry_limit::EntryLimit;
use super::{Client, Error, Method, limits};
use crate::proto::csi::*;

/// Field 1 of a reply contains the volume, the list of volumes or the publish context, depending on
/// the call.
const ENTRY_LIMITS: [EntryLimit; 1] = [EntryLimit {
    field_path: &[1, 1],
    max: limits::MAX_VOLUME_ENTRIES,
    noun: "entries",
}];

/// A CSI request type, with its gRPC method and its reply type.
pub trait VolumeCall: Message + 'static {
    /// The type of the driver's reply.
    type Reply: Message + Default + 'static;
    /// The method's name, such as `NodeStageVolume`.
    const METHOD: &'static str;
    /// The method's gRPC path, such as `/csi.v1.Node/NodeStageVolume`.
    const PATH: &'static str;
}

macro_rules! impl_volume_call {
    ($($service:literal $method:literal: $request:ty => $reply:ty;)*) => {$(
        impl VolumeCall for $request {
            type Reply = $reply;
            const METHOD: &'static str = $method;
            const PATH: &'static str = concat!("/csi.v1.", $service, "/", $method);
        }
    )*};
}

impl_volume_call! {
    "Identity" "GetPluginCapabilities":
        GetPluginCapabilitiesRequest => GetPluginCapabilitiesResponse;

    "Controller" "ControllerGetCapabilities":
        ControllerGetCapabilitiesRequest => ControllerGetCapabilitiesResponse;
    "Controller" "CreateVolume": CreateVolumeRequest => CreateVolumeResponse;
    "Controller" "DeleteVolume": DeleteVolumeRequest => DeleteVolumeResponse;
    "Controller" "CreateSnapshot": CreateSnapshotRequest => CreateSnapshotResponse;
    "Controller" "DeleteSnapshot": DeleteSnapshotRequest => DeleteSnapshotResponse;
    "Controller" "ListSnapshots": ListSnapshotsRequest => ListSnapshotsResponse;
    "Controller" "ListVolumes": ListVolumesRequest => ListVolumesResponse;
    "Controller" "ControllerGetVolume": ControllerGetVolumeRequest => ControllerGetVolumeResponse;
    "Controller" "ControllerPublishVolume":
        ControllerPublishVolumeRequest => ControllerPublishVolumeResponse;
    "Controller" "ControllerUnpublishVolume":
        ControllerUnpublishVolumeRequest => ControllerUnpublishVolumeResponse;
    "Controller" "ControllerExpandVolume":
        ControllerExpandVolumeRequest => ControllerExpandVolumeResponse;

    "Node" "NodeGetCapabilities": NodeGetCapabilitiesRequest => NodeGetCapabilitiesResponse;
    "Node" "NodeStageVolume": NodeStageVolumeRequest => NodeStageVolumeResponse;
    "Node" "NodeUnstageVolume": NodeUnstageVolumeRequest => NodeUnstageVolumeResponse;
    "Node" "NodePublishVolume": NodePublishVolumeRequest => NodePublishVolumeResponse;
    "Node" "NodeUnpublishVolume": NodeUnpublishVolumeRequest => NodeUnpublishVolumeResponse;
    "Node" "NodeExpandVolume": NodeExpandVolumeRequest => NodeExpandVolumeResponse;
    "Node" "NodeGetVolumeStats": NodeGetVolumeStatsRequest => NodeGetVolumeStatsResponse;
}

impl Client {
    /// Sends a CSI request for a volume or for the driver's capabilities.
    pub async fn call_csi<R: VolumeCall>(&self, request: R) -> Result<R::Reply, Error> {
        let method = Method::new(R::PATH, limits::CSI_DEADLINE)
            .with_lists(limits::KUBELET_MAX_MESSAGE_BYTES, &ENTRY_LIMITS);
        self.call(method, Request::new(request)).await
    }
}
