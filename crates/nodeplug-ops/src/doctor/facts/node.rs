//! One node: its objects, its pods, and the events and logs of its plugin pods.

use std::collections::HashMap;

use super::host::HostFacts;
use super::objects::{
    CsiNode, CsiNodeDriver, Event, Lease, Metadata, Node, Pod, ResourceSlice, VolumeAttachment,
};
use super::{Log, PluginSpec, ReadFailure, ReadResult};
use crate::survey::{Source, VolumeUse};

pub(crate) struct NodeFacts {
    /// Empty if the examined pod is unscheduled and no node matches it, or if the node's name is
    /// unknown.
    pub(crate) name: String,
    pub(crate) node: ReadResult<Option<Node>>,
    pub(crate) csinode: ReadResult<Option<CsiNode>>,
    pub(crate) lease: ReadResult<Option<Lease>>,
    /// The pods on the node, and the unscheduled DaemonSet pods that are meant for it.
    pub(crate) pods: ReadResult<Vec<Pod>>,
    pub(crate) volume_uses: ReadResult<Vec<VolumeUse>>,
    pub(crate) slices: ReadResult<Vec<ResourceSlice>>,
    /// The node's VolumeAttachments, if a pod may be waiting because of the node's attach limit.
    pub(crate) attachments: Vec<VolumeAttachment>,
    /// The facts from the node itself, if `doctor` or its debug pod has run there.
    pub(crate) host: Option<Box<HostFacts>>,
    /// Keyed by the UID of a plugin's pod or DaemonSet.
    pub(crate) events: HashMap<String, ReadResult<Vec<Event>>>,
    /// Keyed by the UID of a plugin's pod and the container's name.
    pub(crate) logs: HashMap<(String, String), ReadResult<Log>>,
}

impl NodeFacts {
    /// Returns the facts of a node that has no objects and no pods.
    pub(crate) fn empty(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            node: Ok(None),
            csinode: Ok(None),
            lease: Ok(None),
            pods: Ok(Vec::new()),
            volume_uses: Ok(Vec::new()),
            slices: Ok(Vec::new()),
            attachments: Vec::new(),
            host: None,
            events: HashMap::new(),
            logs: HashMap::new(),
        }
    }

    /// Returns a copy without the events, the logs and the host's facts.
    pub(crate) fn without_details(&self) -> Self {
        Self {
            node: self.node.clone(),
            csinode: self.csinode.clone(),
            lease: self.lease.clone(),
            pods: self.pods.clone(),
            volume_uses: self.volume_uses.clone(),
            slices: self.slices.clone(),
            ..Self::empty(&self.name)
        }
    }

    /// Returns the Node object, if it exists and could be read.
    pub(crate) fn known_node(&self) -> Option<&Node> {
        self.node.as_ref().ok()?.as_ref()
    }

    /// Returns the CSINode, if it exists and could be read.
    pub(crate) fn known_csinode(&self) -> Option<&CsiNode> {
        self.csinode.as_ref().ok()?.as_ref()
    }

    pub(crate) fn listed_driver(&self, name: &str) -> Option<&CsiNodeDriver> {
        listed_driver(self.known_csinode(), name)
    }

    /// Returns the CSI drivers that the volumes of the node's pods use.
    pub(crate) fn used_csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.volume_uses
            .iter()
            .flatten()
            .filter_map(|used| match &used.source {
                Source::Csi(driver) => Some(driver.as_str()),
                _ => None,
            })
    }

    /// Whether a pod on the node has a volume of this driver, or of the in-tree plugin that the
    /// driver replaces.
    pub(crate) fn needs_driver(&self, driver: &str) -> bool {
        let mut in_tree = self
            .volume_uses
            .iter()
            .flatten()
            .filter_map(|used| used.source.migratable_plugin());
        self.used_csi_drivers().any(|name| name == driver)
            || in_tree.any(|plugin| plugin.driver() == driver)
    }

    pub(crate) fn plugin_pods(&self) -> impl Iterator<Item = &Pod> {
        let pods = self.pods.iter().flatten();
        pods.filter(|pod| PluginSpec(&pod.spec).kind().is_some())
    }

    /// Returns an object's events. The list is empty if they were not requested.
    pub(crate) fn object_events(&self, object: &Metadata) -> ReadResult<&[Event]> {
        match self.events.get(&object.uid) {
            Some(events) => events.as_deref().map_err(ReadFailure::clone),
            None => Ok(&[]),
        }
    }

    pub(crate) fn container_log(&self, pod: &Pod, container: &str) -> Option<&ReadResult<Log>> {
        self.logs
            .get(&(pod.metadata.uid.clone(), container.to_owned()))
    }
}

/// Returns the drivers that a node's CSINode lists. A node without a CSINode has none.
pub(crate) fn listed_drivers(csinode: Option<&CsiNode>) -> &[CsiNodeDriver] {
    match csinode {
        Some(csinode) => &csinode.spec.drivers,
        None => &[],
    }
}

/// Returns the entry for the driver `name` in a node's CSINode.
pub(crate) fn listed_driver<'a>(
    csinode: Option<&'a CsiNode>,
    name: &str,
) -> Option<&'a CsiNodeDriver> {
    listed_drivers(csinode)
        .iter()
        .find(|entry| entry.name == name)
}

/// Returns a CSINode that lists these drivers, for tests.
#[cfg(test)]
pub(crate) fn csinode_with_drivers(drivers: &[&str]) -> CsiNode {
    let mut csinode = CsiNode::default();
    for &name in drivers {
        let mut entry = CsiNodeDriver::default();
        entry.name = name.into();
        entry.node_id = "id".into();
        csinode.spec.drivers.push(entry);
    }
    csinode
}
