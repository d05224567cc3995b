//! The capabilities that a driver reports.

use nodeplug_wire::proto::csi::controller_service_capability::rpc::Type as ControllerCall;
use nodeplug_wire::proto::csi::node_service_capability::rpc::Type as NodeCall;
use nodeplug_wire::proto::csi::plugin_capability::{Type, service, volume_expansion};
use nodeplug_wire::proto::csi::{
    ControllerGetCapabilitiesResponse, GetPluginCapabilitiesResponse, NodeGetCapabilitiesResponse,
};

/// The optional calls that a driver implements. See [`Client`](super::Client) for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    pub(crate) controller: ControllerCapabilities,
    pub(crate) node: NodeCapabilities,
}

/// The capabilities of a driver's controller service. The default value describes a driver without
/// a controller service.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ControllerCapabilities {
    pub(crate) creates: bool,
    pub(crate) attaches: bool,
    pub(crate) expands: bool,
    pub(crate) takes_snapshots: bool,
    pub(crate) clones: bool,
    pub(crate) lists_volumes: bool,
    pub(crate) lists_snapshots: bool,
    /// Whether a volume must not be in use on any node while the controller expands it.
    pub(crate) expands_only_offline: bool,
    /// Whether `ControllerGetVolume` reports the nodes that a volume is attached to.
    pub(super) get_volume_reports_nodes: bool,
    /// Whether `ListVolumes` reports the nodes that each volume is attached to.
    pub(super) list_volumes_reports_nodes: bool,
    pub(super) can_attach_read_only: bool,
    pub(super) has_single_node_multi_writer: bool,
    pub(super) has_topology: bool,
}

/// The optional calls that a driver's node service implements.
///
/// ```no_run
/// # async fn example(driver: nodeplug::csi::Client) -> Result<(), nodeplug::csi::Error> {
/// if driver.node_capabilities().await?.stages() {
///     println!("call stage before publish");
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct NodeCapabilities {
    pub(crate) stages: bool,
    pub(crate) expands: bool,
    pub(crate) has_stats: bool,
    pub(crate) sets_mount_group: bool,
    pub(super) has_single_node_multi_writer: bool,
}

impl Capabilities {
    /// Returns whether the driver creates and deletes volumes.
    pub fn creates(&self) -> bool {
        self.controller.creates
    }

    /// Returns whether a volume has to be attached before it is staged or published.
    pub fn attaches(&self) -> bool {
        self.controller.attaches
    }

    /// Returns whether a volume has to be staged before it is published.
    pub fn stages(&self) -> bool {
        self.node.stages
    }

    /// Returns whether the driver implements `ControllerExpandVolume`.
    pub fn expands(&self) -> bool {
        self.controller.expands
    }

    /// Returns whether the driver implements `NodeExpandVolume`.
    pub fn expands_on_node(&self) -> bool {
        self.node.expands
    }

    /// Returns whether the driver reports volume usage through `NodeGetVolumeStats`.
    pub fn has_stats(&self) -> bool {
        self.node.has_stats
    }

    /// Returns whether the driver applies the mount group from [`Access`](super::Access) to a
    /// volume's files.
    pub fn sets_mount_group(&self) -> bool {
        self.node.sets_mount_group
    }
}

pub(super) fn has_service(plugin: &GetPluginCapabilitiesResponse, wanted: service::Type) -> bool {
    let mut types = plugin
        .capabilities
        .iter()
        .filter_map(|capability| capability.r#type);
    types.any(|kind| matches!(kind, Type::Service(service) if service.r#type() == wanted))
}

impl ControllerCapabilities {
    pub(super) fn from_replies(
        plugin: &GetPluginCapabilitiesResponse,
        reply: &ControllerGetCapabilitiesResponse,
    ) -> Self {
        let has = |wanted| {
            let mut calls = reply
                .capabilities
                .iter()
                .filter_map(|capability| capability.rpc);
            calls.any(|call| call.r#type() == wanted)
        };
        let supports_expansion = |wanted| {
            let mut types = plugin
                .capabilities
                .iter()
                .filter_map(|capability| capability.r#type);
            types.any(|kind| matches!(kind, Type::VolumeExpansion(expansion) if expansion.r#type() == wanted))
        };
        let reports_nodes = has(ControllerCall::ListVolumesPublishedNodes);
        Self {
            expands_only_offline: supports_expansion(volume_expansion::Type::Offline)
                && !supports_expansion(volume_expansion::Type::Online),
            get_volume_reports_nodes: reports_nodes && has(ControllerCall::GetVolume),
            list_volumes_reports_nodes: reports_nodes && has(ControllerCall::ListVolumes),
            creates: has(ControllerCall::CreateDeleteVolume),
            attaches: has(ControllerCall::PublishUnpublishVolume),
            expands: has(ControllerCall::ExpandVolume),
            takes_snapshots: has(ControllerCall::CreateDeleteSnapshot),
            clones: has(ControllerCall::CloneVolume),
            lists_volumes: has(ControllerCall::ListVolumes),
            lists_snapshots: has(ControllerCall::ListSnapshots),
            can_attach_read_only: has(ControllerCall::PublishReadonly),
            has_single_node_multi_writer: has(ControllerCall::SingleNodeMultiWriter),
            has_topology: has_service(plugin, service::Type::VolumeAccessibilityConstraints),
        }
    }
}

impl NodeCapabilities {
    /// Returns whether a volume has to be staged before it is published.
    pub fn stages(&self) -> bool {
        self.stages
    }

    /// Returns whether the driver implements `NodeExpandVolume`.
    pub fn expands(&self) -> bool {
        self.expands
    }

    /// Returns whether the driver reports volume usage through `NodeGetVolumeStats`.
    pub fn has_stats(&self) -> bool {
        self.has_stats
    }

    /// Returns whether the driver applies a mount group to a volume's files.
    pub fn sets_mount_group(&self) -> bool {
        self.sets_mount_group
    }

    pub(super) fn from_reply(reply: &NodeGetCapabilitiesResponse) -> Self {
        let has = |wanted| {
            let mut calls = reply
                .capabilities
                .iter()
                .filter_map(|capability| capability.rpc);
            calls.any(|call| call.r#type() == wanted)
        };
        Self {
            stages: has(NodeCall::StageUnstageVolume),
            expands: has(NodeCall::ExpandVolume),
            has_stats: has(NodeCall::GetVolumeStats),
            sets_mount_group: has(NodeCall::VolumeMountGroup),
            has_single_node_multi_writer: has(NodeCall::SingleNodeMultiWriter),
        }
    }
}
