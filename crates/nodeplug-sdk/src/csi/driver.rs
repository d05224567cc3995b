//! What the author of a CSI driver writes.
#![expect(unused_variables, reason = "the names of arguments are documentation")]

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::responses::{Created, NodeInfo, Stats};
use super::requests::{NewVolume, Size, Target, Volume};
use crate::failure::Failure;

/// Something that a [`Driver`] can do beyond publishing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// [`create`](Driver::create), [`delete`](Driver::delete) and [`validate`](Driver::validate).
    Create,
    /// [`attach`](Driver::attach) and [`detach`](Driver::detach).
    Attach,
    /// `attach` can attach read-only.
    AttachReadOnly,
    /// [`stage`](Driver::stage) and [`unstage`](Driver::unstage).
    Stage,
    /// [`stats`](Driver::stats).
    Stats,
    /// [`expand`](Driver::expand), also while the volume is in use.
    Expand,
    /// [`expand_on_node`](Driver::expand_on_node), which follows every `expand`.
    ExpandOnNode,
    /// The driver gives a volume's files to the [group](super::Access::mount_group) itself.
    MountGroup,
    /// The driver tells one writer from several on the same node.
    SingleNodeMultiWriter,
    /// Not every volume can be reached from every node.
    Topology,
}

/// The work of a CSI driver. Three methods are required, and [`capabilities`](Self::capabilities)
/// says which others there are.
///
/// Write each method as an `async fn`. Every call may come again after it has succeeded, and must
/// then succeed again. Calls run at the same time, also for one volume. A future is dropped if its
/// caller gives up, which the kubelet does after 2 minutes.
pub trait Driver: Send + Sync + 'static {
    /// Says which node this is. The kubelet asks once, when the driver registers.
    fn node_info(&self) -> impl Future<Output = Result<NodeInfo, Failure>> + Send;

    /// Makes the volume appear at the target. The target's parent exists; the driver makes the
    /// target itself, as a directory or, for a block volume, as a file.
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

    /// What else the driver does. Callers use only what is listed here.
    fn capabilities(&self) -> &[Capability] {
        &[]
    }

    /// Answers a liveness probe: `false` while the driver starts, and a failure if it is broken.
    fn is_ready(&self) -> impl Future<Output = Result<bool, Failure>> + Send {
        async { Ok(true) }
    }

    /// Mounts the volume once for the whole node, in a directory that exists.
    fn stage(
        &self,
        volume: Volume,
        staging: PathBuf,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("NodeStageVolume")) }
    }

    /// Undoes `stage`, and leaves the directory.
    fn unstage(
        &self,
        volume: Volume,
        staging: PathBuf,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("NodeUnstageVolume")) }
    }

    /// Says how full the volume is that is staged or published at `path`.
    fn stats(
        &self,
        volume: Volume,
        path: PathBuf,
    ) -> impl Future<Output = Result<Stats, Failure>> + Send {
        async { Err(Failure::unimplemented("NodeGetVolumeStats")) }
    }

    /// Grows the file system at `path`, and gives its size in bytes.
    fn expand_on_node(
        &self,
        volume: Volume,
        path: PathBuf,
        size: Size,
    ) -> impl Future<Output = Result<u64, Failure>> + Send {
        async { Err(Failure::unimplemented("NodeExpandVolume")) }
    }

    /// Creates an empty volume, or returns the one that was created under the same name. A request
    /// to restore a snapshot or to clone a volume is refused before it gets here.
    fn create(&self, volume: NewVolume) -> impl Future<Output = Result<Created, Failure>> + Send {
        async { Err(Failure::unimplemented("CreateVolume")) }
    }

    /// Deletes a volume. One that does not exist is a success.
    fn delete(&self, volume: Volume) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("DeleteVolume")) }
    }

    /// Says whether the volume can be used with its [access](Volume::access). One that does not
    /// exist is [not found](Failure::not_found). By default the driver confirms nothing.
    fn validate(&self, volume: Volume) -> impl Future<Output = Result<bool, Failure>> + Send {
        async { Ok(false) }
    }

    /// Connects the volume to a node, and gives what that node gets as its
    /// [publish context](Volume::publish_context).
    fn attach(
        &self,
        volume: Volume,
        node_id: String,
        read_only: bool,
    ) -> impl Future<Output = Result<BTreeMap<String, String>, Failure>> + Send {
        async { Err(Failure::unimplemented("ControllerPublishVolume")) }
    }

    /// Undoes `attach` for one node, or with `None` for every node.
    fn detach(
        &self,
        volume: Volume,
        node_id: Option<String>,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Err(Failure::unimplemented("ControllerUnpublishVolume")) }
    }

    /// Grows the volume, and gives its size in bytes.
    fn expand(
        &self,
        volume: Volume,
        size: Size,
    ) -> impl Future<Output = Result<u64, Failure>> + Send {
        async { Err(Failure::unimplemented("ControllerExpandVolume")) }
    }
}
