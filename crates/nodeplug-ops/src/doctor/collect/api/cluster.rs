//! Collects the snapshot of a whole cluster.
//!
//! A few list requests show which nodes are missing a driver, and for a healthy cluster they are
//! the only requests. Pods are listed only for a DaemonSet that shows signs of a problem, and for
//! each problem, logs and events are read on only a few of the affected nodes.

use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;
use nodeplug_kube::api::paths;

use super::reader::Reader;
use super::scan::{self, Scan};
use super::{label_selector, node_facts, read_installed};
use crate::doctor::error::FailedStep;
use crate::doctor::facts::objects::{DaemonSet, Lease, Node, Pod};
use crate::doctor::facts::{NodeFacts, PluginSpec, ReadResult, Scope, Snapshot, UnreadFact};
use crate::doctor::rules::cluster::causes::ClusterAnalysis;
use crate::survey::{self, PersistentVolumes, PodVolumes, VolumeUse, Volumes};

pub(super) async fn collect(reader: &Reader<'_>) -> Result<Snapshot, FailedStep> {
    let ((mut nodes, scan), (installed, leases)) =
        tokio::try_join!(read_cluster_lists(reader), async {
            Ok(tokio::join!(
                read_installed(reader),
                read_stale_leases(reader)
            ))
        })?;
    installed
        .minor_version
        .clone()
        .map_err(FailedStep::ReadObject)?;
    let title = format!("Cluster of {}", scan::count(nodes.len(), "node"));
    let (group, mut unread) = scan.examine(reader, &installed, &title).await;

    match leases {
        Ok(mut leases) => {
            for node in &mut nodes {
                node.lease = Ok(leases.remove(&node.name));
            }
        }
        Err(failure) => unread.push(UnreadFact::optional(failure.what, failure.reason)),
    }

    let unhealthy_uids =
        ClusterAnalysis::new(&installed, &nodes, reader.now()).suspect_daemonsets();
    let unhealthy_daemonsets = installed
        .daemonsets
        .iter()
        .flatten()
        .filter(|daemonset| unhealthy_uids.contains(&daemonset.metadata.uid));
    let listed_daemonsets = add_daemonset_pods(
        reader,
        unhealthy_daemonsets.collect(),
        &mut nodes,
        &mut unread,
    )
    .await;

    let sample_indices =
        ClusterAnalysis::new(&installed, &nodes, reader.now()).sampled_nodes(&listed_daemonsets);
    let sampled_nodes = nodes
        .iter_mut()
        .enumerate()
        .filter(|(index, _)| sample_indices.contains(index));
    join_all(
        sampled_nodes.map(|(_, facts)| node_facts::read_events_and_logs(reader, &installed, facts)),
    )
    .await;

    Ok(Snapshot {
        now: reader.now(),
        installed,
        scope: Scope::Cluster {
            nodes,
            listed_daemonsets,
            group,
        },
        unread,
    })
}

/// Lists the pods of `daemonsets`, and adds them to their nodes' facts. Returns the UIDs of the
/// DaemonSets whose pods could be listed.
async fn add_daemonset_pods(
    reader: &Reader<'_>,
    daemonsets: Vec<&DaemonSet>,
    nodes: &mut [NodeFacts],
    unread: &mut Vec<UnreadFact>,
) -> HashSet<String> {
    let lists = daemonsets
        .iter()
        .map(|daemonset| read_daemonset_pods(reader, daemonset));
    let lists = join_all(lists).await;
    let names = nodes.iter().map(|node| node.name.clone());
    let index_by_name: HashMap<String, usize> = names.zip(0..).collect();

    let mut listed_uids = HashSet::new();
    for (daemonset, list) in daemonsets.into_iter().zip(lists) {
        let pods = match list {
            Ok(pods) => pods,
            Err(failure) => {
                unread.push(UnreadFact::optional(failure.what, failure.reason));
                continue;
            }
        };
        listed_uids.insert(daemonset.metadata.uid.clone());
        for pod in pods {
            if let Some(&index) = pod.node().and_then(|name| index_by_name.get(name))
                && let Ok(node_pods) = &mut nodes[index].pods
            {
                node_pods.push(pod);
            }
        }
    }
    listed_uids
}

pub(super) async fn read_daemonset_pods(
    reader: &Reader<'_>,
    daemonset: &DaemonSet,
) -> ReadResult<Vec<Pod>> {
    let selector = label_selector(daemonset.template_labels());
    let pods = paths::in_namespace(&daemonset.metadata.namespace, "pods");
    let path = format!("{pods}?labelSelector={selector}");

    let what = format!("the pods of {}", daemonset.metadata.full_name());
    let keep_owned = |mut pod: Pod| {
        // No rule reads the annotations, and they take several kilobytes per object.
        pod.metadata.annotations.clear();
        pod.is_owned_by(&daemonset.metadata).then_some(pod)
    };
    reader.list_filtered(&what, &path, keep_owned).await
}

/// Returns the Leases that their kubelets have stopped renewing, by node name.
async fn read_stale_leases(reader: &Reader<'_>) -> ReadResult<HashMap<String, Lease>> {
    // The API server serves every page of a list as of the time of the first page. Compute the age
    // of every Lease as of that time too. Otherwise a slow list would make the Leases on its later
    // pages look stale.
    let mut listed_at = None;
    let keep_stale = |lease: Lease| {
        let now = *listed_at.get_or_insert_with(|| reader.now());
        lease.age_if_stale(now).is_some().then_some(lease)
    };

    let leases = reader
        .list_filtered("the nodes' Leases", paths::NODE_LEASES, keep_stale)
        .await?;
    let by_name = leases
        .into_iter()
        .map(|lease| (lease.metadata.name.clone(), lease));
    Ok(by_name.collect())
}

/// Returns every node with its CSINode and the volumes of its pods, and what may be stuck.
async fn read_cluster_lists(reader: &Reader<'_>) -> Result<(Vec<NodeFacts>, Scan), FailedStep> {
    let (mut persistent, mut pod_volumes) = (PersistentVolumes::default(), PodVolumes::default());
    // A plugin's own pod is checked as part of its node.
    let include_pod = |pod: &Pod| {
        pod_volumes.add(pod);
        let has_daemonset = pod
            .metadata
            .controller()
            .is_some_and(|it| it.kind == "DaemonSet");
        !(has_daemonset && PluginSpec(&pod.spec).is_plugin())
    };
    let keep_node = |mut node: Node| {
        // No rule reads the annotations, and they take several kilobytes per object.
        node.metadata.annotations.clear();
        Some(node)
    };
    let (nodes, mut csinodes, scan) = tokio::try_join!(
        async {
            reader
                .list_filtered("the Nodes", paths::NODES, keep_node)
                .await
                .map_err(FailedStep::ReadObject)
        },
        async {
            survey::list_csinodes(&reader.client(), reader.progress)
                .await
                .map_err(FailedStep::Request)
        },
        scan::scan(reader, None, include_pod, |volume| persistent.add(volume)),
    )?;
    if let Some(failure) = &scan.volumes_failure {
        return Err(FailedStep::ReadObject(failure.clone()));
    }
    let volumes = Volumes::new(persistent, pod_volumes);

    let mut uses_by_node = HashMap::<String, Vec<VolumeUse>>::new();
    for volume_use in volumes.uses {
        uses_by_node
            .entry(volume_use.node.clone())
            .or_default()
            .push(volume_use);
    }
    let nodes = nodes.into_iter().map(|node| {
        let mut facts = NodeFacts::empty(node.name());
        facts.csinode = Ok(csinodes.remove(node.name()));
        facts.volume_uses = Ok(uses_by_node.remove(node.name()).unwrap_or_default());
        facts.node = Ok(Some(node));
        facts
    });
    Ok((nodes.collect(), scan))
}
