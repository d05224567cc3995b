//! The calls to a CSI driver that concern volumes. They differ only in their messages.

use prost::Message;

use super::counted::EntryLimit;
use super::{Client, Error, limits};
use crate::proto::csi_volumes::*;

/// The first field of a reply holds its volume, its list of volumes or its context.
const ENTRY_LIMITS: [EntryLimit; 1] = [EntryLimit {
    nested: &[1, 1],
    max: limits::MAX_VOLUME_ENTRIES,
    noun: "entries",
}];

/// A request, which determines its method and its reply.
pub trait VolumeCall: Message + 'static {
    /// What the driver answers.
    type Reply: Message + Default + 'static;
    /// The method's name, such as `NodeStageVolume`.
    const METHOD: &'static str;
    /// The method's path in gRPC.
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
    /// Sends any of the requests in [`csi_volumes`](crate::proto::csi_volumes).
    pub async fn call_for_volume<R: VolumeCall>(&self, request: R) -> Result<R::Reply, Error> {
        let reply = self.send_counted(R::PATH, request, limits::KUBELET_MAX_MESSAGE, &ENTRY_LIMITS);
        self.call(R::METHOD, limits::CSI_DEADLINE, reply).await
    }
}
