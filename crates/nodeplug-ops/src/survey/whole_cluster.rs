//! Surveys a whole cluster, with four list requests that run concurrently.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use nodeplug_kube::api::{Client, Error, paths};
use nodeplug_kube::migration::{InTreePlugin, RemovedPlugin};
use nodeplug_kube::objects::{self, CsiNode, PersistentVolume, Pod, StorageClass};

use super::pod_volume::{ClaimName, PodVolume, Reference, Volume};
use super::volume::{Source, VolumeUse};
use super::{Progress, list_each, live_pods_path};

/// A cluster's nodes, and the volumes that its pods use.
#[derive(Debug, Default)]
pub struct Survey {
    /// Every Node, keyed by name.
    pub nodes: BTreeMap<String, Node>,
    /// How many PersistentVolumes each in-tree plugin has, whether or not a pod uses them.
    pub in_tree_volumes: HashMap<InTreePlugin, usize>,
    /// How many of each plugin's PersistentVolumes cannot be translated.
    pub untranslatable_volumes: HashMap<InTreePlugin, usize>,
    /// How many PersistentVolumes each removed plugin has.
    pub removed_volumes: HashMap<RemovedPlugin, usize>,
    /// The volumes in use. Unbound PersistentVolumeClaims are skipped.
    pub uses: Vec<VolumeUse>,
}

/// The information that the survey keeps about a Node.
#[derive(Debug, Default)]
pub struct Node {
    /// The CSINode of the same name.
    pub csinode: Option<CsiNode>,
    /// The volume names in the Node's `volumesAttached` and `volumesInUse`, except those of CSI
    /// volumes.
    pub in_tree_volumes: BTreeSet<String>,
}

/// The volumes of a whole cluster.
#[derive(Debug, Default)]
pub(crate) struct Volumes {
    counts: Counts,
    /// The volumes in use. Unbound PersistentVolumeClaims are skipped.
    pub(crate) uses: Vec<VolumeUse>,
}

impl Survey {
    /// Lists the cluster's Nodes, CSINodes, PersistentVolumes and Pods.
    ///
    /// Dropping the future cancels its requests.
    ///
    /// # Errors
    ///
    /// Returns an error if the API server is unreachable, rejects a request, or times out.
    pub async fn collect(client: &Client, progress: Progress<'_>) -> Result<Self, Error> {
        let (mut nodes, mut csinodes, volumes) = tokio::try_join!(
            list_nodes(client, progress),
            list_csinodes(client, progress),
            list_volumes(client, progress),
        )?;

        for (name, node) in &mut nodes {
            node.csinode = csinodes.remove(name);
        }
        Ok(Self {
            nodes,
            in_tree_volumes: volumes.counts.in_tree,
            untranslatable_volumes: volumes.counts.untranslatable,
            removed_volumes: volumes.counts.removed,
            uses: volumes.uses,
        })
    }

    /// Returns the CSINode of a node, or `None` if the Node or the CSINode does not exist.
    pub fn csinode(&self, node: &str) -> Option<&CsiNode> {
        self.nodes.get(node)?.csinode.as_ref()
    }
}

async fn list_nodes(
    client: &Client,
    progress: Progress<'_>,
) -> Result<BTreeMap<String, Node>, Error> {
    let mut nodes = BTreeMap::new();
    let keep = |object: objects::Node| {
        let mut volumes = object.attached_or_in_use_volumes();
        volumes.retain(|name| !name.starts_with("kubernetes.io/csi/"));
        let node = Node {
            csinode: None,
            in_tree_volumes: volumes.into_iter().map(String::from).collect(),
        };
        nodes.insert(object.metadata.name, node);
    };
    list_each(client, paths::NODES, progress, keep).await?;
    Ok(nodes)
}

/// Returns the provisioner of each StorageClass, keyed by class name. Dropping the future cancels
/// its requests.
///
/// # Errors
///
/// Returns the same errors as [`Survey::collect`].
pub async fn list_provisioners(client: &Client) -> Result<BTreeMap<String, String>, Error> {
    let mut provisioners = BTreeMap::new();
    let keep =
        |class: StorageClass| drop(provisioners.insert(class.metadata.name, class.provisioner));
    list_each(client, paths::STORAGE_CLASSES, &|_| {}, keep).await?;
    Ok(provisioners)
}

async fn list_volumes(client: &Client, progress: Progress<'_>) -> Result<Volumes, Error> {
    let (mut persistent, mut pods) = (PersistentVolumes::default(), PodVolumes::default());
    let pods_path = live_pods_path("spec.nodeName!=");
    tokio::try_join!(
        list_each(client, paths::PERSISTENT_VOLUMES, progress, |volume| {
            persistent.add(&volume)
        }),
        list_each(client, &pods_path, progress, |pod| pods.add(&pod)),
    )?;
    Ok(Volumes::new(persistent, pods))
}

impl Volumes {
    pub(crate) fn new(persistent: PersistentVolumes, pods: PodVolumes) -> Self {
        let mut uses = Vec::new();
        for pod_volume in pods.0 {
            let volume = match &pod_volume.reference {
                Reference::Inline(volume) => Some(volume),
                Reference::Claim(claim) => persistent.by_claim.get(claim),
            };
            if let Some(volume) = volume.cloned() {
                uses.push(pod_volume.into_use(volume));
            }
        }
        Self {
            counts: persistent.counts,
            uses,
        }
    }
}

/// Lists the CSINodes, keyed by name. Dropping the future cancels its requests.
///
/// # Errors
///
/// Returns the same errors as [`Survey::collect`].
pub async fn list_csinodes(
    client: &Client,
    progress: Progress<'_>,
) -> Result<HashMap<String, CsiNode>, Error> {
    let mut csinodes = HashMap::new();
    let keep = |csinode: CsiNode| {
        csinodes.insert(csinode.metadata.name.clone(), csinode);
    };
    list_each(client, paths::CSINODES, progress, keep).await?;
    Ok(csinodes)
}

/// The information that the survey keeps about PersistentVolumes.
#[derive(Default)]
pub(crate) struct PersistentVolumes {
    by_claim: HashMap<ClaimName, Volume>,
    counts: Counts,
}

/// How many PersistentVolumes each in-tree plugin has.
#[derive(Debug, Default)]
struct Counts {
    in_tree: HashMap<InTreePlugin, usize>,
    untranslatable: HashMap<InTreePlugin, usize>,
    removed: HashMap<RemovedPlugin, usize>,
}

impl PersistentVolumes {
    pub(crate) fn add(&mut self, object: &PersistentVolume) {
        let Some(volume) = Volume::from_persistent_volume(object) else {
            return;
        };
        if let Some(plugin) = volume.source.migratable_plugin() {
            *self.counts.in_tree.entry(plugin).or_default() += 1;
        }
        match volume.source {
            Source::Untranslatable(plugin) => {
                *self.counts.untranslatable.entry(plugin).or_default() += 1
            }
            Source::Removed(plugin) => *self.counts.removed.entry(plugin).or_default() += 1,
            Source::InTree(_) | Source::Csi(_) => {}
        }
        // Two PersistentVolumes may refer to the same PersistentVolumeClaim: one that is bound to
        // the claim, and one that is only reserved for it. Prefer the bound volume.
        if let Some(claim) = ClaimName::from_claim_ref(object)
            && (object.status.is_bound() || !self.by_claim.contains_key(&claim))
        {
            self.by_claim.insert(claim, volume);
        }
    }
}

/// The information that the survey keeps about Pods.
#[derive(Default)]
pub(crate) struct PodVolumes(Vec<PodVolume>);

impl PodVolumes {
    pub(crate) fn add(&mut self, pod: &Pod) {
        if pod.is_scheduled() && !pod.has_terminated() {
            self.0.extend(PodVolume::all_in_pod(pod));
        }
    }
}
