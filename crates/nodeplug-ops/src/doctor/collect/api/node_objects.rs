//! Reads one node's objects from the API server.

use nodeplug_kube::api::paths;
use nodeplug_kube::migration::Controller;
use nodeplug_kube::{ConnectError, ConnectErrorKind};
use tokio::time::Instant;

use super::reader::Reader;
use crate::doctor::collect::access::Access;
use crate::doctor::collect::host::locate::LocalNode;
use crate::doctor::facts::objects::CsiNode;
use crate::doctor::facts::{ReadFailure, ReadResult, objects};
use crate::survey::{self, VolumeUse};

/// The API objects in which the kubelet publishes a node's plugins.
#[derive(Debug)]
pub(crate) struct NodeObjects {
    pub(crate) node: objects::Node,
    pub(crate) csinode: Option<CsiNode>,
}

/// The volumes that a node's pods use, and the settings that decide which are migrated to CSI.
pub(crate) struct NodeVolumes {
    pub(crate) controller: Controller,
    pub(crate) uses: Vec<VolumeUse>,
}

/// Why the [`NodeObjects`] could not be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("the node's name is unknown, because no kubelet was found; pass --node-name")]
    NoNodeName,
    #[error("there is no Node {0}; check the context, or pass --node-name")]
    NoSuchNode(String),
    #[error(
        "the Node {0} is another machine, or has not reported its status since this machine \
         booted; check the context and --node-name"
    )]
    BootIdMismatch(String),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Request(#[from] ReadFailure),
}

impl ReadError {
    fn is_missing_configuration(&self) -> bool {
        matches!(self, Self::Connect(error) if error.kind() == ConnectErrorKind::NotFound)
    }
}

/// Reads the objects of the node that `doctor` runs on, trying each source of credentials in turn.
/// The volumes have a result of their own, because reading them takes more permissions and more
/// time, and the other checks do not need them.
pub(crate) async fn read_local_node(
    node: &LocalNode,
    access: &Access,
    deadline: Instant,
) -> Result<(NodeObjects, ReadResult<NodeVolumes>), ReadError> {
    let mut first_error = None;
    for credentials in access.credentials_to_try(node) {
        let read = async {
            let reader = access.reader(access.connect_with(credentials).await?);
            let reader = reader.with_timeout(deadline.saturating_duration_since(Instant::now()));
            let read =
                read_by_name(&reader, node.name.as_deref().ok_or(ReadError::NoNodeName)?).await?;
            check_is_this_machine(&read.0.node)?;
            Ok::<_, ReadError>(read)
        };
        let error = match read.await {
            Ok(read) => return Ok(read),
            Err(error) => error,
        };
        // Keep the first error, unless it only says that the user has no kubeconfig. The reason why
        // the kubelet's kubeconfig failed is more useful than that.
        if first_error
            .as_ref()
            .is_none_or(ReadError::is_missing_configuration)
        {
            first_error = Some(error);
        }
    }
    Err(first_error.unwrap_or(ReadError::NoNodeName))
}

/// The objects of another machine say nothing about this one, so compare the boot IDs.
fn check_is_this_machine(node: &objects::Node) -> Result<(), ReadError> {
    let local_boot = nodeplug_util::procfs::boot_id();
    let node_boot = node.status.node_info.boot_id.as_str();
    if !local_boot.is_empty() && !node_boot.is_empty() && node_boot != local_boot {
        return Err(ReadError::BootIdMismatch(node.name().into()));
    }
    Ok(())
}

pub(crate) async fn read_by_name(
    reader: &Reader<'_>,
    name: &str,
) -> Result<(NodeObjects, ReadResult<NodeVolumes>), ReadError> {
    let (node, csinode, release, uses) = tokio::join!(
        read_node(reader, name),
        read_csinode(reader, name),
        read_minor_version(reader),
        read_volume_uses(reader, name, None),
    );
    let Some(node) = node? else {
        return Err(ReadError::NoSuchNode(name.into()));
    };
    let volumes = release.map(Controller::for_release).and_then(|controller| {
        Ok(NodeVolumes {
            controller,
            uses: uses?,
        })
    });
    Ok((
        NodeObjects {
            node,
            csinode: csinode?,
        },
        volumes,
    ))
}

pub(crate) async fn read_node(
    reader: &Reader<'_>,
    name: &str,
) -> ReadResult<Option<objects::Node>> {
    reader
        .get("the Node", &paths::object(paths::NODES, name))
        .await
}

pub(crate) async fn read_csinode(reader: &Reader<'_>, name: &str) -> ReadResult<Option<CsiNode>> {
    let path = paths::object(paths::CSINODES, name);
    reader.get("the CSINode", &path).await
}

/// Returns the API server's minor version: 34 for 1.34.
pub(crate) async fn read_minor_version(reader: &Reader<'_>) -> ReadResult<u32> {
    let client = reader.client();
    let release = client.server_minor_version();
    reader.run_request("the server's version", release).await
}

/// `pods` are the node's pods, if they have already been listed.
pub(crate) async fn read_volume_uses(
    reader: &Reader<'_>,
    node: &str,
    pods: Option<&[objects::Pod]>,
) -> ReadResult<Vec<VolumeUse>> {
    /// Each PersistentVolumeClaim takes two consecutive requests: one for the claim, and one for
    /// its PersistentVolume. With the client's default limit on requests in flight, reading the
    /// claims of a full node over a slow link would use up the deadline, and would delay all other
    /// reads.
    const MAX_IN_FLIGHT: u16 = 128;

    let client = reader.client().max_in_flight(MAX_IN_FLIGHT);
    let uses = async {
        match pods {
            Some(pods) => survey::read_volume_uses_of(&client, pods).await,
            None => survey::list_volume_uses_on_node(&client, node, reader.progress).await,
        }
    };
    reader
        .run_request("the volumes of the node's pods", uses)
        .await
}
