//! Reads one node through the API server: its objects, its pods, and the events and logs of its
//! plugin pods.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver};
use nodeplug_kube::survey::{Source, VolumeUse};
use tokio::time::timeout;

use super::installed::Installed;
use super::log::Log;
use super::plugin_spec::{PluginSpec, Role};
use super::read_events;
use crate::doctor::facts::cluster::{listed_driver, read_csinode, read_node, read_uses};
use crate::doctor::facts::objects::{Container, Event, Lease, Metadata, Node, Pod, ResourceSlice};
use crate::doctor::facts::reader::{Read, ReadFailure, Reader, encode};

/// The API server fetches logs from the kubelet, and waits a long time if the kubelet is
/// unreachable.
const LOG_DEADLINE: Duration = Duration::from_secs(2);
const LOG_LINES: usize = 300;
const LOG_BYTES: usize = 512 << 10;

pub(crate) struct NodeFacts {
    /// Empty if no node matches the pod.
    pub(crate) name: String,
    pub(crate) node: Read<Option<Node>>,
    pub(crate) csinode: Read<Option<CSINode>>,
    pub(crate) lease: Read<Option<Lease>>,
    /// The pods on the node, and the unscheduled DaemonSet pods that are meant for it.
    pub(crate) pods: Read<Vec<Pod>>,
    pub(crate) uses: Read<Vec<VolumeUse>>,
    pub(crate) slices: Read<Vec<ResourceSlice>>,
    /// The kubelet's root directory, if the debug pod has found it.
    pub(crate) root: Option<PathBuf>,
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
            root: None,
            events: HashMap::new(),
            logs: HashMap::new(),
        }
    }

    pub(crate) async fn read(reader: &Reader<'_>, installed: &Installed, name: &str) -> Self {
        let lease = format!(
            "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}",
            encode(name)
        );
        let (node, csinode, lease, pods, slices) = tokio::join!(
            read_node(reader, name),
            read_csinode(reader, name),
            reader.get("the node's Lease", &lease),
            read_pods(reader, name),
            read_slices(reader, installed, name),
        );
        let mut facts = Self {
            node,
            csinode,
            lease,
            pods,
            slices,
            ..Self::empty(name)
        };
        let ((), uses) = tokio::join!(
            facts.read_details(reader, installed),
            read_uses(reader, name)
        );
        facts.uses = uses;
        facts
    }

    /// Reads the events and the logs of the plugins.
    pub(crate) async fn read_details(&mut self, reader: &Reader<'_>, installed: &Installed) {
        if self.object().is_some_and(Node::is_known_not_ready) {
            return;
        }

        let mut wanted_events = Vec::new();
        let mut wanted_logs = Vec::new();
        for pod in self.plugin_pods() {
            if pod.is_pending() || pod.has_no_running_container() {
                wanted_events.push(&pod.metadata);
            }
            let containers = pod
                .spec
                .all_containers()
                .filter(|container| has_useful_log(pod, container));
            wanted_logs.extend(containers.map(|container| (pod, container)));
        }
        for daemonset in installed.daemonsets.iter().flatten() {
            if !self
                .plugin_pods()
                .any(|pod| pod.is_owned_by(&daemonset.metadata))
            {
                wanted_events.push(&daemonset.metadata);
            }
        }

        let events = wanted_events
            .into_iter()
            .map(|object| async { (object.uid.clone(), read_events(reader, object).await) });
        let logs = wanted_logs.into_iter().map(|(pod, container)| async {
            let key = (pod.metadata.uid.clone(), container.name.clone());
            (key, read_log(reader, pod, container).await)
        });
        let (events, logs) = tokio::join!(join_all(events), join_all(logs));
        self.events.extend(events);
        self.logs.extend(logs);
    }

    pub(crate) fn object(&self) -> Option<&Node> {
        self.node.as_ref().ok()?.as_ref()
    }

    pub(crate) fn known_csinode(&self) -> Option<&CSINode> {
        self.csinode.as_ref().ok()?.as_ref()
    }

    pub(crate) fn listed_driver(&self, name: &str) -> Option<&CSINodeDriver> {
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

async fn read_pods(reader: &Reader<'_>, node: &str) -> Read<Vec<Pod>> {
    // With `resourceVersion=0` the server responds from its cache, which is indexed by node.
    let path = |fields: &str| {
        format!(
            "/api/v1/pods?resourceVersion=0&fieldSelector={}",
            encode(fields)
        )
    };
    let on_node = path(&format!("spec.nodeName={node}"));
    // Every DaemonSet's pod has this label.
    let unscheduled = path("spec.nodeName=") + "&labelSelector=pod-template-generation";

    let what = "the node's pods";
    let (on_node, unscheduled) = tokio::join!(
        reader.list::<Pod>(what, &on_node),
        reader.list(what, &unscheduled)
    );
    let mut pods = on_node?;
    // A kubelet's credentials may list only the pods on its node, so ignore an error here.
    pods.extend(unscheduled.unwrap_or_default());
    pods.retain(|pod| pod.node() == Some(node));
    Ok(pods)
}

async fn read_slices(
    reader: &Reader<'_>,
    installed: &Installed,
    node: &str,
) -> Read<Vec<ResourceSlice>> {
    let selector = encode(&format!("spec.nodeName={node}"));
    let path = format!(
        "{}/resourceslices?fieldSelector={selector}",
        installed.dra_api()
    );
    reader.list("the node's ResourceSlices", &path).await
}

fn has_useful_log(pod: &Pod, container: &Container) -> bool {
    let Some(status) = pod.container_status(&container.name) else {
        return false;
    };
    let has_run = status.running_since().is_some() || status.last_exit().is_some();
    let is_done = pod.spec.runs_once(container) && status.ready;
    has_run && !is_done && PluginSpec(&pod.spec).role(container) != Role::Other
}

async fn read_log(reader: &Reader<'_>, pod: &Pod, container: &Container) -> Read<Log> {
    // If the driver has been restarted, its error is in the log of the previous run.
    let status = pod.container_status(&container.name);
    let previous = PluginSpec(&pod.spec).role(container) == Role::Driver
        && status.is_some_and(|status| status.is_crash_looping(reader.now()));
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}/log?container={}&previous={previous}&tailLines={LOG_LINES}&limitBytes={LOG_BYTES}",
        encode(&pod.metadata.namespace),
        encode(&pod.metadata.name),
        encode(&container.name),
    );

    let what = format!("the log of {}", pod.metadata.full_name());
    let Ok(answer) = timeout(LOG_DEADLINE, reader.bytes(&what, &path)).await else {
        let reason = format!("the node's kubelet did not respond within {LOG_DEADLINE:?}");
        return Err(ReadFailure { what, reason });
    };
    let bytes = answer?.unwrap_or_default();
    if bytes.len() >= LOG_BYTES {
        // The byte limit cuts off the end of the log, which is the part that matters.
        let reason = "its lines are too long".to_owned();
        return Err(ReadFailure { what, reason });
    }
    Ok(Log::new(String::from_utf8_lossy(&bytes).into_owned()))
}
