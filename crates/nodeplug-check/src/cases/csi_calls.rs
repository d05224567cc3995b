//! The `node-calls` case, which checks that a CSI driver implements the calls needed to mount a
//! volume. The requests have no volume ID, so they change nothing.

use std::time::Duration;

use nodeplug_util::text::with_causes;
use nodeplug_wire::client::{self, Client, Detail, VolumeCall};
use nodeplug_wire::proto::csi::node_service_capability::rpc::Type;
use nodeplug_wire::proto::csi::volume_capability::access_mode::Mode;
use nodeplug_wire::proto::csi::volume_capability::{AccessMode, AccessType};
use nodeplug_wire::proto::csi::{
    NodeGetCapabilitiesRequest, NodePublishVolumeRequest, NodeStageVolumeRequest,
    NodeUnpublishVolumeRequest, NodeUnstageVolumeRequest, VolumeCapability,
};

use crate::kubelet::Plugin;
use crate::observation::{CaseDefinition, Observation};

pub(super) const NODE_CALLS: CaseDefinition = CaseDefinition {
    name: "node-calls",
    why: "The kubelet makes these calls for every volume.",
};

pub(super) async fn check_node_calls(plugin: &Plugin, timeout: Duration) -> Observation {
    match try_calls(plugin, timeout).await {
        Ok(()) => Observation::pass("implements the calls needed to mount a volume"),
        Err(observation) => observation,
    }
}

async fn try_calls(plugin: &Plugin, timeout: Duration) -> Result<(), Observation> {
    let to_failure = |error: client::Error| Observation::fail(with_causes(&error));
    let client = plugin.connect(timeout).await.map_err(to_failure)?;
    let reply = client.call_csi(NodeGetCapabilitiesRequest {}).await;
    let capabilities = reply.map_err(to_failure)?.capabilities;

    // Send a valid volume capability, because many drivers read it before they validate the volume
    // ID.
    let capability = VolumeCapability {
        access_mode: Some(AccessMode {
            mode: Mode::SingleNodeWriter.into(),
        }),
        access_type: Some(AccessType::Mount(Default::default())),
    };
    let publish = NodePublishVolumeRequest {
        volume_capability: Some(capability.clone()),
        ..Default::default()
    };
    check_implemented(&client, publish).await?;
    check_implemented(&client, NodeUnpublishVolumeRequest::default()).await?;

    let mut calls = capabilities.iter().filter_map(|capability| capability.rpc);
    if calls.any(|call| call.r#type() == Type::StageUnstageVolume) {
        let stage = NodeStageVolumeRequest {
            volume_capability: Some(capability),
            ..Default::default()
        };
        check_implemented(&client, stage).await?;
        check_implemented(&client, NodeUnstageVolumeRequest::default()).await?;
    }
    Ok(())
}

/// Checks that the driver implements the request's method. Any response except `UNIMPLEMENTED`
/// passes.
async fn check_implemented(client: &Client, request: impl VolumeCall) -> Result<(), Observation> {
    let Err(error) = client.call_csi(request).await else {
        return Ok(());
    };
    match error.detail() {
        Detail::Refused => Ok(()),
        Detail::Unimplemented => Err(Observation::fail(error)),
        // This is only a warning, because a real kubelet never sends a request without a volume ID.
        _ => Err(Observation::warn(format!(
            "for a request with no volume ID: {error}"
        ))),
    }
}
