//! Reads one node: its objects, its pods, and the events and logs of its plugin pods.

use std::time::Duration;

use futures_util::future::join_all;
use nodeplug_kube::api::paths;
use tokio::time::timeout;

use super::node_objects::{read_csinode, read_node, read_volume_uses};
use super::reader::{Reader, encode};
use super::{dra_api_path, lists, read_events};
use crate::doctor::facts::objects::{Container, Node, Pod, ResourceSlice};
use crate::doctor::facts::{
    InstalledPlugins, Log, NodeFacts, PluginSpec, PodFacts, ReadFailure, ReadResult, Role,
    VolumeFacts,
};

/// The deadline for reading one log. It is short, because the API server fetches logs from the
/// kubelet, and waits a long time if the kubelet is unreachable.
const LOG_DEADLINE: Duration = Duration::from_secs(2);
const MAX_LOG_LINES: usize = 300;
const MAX_LOG_BYTES: usize = 512 << 10;

pub(super) async fn read(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    name: &str,
) -> NodeFacts {
    let lease_path = paths::object(paths::NODE_LEASES, name);
    let (node, csinode, lease, pods, slices) = tokio::join!(
        read_node(reader, name),
        read_csinode(reader, name),
        reader.get("the node's Lease", &lease_path),
        read_pods(reader, name),
        read_slices(reader, installed, name),
    );
    let mut facts = NodeFacts {
        node,
        csinode,
        lease,
        pods,
        slices,
        ..NodeFacts::empty(name)
    };
    let pods = facts.pods.clone().ok();
    let ((), uses) = tokio::join!(
        read_events_and_logs(reader, installed, &mut facts),
        read_volume_uses(reader, name, pods.as_deref())
    );
    facts.volume_uses = uses;
    facts
}

/// Whether the attach limit of its node may be what the pod is waiting for.
pub(super) fn may_be_at_attach_limit(pod: &PodFacts) -> bool {
    let has_failed = |it: &VolumeFacts| matches!(&it.attachment, Ok(Some(it)) if it.status.attach_error.is_some());
    pod.pod
        .scheduler_message()
        .is_some_and(|it| it.contains("max volume count"))
        || pod.volumes.iter().any(has_failed)
}

pub(super) async fn add_attachments(reader: &Reader<'_>, facts: &mut NodeFacts) {
    if let Ok(attachments) = lists::attachments(reader).await {
        let on_node = attachments
            .iter()
            .filter(|it| it.spec.node_name == facts.name);
        facts.attachments = on_node.cloned().collect();
    }
}

/// Reads the logs of the node's plugin pods, the events of those that are not running, and the
/// events of each plugin DaemonSet that has no pod on the node. Reads nothing if the Node is known
/// not to be Ready.
pub(super) async fn read_events_and_logs(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    facts: &mut NodeFacts,
) {
    if facts.known_node().is_some_and(Node::is_known_not_ready) {
        return;
    }

    let mut event_objects = Vec::new();
    let mut log_containers = Vec::new();
    for pod in facts.plugin_pods() {
        if pod.is_pending() || pod.has_no_running_container() {
            event_objects.push(&pod.metadata);
        }
        let containers = pod
            .spec
            .all_containers()
            .filter(|container| has_useful_log(pod, container));
        log_containers.extend(containers.map(|container| (pod, container)));
    }
    for daemonset in installed.daemonsets.iter().flatten() {
        if !facts
            .plugin_pods()
            .any(|pod| pod.is_owned_by(&daemonset.metadata))
        {
            event_objects.push(&daemonset.metadata);
        }
    }

    let events = event_objects
        .into_iter()
        .map(|object| async { (object.uid.clone(), read_events(reader, object).await) });
    let logs = log_containers.into_iter().map(|(pod, container)| async {
        let key = (pod.metadata.uid.clone(), container.name.clone());
        // A registrar may exit a few times while its driver starts.
        let is_driver = PluginSpec(&pod.spec).role(container) == Role::Driver;
        (key, read_log(reader, pod, &container.name, is_driver).await)
    });
    let (events, logs) = tokio::join!(join_all(events), join_all(logs));
    facts.events.extend(events);
    facts.logs.extend(logs);
}

async fn read_pods(reader: &Reader<'_>, node: &str) -> ReadResult<Vec<Pod>> {
    // With `resourceVersion=0` the server responds from its cache, which is indexed by node.
    let path =
        |fields: &str| paths::with_field_selector(paths::PODS, fields) + "&resourceVersion=0";
    let on_node_path = path(&format!("spec.nodeName={node}"));
    // A DaemonSet's pod that is not scheduled yet names its node only in its affinity, so list the
    // unscheduled pods too. The DaemonSet controller sets this label on every pod that it creates.
    let unscheduled_path = path("spec.nodeName=") + "&labelSelector=pod-template-generation";

    let what = "the node's pods";
    let (on_node, unscheduled) = tokio::join!(
        reader.list::<Pod>(what, &on_node_path),
        // The server has no index for this list, so it is slow in a large cluster.
        reader.once(
            &unscheduled_path,
            reader.list::<Pod>(what, &unscheduled_path)
        )
    );
    let mut pods = on_node?;
    // With a kubelet's credentials, listing unscheduled pods is forbidden, so ignore an error here.
    pods.extend(unscheduled.unwrap_or_default());
    pods.retain(|pod| pod.node() == Some(node));
    Ok(pods)
}

async fn read_slices(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    node: &str,
) -> ReadResult<Vec<ResourceSlice>> {
    let selector = encode(&format!("spec.nodeName={node}"));
    let path = format!(
        "{}/resourceslices?fieldSelector={selector}",
        dra_api_path(installed)
    );
    reader.list("the node's ResourceSlices", &path).await
}

fn has_useful_log(pod: &Pod, container: &Container) -> bool {
    let Some(status) = pod.container_status(&container.name) else {
        return false;
    };
    let has_run = status.running_since().is_some() || status.last_termination().is_some();
    let is_done = pod.spec.is_regular_init_container(container) && status.ready;
    has_run && !is_done && PluginSpec(&pod.spec).role(container) != Role::Other
}

/// With `prefer_crash`, reads the log of the previous run if the container has just been restarted,
/// because that log has the error.
pub(super) async fn read_log(
    reader: &Reader<'_>,
    pod: &Pod,
    container: &str,
    prefer_crash: bool,
) -> ReadResult<Log> {
    let status = pod.container_status(container);
    let previous =
        prefer_crash && status.is_some_and(|status| status.is_crash_looping(reader.now()));
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}/log?container={}&previous={previous}&tailLines={MAX_LOG_LINES}&limitBytes={MAX_LOG_BYTES}",
        encode(&pod.metadata.namespace),
        encode(&pod.metadata.name),
        encode(container),
    );

    let what = format!("the log of {}", pod.metadata.full_name());
    // After a 429 response, the client waits before it retries. Limit that wait, so that the
    // kubelet still has time to respond within `LOG_DEADLINE`. Otherwise the report would blame the
    // kubelet for a timeout that the API server's throttling caused.
    let client = reader.client().throttle_deadline(LOG_DEADLINE * 3 / 4);
    let request = reader.run_request(&what, client.get_bytes(&path));
    let Ok(response) = timeout(LOG_DEADLINE, request).await else {
        let reason = format!("the node's kubelet did not respond within {LOG_DEADLINE:?}");
        return Err(ReadFailure { what, reason });
    };
    let bytes = response?.unwrap_or_default();
    if bytes.len() >= MAX_LOG_BYTES {
        // The byte limit cuts off the end of the log, which is the part that matters.
        let reason = "its lines are too long".to_owned();
        return Err(ReadFailure { what, reason });
    }
    Ok(Log::new(String::from_utf8_lossy(&bytes).into_owned()))
}
