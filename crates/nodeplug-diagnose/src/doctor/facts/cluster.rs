//! Reaches the API server, and reads what it says of one node.

use std::fmt;
use std::path::PathBuf;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver};
use kube::Client;
use nodeplug_kube::cluster;
use nodeplug_kube::migration::Controller;
use nodeplug_kube::survey::{self, VolumeUse};

use super::node::Node;

/// Which cluster to read, and whom to tell of the progress.
pub(crate) struct Access {
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) context: Option<String>,
    pub(crate) progress: Box<dyn Fn(usize) + Send + Sync>,
}

impl Access {
    pub(crate) async fn connect(&self) -> Result<Client, cluster::Error> {
        cluster::connect(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }

    fn names_a_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }
}

impl Default for Access {
    fn default() -> Self {
        Self {
            kubeconfig: None,
            context: None,
            progress: Box::new(|_| {}),
        }
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access")
            .field("kubeconfig", &self.kubeconfig)
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}

/// What the cluster says of one node.
pub(crate) struct NodeObjects {
    pub(crate) node: core::Node,
    pub(crate) csinode: Option<CSINode>,
    /// Reading these takes more rights, and the other checks can do without them.
    pub(crate) volumes: Result<NodeVolumes, cluster::Error>,
}

/// The volumes that a node's pods use, and the settings that decide which are migrated.
pub(crate) struct NodeVolumes {
    pub(crate) controller: Controller,
    pub(crate) uses: Vec<VolumeUse>,
}

/// Why there are no [`NodeObjects`].
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("found no kubeconfig; the kubelet's will do: --kubeconfig {}", of_kubelet.display())]
    NoKubeconfig { of_kubelet: PathBuf },
    #[error("no kubelet was found to ask for the node's name; pass --node-name")]
    NoNodeName,
    #[error("there is no Node {0}; check the context, or pass --node-name")]
    NoSuchNode(String),
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
}

impl NodeObjects {
    pub(crate) async fn read(node: &Node, access: &Access) -> Result<Self, ReadError> {
        let client = match access.connect().await {
            Ok(client) => client,
            Err(error) => return Err(explain_no_client(error, node, access).await),
        };
        let name = node.name.as_deref().ok_or(ReadError::NoNodeName)?;

        let (node, csinode, volumes) = tokio::try_join!(
            cluster::get::<core::Node>(&client, name),
            cluster::get::<CSINode>(&client, name),
            // A failure of this one must not end the other two.
            async { Ok(NodeVolumes::read(&client, name, access).await) },
        )?;

        let Some(node) = node else {
            return Err(ReadError::NoSuchNode(name.into()));
        };
        Ok(Self {
            node,
            csinode,
            volumes,
        })
    }
}

impl NodeVolumes {
    async fn read(client: &Client, node: &str, access: &Access) -> Result<Self, cluster::Error> {
        let (release, uses) = tokio::try_join!(
            cluster::server_release(client),
            survey::uses_on(client, node, &access.progress),
        )?;
        Ok(Self {
            controller: Controller::of_release(release),
            uses,
        })
    }
}

/// Points a user who named no cluster to the kubelet's kubeconfig, which is never used unasked.
async fn explain_no_client(error: cluster::Error, node: &Node, access: &Access) -> ReadError {
    match node
        .settings()
        .and_then(|settings| settings.kubeconfig.as_deref())
    {
        Some(file) if !access.names_a_cluster() => ReadError::NoKubeconfig {
            of_kubelet: node
                .view
                .reach(file)
                .await
                .unwrap_or_else(|_| file.to_owned()),
        },
        _ => ReadError::Cluster(error),
    }
}

/// The drivers that a node has, according to its CSINode. With no CSINode it has none.
pub(crate) fn listed_drivers(csinode: Option<&CSINode>) -> &[CSINodeDriver] {
    match csinode {
        Some(csinode) => &csinode.spec.drivers,
        None => &[],
    }
}

/// The entry for the driver `name` in a node's CSINode.
pub(crate) fn listed_driver<'a>(
    csinode: Option<&'a CSINode>,
    name: &str,
) -> Option<&'a CSINodeDriver> {
    listed_drivers(csinode)
        .iter()
        .find(|entry| entry.name == name)
}

/// A CSINode that lists these drivers, for tests.
#[cfg(test)]
pub(crate) fn csinode_with(drivers: &[&str]) -> CSINode {
    let mut csinode = CSINode::default();
    for &name in drivers {
        csinode.spec.drivers.push(CSINodeDriver {
            name: name.into(),
            node_id: "id".into(),
            ..CSINodeDriver::default()
        });
    }
    csinode
}
