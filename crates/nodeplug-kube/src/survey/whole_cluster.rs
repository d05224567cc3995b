//! The survey of a whole cluster, from four lists that are read side by side.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::storage::v1::CSINode;
use kube::{Client, ResourceExt};
use serde::Deserialize;
use serde_json::Value;

use super::objects::{ClaimName, Metadata, PersistentVolume, Pod, PodVolume, Reference, Volume};
use super::pages::{List, Progress};
use super::volume::VolumeUse;
use crate::cluster::Error;
use crate::migration::InTreePlugin;

/// A cluster's nodes, and the volumes that its pods use.
#[derive(Debug, Default)]
pub struct Survey {
    /// Every Node, by its name.
    pub nodes: BTreeMap<String, Node>,
    /// How many PersistentVolumes each in-tree plugin has, whether or not a pod uses them.
    pub in_tree_volumes: HashMap<InTreePlugin, usize>,
    /// The volumes in use. A claim that is not bound is left out.
    pub uses: Vec<VolumeUse>,
}

/// What the survey keeps of a Node.
#[derive(Debug, Default)]
pub struct Node {
    /// The CSINode of the same name.
    pub csinode: Option<CSINode>,
    /// The nodes that it is like.
    pub peer_group: PeerGroup,
}

/// The nodes of one group are expected to run the same drivers.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
pub struct PeerGroup {
    /// The node's label for its operating system.
    pub os: Option<String>,
    /// Whether the node is part of the control plane.
    pub control_plane: bool,
}

impl PeerGroup {
    fn of(labels: &Value) -> Self {
        Self {
            os: labels["kubernetes.io/os"].as_str().map(String::from),
            control_plane: labels["node-role.kubernetes.io/control-plane"].is_string(),
        }
    }
}

impl Survey {
    /// Lists the cluster's Nodes, CSINodes, PersistentVolumes and Pods.
    ///
    /// Dropping the future cancels its requests.
    ///
    /// # Errors
    ///
    /// Fails if the API server cannot be reached, refuses a list, or does not answer in time.
    pub async fn take(client: &Client, progress: Progress<'_>) -> Result<Self, Error> {
        let (peer_groups, mut csinodes, volumes, pod_volumes) = tokio::try_join!(
            list_nodes(client, progress),
            list_csinodes(client, progress),
            list_persistent_volumes(client, progress),
            list_pod_volumes(client, progress),
        )?;

        let mut nodes = BTreeMap::new();
        for (name, peer_group) in peer_groups {
            let node = Node {
                csinode: csinodes.remove(&name),
                peer_group,
            };
            nodes.insert(name, node);
        }

        let mut uses = Vec::new();
        for pod_volume in pod_volumes {
            let volume = match &pod_volume.reference {
                Reference::Inline(volume) => Some(volume),
                Reference::Claim(claim) => volumes.by_claim.get(claim),
            };
            if let Some(volume) = volume.cloned() {
                uses.push(pod_volume.into_use(volume));
            }
        }

        Ok(Self {
            nodes,
            in_tree_volumes: volumes.in_tree_counts,
            uses,
        })
    }

    /// The CSINode of a node. `None` means that the Node or the CSINode does not exist.
    pub fn csinode(&self, node: &str) -> Option<&CSINode> {
        self.nodes.get(node)?.csinode.as_ref()
    }
}

async fn list_nodes(
    client: &Client,
    progress: Progress<'_>,
) -> Result<HashMap<String, PeerGroup>, Error> {
    #[derive(Deserialize)]
    struct NodeMetadata {
        metadata: Metadata,
    }

    let mut peer_groups = HashMap::new();
    let keep = |NodeMetadata { metadata }| {
        peer_groups.insert(metadata.name, PeerGroup::of(&metadata.labels));
    };
    List::node_metadata()
        .for_each(client, progress, keep)
        .await?;
    Ok(peer_groups)
}

async fn list_csinodes(
    client: &Client,
    progress: Progress<'_>,
) -> Result<HashMap<String, CSINode>, Error> {
    let mut csinodes = HashMap::new();
    let keep = |mut csinode: CSINode| {
        // These can be larger than the rest of the object, and are of no use here.
        csinode.metadata.managed_fields = None;
        csinodes.insert(csinode.name_any(), csinode);
    };
    List::csinodes().for_each(client, progress, keep).await?;
    Ok(csinodes)
}

/// What the survey keeps of the PersistentVolumes.
#[derive(Default)]
struct PersistentVolumes {
    by_claim: HashMap<ClaimName, Volume>,
    in_tree_counts: HashMap<InTreePlugin, usize>,
}

impl PersistentVolumes {
    fn add(&mut self, object: &PersistentVolume) {
        let Some(volume) = object.volume() else {
            return;
        };
        if let Some(plugin) = volume.source.plugin() {
            *self.in_tree_counts.entry(plugin).or_default() += 1;
        }
        if let Some(claim) = object.claim() {
            self.by_claim.insert(claim, volume);
        }
    }
}

async fn list_persistent_volumes(
    client: &Client,
    progress: Progress<'_>,
) -> Result<PersistentVolumes, Error> {
    let mut volumes = PersistentVolumes::default();
    List::persistent_volumes()
        .for_each(client, progress, |object| volumes.add(&object))
        .await?;
    Ok(volumes)
}

async fn list_pod_volumes(
    client: &Client,
    progress: Progress<'_>,
) -> Result<Vec<PodVolume>, Error> {
    let mut volumes = Vec::new();
    List::scheduled_pods()
        .for_each(client, progress, |pod: Pod| volumes.extend(pod.volumes()))
        .await?;
    Ok(volumes)
}
