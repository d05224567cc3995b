//! Examines one pod or one node through the API server.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::jiff::Timestamp;
use kube::Client;

use super::debug_pod::DebugPodConfig;
use crate::doctor::chain::{self, candidate};
use crate::doctor::error::Step;
use crate::doctor::facts::access::Access;
use crate::doctor::facts::objects::{Node, Pod};
use crate::doctor::facts::reader::{Reader, encode};
use crate::doctor::facts::remote::{Installed, NodeContext, NodeFacts, PodFacts};
use crate::doctor::report::Report;

/// The deadline for all reads together, so that the report is ready within 5 s.
const DEADLINE: Duration = Duration::from_millis(4500);
/// The maximum number of a node's pending pods that are examined.
const MAX_WAITING_PODS: usize = 20;
/// The maximum number of nodes that are compared to find the best match for an unscheduled pod.
const MAX_CANDIDATES: usize = 1000;

/// The object to examine.
pub(crate) enum Target<'a> {
    /// Without a namespace, the namespace of the kubeconfig context is used.
    Pod {
        namespace: Option<&'a str>,
        name: &'a str,
    },
    Node(&'a str),
}

/// Everything that was read from the API server.
struct Facts {
    installed: Installed,
    node: NodeFacts,
    /// The pod that is examined or, for a node, the pods that are waiting to start on it.
    pods: Vec<PodFacts>,
    now: Timestamp,
    /// A report that so far only lists what was skipped while reading.
    report: Report,
}

pub(crate) async fn run(
    access: &Access,
    target: Target<'_>,
    debug_pod: Option<&DebugPodConfig>,
    interrupt: impl Future<Output = ()>,
) -> Result<Report, Step> {
    let mut interrupt = pin!(interrupt);
    let (client, facts) = tokio::select! {
        biased;
        () = &mut interrupt => return Err(Step::Interrupted),
        read = connect_and_read(access, &target) => read?,
    };
    let Facts {
        installed,
        mut node,
        pods,
        now,
        mut report,
    } = facts;

    // The debug pod runs first, because the fixes need the kubelet root that it finds.
    let mut from_node = None;
    if let Some(debug_pod) = debug_pod {
        from_node = debug_pod
            .run(&client, &node, interrupt, &mut report)
            .await?;
        node.root = from_node.as_ref().map(|other| other.root());
    }

    let mut wanted = Vec::from_iter(pods.iter().flat_map(PodFacts::csi_drivers));
    wanted.extend(node.used_csi_drivers());
    let context = NodeContext::new(&installed, &node, now, wanted);
    match (target, &pods[..]) {
        (Target::Pod { .. }, [pod]) => chain::pod::check(&context, pod, &mut report),
        _ => chain::node::check(&context, &pods, &mut report),
    }

    if let Some(other) = from_node {
        report.merge_from_node(other);
    }
    report.remove_plugins_with_findings();
    report.sort();
    Ok(report)
}

async fn connect_and_read(access: &Access, target: &Target<'_>) -> Result<(Client, Facts), Step> {
    let client = access.connect().await.map_err(Step::ReadCluster)?;
    let reader = Reader::new(client.clone(), &access.progress).within(DEADLINE);
    let facts = match *target {
        Target::Pod { namespace, name } => {
            read_pod(
                &reader,
                namespace.unwrap_or(client.default_namespace()),
                name,
            )
            .await?
        }
        Target::Node(name) => read_node(&reader, name).await?,
    };
    Ok((client, facts))
}

async fn read_pod(reader: &Reader<'_>, namespace: &str, name: &str) -> Result<Facts, Step> {
    let what = format!("the pod {namespace}/{name}");
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}",
        encode(namespace),
        encode(name)
    );
    let (pod, installed) = tokio::join!(reader.get::<Pod>(&what, &path), Installed::read(reader));
    let Some(pod) = pod.map_err(Step::ReadObject)? else {
        return Err(Step::NoSuchPod {
            namespace: namespace.into(),
            name: name.into(),
        });
    };

    let mut left_out = Report::empty();
    let (mut pod, node) = match pod.node().map(String::from) {
        Some(node) => tokio::join!(
            PodFacts::read(reader, &installed, pod),
            NodeFacts::read(reader, &installed, &node)
        ),
        None => {
            let pod = PodFacts::read(reader, &installed, pod).await;
            let node = read_candidate(reader, &installed, &pod, &mut left_out).await;
            (pod, node)
        }
    };
    pod.place_on(reader, &installed, &node).await;

    let node_name = Some(node.name.as_str()).filter(|_| pod.pod.is_scheduled());
    let mut report = Report::of_remote(Some(pod.pod.metadata.full_name()), node_name);
    report.merge(left_out);
    Ok(Facts {
        installed,
        node,
        pods: vec![pod],
        now: reader.now(),
        report,
    })
}

/// Reads the node that best matches an unscheduled pod.
async fn read_candidate(
    reader: &Reader<'_>,
    installed: &Installed,
    pod: &PodFacts,
    report: &mut Report,
) -> NodeFacts {
    let labels = pod
        .pod
        .spec
        .node_selector
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    let path = format!(
        "/api/v1/nodes?labelSelector={}",
        encode(&Vec::from_iter(labels).join(","))
    );
    let nodes = match reader
        .list_while::<Node>("the Nodes", &path, |nodes| nodes.len() < MAX_CANDIDATES)
        .await
    {
        Ok(nodes) => nodes,
        Err(unread) => {
            report.skip_required(&unread.what, unread.reason);
            Vec::new()
        }
    };
    if nodes.len() >= MAX_CANDIDATES {
        report.skip(
            "the other nodes",
            format!(
                "only the first {MAX_CANDIDATES} nodes were compared; --cluster examines all of \
                 them"
            ),
        );
    }

    match candidate::nearest(pod, installed, &nodes) {
        Some(node) => NodeFacts::read(reader, installed, node.name()).await,
        None => NodeFacts::empty(""),
    }
}

async fn read_node(reader: &Reader<'_>, name: &str) -> Result<Facts, Step> {
    let installed = Installed::read(reader).await;
    let node = NodeFacts::read(reader, &installed, name).await;
    match &node.node {
        Ok(Some(_)) => {}
        Ok(None) => return Err(Step::NoSuchNode(name.into())),
        Err(unread) => return Err(Step::ReadObject(unread.clone())),
    }

    let mut report = Report::of_remote(None, Some(name));
    let pods = node.pods.iter().flatten();
    let mut waiting = Vec::from_iter(
        pods.filter(|pod| pod.is_being_prepared() && PodFacts::may_need_plugin(pod)),
    );
    if waiting.len() > MAX_WAITING_PODS {
        let subject = format!(
            "{} more pods that have not started",
            waiting.len() - MAX_WAITING_PODS
        );
        report.skip(subject, "use --pod to examine any one of them");
        waiting.truncate(MAX_WAITING_PODS);
    }
    let pods = join_all(waiting.into_iter().map(async |pod| {
        let mut facts = PodFacts::read(reader, &installed, pod.clone()).await;
        facts.place_on(reader, &installed, &node).await;
        facts
    }))
    .await;

    Ok(Facts {
        installed,
        node,
        pods,
        now: reader.now(),
        report,
    })
}
