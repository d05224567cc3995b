//! One node: its objects, its pods, and the events and logs of its plugin pods.

use std::collections::HashMap;

use super::host::HostFacts;
use super::objects::{CsiNode, CsiNodeDriver, Event, Lease, Metadata, Node, Pod, ResourceSlice};
use super::{Log, PluginSpec, Read, ReadFailure};
use crate::survey::{Source, VolumeUse};

pub(crate) struct NodeFacts {
    /// Empty if no node matches the pod, or if the node's name is unknown.
    pub(crate) name: String,
    pub(crate) node: Read<Option<Node>>,
    pub(crate) csinode: Read<Option<CsiNode>>,
    pub(crate) lease: Read<Option<Lease>>,
    /// The pods on the node, and the unscheduled DaemonSet pods that are meant for it.
    pub(crate) pods: Read<Vec<Pod>>,
    pub(crate) uses: Read<Vec<VolumeUse>>,
    pub(crate) slices: Read<Vec<ResourceSlice>>,
    /// The facts from the node itself, if `doctor` or its debug pod has run there.
    pub(crate) host: Option<Box<HostFacts>>,
    /// Keyed by the UID of a plugin's pod or DaemonSet.
    pub(crate) events: HashMap<String, Read<Vec<Event>>>,
    /// Keyed by the UID of a plugin's pod and the container's name.
    pub(crate) logs: HashMap<(String, String), Read<Log>>,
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
            uses: Ok(Vec::new()),
            slices: Ok(Vec::new()),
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
            uses: self.uses.clone(),
            slices: self.slices.clone(),
            ..Self::empty(&self.name)
        }
    }

    pub(crate) fn object(&self) -> Option<&Node> {
        self.node.as_ref().ok()?.as_ref()
    }

    pub(crate) fn known_csinode(&self) -> Option<&CsiNode> {
        self.csinode.as_ref().ok()?.as_ref()
    }

    pub(crate) fn listed_driver(&self, name: &str) -> Option<&CsiNodeDriver> {
        listed_driver(self.known_csinode(), name)
    }

    /// Returns the CSI drivers that the volumes of the node's pods use.
    pub(crate) fn used_csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.uses
            .iter()
            .flatten()
            .filter_map(|used| match &used.source {
                Source::Csi(driver) => Some(driver.as_str()),
                _ => None,
            })
    }

    /// Whether a pod on the node has a volume of this driver, or of the in-tree plugin that the
    /// driver replaces.
    pub(crate) fn needs(&self, driver: &str) -> bool {
        let mut in_tree = self
            .uses
            .iter()
            .flatten()
            .filter_map(|used| used.source.plugin());
        self.used_csi_drivers().any(|name| name == driver)
            || in_tree.any(|plugin| plugin.driver() == driver)
    }

    pub(crate) fn plugin_pods(&self) -> impl Iterator<Item = &Pod> {
        let pods = self.pods.iter().flatten();
        pods.filter(|pod| PluginSpec(&pod.spec).kind().is_some())
    }

    /// Returns an object's events. The list is empty if they were not requested.
    pub(crate) fn events_of(&self, object: &Metadata) -> Read<&[Event]> {
        match self.events.get(&object.uid) {
            Some(events) => events.as_deref().map_err(ReadFailure::clone),
            None => Ok(&[]),
        }
    }

    pub(crate) fn log_of(&self, pod: &Pod, container: &str) -> Option<&Read<Log>> {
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
pub(crate) fn csinode_with(drivers: &[&str]) -> CsiNode {
    let mut csinode = CsiNode::default();
    for &name in drivers {
        let mut entry = CsiNodeDriver::default();
        entry.name = name.into();
        entry.node_id = "id".into();
        csinode.spec.drivers.push(entry);
    }
    csinode
}
