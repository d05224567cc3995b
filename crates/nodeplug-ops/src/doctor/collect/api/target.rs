//! Collects the snapshot of what the user has asked about.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::jiff::Timestamp;
use nodeplug_kube::api::paths;
use serde::{Deserialize, Serialize};

use super::debug_pod::DebugPodConfig;
use super::reader::Reader;
use super::{cluster, group, node_facts, pod_facts, read_installed, scan};
use crate::doctor::collect::access::Access;
use crate::doctor::error::FailedStep;
use crate::doctor::facts::group::{MemberKind, MemberName};
use crate::doctor::facts::objects::{Metadata, OwnerKind, Pod};
use crate::doctor::facts::{
    InstalledPlugins, NodeFacts, PluginSpec, PodFacts, PodStage, ReadResult, Scope, Snapshot,
    Stage, UnreadFact,
};
use crate::doctor::report::Report;

/// The deadline for all reads about one object, so that the report is ready within 5 s.
const READ_DEADLINE: Duration = Duration::from_millis(4500);
/// The maximum number of a node's waiting pods that are examined, and also of its running pods.
const MAX_EXAMINED_PODS: usize = 20;

/// What to examine through the API server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    /// A pod, and everything that it depends on.
    Pod(ObjectName),
    /// A PersistentVolumeClaim, and its pods.
    Claim(ObjectName),
    /// The PersistentVolume with this name, its claim and its pods.
    Volume(String),
    /// A workload, and its pods.
    Owner(OwnerKind, ObjectName),
    /// The node with this name, every plugin that it has or should have, and its stuck pods.
    Node(String),
    /// Every stuck pod, claim and volume of this namespace.
    Namespace(String),
    /// Every stuck pod, claim and volume.
    AllNamespaces,
    /// The same as `AllNamespaces`, and the plugins of every node.
    Cluster,
}

/// The name of an object in a namespace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectName {
    /// The default is the namespace of the kubeconfig context.
    pub namespace: Option<String>,
    /// The object's name.
    pub name: String,
}

impl ObjectName {
    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }
}

/// Collects the snapshot. With a `debug_pod`, it includes the facts from the node itself. Problems
/// with that pod concern this run and not the cluster, so they are written to `run_report`.
pub(crate) async fn collect(
    access: &Access,
    mut target: Target,
    debug_pod: Option<&DebugPodConfig>,
    interrupt: impl Future<Output = ()>,
    run_report: &mut Report,
) -> Result<Snapshot, FailedStep> {
    let mut interrupt = pin!(interrupt);
    let connect_and_read = async {
        let client = access.connect().await.map_err(FailedStep::ReadCluster)?;
        if let Target::Pod(object) | Target::Claim(object) | Target::Owner(_, object) = &mut target
        {
            object
                .namespace
                .get_or_insert_with(|| client.default_namespace().to_owned());
        }
        let mut reader = access.reader(client.clone());
        if !matches!(
            target,
            Target::Namespace(_) | Target::AllNamespaces | Target::Cluster
        ) {
            reader = reader.with_timeout(READ_DEADLINE);
        }
        Ok::<_, FailedStep>((client, read(&reader, &target).await?))
    };
    let (client, mut snapshot) = tokio::select! {
        biased;
        () = &mut interrupt => return Err(FailedStep::Interrupted),
        read = connect_and_read => read?,
    };

    if let Some(debug_pod) = debug_pod
        && let Scope::Pod { node, .. } | Scope::Node { node, .. } = &mut snapshot.scope
    {
        let host = debug_pod.run(&client, node, interrupt, run_report).await?;
        node.host = host.map(Box::new);
    }
    if let Some(recording) = &access.recording {
        recording.describe(Some(target), &snapshot);
    }
    Ok(snapshot)
}

pub(crate) async fn read(reader: &Reader<'_>, target: &Target) -> Result<Snapshot, FailedStep> {
    let member =
        |kind, object: &ObjectName| MemberName::new(kind, object.namespace(), &object.name);
    let named = match target {
        Target::Pod(pod) => return Box::pin(collect_pod(reader, pod.namespace(), &pod.name)).await,
        Target::Node(name) => return Box::pin(collect_node(reader, name)).await,
        Target::Namespace(name) => return Box::pin(collect_namespaces(reader, Some(name))).await,
        Target::AllNamespaces => return Box::pin(collect_namespaces(reader, None)).await,
        Target::Cluster => return Box::pin(cluster::collect(reader)).await,
        Target::Claim(claim) => member(MemberKind::Claim, claim),
        Target::Owner(kind, owner) => member(MemberKind::Owner(*kind), owner),
        Target::Volume(name) => MemberName::new(MemberKind::Volume, "", name),
    };
    let (installed, mut unread) = (read_installed(reader).await, Vec::new());
    let facts = Box::pin(group::collect_named(reader, &installed, named, &mut unread)).await?;
    Ok(Snapshot {
        now: reader.now(),
        installed,
        scope: Scope::Group(facts),
        unread,
    })
}

async fn collect_namespaces(
    reader: &Reader<'_>,
    namespace: Option<&str>,
) -> Result<Snapshot, FailedStep> {
    let (scan, installed) = tokio::join!(
        scan::scan(reader, namespace, |_| true, |_| {}),
        read_installed(reader)
    );
    let scan = scan?;
    // A list succeeds even if its namespace does not exist.
    if let Some(name) = namespace.filter(|_| scan.pod_count + scan.claim_count == 0) {
        let path = paths::object("/api/v1/namespaces", name);
        if let Ok(None) = reader
            .get::<serde::de::IgnoredAny>("the namespace", &path)
            .await
        {
            return Err(FailedStep::NoSuchObject(format!("namespace {name}")));
        }
    }
    let title = namespace.map_or("All namespaces".to_owned(), |name| {
        format!("Namespace {name}")
    });
    let (facts, unread) = scan.examine(reader, &installed, &title).await;
    Ok(Snapshot {
        now: reader.now(),
        installed,
        scope: Scope::Group(facts),
        unread,
    })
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
            let node = match pod_facts::choose_node(reader, &installed, &pod, &mut unread)
                .await
                .as_str()
            {
                "" => NodeFacts::empty(""),
                name => node_facts::read(reader, &installed, name).await,
            };
            (pod, node)
        }
    };
    pod_facts::add_node_dependent_facts(&mut pod, reader, &installed, &node).await;
    if node_facts::may_be_at_attach_limit(&pod) {
        node_facts::add_attachments(reader, &mut node).await;
    }

    let pod = Box::new(pod);
    Ok(Snapshot {
        now: reader.now(),
        installed,
        scope: Scope::Pod { pod, node },
        unread,
    })
}

async fn collect_node(reader: &Reader<'_>, name: &str) -> Result<Snapshot, FailedStep> {
    let installed = read_installed(reader).await;
    let node = node_facts::read(reader, &installed, name).await;
    match &node.node {
        Ok(Some(_)) => {}
        Ok(None) => return Err(FailedStep::NoSuchNode(name.into())),
        Err(failure) => return Err(FailedStep::ReadObject(failure.clone())),
    }

    let pods = || node.pods.iter().flatten();
    let is_waiting = |pod: &&Pod| may_wait_for_volume_or_device(pod, reader.now());
    let read_running = async {
        let running = pods().filter(|pod| !is_waiting(pod));
        let (unhealthy, listing) = find_unhealthy_pods(reader, running).await;
        let (facts, too_many) = read_pods_of_node(reader, &installed, &node, unhealthy).await;
        let failure = listing
            .err()
            .map(|it| UnreadFact::optional(it.what, it.reason));
        (facts, too_many.into_iter().chain(failure))
    };
    // The list of events may be slow, so the waiting pods do not wait for it.
    let ((waiting, unread_waiting), (running, unread_running)) = tokio::join!(
        read_pods_of_node(
            reader,
            &installed,
            &node,
            pods().filter(is_waiting).collect()
        ),
        read_running
    );

    let unread = unread_waiting.into_iter().chain(unread_running).collect();

    Ok(Snapshot {
        now: reader.now(),
        installed,
        scope: Scope::Node {
            node,
            pods: waiting.into_iter().chain(running).collect(),
        },
        unread,
    })
}

/// Also returns a note if there are too many pods to read them all.
async fn read_pods_of_node(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    node: &NodeFacts,
    pods: Vec<&Pod>,
) -> (Vec<PodFacts>, Option<UnreadFact>) {
    let unread = (pods.len() > MAX_EXAMINED_PODS).then(|| {
        let subject = format!(
            "{} more pods that may be stuck",
            pods.len() - MAX_EXAMINED_PODS
        );
        UnreadFact::optional(subject, "use --pod to examine any one of them")
    });
    let reads = pods.into_iter().take(MAX_EXAMINED_PODS).map(async |pod| {
        let mut facts = pod_facts::read(reader, installed, pod.clone()).await;
        pod_facts::add_node_dependent_facts(&mut facts, reader, installed, node).await;
        facts
    });
    (join_all(reads).await, unread)
}

/// Returns the running pods that have an unhealthy device, or a recent warning about a volume. Also
/// returns whether the warnings could be listed.
async fn find_unhealthy_pods<'p>(
    reader: &Reader<'_>,
    pods: impl Iterator<Item = &'p Pod>,
) -> (Vec<&'p Pod>, ReadResult<()>) {
    let mut pods = Vec::from_iter(
        pods.filter(|pod| pod.status.phase == "Running" && PodFacts::may_need_plugin(pod)),
    );
    let (mut warned, mut listing) = (HashSet::new(), Ok(()));
    if pods.iter().any(|pod| PodFacts::has_mounted_volumes(pod)) {
        listing =
            scan::for_each_warned_object(reader, None, |name, _| _ = warned.insert(name)).await;
    }
    pods.retain(|pod| {
        let Metadata {
            namespace, name, ..
        } = &pod.metadata;
        let is_warned = |kind, name: &str| warned.contains(&MemberName::new(kind, namespace, name));
        let mut claims = pod.spec.volumes.iter().filter_map(|it| it.claim_name(name));
        pod.unhealthy_devices().next().is_some()
            || is_warned(MemberKind::Pod, name)
            || claims.any(|claim| is_warned(MemberKind::Claim, &claim))
    });
    (pods, listing)
}

/// Whether a pod may be stuck because of a volume or a device. A plugin's own pod is checked as part
/// of its plugin.
fn may_wait_for_volume_or_device(pod: &Pod, now: Timestamp) -> bool {
    let Some(current) = PodStage::of(pod, now).filter(|_| !PluginSpec(&pod.spec).is_plugin())
    else {
        return false;
    };
    match current.stage {
        Stage::Mount => PodFacts::may_need_plugin(pod) || current.is_overdue(pod, now),
        Stage::Termination => current.is_overdue(pod, now),
        _ => PodFacts::may_need_plugin(pod) && current.is_overdue(pod, now),
    }
}
