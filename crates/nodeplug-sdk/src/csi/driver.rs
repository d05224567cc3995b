//! The trait that a CSI driver implements.
#![expect(unused_variables, reason = "the names of arguments are documentation")]

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::requests::{CapacityQuery, NewVolume, Size, Source, Target, Volume};
use super::responses::{Created, NodeInfo, Stats};
use super::snapshot::{NewSnapshot, Snapshot};
use crate::failure::Failure;

/// An optional feature of a [`Driver`], in addition to publishing volumes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// The driver implements [`create`](Driver::create), [`delete`](Driver::delete) and
    /// [`validate`](Driver::validate).
    Create,
    /// The driver implements [`attach`](Driver::attach) and [`detach`](Driver::detach).
    Attach,
    /// `attach` can attach read-only.
    AttachReadOnly,
    /// The driver implements [`stage`](Driver::stage) and [`unstage`](Driver::unstage).
    Stage,
    /// The driver implements [`stats`](Driver::stats).
    Stats,
    /// The driver implements [`expand`](Driver::expand), including for volumes that are in use.
    Expand,
    /// The driver implements [`expand_on_node`](Driver::expand_on_node), which is called after
    /// every `expand`.
    ExpandOnNode,
    /// The driver, and not the kubelet, applies the pod's [`fsGroup`](super::Access::mount_group)
    /// to the volume.
    MountGroup,
    /// The driver distinguishes a single writer from multiple writers on the same node.
    SingleNodeMultiWriter,
    /// Some volumes are accessible only from some nodes.
    Topology,
    /// The driver implements [`create_snapshot`](Driver::create_snapshot) and
    /// [`delete_snapshot`](Driver::delete_snapshot), and restores snapshots in
    /// [`create_from`](Driver::create_from).
    Snapshot,
    /// The driver clones volumes in [`create_from`](Driver::create_from).
    Clone,
    /// The driver implements [`list_volumes`](Driver::list_volumes).
    ListVolumes,
    /// The driver implements [`list_snapshots`](Driver::list_snapshots).
    ListSnapshots,
    /// The driver implements [`capacity`](Driver::capacity).
    Capacity,
}

/// A CSI driver. Three methods are required, and [`capabilities`](Self::capabilities) declares
/// which of the optional methods are implemented.
///
/// Write each method as an `async fn`. Every method must be idempotent: a call may be repeated
/// after it has succeeded, and must then succeed again. Calls run concurrently, even for the same
/// volume. A future is dropped if the caller cancels the call, which the kubelet does after 2
/// minutes.
pub trait Driver: Send + Sync + 'static {
    /// Describes this node. The kubelet calls this once, when the driver registers.
    fn node_info(&self) -> impl Future<Output = Result<NodeInfo, Failure>> + Send;

    /// Makes the volume available at the target path. The parent directory exists. The driver
    /// creates the target itself, as a directory or, for a block volume, as a file.
    fn publish(
        &self,
        volume: Volume,
        target: Target,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Undoes `publish`, and removes the target. This must work after the driver has restarted.
    fn unpublish(
        &self,
        volume: Volume,
        target: PathBuf,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Returns the driver's optional features. Callers use only the features listed here.
    fn capabilities(&self) -> &[Capability] {
        &[]
    }

    /// Answers a liveness probe. Return `false` while the driver is starting, and an error if it is
    /// broken.
    fn is_ready(&self) -> impl Future<Output = Result<bool, Failure>> + Send {
        async { Ok(true) }
    }

    /// Mounts the volume once for the whole node, at the existing directory `staging`.
    fn stage(
        &self,
        volume: Volume,
        staging: PathBuf,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("NodeStageVolume")) }
    }

    /// Undoes `stage`. Do not remove the staging directory.
    fn unstage(
        &self,
        volume: Volume,
        staging: PathBuf,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("NodeUnstageVolume")) }
    }

    /// Returns the usage of the volume that is staged or published at `path`.
    fn stats(
        &self,
        volume: Volume,
        path: PathBuf,
    ) -> impl Future<Output = Result<Stats, Failure>> + Send {
        async { Err(Failure::unimplemented("NodeGetVolumeStats")) }
    }

    /// Expands the file system at `path`, and returns its new size in bytes.
    fn expand_on_node(
        &self,
        volume: Volume,
        path: PathBuf,
        size: Size,
    ) -> impl Future<Output = Result<u64, Failure>> + Send {
        async { Err(Failure::unimplemented("NodeExpandVolume")) }
    }

    /// Creates an empty volume, or returns the existing volume with the same name. A request to
    /// restore a snapshot or to clone a volume goes to [`create_from`](Self::create_from) instead.
    fn create(&self, volume: NewVolume) -> impl Future<Output = Result<Created, Failure>> + Send {
        async { Err(Failure::unimplemented("CreateVolume")) }
    }

    /// Creates a volume with a copy of the data in `source`, or returns the existing volume with the
    /// same name. Return [`Failure::already_exists`] if that volume is not a copy of `source`, and
    /// [`Failure::not_found`] if the source does not exist. The SDK calls this only
    /// for a kind of source that the driver has the [capability](Capability::Snapshot) for.
    fn create_from(
        &self,
        volume: NewVolume,
        source: Source,
    ) -> impl Future<Output = Result<Created, Failure>> + Send {
        async { Err(Failure::unimplemented("CreateVolume with a source")) }
    }

    /// Deletes a volume. Return success if the volume does not exist.
    fn delete(&self, volume: Volume) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("DeleteVolume")) }
    }

    /// Returns whether the volume supports the requested [access](Volume::access). Return
    /// [`Failure::not_found`] if the volume does not exist. The default implementation returns
    /// `false`.
    fn validate(&self, volume: Volume) -> impl Future<Output = Result<bool, Failure>> + Send {
        async { Ok(false) }
    }

    /// Attaches the volume to a node. Returns the [publish context](Volume::publish_context), which
    /// `stage` and `publish` later receive on that node.
    fn attach(
        &self,
        volume: Volume,
        node_id: String,
        read_only: bool,
    ) -> impl Future<Output = Result<BTreeMap<String, String>, Failure>> + Send {
        async { Err(Failure::unimplemented("ControllerPublishVolume")) }
    }

    /// Detaches the volume from one node, or from every node if `node_id` is `None`.
    fn detach(
        &self,
        volume: Volume,
        node_id: Option<String>,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("ControllerUnpublishVolume")) }
    }

    /// Expands the volume, and returns its new size in bytes.
    fn expand(
        &self,
        volume: Volume,
        size: Size,
    ) -> impl Future<Output = Result<u64, Failure>> + Send {
        async { Err(Failure::unimplemented("ControllerExpandVolume")) }
    }

    /// Returns every volume, in any order. The SDK splits the list into pages.
    fn list_volumes(&self) -> impl Future<Output = Result<Vec<Created>, Failure>> + Send {
        async { Err(Failure::unimplemented("ListVolumes")) }
    }

    /// Returns how many bytes are available for new volumes that match the query.
    fn capacity(&self, query: CapacityQuery) -> impl Future<Output = Result<u64, Failure>> + Send {
        async { Err(Failure::unimplemented("GetCapacity")) }
    }

    /// Takes a snapshot, or returns the existing snapshot with the same name. Return
    /// [`Failure::already_exists`] if that snapshot is of another volume. The caller repeats the
    /// call until the snapshot is [ready](Snapshot::ready).
    fn create_snapshot(
        &self,
        snapshot: NewSnapshot,
    ) -> impl Future<Output = Result<Snapshot, Failure>> + Send {
        async { Err(Failure::unimplemented("CreateSnapshot")) }
    }

    /// Deletes a snapshot. Return success if the snapshot does not exist. The ID is untrusted input.
    fn delete_snapshot(
        &self,
        id: String,
        secrets: BTreeMap<String, String>,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("DeleteSnapshot")) }
    }

    /// Returns every snapshot, in any order. The SDK applies the caller's filters, and splits the
    /// list into pages.
    fn list_snapshots(
        &self,
        secrets: BTreeMap<String, String>,
    ) -> impl Future<Output = Result<Vec<Snapshot>, Failure>> + Send {
        async { Err(Failure::unimplemented("ListSnapshots")) }
    }
}
