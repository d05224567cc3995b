//! The CSI volume calls. They differ only in their message types, so one generic method sends them
//! all.

use prost::Message;

use super::counted::EntryLimit;
use super::{Client, Error, limits};
use crate::proto::csi::*;

/// Field 1 of a reply contains its volume, its list of volumes or its context.
const ENTRY_LIMITS: [EntryLimit; 1] = [EntryLimit {
    nested: &[1, 1],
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

macro_rules! calls {
    ($($service:literal $method:literal: $request:ty => $reply:ty;)*) => {$(
        impl VolumeCall for $request {
            type Reply = $reply;
            const METHOD: &'static str = $method;
            const PATH: &'static str = concat!("/csi.v1.", $service, "/", $method);
        }
    )*};
}

calls! {
    "Identity" "GetPluginCapabilities":
        GetPluginCapabilitiesRequest => GetPluginCapabilitiesResponse;

    "Controller" "ControllerGetCapabilities":
        ControllerGetCapabilitiesRequest => ControllerGetCapabilitiesResponse;
    "Controller" "CreateVolume": CreateVolumeRequest => CreateVolumeResponse;
    "Controller" "DeleteVolume": DeleteVolumeRequest => DeleteVolumeResponse;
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
    pub async fn call_for_volume<R: VolumeCall>(&self, request: R) -> Result<R::Reply, Error> {
        let reply = self.send_counted(R::PATH, request, limits::KUBELET_MAX_MESSAGE, &ENTRY_LIMITS);
        self.call(R::METHOD, limits::CSI_DEADLINE, reply).await
    }
}
