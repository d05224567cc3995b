//! Collects the snapshot of one pod or one node.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use nodeplug_kube::api::paths;

use super::debug_pod::DebugPodConfig;
use super::reader::Reader;
use super::{label_selector, node_facts, pod_facts, read_installed};
use crate::doctor::collect::access::Access;
use crate::doctor::error::FailedStep;
use crate::doctor::facts::objects::{Node, Pod};
use crate::doctor::facts::{
    InstalledPlugins, NodeFacts, PluginKind, PluginSpec, PodFacts, PodStage, Scope, Snapshot,
    Stage, UnreadFact,
};
use crate::doctor::report::Report;
use crate::doctor::rules::pod::candidate;

/// The deadline for all reads together, so that the report is ready within 5 s.
const READ_DEADLINE: Duration = Duration::from_millis(4500);
/// The maximum number of a node's pending pods that are examined.
const MAX_WAITING_PODS: usize = 20;
/// The maximum number of nodes that are compared to find the best match for an unscheduled pod.
const MAX_CANDIDATE_NODES: usize = 1000;

/// The object to examine.
#[derive(Debug, Clone, Copy)]
pub enum Target<'a> {
    /// A pod, and everything that it depends on.
    Pod {
        /// The pod's namespace. The default is the namespace of the kubeconfig context.
        namespace: Option<&'a str>,
        /// The pod's name.
        name: &'a str,
    },
    /// The node with this name, and every plugin that it has or should have.
    Node(&'a str),
}

/// Collects the snapshot. With a `debug_pod`, it includes the facts from the node itself. Problems
/// with that pod concern this run and not the cluster, so they are written to `run_report`.
pub(crate) async fn collect(
    access: &Access,
    target: Target<'_>,
    debug_pod: Option<&DebugPodConfig>,
    interrupt: impl Future<Output = ()>,
    run_report: &mut Report,
) -> Result<Snapshot, FailedStep> {
    let mut interrupt = pin!(interrupt);
    let (client, mut snapshot) = tokio::select! {
        biased;
        () = &mut interrupt => return Err(FailedStep::Interrupted),
        read = connect_and_read(access, target) => read?,
    };

    if let Some(debug_pod) = debug_pod
        && let Scope::Pod { node, .. } | Scope::Node { node, .. } = &mut snapshot.scope
    {
        let host = debug_pod.run(&client, node, interrupt, run_report).await?;
        node.host = host.map(Box::new);
    }
    Ok(snapshot)
}

async fn connect_and_read(
    access: &Access,
    target: Target<'_>,
) -> Result<(Client, Snapshot), FailedStep> {
    let client = access.connect().await.map_err(FailedStep::ReadCluster)?;
    let reader = Reader::new(client.clone(), &access.progress).with_timeout(READ_DEADLINE);
    let snapshot = match target {
        Target::Pod { namespace, name } => {
            let namespace = namespace.unwrap_or(client.default_namespace());
            collect_pod(&reader, namespace, name).await?
        }
        Target::Node(name) => collect_node(&reader, name).await?,
    };
    Ok((client, snapshot))
}

async fn collect_pod(
    reader: &Reader<'_>,
    namespace: &str,
    name: &str,
) -> Result<Snapshot, FailedStep> {
    let what = format!("the pod {namespace}/{name}");
    let path = paths::object(&paths::in_namespace(namespace, "pods"), name);
    let (pod, installed) = tokio::join!(reader.get::<Pod>(&what, &path), read_installed(reader));
    let Some(pod) = pod.map_err(FailedStep::ReadObject)? else {
        return Err(FailedStep::NoSuchPod {
            namespace: namespace.into(),
            name: name.into(),
        });
    };

    let mut unread = Vec::new();
    let (mut pod, mut node) = match pod.node().map(String::from) {
        Some(node) => tokio::join!(
            pod_facts::read(reader, &installed, pod),
            node_facts::read(reader, &installed, &node)
        ),
        None => {
            let pod = pod_facts::read(reader, &installed, pod).await;
            let node = read_candidate_node(reader, &installed, &pod, &mut unread).await;
            (pod, node)
        }
    };
    pod_facts::add_node_dependent_facts(&mut pod, reader, &installed, &node).await;
    node_facts::add_attachments(reader, &mut node, std::slice::from_ref(&pod)).await;

    let pod = Box::new(pod);
    Ok(Snapshot {
        now: reader.now(),
        installed,
        scope: Scope::Pod { pod, node },
        unread,
    })
}

/// Reads the node that best matches an unscheduled pod.
async fn read_candidate_node(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    pod: &PodFacts,
    unread: &mut Vec<UnreadFact>,
) -> NodeFacts {
    let selector = label_selector(&pod.pod.spec.node_selector);
    let path = format!("{}?labelSelector={selector}", paths::NODES);
    let nodes = match reader
        .list_first::<Node>(MAX_CANDIDATE_NODES, "the Nodes", &path, Some)
        .await
    {
        Ok(nodes) => nodes,
        Err(failure) => {
            unread.push(UnreadFact::required(failure.what, failure.reason));
            Vec::new()
        }
    };
    if nodes.len() >= MAX_CANDIDATE_NODES {
        let reason = format!(
            "only the first {MAX_CANDIDATE_NODES} nodes were compared; --cluster examines all of them"
        );
        unread.push(UnreadFact::optional("the other nodes", reason));
    }

    match candidate::best_match(pod, installed, &nodes) {
        Some(node) => node_facts::read(reader, installed, node.name()).await,
        None => NodeFacts::empty(""),
    }
}

async fn collect_node(reader: &Reader<'_>, name: &str) -> Result<Snapshot, FailedStep> {
    let installed = read_installed(reader).await;
    let node = node_facts::read(reader, &installed, name).await;
    match &node.node {
        Ok(Some(_)) => {}
        Ok(None) => return Err(FailedStep::NoSuchNode(name.into())),
        Err(failure) => return Err(FailedStep::ReadObject(failure.clone())),
    }

    let mut unread = Vec::new();
    let pods = node.pods.iter().flatten();
    let mut waiting =
        Vec::from_iter(pods.filter(|pod| may_wait_for_volume_or_device(pod, reader.now())));
    if waiting.len() > MAX_WAITING_PODS {
        let subject = format!(
            "{} more pods that are not running",
            waiting.len() - MAX_WAITING_PODS
        );
        unread.push(UnreadFact::optional(
            subject,
            "use --pod to examine any one of them",
        ));
        waiting.truncate(MAX_WAITING_PODS);
    }
    let waiting = join_all(waiting.into_iter().map(async |pod| {
        let mut facts = pod_facts::read(reader, &installed, pod.clone()).await;
        pod_facts::add_node_dependent_facts(&mut facts, reader, &installed, &node).await;
        facts
    }))
    .await;

    Ok(Snapshot {
        now: reader.now(),
        installed,
        scope: Scope::Node { node, waiting },
        unread,
    })
}

/// Whether a pod may be stuck because of a volume or a device. A plugin's own pod is checked as part
/// of its plugin.
fn may_wait_for_volume_or_device(pod: &Pod, now: Timestamp) -> bool {
    let Some(current) = PodStage::of(pod, now).filter(|_| {
        PluginSpec(&pod.spec)
            .kind()
            .is_none_or(|it| it == PluginKind::MaybePlugin)
    }) else {
        return false;
    };
    match current.stage {
        Stage::Mount => PodFacts::may_need_plugin(pod) || current.is_overdue(pod, now),
        _ => PodFacts::may_need_plugin(pod) && current.is_overdue(pod, now),
    }
}
